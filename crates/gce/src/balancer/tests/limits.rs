//! A project that is full, strict, slow or behind.

use std::time::Duration;

use kubemoor_model::{CheckedStep, CloudError, Part, Permit, Scope, Subject};
use kubemoor_sim::{Fault, Filtering};
use serde_json::json;

use super::{faults::refusal, sources::firewall_of, *};

impl Project {
    fn count(&self, collection: &str) -> usize {
        let paths = self.resources().into_keys();
        paths.filter(|path| path.contains(collection)).count()
    }

    /// Tries five times, as the controller would, and returns the last failure.
    async fn persist(&mut self) -> Option<CloudError> {
        for _ in 0..4 {
            drop(self.settle().await);
        }
        self.settle().await.err()
    }

    /// The steps of all stages, while `held` back off.
    async fn steps(&self, service: &Service, held: &BTreeSet<Subject>) -> Vec<CheckedStep> {
        let (reconciler, scope) = (
            self.balancers.reconciler.clone(),
            Scope::Service(service.subject()),
        );
        let read = reconciler.read(&scope, &self.intent).await.unwrap();
        Vec::from_iter(read.plan(&self.intent, held).stages.into_iter().flatten())
    }

    fn status(&self, service: &Service) -> &ServiceStatus {
        &self.reports[&service.subject()].status
    }
}

#[tokio::test]
async fn services_over_the_quota_of_rules_hold_no_address() {
    for make in [service, internal] {
        let mut project = Project::new().await;
        let ip = project.serve(&make(0)).await;
        project.gce.set_resource_quota("FORWARDING_RULES", 1);
        project.gce.set_resource_quota("STATIC_ADDRESSES", 8);
        project.gce.set_resource_quota("INTERNAL_ADDRESSES", 8);
        (1..=8).for_each(|number| project.put(make(number)));
        let error = project.persist().await.unwrap();
        assert!(error.message.contains("FORWARDING_RULES"), "{error}");
        assert_eq!(
            [project.count("/addresses/"), project.count("/k8s-fw-")],
            [0, 1]
        );

        // Only the write that fails is tried again.
        project.writes();
        assert!(project.settle().await.is_err());
        assert_eq!(count_of(&project.gce, "forwardingRules.insert"), 8);
        assert_eq!(project.writes(), 8);

        project.put(with_ports(make(0), Protocol::Tcp, &[81]));
        assert!(project.settle().await.is_err());
        assert_eq!(project.gce.serving(&ip).unwrap().ports, [81].into());

        project.gce.lift_limits();
        project.settle().await.unwrap();
        (1..=8)
            .for_each(|number| assert!(project.gce.serving(&project.ip(&make(number))).is_some()));
        assert_eq!(
            [project.count("/addresses/"), project.count("/k8s-fw-")],
            [0, 9]
        );
    }
}

#[tokio::test]
async fn a_service_that_waits_for_quota_does_not_take_the_place_of_a_rule_that_is_made_again() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    project.gce.set_resource_quota("FORWARDING_RULES", 1);
    project.put(service(2));
    project.persist().await.unwrap();
    let sticky = Service {
        client_ip_affinity: true,
        ..service(1)
    };
    project.put(sticky);
    // The first step reserves the IP. The next leaves the rule's place empty while it makes the pool.
    project.run(1).await;
    (project.gce).set_operation_time_of("targetPools.insert", Duration::from_millis(300));
    let (reconciler, permit) = (&project.balancers.reconciler, Permit::unlimited());
    let send = async |service: Service| {
        let scope = Scope::Service(service.subject());
        let read = reconciler.clone().read(&scope, &project.intent).await;
        let plan = read.unwrap().plan(&project.intent, &BTreeSet::new());
        plan.stages[0][0].apply(&permit).await
    };
    let latecomer = async {
        while project.count("/forwardingRules/") > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        send(service(2)).await
    };
    let (remade, late) = tokio::join!(send(service(1)), latecomer);
    assert!(remade.is_ok() && late.is_err(), "{remade:?} {late:?}");
    assert!(project.gce.serving(&ip).is_some());
}

#[tokio::test]
async fn with_no_static_address_left_a_new_service_is_served_and_an_old_one_keeps_its_rule() {
    let mut project = Project::new().await;
    project.gce.set_resource_quota("STATIC_ADDRESSES", 0);
    let ip = project.serve(&local(service(1), 31000)).await;

    project.put(local(
        with_ports(service(1), Protocol::Tcp, &[80, 81]),
        31000,
    ));
    let error = project.persist().await.unwrap();
    assert!(error.message.contains("STATIC_ADDRESSES"), "{error}");
    assert_eq!(project.gce.serving(&ip).unwrap().ports, [80].into());
}

