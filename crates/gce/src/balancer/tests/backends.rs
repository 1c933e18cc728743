//! Nodes that come, go and can't join.

use kubemoor_model::{EventReason, services::Exclusion};
use kubemoor_sim::Filtering;

use super::*;

#[tokio::test]
async fn a_node_change_touches_only_backends() {
    let mut project = Project::new().await;
    let ips = [
        project.serve(&service(1)).await,
        project.serve(&internal(2)).await,
        project.serve(&internal(3)).await,
    ];
    let mut nodes = project.intent.nodes.to_vec();
    // The only Node of its zone leaves, one loses its provider ID, and one has no instance.
    nodes[1].exclusion = Some(Exclusion::Labelled);
    nodes[2].provider_id = None;
    let added = project.gce.add_machines(2);
    project.gce.delete_machine(&added[0].node_name).unwrap();
    nodes.extend(added.iter().map(node));
    project.intent.nodes = nodes.into();
    project.writes();
    project.settle().await.unwrap();

    let expected = [
        &project.machines[0],
        &project.machines[2],
        &project.machines[3],
        &added[1],
    ];
    let expected = BTreeSet::from(expected.map(|machine| machine.node_name.clone()));
    for ip in ips {
        assert_eq!(project.gce.serving(&ip).unwrap().backends, expected);
    }
    let calls = project.gce.server().log().calls().into_iter();
    let mut writes: Vec<_> = calls
        .filter(|c| c.kind == CallKind::Write)
        .map(|c| c.operation)
        .collect();
    writes.sort();
    let expected = [
        "instanceGroups.addInstances",
        "instanceGroups.removeInstances",
        "regionBackendServices.update",
        "regionBackendServices.update",
        "targetPools.addInstance",
        "targetPools.removeInstance",
    ];
    assert_eq!(writes, expected);
}

#[tokio::test]
async fn a_large_cluster_is_added_in_batches() {
    let mut project = Project::new().await;
    project.intent.nodes = project.gce.add_machines(1300).iter().map(node).collect();
    let ip = project.serve(&service(1)).await;
    assert_eq!(project.gce.serving(&ip).unwrap().backends.len(), 1300);
    assert_eq!(count_of(&project.gce, "targetPools.addInstance"), 2);
    assert_eq!(count_of(&project.gce, "instances.list"), 3);
}

#[tokio::test]
async fn a_zones_node_1001_is_named_and_displaces_no_member() {
    let mut project = Project::new().await;
    let add = |gce: &Gce, number| {
        node(&gce.add_instance(&format!("moor-gce-node-b{number:04}"), "europe-west1-b"))
    };
    project.intent.nodes = (1..=1000).map(|number| add(&project.gce, number)).collect();
    let ip = project.serve(&internal(1)).await;
    let first_by_name = add(&project.gce, 0);
    project.edit_nodes(|nodes| nodes.insert(0, first_by_name));
    project.writes();
    project.settle().await.unwrap();

    assert_eq!(project.writes(), 0);
    let report = &project.reports[&internal(1).subject()];
    let members = report.backends.as_ref().unwrap().members().count();
    assert_eq!(
        (members, project.gce.serving(&ip).unwrap().backends.len()),
        (1000, 1000)
    );
    let [event] = &report.events[..] else {
        unreachable!("{report:?}")
    };
    assert_eq!(event.reason, EventReason::UpdateLoadBalancerFailed);
    assert!(event.message.contains("b0000") && event.message.contains("full"));
}

#[tokio::test]
async fn a_refused_service_reaches_new_nodes_in_a_new_zone_with_a_new_tag() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        project.edit_nodes(|nodes| nodes.truncate(1));
        let ip = project.serve(&base).await;
        project.put(with_ports(base, Protocol::Sctp, &[80]));
        let new = project.machines[1].clone();
        let retag = |settings: &mut kubemoor_sim::gce::Settings| {
            settings.tags = vec![new.node_name.clone()]
        };
        project.gce.edit_instance(&new.node_name, retag).unwrap();
        project.edit_nodes(|nodes| *nodes = vec![node(&new)]);
        project.settle().await.unwrap();

        assert!(project.refusals()[0].contains("SCTP"));
        assert_eq!(
            project.gce.serving(&ip).unwrap().backends,
            [new.node_name].into()
        );
        assert!(project.gce.admits([192, 0, 2, 1].into(), &ip, 80));
    }
}

#[tokio::test]
async fn a_draining_node_is_neither_removed_nor_added() {
    let mut project = Project::new().await;
    let ips = [
        project.serve(&service(1)).await,
        project.serve(&internal(2)).await,
    ];
    project.edit_nodes(|nodes| nodes[1].exclusion = Some(Exclusion::Draining));
    let later = project.serve(&service(3)).await;
    let count = |ip: &str| project.gce.serving(ip).unwrap().backends.len();
    assert_eq!([count(&ips[0]), count(&ips[1]), count(&later)], [4, 4, 3]);
}
