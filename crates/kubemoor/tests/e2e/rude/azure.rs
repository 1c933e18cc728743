//! What Azure does to a controller.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::api::Patch;
use kubemoor_lab::{ServiceFixture, until};
use kubemoor_sim::{
    AzureCloud, Balancing, Cloud, Fault, Filtering, Machine, Placement, Pool, Response, Restriction,
};
use serde_json::json;

use super::any_cloud;

cases!(AzureCloud:
    any_cloud::a_restarted_machine_loses_its_taints,
    any_cloud::a_service_that_was_never_built_can_be_deleted,
    throttled_compute,
    the_bucket_of_a_silent_vm,
    a_busy_resource,
    a_policy_that_changes_a_tag,
    a_slow_scale_set,
    instances_that_are_not_active,
    thirty_instances_of_one_set,
    a_lock,
    a_subnet_that_may_not_be_joined,
    a_scale_set_in_an_edge_zone,
);

type Stage<'a> = super::Stage<'a, AzureCloud>;

const INSTANCE_WRITE: &str = "VirtualMachineScaleSetVMs_CreateOrUpdate";
const STRANGER: [u8; 4] = [203, 0, 113, 9];
const A_WHILE: Duration = Duration::from_secs(2);

fn internal(name: &str) -> ServiceFixture {
    ServiceFixture::new(name).annotation(
        "service.beta.kubernetes.io/azure-load-balancer-internal",
        "true",
    )
}

impl Stage<'_> {
    /// Starts the Service controller, with so many Nodes in one scale set.
    async fn open(&mut self, count: usize) -> Result<Vec<Machine>> {
        let machines = self.cloud.add_machines(count);
        self.join(&machines).await?;
        self.start("service", &[])?;
        Ok(machines)
    }

    fn calls(&self, operation: &str, path: &str) -> usize {
        let calls = self.cloud.server().log().calls();
        calls
            .iter()
            .filter(|it| it.operation == operation && it.request.path.ends_with(path))
            .count()
    }

    /// An error unless the Service has an address with so many machines behind it.
    async fn reaches(&self, service: &str, count: usize) -> Result<()> {
        let serving = self.cloud.serving(&self.address(service).await?);
        let backends = serving.context("it has no frontend")?.backends.len();
        ensure!(backends == count, "it has {backends} backends");
        Ok(())
    }

    async fn is_quiet(&self, service: &str) -> Result<()> {
        let said = self.warnings("Service", service).await?;
        ensure!(said.is_empty(), "the Warnings are {said:?}");
        Ok(())
    }

    /// Narrows the Service `web`, and adds another, while its one Node is all that can be a backend.
    async fn services_go_on(&self) -> Result<()> {
        let address = self.address("web").await?;
        let narrowed = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
        self.lab.edit_service("web", narrowed).await?;
        self.lab.create_service(ServiceFixture::new("late")).await?;
        let is_shut = async || {
            ensure!(
                !self.cloud.admits(STRANGER.into(), &address, 80),
                "it is open"
            );
            Ok(())
        };
        tokio::join!(
            self.soon("sources are shut out", is_shut),
            self.soon("a new Service is served", async || self
                .reaches("late", 1)
                .await),
        );
        Ok(())
    }
}

async fn throttled_compute(stage: &mut Stage<'_>) -> Result<()> {
    stage.open(1).await?;
    stage.serve(ServiceFixture::new("web")).await?;
    let reply =
        AzureCloud::compute_throttling("HighCostGetVMScaleSet30Min", Duration::from_secs(1200));
    for operation in [
        "VirtualMachineScaleSets_List",
        "VirtualMachineScaleSetVMs_List",
    ] {
        stage
            .cloud
            .server()
            .inject(Fault::respond(reply.clone()).on_operation(operation));
    }
    stage
        .join(
            &stage
                .cloud
                .add_vms(&Pool::new("more", Placement::Uniform), 3),
        )
        .await?;
    let is_told = async || stage.warns("Service", "web", "TooManyRequests").await;
    let (went_on, ()) = tokio::join!(
        stage.services_go_on(),
        stage.soon("what waits has Azure's code", is_told)
    );
    went_on
}

async fn the_bucket_of_a_silent_vm(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage.cloud.add_machines(2);
    stage.join(&machines).await?;
    stage.lab.set_ready(&machines[0].node_name, false).await?;
    stage.start("cloud-node-lifecycle", &["--node-monitor-period=500ms"])?;
    let reads = || stage.calls("VirtualMachineScaleSetVMs_Get", "/0");
    until("a read of the VM", || {
        reads() + stage.calls("VirtualMachineScaleSetVMs_List", "") > 0
    })
    .await?;
    // At the default period, the bucket gains one read for each pass.
    let leaves_half = async || {
        ensure!(reads() <= 5, "it was read {} times", reads());
        Ok(())
    };
    stage
        .throughout(
            "ten passes read the VM at most five times",
            Duration::from_secs(5),
            leaves_half,
        )
        .await;
    Ok(())
}

async fn a_busy_resource(stage: &mut Stage<'_>) -> Result<()> {
    stage.open(1).await?;
    let busy = Response::json(
        429,
        &json!({"error": {"code": "RetryableError", "message": "A retryable error occurred."}}),
    );
    let fault = Fault::respond(busy).on_operation("NetworkSecurityGroups_CreateOrUpdate");
    stage.cloud.server().inject(fault.times(1));
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    stage
        .soon("the write is tried again", async || {
            stage.reaches("web", 1).await
        })
        .await;
    stage
        .throughout("that is no Warning", Duration::ZERO, async || {
            stage.is_quiet("web").await
        })
        .await;
    Ok(())
}

