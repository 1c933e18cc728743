//! Listings that are behind, and resources that take a while to be let go of.

use kubemoor_sim::Response;

use super::*;

/// Far longer than a test runs, so listings catch up only when it moves the clock.
const LAG: Duration = Duration::from_secs(9);

async fn lagging(config: &str) -> AwsRig {
    let rig = AwsRig::start(config).await;
    rig.cloud.set_listing_lag(LAG);
    rig
}

#[tokio::test]
async fn a_new_service_is_served_before_listings_show_it_and_nothing_is_made_twice() {
    for (config, kind) in [("", CLASSIC), ("", NLB), (MANAGED, NLB)] {
        let (mut prompt, mut rig) = (AwsRig::start(config).await, lagging(config).await);
        for n in [1, 2] {
            let web = narrowed(service(n, &[kind]));
            prompt.serve(&web).await;
            rig.put(web.clone());
            rig.serve_all().await;
            assert_eq!((rig.writes(), &rig.errors), (prompt.writes(), &Vec::new()));
            assert!(rig.admits(&web, INSIDER, 80) && rig.report(&web).awaits_cloud);
        }
        outlast_lag().await;
        rig.serve_all().await;
        assert_eq!((rig.writes(), rig.state()), (Vec::new(), prompt.state()));
        assert!(rig.reports.values().all(|it| !it.awaits_cloud));
    }
}

#[tokio::test]
async fn edits_and_a_deletion_that_no_listing_shows_leave_nothing_open_or_behind() {
    for (config, kind) in [("", CLASSIC), ("", NLB), (MANAGED, NLB)] {
        let mut rig = lagging(config).await;
        let (before, open) = (rig.state(), service(1, &[kind]));
        for web in [
            &open,
            &narrowed(open.clone()),
            &open,
            &narrowed(open.clone()),
        ] {
            rig.put(web.clone());
            rig.serve_all().await;
            assert_eq!(rig.errors, []);
            assert!(rig.admits(web, INSIDER, 80));
            assert_eq!(rig.admits(web, OUTSIDER, 80), web.source_ranges.is_empty());
        }
        rig.put_leaving(&open);
        rig.settle().await.unwrap();
        assert_eq!(rig.report(&open).status, ServiceStatus::Removed);
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_rule_that_is_never_listed_is_taken_on_trust_only_once() {
    let mut rig = lagging("").await;
    let web = service(1, &[]);
    rig.serve(&web).await;
    for _ in 0..2 {
        rig.edit(NODE_GROUP, |it| it["_rules"] = json!([]));
        outlast_lag().await;
        assert!(
            !rig.run(1).await,
            "the rule is still wanted after its repetition"
        );
        assert_eq!(rig.applied.len(), 1);
    }
}

#[tokio::test]
async fn what_a_deleted_balancer_still_holds_is_waited_for() {
    for (kind, code) in [(CLASSIC, "DependencyViolation"), (NLB, "ResourceInUse")] {
        let mut rig = AwsRig::start("").await;
        rig.cloud.set_release_time(LAG);
        let (before, web) = (rig.state(), service(1, &[kind]));
        rig.serve(&web).await;
        rig.put_leaving(&web);
        rig.run(20).await;
        assert_eq!(
            (rig.errors[0].class, &*rig.errors[0].code),
            (ErrorClass::Busy, code)
        );
        outlast_lag().await;
        rig.remove(&[web]).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_group_that_elb_does_not_know_yet_is_an_ordinary_wait() {
    let mut rig = lagging("").await;
    let unknown = "<ErrorResponse><Error><Code>InvalidSecurityGroup</Code></Error></ErrorResponse>";
    let fault = Fault::respond(Response::text(400, unknown)).on_operation("CreateLoadBalancer");
    rig.cloud.server().inject(fault.times(1));
    rig.put(service(1, &[]));
    rig.run(20).await;
    assert_eq!(rig.errors[0].class, ErrorClass::Busy);
    rig.serve(&service(1, &[])).await;
}

#[tokio::test]
async fn a_node_joins_as_soon_as_its_instance_runs() {
    for kind in [CLASSIC, NLB] {
        for (state, is_named) in [("stopped", true), ("pending", false)] {
            let (mut rig, web) = (AwsRig::start("").await, service(1, &[kind]));
            rig.serve(&web).await;
            rig.machines.extend(rig.cloud.add_machines(1));
            rig.rig.intent.nodes = nodes(&rig.machines);
            let late = rig.machines[3].node_name.clone();
            rig.cloud
                .edit_instance(&late, |it| it.state = state)
                .unwrap();
            assert_eq!(rig.serve(&web).await.backends.len(), 3);
            let said = rig.said(&web, EventReason::UpdateLoadBalancerFailed);
            assert_eq!(said.contains(&late), is_named, "{said}");
            assert!(rig.report(&web).awaits_cloud);

            rig.cloud.start_machine(&late).unwrap();
            assert_eq!(rig.serve(&web).await.backends.len(), 4);
            assert!(!rig.report(&web).awaits_cloud);
        }
    }
}

#[tokio::test]
async fn an_instance_that_ec2_lists_late_is_named_only_once_that_has_lasted() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[NLB]));
    rig.serve(&web).await;
    rig.cloud.set_read_lag(Duration::from_secs(50));
    rig.machines.extend(rig.cloud.add_machines(1));
    rig.rig.intent.nodes = nodes(&rig.machines);
    for (seconds, backends, events) in [(0, 3, 0), (35, 3, 1), (20, 4, 0)] {
        pass(seconds).await;
        assert_eq!(rig.serve(&web).await.backends.len(), backends);
        let report = rig.report(&web);
        assert_eq!(
            (report.events.len(), report.awaits_cloud),
            (events, backends == 3)
        );
    }
}

#[tokio::test]
async fn what_a_read_adds_is_no_difference() {
    let cloud = AwsCloud::start().await.unwrap();
    let mut rig = AwsRig::start("").await;
    // A cloud as it starts, where a balancer is provisioning and a target drains for minutes.
    (rig.machines, rig.cloud) = (cloud.add_machines(3), cloud);
    rig.restart();
    let web = Service {
        source_ranges: vec!["192.0.2.7/24".into()],
        ..service(1, &[NLB, ("healthcheck-protocol", "http")])
    };
    rig.serve(&web).await;
    for count in [2, 3] {
        rig.writes();
        rig.rig.intent.nodes = nodes(&rig.machines[..count]);
        assert_eq!(rig.serve(&web).await.backends.len(), count);
        rig.restart();
        rig.serve(&web).await;
        assert_eq!(rig.writes().len(), 1);
    }
}
