//! Scale sets as Compute really treats them: throttled, slow, and particular about writes.

use super::*;

const INSTANCE_WRITE: &str = "VirtualMachineScaleSetVMs_CreateOrUpdate";

impl AzureRig {
    /// With the Nodes of one scale set.
    async fn with_set(pool: &Pool, count: usize) -> Self {
        let mut azure = Self::start(&BY_INTERFACE).await;
        let machines = azure.cloud.add_vms(pool, count);
        azure.edit_nodes(|nodes| *nodes = machines.iter().map(node).collect());
        azure
    }

    fn calls_of(&self, operation: &str) -> usize {
        let calls = self.cloud.server().log().calls();
        calls.iter().filter(|it| it.operation == operation).count()
    }

    fn throttle(&self, operation: &str) {
        let reply =
            AzureCloud::compute_throttling("HighCostGetVMScaleSet30Min", Duration::from_secs(1200));
        self.cloud
            .server()
            .inject(Fault::respond(reply).on_operation(operation));
    }

    /// Runs a few rounds, for a plan that never comes to rest.
    async fn rounds(&mut self) {
        for _ in 0..5 {
            self.round().await;
        }
        let (subjects, plan) = (
            Vec::from_iter(self.intent.services.keys().cloned()),
            self.plan().await,
        );
        for subject in subjects {
            self.reports
                .insert(subject.clone(), plan.reports[&subject].clone());
        }
    }

    fn published(&self, name: &str) -> String {
        match &self.report(name).status {
            ServiceStatus::Served(ingress) => ingress[0].to_string(),
            other => unreachable!("{name} is {other:?}"),
        }
    }
}

fn uniform() -> Pool {
    Pool::new("big", Placement::Uniform)
}

#[tokio::test]
async fn throttled_listings_hold_up_only_the_machines_that_they_would_show() {
    for (operation, placement, is_waiting) in [
        ("VirtualMachineScaleSets_List", Placement::Uniform, false),
        ("VirtualMachineScaleSetVMs_List", Placement::Uniform, true),
        ("VirtualMachines_List", Placement::Standalone, true),
    ] {
        let mut azure = AzureRig::with_set(&uniform(), 1).await;
        azure.want("web", "TCP/80");
        azure.settle().await;
        azure.cloud.server().log().reset();
        azure.throttle(operation);
        let machines = azure.cloud.add_vms(&Pool::new("new", placement), 3);
        azure.edit_nodes(|nodes| nodes.extend(machines.iter().map(node)));
        azure.want("web", "TCP/80 range=192.0.2.0/24");
        azure.want("late", "TCP/80");
        azure.rounds().await;
        assert_eq!(azure.admits("web"), [true, false], "{operation}");
        assert!(azure.cloud.admits(STRANGER, &azure.published("late"), 80));
        assert_eq!(azure.calls_of(operation), 1);
        let report = azure.report("web");
        let names_both =
            |text: &str| text.contains("TooManyRequests") && text.contains(&machines[0].node_name);
        assert_eq!(
            Vec::from_iter(report.events.iter().map(|it| names_both(&it.message))),
            Vec::from_iter(is_waiting.then_some(true))
        );
        assert!(report.awaits_cloud);
        assert_eq!(azure.backends("web").len(), if is_waiting { 1 } else { 4 });

        azure.cloud.server().clear_faults();
        advance(1200).await;
        azure.settle().await;
        assert_eq!(azure.backends("late").len(), 4);
    }
}

#[tokio::test]
async fn no_balancer_is_deleted_or_forgotten_while_its_machines_cannot_be_read() {
    let mut azure = AzureRig::with_set(&uniform(), 1).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.throttle("VirtualMachineScaleSets_List");
    azure.delete("web");
    azure.rounds().await;
    assert!(
        matches!(&azure.report("web").status, ServiceStatus::Unknown(why) if why.contains("TooManyRequests"))
    );
    assert_eq!(azure.calls_of("LoadBalancers_Delete"), 0);
    azure.cloud.server().clear_faults();
    azure.restart();
    azure.delete_all().await;
    assert_eq!(azure.cloud.held_for_services(), [""; 0]);
}

#[tokio::test]
async fn the_instances_of_a_set_are_written_in_turn() {
    let mut azure = AzureRig::with_set(&uniform(), 30).await;
    azure.config["putVMSSVMBatchSize"] = 10.into();
    azure.restart();
    azure.want("web", "TCP/80");
    azure.settle().await;
    assert_eq!(
        (azure.backends("web").len(), azure.calls_of(INSTANCE_WRITE)),
        (30, 30)
    );
}

