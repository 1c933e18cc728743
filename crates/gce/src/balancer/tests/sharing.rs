//! What Services share, with each other and with other controllers.

use kubemoor_sim::Balancing;
use serde_json::json;

use super::*;

fn group(name: &str) -> String {
    format!("projects/moor-gce/zones/europe-west1-b/instanceGroups/{name}")
}

#[tokio::test]
async fn what_is_shared_stays_until_its_last_user_goes() {
    let mut project = Project::new().await;
    let before = project.resources();
    for make in [service, internal, |n| annotated(internal(n), SHARE, "true")] {
        project.serve(&make(1)).await;
        let alone = project.resources();
        project.serve(&make(2)).await;
        project.delete(&make(2).subject());
        project.settle().await.unwrap();
        assert_eq!(project.resources(), alone);

        // Its spec no longer shows what it uses, so only the cloud can object.
        project.serve(&make(2)).await;
        project.put(annotated(make(1), TYPE, "doubtful"));
        project.delete(&make(2).subject());
        project.settle().await.unwrap();
        assert_eq!(project.resources(), alone);
        project.clear(&before).await;
    }
}

#[tokio::test]
async fn one_of_two_services_on_an_ip_can_be_deleted() {
    let mut project = Project::new().await;
    reserve(&project.gce, "203.0.113.9");
    let tcp = with_ip(service(1), "203.0.113.9");
    let udp = with_ports(with_ip(service(2), "203.0.113.9"), Protocol::Udp, &[80]);
    project.serve(&tcp).await;
    let alone = project.resources();
    project.serve(&udp).await;
    project.delete(&udp.subject());
    project.settle().await.unwrap();
    assert_eq!(project.resources(), alone);
}

#[tokio::test]
async fn others_fields_and_groups_survive() {
    let mut project = Project::new().await;
    project.serve(&internal(1)).await;
    let backend = format!("{REGION}/backendServices/{}", internal(1).balancer_name());
    let (group, mut resources) = (group(&format!("k8s-ig--{CLUSTER_ID}")), project.resources());
    for (path, field, value) in [
        (&backend, "logConfig", json!({"enable": true})),
        (
            &group,
            "namedPorts",
            json!([{"name": "port80", "port": 80}]),
        ),
    ] {
        resources.get_mut(path).unwrap()[field] = value;
        project
            .gce
            .set_resource(path, Some(resources[path].clone()));
    }
    project.serve(&local(internal(1), 31000)).await;
    assert_eq!(project.resources()[&backend]["logConfig"]["enable"], true);
    project.delete(&internal(1).subject());
    project.settle().await.unwrap();
    assert_eq!(project.resources()[&group], resources[&group]);
}

#[tokio::test]
async fn upstreams_narrow_check_firewall_is_widened_for_a_new_rule_only() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    let path = format!("{GLOBAL}/firewalls/k8s-{CLUSTER_ID}-node-http-hc");
    let mut narrow = project.resources()[&path].clone();
    narrow["destinationRanges"] = json!([ip]);
    project.gce.set_resource(&path, Some(narrow.clone()));
    project.serve(&service(1)).await;
    assert_eq!(project.resources()[&path], narrow);
    project.serve(&service(2)).await;
    assert_eq!(
        project.resources()[&path]["destinationRanges"],
        json!(["0.0.0.0/0"])
    );
}

#[tokio::test]
async fn another_controllers_services_are_left_to_it() {
    let mut project = Project::on(Gce::start().await.unwrap(), "alpha-features = ILBSubsets").await;
    let provider = project.balancers.provider.clone();
    let mut rbs = annotated(service(1), "cloud.google.com/l4-rbs", "enabled");
    assert!(provider.other_controller(&rbs).is_some());
    rbs.finalizers.push("gke.networking.io/l4-netlb-v1".into());
    assert!(provider.other_controller(&rbs).is_none());

    let name = service(1).balancer_name();
    let rule = json!({"name": name, "loadBalancingScheme": "EXTERNAL", "backendService": "theirs"});
    project
        .gce
        .set_resource(&format!("{REGION}/forwardingRules/{name}"), Some(rule));
    for leaving in [false, true] {
        for theirs in [rbs.clone(), internal(2)] {
            project.put(theirs.clone());
            if leaving {
                project.delete(&theirs.subject());
            }
        }
        project.settle().await.unwrap();
        assert!(project.intent.services.is_empty());
        assert_eq!(project.writes(), 0);
    }
}

#[tokio::test]
async fn groups_that_someone_else_manages_are_used_as_they_are() {
    let mut project = Project::on(
        Gce::start().await.unwrap(),
        "alpha-features = SkipIGsManagement",
    )
    .await;
    let (name, member) = (
        format!("k8s-ig--{CLUSTER_ID}-1"),
        project.machines[0].node_name.clone(),
    );
    let instance = link(&format!(
        "projects/moor-gce/zones/europe-west1-b/instances/{member}"
    ));
    project.gce.set_resource(
        &group(&name),
        Some(json!({"name": name, "instances": [instance]})),
    );
    let before = project.resources();
    let ip = project.serve(&internal(1)).await;
    assert_eq!(project.gce.serving(&ip).unwrap().backends, [member].into());
    project.clear(&before).await;
}
