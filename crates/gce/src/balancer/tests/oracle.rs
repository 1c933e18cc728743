//! We against what upstream built for the corpus, as `fixtures/upstream.json` records it.

use std::fs;

use super::{corpus::corpus, *};

pub(super) const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/upstream.json");

pub(super) fn recording() -> Resources {
    serde_json::from_slice(&fs::read(RECORDING).unwrap()).unwrap()
}

#[tokio::test]
async fn we_build_what_upstream_builds() {
    let mut project = Project::new().await;
    let services = corpus(&project.gce);
    let before = project.resources();
    services
        .iter()
        .for_each(|service| project.put(service.clone()));
    let listed = project.planned().await.unwrap();
    project.settle().await.unwrap();
    let name = |change: &kubemoor_model::Change| format!("{:?} {}", change.action, change.resource);
    let [listed, done] = [&listed, &project.applied]
        .map(|changes| std::collections::BTreeSet::from_iter(changes.iter().map(name)));
    assert_eq!(Vec::from_iter(listed.symmetric_difference(&done)), [""; 0]);
    assert_eq!(project.planned().await.unwrap(), []);
    assert_eq!(project.refusals(), [""; 0]);
    assert!(project.events().is_empty(), "{:?}", project.events());
    assert_eq!(project.applied.len(), project.writes());
    assert_alike(project.resources(), recording(), &services);
    project.clear(&before).await;
}

#[tokio::test]
async fn we_take_over_without_a_write_and_can_remove_it_all() {
    let mut project = Project::new().await;
    let services = corpus(&project.gce);
    let (before, built) = (project.resources(), recording());
    for (path, resource) in &built {
        project.gce.set_resource(path, Some(resource.clone()));
    }
    services
        .iter()
        .for_each(|service| project.put(service.clone()));
    project.settle().await.unwrap();
    assert_eq!(project.writes(), 0, "{:#?}", project.applied);
    for service in &services {
        assert_eq!(project.ip(service), ip_in(&built, service));
    }
    project.clear(&before).await;
}

fn ip_in(resources: &Resources, service: &Service) -> String {
    let rule = &resources[&format!("{REGION}/forwardingRules/{}", service.balancer_name())];
    rule["IPAddress"].as_str().unwrap().to_owned()
}

pub(super) fn assert_alike(a: Resources, b: Resources, services: &[Service]) {
    let [a, b] = [a, b].map(|resources| comparable(resources, services));
    assert_eq!(Vec::from_iter(a.keys()), Vec::from_iter(b.keys()));
    for (path, resource) in &a {
        assert_eq!(resource, &b[path], "{path}");
    }
}

/// Without the IPs that the cloud chose, the order of lists, and the one intended difference.
fn comparable(mut resources: Resources, services: &[Service]) -> Resources {
    for service in services.iter().filter(|s| s.load_balancer_ip.is_none()) {
        let (ip, name) = (ip_in(&resources, service), service.balancer_name());
        for (_, own) in resources
            .iter_mut()
            .filter(|(path, _)| path.contains(&name))
        {
            *own = serde_json::from_str(&own.to_string().replace(&ip, "IP")).unwrap();
        }
    }
    let shared = format!("{GLOBAL}/firewalls/k8s-{CLUSTER_ID}-node-http-hc");
    resources.get_mut(&shared).unwrap()["destinationRanges"] = Value::Null;
    let fields = resources
        .values_mut()
        .flat_map(|r| r.as_object_mut().unwrap().values_mut());
    for list in fields.filter_map(Value::as_array_mut) {
        list.sort_by_key(Value::to_string);
    }
    resources
}
