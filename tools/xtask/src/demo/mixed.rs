//! One controller for three clouds and an on-premises Node: what it deletes, and what it won't.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kubemoor_lab::{
    Lab, NodeFixture, Process, Program, Rights, SHUTDOWN_TAINT, consistently, has_taint,
};
use kubemoor_sim::{Cloud, Machine, SeveralClouds, Trouble, start_cloud};

use super::service::{self, Commands};
use super::show;

const GRACE: Duration = Duration::from_secs(2);
const ON_PREM: &str = "rack-7";

/// The controller and its clouds, which last as long as this does.
pub(super) struct Running {
    _controller: Process,
    _clouds: [Box<dyn Cloud>; 3],
}

/// The Nodes of this part, and what is true of each one's machine.
#[derive(Default)]
struct Cast(Vec<(String, String)>);

impl Cast {
    fn note(&mut self, node: &str, truth: &str) {
        match self.0.iter_mut().find(|(name, _)| name == node) {
            Some((_, known)) => *known = truth.to_owned(),
            None => self.0.push((node.to_owned(), truth.to_owned())),
        }
    }

    /// Adds two machines to a cloud and registers their Nodes. Returns the name of the second.
    async fn join(&mut self, lab: &Lab, cloud: &dyn Cloud) -> Result<String> {
        let machines = cloud.add_machines(2);
        for Machine { node_name, .. } in &machines {
            lab.create_node(NodeFixture::new(node_name)).await?;
            self.note(node_name, &format!("{}, running", cloud.provider()));
        }
        let Some(second) = machines.into_iter().nth(1) else {
            bail!("{} made too few machines", cloud.provider());
        };
        Ok(second.node_name)
    }
}

pub(super) async fn play(lab: &Lab, kubemoor: &Program) -> Result<Running> {
    let clouds = [
        start_cloud("azure").await?,
        start_cloud("aws").await?,
        start_cloud("gce").await?,
    ];
    let [azure, aws, gce] = &clouds;
    let mut cast = Cast::default();

    show::heading("One controller for three clouds initialises Nodes that have no agent");
    let on_azure = cast.join(lab, azure.as_ref()).await?;
    let on_aws = cast.join(lab, aws.as_ref()).await?;
    let on_gce = cast.join(lab, gce.as_ref()).await?;
    lab.create_node(NodeFixture::new(ON_PREM).initialized())
        .await?;
    cast.note(ON_PREM, "on-prem, running");
    let commands = set_up(lab, kubemoor, &clouds).await?;
    println!(
        "$ kubemoor controller --cloud=azure=FILE --cloud=aws=FILE --cloud=gce=FILE --node-deletion-grace={GRACE:?}\n"
    );
    let controller = commands.command(&["controller"]).spawn()?;
    let story = async {
        for (name, _) in &cast.0 {
            lab.wait_initialized(name).await?;
        }
        show::nodes(lab, &cast.0).await?;
        three_nodes_go_silent(
            lab,
            &mut cast,
            (aws.as_ref(), &on_aws),
            (gce.as_ref(), &on_gce),
        )
        .await?;
        an_outage(lab, &mut cast, azure.as_ref(), &on_azure).await
    };
    tokio::select! {
        told = story => told.map_err(|error| error.context(controller.log_tail()))?,
        exit = controller.exited() => return Err(exit),
    }
    controller.terminate().await?;
    Ok(Running {
        _controller: service::play(lab, &commands, azure.as_ref()).await?,
        _clouds: clouds,
    })
}

async fn set_up(lab: &Lab, kubemoor: &Program, clouds: &[Box<dyn Cloud>]) -> Result<Commands> {
    let rights = Rights::azure_controller().allow("", "configmaps", "list create");
    let user = lab.user("controller", rights).await?;
    let SeveralClouds { mut flags, env } = SeveralClouds::set_up(clouds, lab.folder())?;
    flags.extend([
        format!("--node-deletion-grace={GRACE:?}"),
        "--node-monitor-period=1s".into(),
        "--secure-port=0".into(),
        user.flag(),
    ]);
    Ok(Commands {
        program: kubemoor.clone().envs(env),
        flags,
    })
}

async fn three_nodes_go_silent(
    lab: &Lab,
    cast: &mut Cast,
    (first, stopped): (&dyn Cloud, &str),
    (second, deleted): (&dyn Cloud, &str),
) -> Result<()> {
    show::heading("Three Nodes go silent: a stopped VM, a deleted VM and an on-prem machine");
    first.stop_machine(stopped)?;
    cast.note(stopped, &format!("{}, STOPPED", first.provider()));
    second.delete_machine(deleted)?;
    cast.note(deleted, &format!("{}, DELETED", second.provider()));
    cast.note(ON_PREM, "on-prem, OFFLINE");
    for name in [stopped, deleted, ON_PREM] {
        lab.set_ready(name, false).await?;
    }
    lab.wait_node(stopped, "the shutdown taint", |node| {
        has_taint(node, SHUTDOWN_TAINT)
    })
    .await?;
    lab.wait_node_deleted(deleted).await?;
    show::nodes(lab, &cast.0).await?;
    show::event(lab, deleted, "DeletingNode").await
}

async fn an_outage(lab: &Lab, cast: &mut Cast, azure: &dyn Cloud, silent: &str) -> Result<()> {
    show::heading("Azure answers \"subscription not found\" while a running VM's Node is silent");
    azure.set_trouble(Trouble::WrongAccount);
    azure.server().log().reset();
    lab.set_ready(silent, false).await?;
    cast.note(silent, "azure, running but UNREACHABLE");
    let period = GRACE * 4;
    consistently("the silent Nodes to be kept", period, async || {
        lab.nodes().get(silent).await?;
        lab.nodes().get(ON_PREM).await?;
        Ok(())
    })
    .await?;
    let refused = azure
        .server()
        .log()
        .count_where(|call| call.status == Some(404));
    ensure!(refused > 0, "the controller never asked Azure");
    show::nodes(lab, &cast.0).await?;
    println!(
        "In {period:?}, four times the grace period, {refused} reads got a 404, and no Node was deleted.\n"
    );
    azure.heal();
    lab.set_ready(silent, true).await
}
