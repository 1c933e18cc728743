//! What GCE does to a controller.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{ServiceFixture, until};
use kubemoor_sim::{Balancing, Cloud, Fault, Filtering, Machine, Response, gce::Gce};
use serde_json::json;

use super::any_cloud;
use crate::services::node_of;

cases!(Gce:
    any_cloud::a_restarted_machine_loses_its_taints,
    any_cloud::a_service_that_was_never_built_can_be_deleted,
    a_node_in_another_subnet,
    a_node_in_anothers_balanced_group,
    a_group_with_the_configured_prefix,
    a_node_that_the_role_may_not_use,
    a_custom_network_with_no_configured_subnet,
    an_internal_ip_that_is_not_reserved_for_sharing,
    forwarding_rules_over_quota,
    an_organisation_policy,
    a_slow_rule_and_a_throttled_kind_of_call,
    resources_that_stay_in_use,
    a_release_that_fails,
    routes_that_hang,
);

type Stage<'a> = super::Stage<'a, Gce>;

const REGION: &str = "projects/moor-gce/regions/europe-west1";

fn internal(name: &str) -> ServiceFixture {
    ServiceFixture::new(name).annotation("networking.gke.io/load-balancer-type", "Internal")
}

impl Stage<'_> {
    /// Starts the Service controller with `config` added to its own, and four Nodes. The first and
    /// the last share a zone.
    async fn open(&mut self, config: &str) -> Result<Vec<Machine>> {
        let machines = self.cloud.add_machines(4);
        self.join(&machines).await?;
        fs::write(&self.setup.config, self.cloud.config() + config)?;
        self.start("service", &[])?;
        Ok(machines)
    }

    /// An error unless the Service has an address with just these machines behind it.
    async fn reaches(&self, service: &str, machines: &[Machine]) -> Result<()> {
        let serving = self.cloud.serving(&self.address(service).await?);
        let backends = serving.context("it has no rule")?.backends;
        let wanted = BTreeSet::from_iter(machines.iter().map(|it| it.node_name.clone()));
        ensure!(backends == wanted, "its backends are {backends:?}");
        Ok(())
    }

    /// Creates a Service whose first Node can't join, for a cause that has `code`.
    async fn serves_around(
        &self,
        service: ServiceFixture,
        all: &[Machine],
        code: &str,
    ) -> Result<()> {
        let name = self.lab.create_service(service).await?.metadata.name;
        let name = name.context("no name")?;
        let is_served = async || {
            self.reaches(&name, &all[1..]).await?;
            self.warns("Service", &name, &all[0].node_name).await?;
            self.warns("Service", &name, code).await
        };
        let point = format!(
            "the other Nodes join the {name} Service, and a Warning names the Node and the cause"
        );
        self.soon(&point, is_served).await;
        Ok(())
    }

    fn count(&self, collection: &str) -> usize {
        let paths = self.cloud.balancer_resources().into_keys();
        paths.filter(|path| path.contains(collection)).count()
    }

    async fn holds_no_address(&self) -> Result<()> {
        let held = self.count("/addresses/");
        ensure!(held == 0, "{held} are held");
        Ok(())
    }

    async fn is_quiet(&self, service: &str) -> Result<()> {
        let warnings = self.warnings("Service", service).await?;
        ensure!(warnings.is_empty(), "{warnings:?}");
        Ok(())
    }

    async fn move_to_port_81(&self, service: &str) -> Result<()> {
        let ports = json!({"spec": {"ports": [{"port": 81, "protocol": "TCP"}]}});
        self.lab.edit_service(service, ports).await.map(drop)
    }
}

async fn a_node_in_another_subnet(stage: &mut Stage<'_>) -> Result<()> {
    let odd = stage
        .cloud
        .add_instance("moor-gce-node-0", "europe-west1-b");
    stage
        .cloud
        .edit_instance(&odd.node_name, |it| it.subnet = "balancers")?;
    let mut machines = vec![odd];
    stage.join(&machines).await?;
    machines.extend(stage.open("").await?);
    stage
        .serves_around(internal("internal"), &machines, "wrongSubnetwork")
        .await
}

async fn a_node_in_anothers_balanced_group(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage.open("").await?;
    stage
        .cloud
        .balance_elsewhere(&machines[0].node_name, "shop-master")?;
    let code = "instanceInMultipleLoadBalancedIgs";
    stage
        .serves_around(internal("internal"), &machines, code)
        .await
}

async fn a_group_with_the_configured_prefix(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage
        .open("external-instance-groups-prefix = shop\n")
        .await?;
    stage
        .cloud
        .balance_elsewhere(&machines[0].node_name, "shop-master")?;
    stage.lab.create_service(internal("web")).await?;
    stage
        .soon("every Node joins", async || {
            stage.reaches("web", &machines).await
        })
        .await;
    Ok(())
}

