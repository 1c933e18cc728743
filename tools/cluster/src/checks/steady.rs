//! What operators do to a cluster in use. A steady client must see no failed connection.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kubemoor_lab::{Tools, within};
use kubemoor_sim::CallKind;

use super::Check;
use crate::client::{Dial, TIMEOUT, steadily};
use crate::cluster::{Cluster, PATIENCE};
use crate::controllers::{self, Visitor};
use crate::machine::Machine;
use crate::{manual, migration, say, web};

pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "upgrade",
        about: "An upgrade from the packages in --previous drops no connection.",
        is_alone: true,
        prepare: |plan| plan.previous.is_some(),
        run: |cluster| Box::pin(upgrade(cluster)),
    },
    Check {
        name: "takeover",
        about: "Nor does taking over from upstream, in KUBEMOOR_PEERS, or handing back.",
        is_alone: true,
        prepare: |plan| !plan.upstream && Tools::upstream(&plan.cloud).is_ok(),
        run: |cluster| Box::pin(takeover(cluster)),
    },
    Check {
        name: "migrate",
        about: "Nor does switching upstream's image as `kubemoor migrate` says, or switching it back.",
        is_alone: true,
        prepare: |plan| !plan.upstream && Tools::upstream(&plan.cloud).is_ok(),
        run: |cluster| Box::pin(migrate(cluster)),
    },
    Check {
        name: "leader",
        about: "Nor does killing the leader.",
        is_alone: true,
        prepare: |plan| !plan.upstream,
        run: |cluster| Box::pin(leader(cluster)),
    },
    Check {
        name: "roll",
        about: "Nor does draining every Node, replacing the workers and restarting the control plane.",
        is_alone: true,
        prepare: |plan| plan.nodes >= 3,
        run: |cluster| Box::pin(roll(cluster)),
    },
];

/// A controller that has begun has looked at everything well within this.
const SETTLING: Duration = Duration::from_secs(15);

/// Three Services in front of two pods: with each traffic policy, and an internal one.
pub(super) struct Shop<'a> {
    cluster: &'a Cluster,
    names: [String; 3],
    addresses: Vec<String>,
    pub(super) dials: Vec<Dial<'a>>,
}

impl<'a> Shop<'a> {
    /// Has whichever controller leads build the load balancers, and waits until they answer.
    pub(super) async fn open(cluster: &'a Cluster, name: &str) -> Result<Self> {
        web::deploy(cluster, "shop", 2).await?;
        let names = ["cluster", "local", "internal"].map(|kind| format!("{name}-{kind}"));
        let [public, local, internal] = (names.each_ref())
            .map(|name| web::across_zones(cluster, web::service(name, "shop", &[("TCP", 80)])));
        let services = [
            public,
            web::at_layer_4(cluster, local.local_traffic()),
            web::internal(cluster, internal),
        ];
        let addresses = try_join_all(services.map(|it| web::expose(cluster, it)))
            .await?
            .concat();
        let dial = |index: usize| Dial::new(cluster, &addresses[index]);
        let dials = vec![dial(0), dial(1), dial(2).at(cluster.fabric.neighbour())?];
        try_join_all(dials.iter().map(Dial::open)).await?;
        Ok(Self {
            cluster,
            names,
            addresses,
            dials,
        })
    }

    /// Waits until the load balancers send new connections to `node`, or until none does.
    async fn wait_member(&self, node: &str, is_member: bool) -> Result<()> {
        // With the policy Local, a Node without a pod gets none.
        let addresses = self.addresses.iter().step_by(1 + usize::from(is_member));
        within(
            PATIENCE,
            &format!("the load balancers to follow {node}"),
            async || {
                for address in addresses.clone() {
                    let healthy = self.cluster.fabric.healthy(address, 80);
                    ensure!(
                        healthy.contains(node) == is_member,
                        "{address} has {healthy:?}"
                    );
                }
                Ok(())
            },
        )
        .await
    }

    pub(super) async fn close(self) -> Result<()> {
        let admin = self.cluster.admin()?;
        try_join_all(self.names.iter().map(async |name| {
            admin.delete_service(name).await?;
            admin.wait_service_deleted(name).await
        }))
        .await
        .map(drop)
    }
}

async fn upgrade(cluster: &Cluster) -> Result<()> {
    let shop = Shop::open(cluster, "upgrade").await?;
    steadily(&shop.dials, async {
        let former = controllers::leader(cluster).await?;
        without_writes(cluster, async {
            manual::upgrade(cluster).await?;
            controllers::wait_new_leader(cluster, &former).await
        })
        .await?;
        prove_leader(cluster).await
    })
    .await?;
    shop.close().await
}

/// Ours waits beside upstream, and takes over the load balancers that upstream built.
async fn takeover(cluster: &Cluster) -> Result<()> {
    controllers::stop_ours(cluster).await?;
    controllers::start(cluster, Visitor::Upstream).await?;
    let shop = Shop::open(cluster, "takeover").await?;
    steadily(&shop.dials, async {
        say("Taking over");
        let upstream = controllers::leader(cluster).await?;
        controllers::start_ours(cluster).await?;
        without_writes(cluster, async {
            controllers::stop(cluster, Visitor::Upstream).await?;
            controllers::wait_new_leader(cluster, &upstream).await
        })
        .await?;
        prove_leader(cluster).await?;
        say("Handing back");
        controllers::start(cluster, Visitor::Upstream).await?;
        controllers::stop_ours(cluster).await?;
        prove_leader(cluster).await
    })
    .await?;
    controllers::stop(cluster, Visitor::Upstream).await?;
    controllers::start_ours(cluster).await?;
    shop.close().await
}