#[tokio::test]
async fn a_published_address_is_held_however_long_its_rule_fails() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    project.gce.forbid_external_balancers(true);
    let edited = with_ports(service(1), Protocol::Tcp, &[81]);
    project.put(edited.clone());
    project.persist().await.unwrap();
    project.put(with_ports(service(1), Protocol::Sctp, &[81]));
    project.settle().await.unwrap();
    project.gce.forbid_external_balancers(false);
    assert_eq!(project.serve(&edited).await, ip);
}

#[tokio::test]
async fn a_refused_service_gives_back_the_address_that_it_never_had() {
    let mut project = Project::new().await;
    project.put(service(1));
    project.run(3).await;
    assert_eq!(project.count("/addresses/"), 1);
    project.put(with_ports(service(1), Protocol::Sctp, &[80]));
    project.settle().await.unwrap();
    assert_eq!(project.count("/addresses/"), 0);
}

#[tokio::test]
async fn an_organisation_policy_is_a_lasting_failure_of_the_services_that_it_forbids() {
    let mut project = Project::new().await;
    project.gce.forbid_external_balancers(true);
    project.put(service(1));
    project.put(internal(2));
    let error = project.persist().await.unwrap();
    assert_eq!(error.class, ErrorClass::Invalid);
    assert!(
        error
            .message
            .contains("restrictLoadBalancerCreationForTypes")
    );
    assert!(project.gce.serving(&project.ip(&internal(2))).is_some());
    assert_eq!(project.count("/addresses/"), 0);
}

#[tokio::test]
async fn tidying_up_that_fails_withholds_no_address() {
    let mut project = Project::new().await;
    for method in ["addresses.delete", "targetPools.delete"] {
        (project.gce).fail_operations(method, 400, "INVALID_USAGE", "No.");
    }
    let upkeep_only = async |project: &Project| {
        let steps = project.steps(&service(1), &BTreeSet::new()).await;
        BTreeSet::from_iter(steps.iter().map(|it| it.lane.part())) == [Part::Upkeep].into()
    };
    project.put(service(1));
    assert!(project.persist().await.is_some() && upkeep_only(&project).await);
    assert!(matches!(
        project.status(&service(1)),
        ServiceStatus::Served(_)
    ));

    project.gce.mend_operations();
    project.settle().await.unwrap();
    (project.gce).fail_operations("targetPools.delete", 400, "INVALID_USAGE", "No.");
    project.put(internal(1));
    assert!(project.persist().await.is_some() && upkeep_only(&project).await);
    assert!(project.ip(&service(1)).starts_with("10.132."));
    assert_eq!(project.current(&service(1)).finalizers.len(), 2);
}

#[tokio::test]
async fn what_stays_in_use_after_its_user_has_gone_is_waited_for_and_not_left() {
    const LAG: Duration = Duration::from_millis(100);
    let mut project = Project::new().await;
    let before = project.resources();
    project.serve(&service(1)).await;
    project.serve(&internal(2)).await;
    project.gce.set_release_lag(LAG);
    project.delete_all();
    while let Err(error) = project.settle().await {
        assert_eq!(error.class, ErrorClass::Busy, "{error}");
        tokio::time::sleep(LAG).await;
    }
    assert_eq!(project.resources(), before);
}

#[tokio::test]
async fn a_pool_that_anothers_rule_uses_is_a_lasting_failure() {
    let mut project = Project::new().await;
    project.serve(&service(1)).await;
    let pool = link(&format!(
        "{REGION}/targetPools/{}",
        service(1).balancer_name()
    ));
    let rule = json!({"name": "theirs", "target": pool});
    (project.gce).set_resource(&format!("{REGION}/forwardingRules/theirs"), Some(rule));
    project.delete_all();
    let error = project.settle().await.unwrap_err();
    assert!(error.class == ErrorClass::Invalid && error.message.contains("theirs"));
}

#[tokio::test]
async fn a_resource_with_an_operation_under_way_is_busy() {
    let mut project = Project::new().await;
    project.serve(&service(1)).await;
    let mut rival = Rig::new(
        account(&project.gce, "").await.balancers.unwrap(),
        project.intent.clone(),
    );
    rival.settle().await.unwrap();
    (project.gce).set_operation_time_of("targetPools.removeInstance", Duration::from_secs(1));
    project.edit_nodes(|nodes| nodes.truncate(3));
    rival.edit_nodes(|nodes| nodes.truncate(2));
    tokio::join!(project.run(1), rival.run(1));
    let errors = project.errors.iter().chain(&rival.errors);
    let errors = Vec::from_iter(errors.map(|it| (it.class, &*it.code)));
    assert_eq!(errors, [(ErrorClass::Busy, "resourceNotReady")]);
}