async fn a_node_that_the_role_may_not_use(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage.open("").await?;
    stage.cloud.deny_use_of(&machines[0].node_name);
    for service in [ServiceFixture::new("external"), internal("internal")] {
        stage
            .serves_around(service, &machines, "compute.instances.use")
            .await?;
    }
    Ok(())
}

async fn a_custom_network_with_no_configured_subnet(stage: &mut Stage<'_>) -> Result<()> {
    stage.open("subnetwork-name = \"\"\n").await?;
    stage.lab.create_service(internal("web")).await?;
    let is_served = async || {
        ensure!(stage.address("web").await?.starts_with("10.132."));
        Ok(())
    };
    stage
        .soon("the address is in the Nodes' subnet", is_served)
        .await;
    Ok(())
}

async fn an_internal_ip_that_is_not_reserved_for_sharing(stage: &mut Stage<'_>) -> Result<()> {
    const IP: &str = "10.132.7.7";
    stage.open("").await?;
    let reserve = |purpose: &str| {
        let subnet = format!("https://www.googleapis.com/compute/v1/{REGION}/subnetworks/nodes");
        let address = json!({
            "name": "vip", "address": IP, "addressType": "INTERNAL", "subnetwork": subnet,
            "purpose": purpose,
        });
        stage
            .cloud
            .set_resource(&format!("{REGION}/addresses/vip"), Some(address));
    };
    let on = |name, port| internal(name).port("TCP", port).spec("loadBalancerIP", IP);
    reserve("GCE_ENDPOINT");
    stage.serve(on("first", 80)).await?;
    stage.lab.create_service(on("second", 82)).await?;
    stage
        .lab
        .wait_event("Service", "second", "SyncLoadBalancerFailed")
        .await?;
    let is_told = async || {
        stage
            .warns("Service", "second", "SHARED_LOADBALANCER_VIP")
            .await
    };
    stage
        .throughout(
            "the Warning names the purpose that it needs",
            Duration::ZERO,
            is_told,
        )
        .await;

    reserve("SHARED_LOADBALANCER_VIP");
    stage.move_to_port_81("second").await?;
    let is_shared = async || stage.address("second").await.map(drop);
    stage
        .soon("with that purpose the IP is shared", is_shared)
        .await;
    Ok(())
}

async fn forwarding_rules_over_quota(stage: &mut Stage<'_>) -> Result<()> {
    stage.open("").await?;
    stage.cloud.set_resource_quota("STATIC_ADDRESSES", 8);
    stage.cloud.set_resource_quota("FORWARDING_RULES", 1);
    let ip = stage.serve(ServiceFixture::new("healthy")).await?;
    let names = Vec::from_iter((0..8).map(|number| format!("new-{number}")));
    for name in &names {
        stage.lab.create_service(ServiceFixture::new(name)).await?;
    }
    let all_are_told = async || {
        for name in &names {
            stage.warns("Service", name, "FORWARDING_RULES").await?;
        }
        Ok(())
    };
    stage
        .soon("each new Service is told of the quota", all_are_told)
        .await;
    stage
        .soon("they hold no address", async || {
            stage.holds_no_address().await
        })
        .await;

    stage.move_to_port_81("healthy").await?;
    let has_moved = async || {
        let ports = stage.cloud.serving(&ip).context("it has no rule")?.ports;
        ensure!(ports == [81].into(), "its ports are {ports:?}");
        Ok(())
    };
    stage
        .soon("the healthy Service changes its port", has_moved)
        .await;
    Ok(())
}

async fn an_organisation_policy(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage.open("").await?;
    stage.cloud.forbid_external_balancers(true);
    stage
        .lab
        .create_service(ServiceFixture::new("public"))
        .await?;
    stage.lab.create_service(internal("private")).await?;
    let is_told = async || {
        stage
            .warns("Service", "public", "restrictLoadBalancerCreation")
            .await
    };
    stage
        .soon("the Warning names the constraint", is_told)
        .await;
    let is_served = async || stage.reaches("private", &machines).await;
    stage.soon("an internal Service is served", is_served).await;
    stage
        .soon("no address is held", async || {
            stage.holds_no_address().await
        })
        .await;
    Ok(())
}

