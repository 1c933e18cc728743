//! What holds for a Service with several frontends: in edits, crashes and after it has gone.

use super::{calls, faults::refusal, *};
use crate::balancer::GceBalancers;

/// It has four frontends if it is external, and else two.
fn all_in_one(service: Service) -> Service {
    annotated(and_udp(dual(service), &[53, 80]), ASK, "dualstack")
}

/// Settles with a crash after each write, and returns how many there were.
async fn crash_until_settled(project: &mut Project) -> usize {
    let opened = crate::connect::open_project(options(&project.gce, "")).await;
    let (account, networking, config) = opened.unwrap();
    for crashes in 0..100 {
        let fault = refusal(403, "quotaExceeded").on_kind(CallKind::Write);
        project.gce.server().inject(fault.after(1));
        let is_done = project.settle().await.is_ok();
        project.gce.server().clear_faults();
        let anew = GceBalancers::new(
            account.clone(),
            networking.clone(),
            config.balancing.clone(),
        );
        project.balancers = anew.into_balancers();
        if is_done {
            return crashes;
        }
    }
    panic!("it never settles: {:?}", project.errors);
}

#[tokio::test]
async fn a_crash_at_any_write_loses_no_ip_and_leaks_nothing() {
    let mut project = Project::with_ipv6().await;
    let before = project.resources();
    let (external, private) = (all_in_one(service(1)), all_in_one(internal(1)));
    let other_ports = and_udp(with_ports(external.clone(), Protocol::Tcp, &[443]), &[443]);
    let mut ips = project.serve_all(&service(1)).await;
    for (next, keeps_ips, rules) in [
        (external, true, 4),
        (local(other_ports, 31000), true, 4),
        (private.clone(), false, 2),
        (with_ports(private, Protocol::Udp, &[53]), true, 2),
    ] {
        project.put(next.clone());
        assert!(crash_until_settled(&mut project).await > 5);
        let later = project.serve_all(&next).await;
        assert_eq!(later.starts_with(&ips), keeps_ips, "{ips:?} {later:?}");
        let paths = project.resources().into_keys();
        assert_eq!(
            paths.filter(|it| it.contains("/forwardingRules/")).count(),
            rules
        );
        ips = later;
    }
    project.delete_all();
    assert!(crash_until_settled(&mut project).await > 5);
    assert_eq!(project.resources(), before);
}

#[tokio::test]
async fn the_plan_lists_what_is_then_written() {
    let mut project = Project::with_ipv6().await;
    for service in [
        all_in_one(local(service(1), 31000)),
        all_in_one(internal(2)),
    ] {
        project.put(service.clone());
        let listed = project.planned().await.unwrap();
        project.serve_all(&service).await;
        assert!(project.errors.is_empty(), "{:?}", project.errors);
        let [listed, done] = [&listed, &project.applied].map(|changes| {
            let mut all = Vec::from_iter(
                changes
                    .iter()
                    .map(|it| format!("{:?} {}", it.action, it.resource)),
            );
            all.sort();
            all
        });
        assert_eq!(listed, done);
        let report = &project.reports[&service.subject()];
        assert_eq!((report.ports.len(), report.families.len()), (3, 2));
        assert!(report.resources.iter().any(|it| it.ends_with("-v6")));
    }
}

#[tokio::test]
async fn a_change_of_nodes_reads_only_backends() {
    let mut project = Project::with_ipv6().await;
    let service = all_in_one(service(1));
    project.serve_all(&service).await;
    calls::reads(&project);
    calls::add_node(&mut project);
    project.follow_nodes().await.unwrap();
    let kinds = ["targetPools.", "regionBackendServices.", "instanceGroups."];
    let reads = calls::reads(&project);
    project.serve_all(&service).await;
    assert_eq!(project.writes(), 0);
    assert!(
        reads
            .iter()
            .all(|read| kinds.iter().any(|it| read.starts_with(it))),
        "{reads:?}"
    );
}

#[tokio::test]
async fn a_service_that_is_replaced_loses_its_finalizers_and_still_its_frontends() {
    let mut project = Project::with_ipv6().await;
    let ips = project.serve_all(&service(1)).await;
    let as_upstream = project.resources();
    project.serve_all(&all_in_one(service(1))).await;
    for wanted in Arc::make_mut(&mut project.intent.services).values_mut() {
        Arc::make_mut(&mut wanted.service).finalizers.clear();
    }
    assert_eq!(project.serve_all(&service(1)).await, ips);
    assert_eq!(project.resources(), as_upstream);
}

#[tokio::test]
async fn all_their_leftovers_are_listed_and_pruned() {
    let mut project = Project::with_ipv6().await;
    let empty = project.resources();
    let staying = [all_in_one(service(8)), all_in_one(internal(9))];
    for each in &staying {
        project.serve_all(each).await;
    }
    assert!(project.leftovers().await.unwrap().is_empty());
    let before = project.resources();
    let gone = [
        all_in_one(local(service(1), 31000)),
        all_in_one(local(internal(2), 31001)),
        with_families(service(3), &[IpFamily::V6]),
    ];
    project.abandon(&gone).await;
    let found = project.leftovers().await.unwrap();
    assert_eq!(found.len(), project.resources().len() - before.len());
    assert!(found.iter().all(|it| it.departed.is_some()));
    project.prune().await.unwrap();
    assert_eq!(project.resources(), before);

    // Only what they shared is left.
    project.abandon(&staying).await;
    let is_own = |path: &String| staying.iter().any(|it| path.contains(&it.balancer_name()));
    for path in project.resources().into_keys().filter(is_own) {
        project.gce.set_resource(&path, None);
    }
    project.prune().await.unwrap();
    assert_eq!(project.resources(), empty);
}
