//! How many reads things cost.

use kubemoor_model::Scope;
use kubemoor_sim::{Fault, Response};

use super::*;

/// Those of load balancers' own resources, since the last time that this was asked.
pub(super) fn reads(project: &Project) -> Vec<String> {
    let calls = project.gce.server().log().calls().into_iter();
    project.gce.server().log().reset();
    let reads = calls.filter(|call| call.kind == CallKind::Read);
    let names = reads.map(|call| call.operation);
    names
        .filter(|name| !name.starts_with("instances."))
        .collect()
}

pub(super) fn add_node(project: &mut Project) -> Machine {
    let (machine, mut nodes) = (
        project.gce.add_machines(1).remove(0),
        project.intent.nodes.to_vec(),
    );
    nodes.push(node(&machine));
    project.intent.nodes = nodes.into();
    project.intent.nodes_revision += 1;
    machine
}

/// How often each method was called, but for the waits, since the last time that this was asked.
fn calls(project: &Project) -> BTreeMap<String, usize> {
    let mut counts = project.gce.server().log().summary();
    project.gce.server().log().reset();
    counts.retain(|name, _| !name.ends_with(".wait") && !name.starts_with("instances."));
    counts
}

fn counts<const N: usize>(expected: [(&str, usize); N]) -> BTreeMap<String, usize> {
    BTreeMap::from(expected.map(|(name, count)| (name.to_owned(), count)))
}

/// Asserts that the calls were `count` of `write`, and at most `most` reads of these `kinds`. The
/// number of reads is not exact, since a busy machine splits the batches that share a listing.
#[track_caller]
fn assert_calls(project: &Project, (write, count): (&str, usize), kinds: &[&str], most: usize) {
    let mut made = calls(project);
    assert_eq!(made.remove(write), Some(count), "{made:?}");
    for name in made.keys() {
        let (kind, verb) = name.split_once('.').unwrap();
        let is_read = ["get", "list", "listInstances"].contains(&verb);
        assert!(is_read && kinds.contains(&kind), "{made:?}");
    }
    assert!(made.values().sum::<usize>() <= most, "{made:?}");
}

async fn serving(services: impl Iterator<Item = Service>) -> Project {
    let mut project = Project::new().await;
    project.gce.lift_limits();
    services.for_each(|it| project.put(it));
    project.settle().await.unwrap();
    assert_eq!(project.refusals(), [""; 0]);
    project
}

fn of_every_kind(number: u16) -> Service {
    match number % 4 {
        0 => service(number),
        1 => internal(number),
        2 => local(service(number), 30000 + number),
        _ => local(internal(number), 30000 + number),
    }
}

#[tokio::test]
async fn a_hundred_services_are_built_from_listings_and_one_direct_read_each() {
    let project = serving((0..100).map(service)).await;
    assert_eq!(count_of(&project.gce, "addresses.delete"), 100);
    assert!(count_of(&project.gce, "addresses.get") >= 100);
    let count = project.gce.server().log().count(CallKind::Read);
    assert!(count <= 200, "{:?}", calls(&project));
}

#[tokio::test]
async fn a_restart_or_a_drift_pass_over_a_hundred_services_takes_thirty_reads_at_most() {
    let mut project = serving((0..100).map(of_every_kind)).await;
    project.gce.server().log().reset();
    project.restart("").await;
    for _ in 0..2 {
        project.settle().await.unwrap();
        let count = project.gce.server().log().count(CallKind::Read);
        assert!(count <= 30, "{:?}", calls(&project));
        assert_eq!(project.writes(), 0);
    }
}

#[tokio::test]
async fn a_node_joins_and_leaves_with_calls_for_backends_alone() {
    let mut project = serving((0..100).map(service)).await;
    calls(&project);
    let added = add_node(&mut project);
    project.follow_nodes().await.unwrap();
    let pools = ["targetPools"];
    assert_calls(&project, ("targetPools.addInstance", 100), &pools, 10);
    let backends = |it: &Project| it.gce.serving(&it.ip(&service(7))).unwrap().backends;
    assert!(backends(&project).contains(&added.node_name));

    project.edit_nodes(|nodes| drop(nodes.pop()));
    project.follow_nodes().await.unwrap();
    assert_calls(&project, ("targetPools.removeInstance", 100), &pools, 10);
    assert!(!backends(&project).contains(&added.node_name));
}

#[tokio::test]
async fn a_node_joins_all_internal_services_with_one_write() {
    let mut project = serving((0..20).map(internal)).await;
    calls(&project);
    add_node(&mut project);
    project.follow_nodes().await.unwrap();
    let kinds = ["instanceGroups", "regionBackendServices"];
    assert_calls(&project, ("instanceGroups.addInstances", 1), &kinds, 30);
}

#[tokio::test]
async fn one_service_is_read_alone_with_the_same_calls_among_few_and_many() {
    let mut each = Vec::new();
    for size in [5, 50] {
        let mut project = serving((0..size).map(service)).await;
        project.put(with_ports(service(3), Protocol::Tcp, &[81]));
        calls(&project);
        let (reconciler, scope) = (
            project.balancers.reconciler.clone(),
            Scope::Service(service(3).subject()),
        );
        let read = reconciler.read(&scope, &project.intent).await.unwrap();
        assert!(
            !read
                .plan(&project.intent, &BTreeSet::new())
                .stages
                .is_empty()
        );
        each.push(calls(&project));
    }
    assert_eq!(each[0], each[1]);
    // The one listing is filtered by the Service's IP, whose reservations matter to a new rule.
    each[0].retain(|name, _| name.ends_with(".list"));
    assert_eq!(each[0], counts([("addresses.list", 1)]));
}