#[tokio::test]
async fn a_set_with_the_tag_is_sent_a_batch_at_once() {
    let tags = vec![("aks-managed-coordination".into(), "true".into())];
    let mut azure = AzureRig::with_set(&Pool { tags, ..uniform() }, 8).await;
    azure.config["putVMSSVMBatchSize"] = 3.into();
    azure.restart();
    azure.want("web", "TCP/80");
    while azure.calls_of("VirtualMachineScaleSets_CreateOrUpdate") == 0 {
        azure.round().await;
    }
    azure
        .cloud
        .server()
        .inject(Fault::new(Effect::Stall).on_operation(INSTANCE_WRITE));
    let steps = azure.plan().await.stages.remove(0);
    assert_eq!(steps.len(), 8);
    let permit = Permit::unlimited();
    let observe = async {
        while azure.calls_of(INSTANCE_WRITE) < 3 {
            azure.plan().await;
        }
        // A whole read gives any further write the time to arrive.
        azure.plan().await;
    };
    tokio::select! {
        _ = futures::future::join_all(steps.iter().map(|it| it.apply(&permit))) => unreachable!("they stall"),
        () = observe => assert_eq!(azure.calls_of(INSTANCE_WRITE), 3),
    }
}

#[tokio::test]
async fn a_stopped_or_departing_instance_is_never_written() {
    for (provisioning, power) in [("Deleting", "running"), ("Succeeded", "deallocated")] {
        let mut azure = AzureRig::with_set(&uniform(), 3).await;
        azure.want("web", "TCP/80");
        azure.settle().await;
        let names = ["big000000", "big000001"];
        names
            .iter()
            .for_each(|name| azure.cloud.set_vm_state(name, provisioning, power).unwrap());
        azure.edit_nodes(|nodes| {
            nodes[1].exclusion = Some(Exclusion::Labelled);
            nodes.remove(0);
        });
        azure.restart();
        azure.want("inner", "TCP/80 internal");
        azure.settle().await;
        azure.assert_all_served();
        assert_eq!(
            (
                azure.calls_of(INSTANCE_WRITE),
                &azure.report("web").events[..]
            ),
            (1, &[][..])
        );
        if power == "running" {
            names
                .iter()
                .for_each(|name| azure.cloud.delete_machine(name).unwrap());
        }
        azure.delete_all().await;
        assert_eq!(
            (
                azure.calls_of(INSTANCE_WRITE),
                azure.cloud.held_for_services()
            ),
            (2, vec![])
        );
        assert!(
            azure
                .cloud
                .power(names[1])
                .ok()
                .is_none_or(|it| it == "deallocated")
        );
    }
}

#[tokio::test]
async fn an_instance_whose_deletion_begins_before_its_write_is_a_conflict() {
    let mut azure = AzureRig::with_set(&uniform(), 2).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.edit_nodes(|nodes| nodes.truncate(1));
    let step = azure.plan().await.stages.remove(0).remove(0);
    azure
        .cloud
        .set_vm_state("big000001", "Deleting", "running")
        .unwrap();
    let error = step.apply(&Permit::unlimited()).await.unwrap_err();
    assert_eq!(
        (error.class, &*error.code),
        (ErrorClass::Conflict, "InvalidParameter")
    );
}

#[tokio::test]
async fn a_balancer_that_a_stopped_instance_keeps_in_use_is_emptied() {
    let mut azure = AzureRig::with_set(&uniform(), 2).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure
        .cloud
        .set_vm_state("big000000", "Succeeded", "stopped")
        .unwrap();
    azure.delete("web");
    azure.settle().await;
    azure.delete_all().await;
    let held = azure.cloud.held_for_services();
    assert!(
        held.len() == 2 && held[0] == BALANCER && held[1].starts_with("machine/big000000"),
        "{held:?}"
    );
    assert_eq!(
        azure.cloud.balancer_resources()[BALANCER]["properties"]["frontendIPConfigurations"],
        json!([])
    );
}

#[tokio::test]
async fn a_set_in_an_edge_zone_is_written_with_all_that_places_it() {
    let tags = vec![("team".into(), "docks".into())];
    let pool = Pool {
        edge_zone: Some("losangeles".into()),
        tags,
        ..uniform()
    };
    let mut azure = AzureRig::with_set(&pool, 1).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.assert_all_served();
    let later = azure.cloud.add_vms(&pool, 1).remove(0);
    assert!(azure.backends("web").contains(&later.node_name));
    let calls = azure.cloud.server().log().calls();
    let write = calls
        .iter()
        .find(|it| it.operation == "VirtualMachineScaleSets_CreateOrUpdate");
    let body: BTreeMap<String, Value> =
        serde_json::from_slice(&write.unwrap().request.body).unwrap();
    assert_eq!(
        Vec::from_iter(body.keys()),
        ["extendedLocation", "location", "properties", "tags"]
    );
}