async fn a_slow_rule_and_a_throttled_kind_of_call(stage: &mut Stage<'_>) -> Result<()> {
    let mut machines = stage.open("").await?;
    let ip = stage.serve(ServiceFixture::new("web")).await?;
    let (cloud, server) = (&stage.cloud, stage.cloud.server());
    let errors = [json!({"domain": "usageLimits", "reason": "rateLimitExceeded"})];
    let error = json!({"error": {"code": 403, "message": "Rate Limit Exceeded", "errors": errors}});
    let throttle = Fault::respond(Response::json(403, &error));
    server.inject(throttle.on_operation("healthChecks.insert"));
    stage.lab.create_service(internal("throttled")).await?;
    until("a throttled call", || {
        server.log().count_of("healthChecks.insert") > 0
    })
    .await?;
    machines.extend(cloud.add_machines(1));
    stage.join(&machines[4..]).await?;
    let has_joined = async || stage.reaches("web", &machines).await;
    stage
        .soon(
            "a Node joins while another kind of call is throttled",
            has_joined,
        )
        .await;

    cloud.set_operation_time_of("forwardingRules.delete", Duration::from_secs(3600));
    stage.move_to_port_81("web").await?;
    until("the slow write", || {
        server.log().count_of("forwardingRules.delete") > 0
    })
    .await?;
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
    stage.lab.edit_service("web", ranges).await?;
    let is_narrowed = async || {
        let mut firewalls = cloud.balancer_resources().into_values();
        let firewall = firewalls.find(|it| {
            it["destinationRanges"] == json!([ip]) && it["name"].to_string().contains("k8s-fw-")
        });
        let sources = &firewall.context("it has no firewall")?["sourceRanges"];
        ensure!(*sources == json!(["192.0.2.0/24"]), "it admits {sources}");
        Ok(())
    };
    stage
        .soon("sources are shut out while its rule is slow", is_narrowed)
        .await;
    Ok(())
}

async fn resources_that_stay_in_use(stage: &mut Stage<'_>) -> Result<()> {
    stage.open("").await?;
    let before = stage.cloud.balancer_resources().len();
    stage.serve(ServiceFixture::new("web")).await?;
    stage.cloud.set_release_lag(Duration::from_millis(500));
    stage.lab.delete_service("web").await?;
    stage.lab.wait_service_deleted("web").await?;
    let is_clean = async || {
        let left = stage.cloud.balancer_resources().len() - before;
        ensure!(left == 0, "{left} are left");
        Ok(())
    };
    stage
        .throughout("nothing is left", Duration::ZERO, is_clean)
        .await;
    stage
        .throughout("the wait is no Warning", Duration::ZERO, async || {
            stage.is_quiet("web").await
        })
        .await;
    Ok(())
}

async fn a_release_that_fails(stage: &mut Stage<'_>) -> Result<()> {
    stage.open("").await?;
    (stage.cloud).fail_operations("addresses.delete", 400, "INVALID_USAGE", "It is locked.");
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    let is_served = async || {
        let ip = stage.address("web").await?;
        ensure!(stage.cloud.admits([192, 0, 2, 1].into(), &ip, 80));
        Ok(())
    };
    stage.soon("the Service gets its address", is_served).await;
    stage.cloud.mend_operations();
    stage
        .soon("the reservation goes later", async || {
            stage.holds_no_address().await
        })
        .await;
    Ok(())
}

async fn routes_that_hang(stage: &mut Stage<'_>) -> Result<()> {
    const HOUR: Duration = Duration::from_secs(3600);
    let machines = stage.cloud.add_machines(3);
    stage
        .cloud
        .add_machine_route("10.244.9.0/24", &machines[2].node_name)?;
    stage.cloud.delete_machine(&machines[2].node_name)?;
    for method in ["routes.insert", "routes.delete"] {
        stage.cloud.set_operation_time_of(method, HOUR);
    }
    let node = |n: usize| node_of(&machines[n]).pod_cidr(&format!("10.244.{n}.0/24"));
    stage.lab.create_node(node(0)).await?;
    let flags = ["--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16"];
    stage.start("route", &flags)?;
    let (cloud, log) = (&stage.cloud, stage.cloud.server().log());
    until("a deletion", || log.count_of("routes.delete") > 0).await?;
    let is_sent = async || {
        ensure!(log.count_of("routes.insert") > 0, "none was sent");
        Ok(())
    };
    stage
        .soon("a route is sent while another's deletion hangs", is_sent)
        .await;

    cloud.set_operation_time_of("routes.insert", Duration::ZERO);
    stage.lab.create_node(node(1)).await?;
    let is_routed = async || {
        ensure!(
            cloud
                .routes()
                .iter()
                .any(|it| it.destination == "10.244.1.0/24"),
            "it has none"
        );
        Ok(())
    };
    stage
        .soon("a later Node gets its route while both hang", is_routed)
        .await;
    Ok(())
}