#[tokio::test]
async fn a_role_that_may_not_list_is_served_by_single_reads_and_asks_only_once() {
    let mut project = Project::new().await;
    let denied = [
        "targetPools",
        "httpHealthChecks",
        "forwardingRules",
        "firewalls",
    ];
    let denied = denied.map(|kind| format!("{kind}.list"));
    for method in &denied {
        let error = serde_json::json!({"error": {"code": 403, "errors": [{"reason": "forbidden"}],
            "message": format!("Required 'compute.{method}' permission")}});
        let fault = Fault::respond(Response::json(403, &error));
        project.gce.server().inject(fault.on_operation(method));
    }
    (0..8).for_each(|number| project.put(service(number)));
    project.settle().await.unwrap();
    for number in 0..8 {
        assert!(project.gce.serving(&project.ip(&service(number))).is_some());
    }
    for method in &denied {
        assert_eq!(count_of(&project.gce, method), 1, "{method}");
    }
}

#[tokio::test]
async fn a_listing_that_is_wrong_justifies_no_deletion_and_no_overwrite() {
    let mut project = serving((0..8).map(service)).await;
    let before = project.resources();
    let listing = |collection: &str, field: &str, value: Value| {
        let mut items = Vec::from_iter(before.iter().filter(|it| it.0.contains(collection)));
        let items = items.drain(..).map(|(_, item)| {
            let mut item = item.clone();
            item[field] = value.clone();
            item
        });
        serde_json::json!({"items": Vec::from_iter(items)})
    };
    for (kind, page) in [
        ("forwardingRules", serde_json::json!({})),
        ("targetPools", serde_json::json!({})),
        (
            "forwardingRules",
            listing("/forwardingRules/", "portRange", "1-2".into()),
        ),
        (
            "targetPools",
            listing("/targetPools/", "sessionAffinity", "CLIENT_IP".into()),
        ),
        (
            "firewalls",
            listing("/firewalls/", "sourceRanges", vec!["10.0.0.0/8"].into()),
        ),
        (
            "httpHealthChecks",
            listing("/httpHealthChecks/", "port", 1.into()),
        ),
    ] {
        // A restart forgets the recent writes, which would have the listing doubted.
        project.restart("").await;
        let (server, method) = (project.gce.server(), format!("{kind}.list"));
        server.clear_faults();
        server.log().reset();
        server.inject(Fault::respond(Response::json(200, &page)).on_operation(&method));
        project.settle().await.unwrap();
        assert!(count_of(&project.gce, &method) > 0, "{method}");
        assert_eq!(project.writes(), 0, "{method}: {:?}", project.applied);
    }
}

#[tokio::test]
async fn a_listing_that_lags_behind_our_writes_is_not_believed() {
    let mut project = Project::new().await;
    let before = project.resources();
    for kind in ["addresses", "firewalls", "forwardingRules", "targetPools"] {
        let empty = Fault::respond(Response::json(200, &serde_json::json!({})));
        (project.gce.server()).inject(empty.on_operation(&format!("{kind}.list")));
    }
    (0..8).for_each(|number| project.put(service(number)));
    project.settle().await.unwrap();
    for method in [
        "addresses.insert",
        "targetPools.insert",
        "forwardingRules.insert",
    ] {
        assert_eq!(count_of(&project.gce, method), 8, "{method}");
    }
    assert_eq!(count_of(&project.gce, "addresses.delete"), 8);
    project.clear(&before).await;
}

#[tokio::test]
async fn a_node_change_reads_only_backends_and_the_next_check_reads_all() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    let firewall = format!("{GLOBAL}/firewalls/k8s-fw-{}", service(1).balancer_name());
    project.gce.set_resource(&firewall, None);
    reads(&project);
    let added = add_node(&mut project);
    project.follow_nodes().await.unwrap();
    assert_eq!(reads(&project), ["targetPools.get"; 2]);
    assert!(
        project
            .gce
            .serving(&ip)
            .unwrap()
            .backends
            .contains(&added.node_name)
    );

    project.settle().await.unwrap();
    assert!(project.resources().contains_key(&firewall));
}

#[tokio::test]
async fn a_node_with_a_new_tag_still_reaches_the_firewalls() {
    let mut project = Project::new().await;
    project.serve(&internal(1)).await;
    let name = add_node(&mut project).node_name;
    let retag = |settings: &mut kubemoor_sim::gce::Settings| settings.tags = vec![name.clone()];
    project.gce.edit_instance(&name, retag).unwrap();
    project.follow_nodes().await.unwrap();
    let firewall = format!("{GLOBAL}/firewalls/k8s-fw-{}", internal(1).balancer_name());
    let tags = project.resources()[&firewall]["targetTags"].clone();
    assert!(tags.as_array().unwrap().contains(&name.into()));
}
