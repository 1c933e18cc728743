//! The keys that OpenShift's `gce.conf` has.

use kubemoor_sim::{Cloud, gce::Gce};
use serde_json::json;

use super::{CLUSTER_ID, Project, Resources, count_of, internal, link, local, service};

const NO_FIREWALLS: &str = "firewall-rules-management = Disabled";

fn firewalls(project: &Project) -> Resources {
    let mut resources = project.resources();
    resources.retain(|path, _| path.contains("/firewalls/"));
    resources
}

#[tokio::test]
async fn unmanaged_firewalls_are_never_read_written_or_deleted() {
    let mut project = Project::new().await;
    let mut left = project.resources();
    project.serve(&service(1)).await;
    let inherited = firewalls(&project);
    assert_eq!(inherited.len(), 2);

    project.restart(NO_FIREWALLS).await;
    project.gce.server().log().reset();
    for each in [local(service(1), 30001), internal(2), service(3)] {
        project.put(each);
    }
    project.settle().await.unwrap();
    assert!(project.refusals().is_empty() && project.events().is_empty());
    for number in 1..=3 {
        assert_eq!(project.current(&service(number)).ingress.len(), 1);
    }

    let mut limited = service(3);
    limited.source_ranges = vec!["192.0.2.0/24".into()];
    project.put(limited);
    project.settle().await.unwrap();
    assert_eq!(
        project.events()[0].reason.to_string(),
        "SourceRangesIgnored"
    );
    assert!(project.refusals().is_empty());

    // A new one is not built, unless its ranges restrict nothing.
    let mut new = service(4);
    new.source_ranges = vec!["192.0.2.0/24".into()];
    project.put(new.clone());
    project.settle().await.unwrap();
    assert!(project.applied.is_empty() && project.refusals()[0].contains("Disabled"));
    new.source_ranges = vec!["0.0.0.0/0".into()];
    project.put(new.clone());
    project.settle().await.unwrap();
    assert_eq!(project.current(&new).ingress.len(), 1);

    assert_eq!(firewalls(&project), inherited);
    left.extend(inherited);
    project.clear(&left).await;
    for verb in ["get", "insert", "patch", "delete"] {
        assert_eq!(count_of(&project.gce, &format!("firewalls.{verb}")), 0);
    }
}

#[tokio::test]
async fn any_other_spelling_leaves_firewalls_managed() {
    let config = "firewall-rules-management = disabled";
    let mut project = Project::on(Gce::start().await.unwrap(), config).await;
    project.serve(&service(1)).await;
    assert_eq!(firewalls(&project).len(), 2);
    assert!(count_of(&project.gce, "firewalls.get") > 0);
}

#[tokio::test]
async fn external_groups_of_backends_are_used_as_they_are() {
    let config = "external-instance-groups-prefix = shop\nnode-instance-prefix = shop";
    let mut project = Project::on(Gce::start().await.unwrap(), config).await;
    let zone = "projects/moor-gce/zones/europe-west1-b";
    let [master, worker] = [0, 3].map(|index| project.machines[index].node_name.clone());
    let instances = |names: &[&str]| {
        let links = names.iter().map(|n| link(&format!("{zone}/instances/{n}")));
        json!(Vec::from_iter(links))
    };
    for (name, members) in [
        ("shop-master", instances(&[&master, "shop-bootstrap"])),
        ("shop-mixed", instances(&[&worker, "stranger"])),
        ("shop-empty", instances(&[])),
        ("other", instances(&[&worker])),
    ] {
        let group = json!({"name": name, "instances": members});
        (project.gce).set_resource(&format!("{zone}/instanceGroups/{name}"), Some(group));
    }
    let before = project.resources();
    project.serve(&internal(1)).await;

    let (after, own) = (project.resources(), format!("k8s-ig--{CLUSTER_ID}"));
    let own_members = &after[&format!("{zone}/instanceGroups/{own}")]["instances"];
    assert_eq!(own_members, &instances(&[&worker]));
    let (_, backend_service) = (after.iter())
        .find(|(path, _)| path.contains("/backendServices/"))
        .unwrap();
    let backends = backend_service["backends"].as_array().unwrap().iter();
    let mut in_zone: Vec<_> = backends
        .filter_map(|b| b["group"].as_str()?.split_once("west1-b/instanceGroups/"))
        .map(|(_, name)| name)
        .collect();
    in_zone.sort_unstable();
    assert_eq!(in_zone, [&own, "shop-master"]);

    project.restart(config).await;
    project.writes();
    project.settle().await.unwrap();
    assert_eq!(project.writes(), 0);
    project.clear(&before).await;
}
