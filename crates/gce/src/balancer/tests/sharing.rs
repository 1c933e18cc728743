//! What Services share, with each other and with other controllers.

use kubemoor_sim::Balancing;
use serde_json::json;

use super::*;

fn group(name: &str) -> String {
    format!("projects/moor-gce/zones/europe-west1-b/instanceGroups/{name}")
}

#[tokio::test]
async fn what_is_shared_stays_until_its_last_user_goes() {
    let mut rig = Rig::new().await;
    let before = rig.resources();
    for make in [service, internal, |n| annotated(internal(n), SHARE, "true")] {
        rig.serve(&make(1)).await;
        let alone = rig.resources();
        rig.serve(&make(2)).await;
        rig.delete(&make(2));
        rig.settle().await.unwrap();
        assert_eq!(rig.resources(), alone);

        // Its spec no longer shows what it uses, so only the cloud can object.
        rig.serve(&make(2)).await;
        rig.put(annotated(make(1), TYPE, "doubtful"));
        rig.delete(&make(2));
        rig.settle().await.unwrap();
        assert_eq!(rig.resources(), alone);
        rig.delete_all(&before).await;
    }
}

#[tokio::test]
async fn one_of_two_services_on_an_ip_can_be_deleted() {
    let mut rig = Rig::new().await;
    reserve(&rig.gce, "203.0.113.9");
    let tcp = with_ip(service(1), "203.0.113.9");
    let udp = with_ports(with_ip(service(2), "203.0.113.9"), Protocol::Udp, &[80]);
    rig.serve(&tcp).await;
    let alone = rig.resources();
    rig.serve(&udp).await;
    rig.delete(&udp);
    rig.settle().await.unwrap();
    assert_eq!(rig.resources(), alone);
}

#[tokio::test]
async fn others_fields_and_groups_survive() {
    let mut rig = Rig::new().await;
    rig.serve(&internal(1)).await;
    let backend = format!("{REGION}/backendServices/{}", internal(1).balancer_name());
    let (group, mut resources) = (group(&format!("k8s-ig--{CLUSTER_ID}")), rig.resources());
    for (path, field, value) in [
        (&backend, "logConfig", json!({"enable": true})),
        (
            &group,
            "namedPorts",
            json!([{"name": "port80", "port": 80}]),
        ),
    ] {
        resources.get_mut(path).unwrap()[field] = value;
        rig.gce.set_resource(path, Some(resources[path].clone()));
    }
    rig.serve(&local(internal(1), 31000)).await;
    assert_eq!(rig.resources()[&backend]["logConfig"]["enable"], true);
    rig.delete(&internal(1));
    rig.settle().await.unwrap();
    assert_eq!(rig.resources()[&group], resources[&group]);
}

#[tokio::test]
async fn upstreams_narrow_check_firewall_is_widened_for_a_new_rule_only() {
    let mut rig = Rig::new().await;
    let ip = rig.serve(&service(1)).await;
    let path = format!("{GLOBAL}/firewalls/k8s-{CLUSTER_ID}-node-http-hc");
    let mut narrow = rig.resources()[&path].clone();
    narrow["destinationRanges"] = json!([ip]);
    rig.gce.set_resource(&path, Some(narrow.clone()));
    rig.serve(&service(1)).await;
    assert_eq!(rig.resources()[&path], narrow);
    rig.serve(&service(2)).await;
    assert_eq!(
        rig.resources()[&path]["destinationRanges"],
        json!(["0.0.0.0/0"])
    );
}

#[tokio::test]
async fn another_controllers_services_are_left_to_it() {
    let mut rig = Rig::on(Gce::start().await.unwrap(), "alpha-features = ILBSubsets").await;
    let rules = rig.balancers.rules.clone();
    let mut rbs = annotated(service(1), "cloud.google.com/l4-rbs", "enabled");
    assert!(rules.left_to_others(&rbs).is_some());
    rbs.finalizers.push("gke.networking.io/l4-netlb-v1".into());
    assert!(rules.left_to_others(&rbs).is_none());

    let name = service(1).balancer_name();
    let rule = json!({"name": name, "loadBalancingScheme": "EXTERNAL", "backendService": "theirs"});
    rig.gce
        .set_resource(&format!("{REGION}/forwardingRules/{name}"), Some(rule));
    for leaving in [false, true] {
        for theirs in [rbs.clone(), internal(2)] {
            rig.put(theirs.clone());
            if leaving {
                rig.delete(&theirs);
            }
        }
        rig.settle().await.unwrap();
        assert!(rig.intent.services.is_empty());
        assert_eq!(rig.writes(), 0);
    }
}

#[tokio::test]
async fn groups_that_someone_else_manages_are_used_as_they_are() {
    let mut rig = Rig::on(
        Gce::start().await.unwrap(),
        "alpha-features = SkipIGsManagement",
    )
    .await;
    let (name, member) = (
        format!("k8s-ig--{CLUSTER_ID}-1"),
        rig.machines[0].node_name.clone(),
    );
    let instance = link(&format!(
        "projects/moor-gce/zones/europe-west1-b/instances/{member}"
    ));
    rig.gce.set_resource(
        &group(&name),
        Some(json!({"name": name, "instances": [instance]})),
    );
    let before = rig.resources();
    let ip = rig.serve(&internal(1)).await;
    assert_eq!(rig.gce.serving(&ip).unwrap().backends, [member].into());
    rig.delete_all(&before).await;
}

#[tokio::test]
async fn load_balancers_without_a_service_are_found() {
    let mut rig = Rig::new().await;
    for each in [service(1), internal(2), service(3)] {
        rig.serve(&each).await;
    }
    Arc::make_mut(&mut rig.intent.services).retain(|_, wanted| wanted.service.name == "web-3");
    let found = rig.balancers.leftovers.find(&rig.intent).await.unwrap();
    assert_eq!(found.len(), 2);
    assert!(found[0].contains(&service(1).balancer_name()));
    assert!(found[1].contains(&service(2).balancer_name()));
}