#[tokio::test]
async fn a_machine_whose_write_failed_late_is_written_again() {
    for placement in [Placement::Uniform, Placement::Standalone] {
        let mut azure = AzureRig::with_set(&Pool::new("big", placement), 2).await;
        azure.want("web", "TCP/80");
        azure.settle().await;
        for (exclusion, members) in [(Some(Exclusion::Labelled), 1), (None, 2)] {
            azure.edit_nodes(|nodes| nodes[0].exclusion = exclusion);
            azure.cloud.fail_next_operation("InternalExecutionError");
            azure.round().await;
            assert_ne!(azure.backends("web").len(), members);
            azure.restart();
            azure.settle().await;
            assert_eq!(
                (azure.backends("web").len(), azure.count(CallKind::Write)),
                (members, 1)
            );
        }
    }
}

#[tokio::test]
async fn a_slow_instance_holds_up_no_other_and_counts_only_once_it_has_joined() {
    let mut azure = AzureRig::with_set(&uniform(), 2).await;
    azure.want("web", "TCP/80");
    while azure.calls_of("VirtualMachineScaleSets_CreateOrUpdate") == 0 {
        azure.round().await;
    }
    azure.cloud.set_compute_time(Duration::from_secs(300));
    let steps = azure.plan().await.stages.remove(0);
    assert!(!steps[0].lane.waits_for(&steps[1].lane));
    let permit = Permit::unlimited();
    let accepted = async {
        while azure.calls_of("ComputeOperations_Get") < 2 || !azure.plan().await.stages.is_empty() {
            azure.plan().await;
        }
    };
    tokio::select! {
        _ = futures::future::join_all(steps.iter().map(|it| it.apply(&permit))) => unreachable!("they are slow"),
        () = accepted => {}
    }
    azure.restart();
    azure.settle().await;
    assert_eq!(
        (azure.ingress("web").len(), azure.count(CallKind::Write)),
        (0, 0)
    );
    advance(300).await;
    azure.settle().await;
    assert_eq!(azure.backends("web").len(), 2);
}

#[tokio::test]
async fn an_instance_that_cannot_join_is_not_read_at_every_pass() {
    let mut azure = AzureRig::with_set(&uniform(), 2).await;
    azure.cloud.stop_machine("big000001").unwrap();
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.restart();
    for _ in 0..40 {
        azure.settle().await;
    }
    assert!(azure.calls_of("VirtualMachineScaleSetVMs_Get") < 20);
    azure.cloud.start_machine("big000001").unwrap();
    assert!(azure.report("web").awaits_cloud);
    advance(20).await;
    azure.settle().await;
    assert_eq!(
        (
            azure.backends("web").len(),
            azure.report("web").awaits_cloud
        ),
        (2, false)
    );
}

#[tokio::test]
async fn a_preempted_write_is_a_conflict() {
    let mut azure = AzureRig::with_set(&uniform(), 2).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.edit_nodes(|nodes| nodes[0].exclusion = Some(Exclusion::Labelled));
    let slow = azure.plan().await.stages.remove(0).remove(0);
    azure.cloud.set_compute_time(Duration::from_secs(300));
    azure.restart();
    let undo = async {
        while azure.calls_of("ComputeOperations_Get") == 0 {
            azure.plan().await;
        }
        azure.cloud.set_compute_time(Duration::ZERO);
        azure.edit_nodes(|nodes| nodes[0].exclusion = None);
        azure.want("inner", "TCP/80 internal");
        azure.settle().await;
    };
    let permit = Permit::unlimited();
    let error = tokio::join!(slow.apply(&permit), undo).0.unwrap_err();
    assert_eq!(
        (error.class, &*error.code),
        (ErrorClass::Conflict, "OperationPreempted")
    );
    assert_eq!(azure.backends("web").len(), 2);
}

#[tokio::test]
async fn an_instance_whose_bucket_others_have_spent_is_read_by_listing() {
    let mut azure = AzureRig::with_set(&uniform(), 1).await;
    let spent = AzureCloud::compute_throttling("GetVMScaleSetVMResource", Duration::from_secs(5));
    azure
        .cloud
        .server()
        .inject(Fault::respond(spent).on_operation("VirtualMachineScaleSetVMs_Get"));
    azure.want("web", "TCP/80");
    azure.settle().await;
    assert_eq!(
        (azure.backends("web").len(), &azure.report("web").events[..]),
        (1, &[][..])
    );
    assert_eq!(azure.calls_of("VirtualMachineScaleSetVMs_Get"), 1);
}