async fn a_policy_that_changes_a_tag(stage: &mut Stage<'_>) -> Result<()> {
    let mut config = stage.cloud.config();
    config["tags"] = "env=dev".into();
    fs::write(&stage.setup.config, config.to_string())?;
    stage.cloud.restrict(Restriction::Tagged("env", "prod"));
    stage.open(1).await?;
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    stage
        .soon("the Service is served", async || {
            stage.reaches("web", 1).await
        })
        .await;
    stage.services_go_on().await?;
    stage.cloud.server().log().reset();
    let is_calm = async || {
        let writes = stage
            .cloud
            .server()
            .log()
            .count(kubemoor_sim::CallKind::Write);
        // Each of two IPs, the balancer and the security group may be tried twice more.
        ensure!(writes <= 8, "{writes} more writes were sent");
        Ok(())
    };
    stage
        .throughout(
            "the tag is not fought over",
            Duration::from_secs(5),
            is_calm,
        )
        .await;
    Ok(())
}

async fn a_slow_scale_set(stage: &mut Stage<'_>) -> Result<()> {
    stage.open(1).await?;
    stage.serve(ServiceFixture::new("web")).await?;
    stage.cloud.set_compute_time(Duration::from_secs(300));
    stage
        .join(
            &stage
                .cloud
                .add_vms(&Pool::new("slow", Placement::Uniform), 1),
        )
        .await?;
    until("a write of the set", || {
        stage.calls("VirtualMachineScaleSets_CreateOrUpdate", "/slow") > 0
    })
    .await?;
    stage.services_go_on().await
}

async fn instances_that_are_not_active(stage: &mut Stage<'_>) -> Result<()> {
    let machines = stage.open(3).await?;
    stage.serve(ServiceFixture::new("web")).await?;
    stage
        .cloud
        .set_vm_state(&machines[1].node_name, "Deleting", "running")?;
    stage.cloud.stop_machine(&machines[2].node_name)?;
    stage.start("service", &[])?;
    stage.cloud.server().log().reset();
    let excluded = Patch::Merge(
        json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": "true"}}}),
    );
    stage
        .lab
        .nodes()
        .patch(&machines[2].node_name, &Default::default(), &excluded)
        .await?;
    stage.lab.create_service(internal("inner")).await?;
    stage
        .soon("the active one joins a new pool", async || {
            stage.reaches("inner", 1).await
        })
        .await;
    stage
        .lab
        .nodes()
        .delete(&machines[1].node_name, &Default::default())
        .await?;
    let is_left_alone = async || {
        let writes = ["/1", "/2"].map(|instance| stage.calls(INSTANCE_WRITE, instance));
        ensure!(writes == [0, 0], "they were written {writes:?} times");
        stage.is_quiet("web").await
    };
    stage
        .throughout(
            "the others are not written, and nobody is warned",
            A_WHILE,
            is_left_alone,
        )
        .await;
    Ok(())
}

async fn thirty_instances_of_one_set(stage: &mut Stage<'_>) -> Result<()> {
    stage.open(30).await?;
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    let have_joined = async || {
        stage.reaches("web", 30).await?;
        let writes = stage.calls(INSTANCE_WRITE, "");
        ensure!(writes == 30, "that took {writes} writes");
        Ok(())
    };
    stage.soon("each joins with one write", have_joined).await;
    Ok(())
}

async fn a_lock(stage: &mut Stage<'_>) -> Result<()> {
    stage
        .cloud
        .restrict(Restriction::ReadOnly("loadBalancers/kubernetes-internal"));
    stage.open(1).await?;
    stage.lab.create_service(internal("inner")).await?;
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    stage
        .soon("a Warning has Azure's code", async || {
            stage.warns("Service", "inner", "ScopeLocked").await
        })
        .await;
    stage
        .soon("the other balancer's Service is served", async || {
            stage.reaches("web", 1).await
        })
        .await;
    Ok(())
}

async fn a_subnet_that_may_not_be_joined(stage: &mut Stage<'_>) -> Result<()> {
    stage
        .cloud
        .restrict(Restriction::CanNotJoin("subnets/front"));
    let odd = internal("odd").annotation(
        "service.beta.kubernetes.io/azure-load-balancer-internal-subnet",
        "front",
    );
    stage.lab.create_service(odd).await?;
    stage.lab.create_service(internal("sound")).await?;
    stage.open(1).await?;
    let is_told = async || {
        stage
            .warns("Service", "odd", "LinkedAuthorizationFailed")
            .await
    };
    stage.soon("a Warning has Azure's code", is_told).await;
    let is_served = async || {
        stage.reaches("sound", 1).await?;
        stage.is_quiet("sound").await
    };
    stage
        .soon("its neighbour is served, with no Warning", is_served)
        .await;
    Ok(())
}

async fn a_scale_set_in_an_edge_zone(stage: &mut Stage<'_>) -> Result<()> {
    let pool = Pool {
        edge_zone: Some("losangeles".into()),
        ..Pool::new("edge", Placement::Uniform)
    };
    stage.join(&stage.cloud.add_vms(&pool, 1)).await?;
    stage.start("service", &[])?;
    stage.lab.create_service(ServiceFixture::new("web")).await?;
    let has_joined = async || {
        ensure!(
            stage.cloud.balancer_resources().contains_key("model/edge"),
            "its model is in no pool"
        );
        stage.reaches("web", 1).await
    };
    stage
        .soon("the set and its instance join", has_joined)
        .await;
    Ok(())
}