/// The steps of docs/migrating.md, on load balancers that upstream built.
async fn migrate(cluster: &Cluster) -> Result<()> {
    controllers::stop_ours(cluster).await?;
    controllers::start(cluster, Visitor::Upstream).await?;
    let shop = Shop::open(cluster, "migrate").await?;
    steadily(&shop.dials, async {
        let verdict = within(PATIENCE, "a go", async || migration::ask(cluster).await).await?;
        say(verdict);
        let upstream = controllers::leader(cluster).await?;
        without_writes(cluster, async {
            migration::follow(cluster, "Switch the image").await?;
            controllers::wait_new_leader(cluster, &upstream).await
        })
        .await?;
        say(migration::inspect(cluster).await?);
        prove_leader(cluster).await?;
        let ours = controllers::leader(cluster).await?;
        migration::follow(cluster, "Switch the image back").await?;
        controllers::wait_new_leader(cluster, &ours).await?;
        prove_leader(cluster).await
    })
    .await?;
    controllers::stop(cluster, Visitor::Upstream).await?;
    controllers::start_ours(cluster).await?;
    shop.close().await
}

async fn leader(cluster: &Cluster) -> Result<()> {
    let shop = Shop::open(cluster, "leader").await?;
    let first = &cluster.control_plane;
    let process = first.run("pidof -s cloud-controller-manager").await?;
    controllers::start(cluster, Visitor::Standby).await?;
    steadily(&shop.dials, async {
        let former = controllers::leader(cluster).await?;
        without_writes(cluster, async {
            first.run(&format!("kill -s KILL {process}")).await?;
            controllers::wait_new_leader(cluster, &former).await
        })
        .await?;
        prove_leader(cluster).await
    })
    .await?;
    controllers::stop(cluster, Visitor::Standby).await?;
    shop.close().await
}

async fn roll(cluster: &Cluster) -> Result<()> {
    let shop = Shop::open(cluster, "roll").await?;
    let drain = async |machine: &Machine| {
        say(format!("Draining {}", machine.name));
        let drain = format!("drain {} --ignore-daemonsets --timeout=6m", machine.name);
        cluster.kubectl(&drain).await
    };
    steadily(&shop.dials, async {
        let (old, first) = (cluster.workers(), &cluster.control_plane);
        for worker in &old {
            let name = cluster.cloud.add_machines(1).remove(0).node_name;
            manual::join(cluster, &name).await?;
            shop.wait_member(&name, true).await?;
            drain(worker).await?;
            let exclude = "node.kubernetes.io/exclude-from-external-load-balancers=";
            cluster
                .kubectl(&format!("label node {} {exclude}", worker.name))
                .await?;
            shop.wait_member(&worker.name, false).await?;
            // The connections that it has must end first.
            tokio::time::sleep(TIMEOUT).await;
            cluster.delete_worker(worker).await?;
        }
        drain(first).await?;
        first.power_off().await?;
        first.boot().await?;
        let uncordon = format!("uncordon {}", first.name);
        within(PATIENCE, "the API server", async || {
            cluster.kubectl(&uncordon).await
        })
        .await?;
        manual::wait_ready(cluster, first).await?;
        for worker in &old {
            cluster.admin()?.wait_node_deleted(&worker.name).await?;
        }
        let routes = cluster.machines().len() * cluster.plan.pod_ranges().len();
        within(PATIENCE, "the old Nodes' routes to go", async || {
            ensure!(
                cluster.cloud.routes().len() == routes,
                "{:?}",
                cluster.cloud.routes()
            );
            Ok(())
        })
        .await
    })
    .await?;
    shop.close().await
}

/// Fails if the cloud is written to during a change of leader, or soon after.
async fn without_writes<T>(
    cluster: &Cluster,
    change: impl Future<Output = Result<T>>,
) -> Result<()> {
    let log = cluster.cloud.server().log();
    // The last writes for a Service may follow its address.
    tokio::time::sleep(SETTLING).await;
    log.reset();
    change.await?;
    tokio::time::sleep(SETTLING).await;
    ensure!(
        log.count(CallKind::Read) > 0,
        "the new leader has not read the cloud"
    );
    ensure!(
        log.count(CallKind::Write) == 0,
        "the cloud was written to: {:?}",
        log.summary()
    );
    Ok(())
}

/// Has the leader build a load balancer and remove it, which on Azure rewrites the shop's too.
async fn prove_leader(cluster: &Cluster) -> Result<()> {
    let address = web::expose(cluster, web::service("proof", "shop", &[("TCP", 80)])).await?;
    Dial::new(cluster, &address[0]).open().await?;
    cluster.admin()?.delete_service("proof").await?;
    cluster.admin()?.wait_service_deleted("proof").await
}
