//! Pod CIDRs and routes, on each simulated cloud and under that cloud's upstream RBAC.

mod lying_nodes;
mod pod_cidrs;
mod routes;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{Lab, NodeFixture, Program, Rights, User};
use kubemoor_sim::{Cloud, Machine};

use crate::kubemoor;

const USER: &str = "controller";
const BRISK: [&str; 4] = [
    "--leader-elect=false",
    "--secure-port=0",
    "--controllers=route,nodeipam",
    "--route-reconciliation-period=300ms",
];

async fn user(lab: &Lab, provider: &str) -> Result<User> {
    lab.user(USER, Rights::controller(provider)).await
}

fn controller(lab: &Lab, user: &User, cloud: &dyn Cloud) -> Result<Program> {
    let setup = cloud.controller_setup(lab.folder())?;
    let program = kubemoor().args(["controller", &user.flag()]).args(BRISK);
    Ok(program.args(setup.flags()).envs(setup.env))
}

fn node_of(machine: &Machine) -> NodeFixture {
    NodeFixture::new(&machine.node_name)
        .provider_id(&machine.provider_id)
        .initialized()
}

/// The status of the Node's `NetworkUnavailable` condition.
fn unavailable(node: &Node) -> Option<&str> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    let condition = conditions
        .iter()
        .find(|c| c.type_ == "NetworkUnavailable")?;
    Some(&condition.status)
}

async fn wait_unavailable(lab: &Lab, name: &str, status: &str) -> Result<Node> {
    let what = format!("NetworkUnavailable={status}");
    lab.wait_node(name, &what, |node| unavailable(node) == Some(status))
        .await
}

fn pod_cidrs(node: &Node) -> Vec<String> {
    node.spec
        .iter()
        .flat_map(|spec| spec.pod_cidrs.clone())
        .flatten()
        .collect()
}