#[tokio::test]
async fn sources_are_shut_out_while_the_backends_cannot_be_read() {
    for (base, read) in [
        (service(1), "instances.get"),
        (internal(1), "instanceGroups.get"),
    ] {
        let mut project = Project::new().await;
        let ip = project.serve(&base).await;
        project.restart("").await;
        let denied: Fault = refusal(403, "forbidden");
        project.gce.server().inject(denied.on_operation(read));
        project.put(Service {
            source_ranges: vec!["192.0.2.0/24".into()],
            ..base.clone()
        });
        let error = project.settle().await.unwrap_err();
        assert!(error.message.contains(read), "{error}");
        assert!(!project.gce.admits([198, 51, 100, 1].into(), &ip, 80));
        assert!(project.gce.admits([192, 0, 2, 1].into(), &ip, 80));
        assert_eq!(project.gce.serving(&ip).unwrap().backends.len(), 4);
    }
}

#[tokio::test]
async fn a_firewall_takes_a_hundred_runs_of_ports() {
    let mut project = Project::new().await;
    let adjacent = Vec::from_iter(1..=300);
    project
        .serve(&with_ports(service(1), Protocol::Tcp, &adjacent))
        .await;
    let apart = Vec::from_iter((1..=101).map(|number| 2 * number));
    project.put(with_ports(service(2), Protocol::Tcp, &apart));
    let error = project.persist().await.unwrap();
    assert!(error.class == ErrorClass::Invalid && error.message.contains("ports"));
    assert!(!project.resources().contains_key(&firewall_of(&service(2))));
    assert!(project.current(&service(2)).ingress.is_empty());
}

#[tokio::test]
async fn stopped_instances_join_and_a_deleted_one_holds_up_nothing() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        project.serve(&service(2)).await;
        // The provider has read both as running.
        let [stopped, deleted] = [0, 3].map(|index| project.machines[index].node_name.clone());
        project.gce.stop_machine(&stopped).unwrap();
        project.gce.delete_machine(&deleted).unwrap();
        project.put(base.clone());
        assert!(project.persist().await.is_none());
        let backends = project.gce.serving(&project.ip(&base)).unwrap().backends;
        assert!(backends.len() == 3 && backends.contains(&stopped));
    }
}

#[tokio::test]
async fn an_external_rule_that_lists_its_ports_is_taken_over_as_it_is() {
    let mut project = Project::new().await;
    let web = with_ports(service(1), Protocol::Tcp, &[80, 443]);
    project.serve(&web).await;
    project.edit(
        &format!("{REGION}/forwardingRules/{}", web.balancer_name()),
        |rule| {
            rule.as_object_mut().unwrap().remove("portRange");
            rule["ports"] = json!(["443", "80"]);
        },
    );
    project.writes();
    project.serve(&web).await;
    assert_eq!(project.writes(), 0);
}

#[tokio::test]
async fn a_pool_that_is_made_again_keeps_the_members_that_are_held_back() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    let nodes = project.intent.nodes.iter();
    let held = BTreeSet::from_iter(nodes.map(|it| Subject::Node(it.name.to_string())));
    project.put(Service {
        client_ip_affinity: true,
        ..service(1)
    });
    while let Some(step) = project.steps(&service(1), &held).await.first() {
        step.apply(&Permit::unlimited()).await.unwrap();
    }
    assert_eq!(count_of(&project.gce, "targetPools.insert"), 2);
    assert_eq!(project.gce.serving(&ip).unwrap().backends.len(), 4);
}

#[tokio::test]
async fn a_write_that_narrows_is_never_one_that_can_be_forgone() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        project.serve(&base).await;
        for (protocol, ports) in [
            (Protocol::Tcp, [80]),
            (Protocol::Udp, [53]),
            (Protocol::Sctp, [80]),
        ] {
            project.put(Service {
                source_ranges: vec!["192.0.2.0/24".into()],
                ..with_ports(base.clone(), protocol, &ports)
            });
            let steps = project.steps(&base, &BTreeSet::new()).await;
            let narrowing = (steps.iter()).filter(|step| {
                step.changes
                    .iter()
                    .any(|it| it.resource == firewall_of(&base))
            });
            assert_eq!(
                Vec::from_iter(narrowing.map(|it| it.lane.part())),
                [Part::Access]
            );
        }
    }
}
