//! The node agent on each cloud: a tainted Node comes up from its machine's metadata alone.

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, NodeFixture, Process, Program, Rights, UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::{MetadataServer, Vector};

use super::show;

const MACHINES: [(&str, &str); 3] = [
    ("Azure", "azure/vmss-zonal"),
    ("AWS", "aws/plain"),
    ("GCE", "gce/plain"),
];

/// Returns the agents and their metadata services, which run until they are dropped.
pub(super) async fn play(lab: &Lab, kubemoor: &Program) -> Result<Vec<(Process, MetadataServer)>> {
    let user = lab.user("agent", Rights::node_manager()).await?;
    let mut running = Vec::new();
    for (cloud, vector) in MACHINES {
        let vector = Vector::named(vector)?;
        let metadata = MetadataServer::start(&vector).await?;
        show::heading(&format!(
            "{cloud}: the agent initialises a Node from instance metadata"
        ));
        let before = lab.create_node(NodeFixture::new(&vector.node)).await?;

        let command = ["node", "--node-name", &vector.node];
        println!(
            "$ kubemoor {} {}\n",
            command.join(" "),
            metadata.flags().join(" ")
        );
        lab.reset_calls()?;
        let agent = kubemoor
            .clone()
            .args(command)
            .args(metadata.flags())
            .arg(user.flag())
            .spawn()?;
        let untainted = async || {
            let node = lab.nodes().get(&vector.node).await?;
            ensure!(
                !has_taint(&node, UNINITIALIZED_TAINT),
                "it is still tainted"
            );
            Ok(node)
        };
        let after = agent
            .wait_for("the Node's initialisation", untainted)
            .await?;
        show::change(&before, &after);
        println!(
            "Its writes: {}.",
            lab.calls()?.by("agent").writes().summary().join(", then ")
        );
        running.push((agent, metadata));
    }
    Ok(running)
}
