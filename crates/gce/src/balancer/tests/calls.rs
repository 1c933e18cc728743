//! How many reads things cost.

use super::*;

/// Those of load balancers' own resources, since the last time that this was asked.
fn reads(rig: &Rig) -> Vec<String> {
    let calls = rig.gce.server().log().calls().into_iter();
    rig.gce.server().log().reset();
    let reads = calls.filter(|call| call.kind == CallKind::Read);
    let names = reads.map(|call| call.operation);
    names
        .filter(|name| !name.starts_with("instances."))
        .collect()
}

fn add_node(rig: &mut Rig) -> Machine {
    let (machine, mut nodes) = (rig.gce.add_machines(1).remove(0), rig.intent.nodes.to_vec());
    nodes.push(node(&machine));
    rig.intent.nodes = nodes.into();
    rig.intent.nodes_revision += 1;
    machine
}

#[tokio::test]
async fn a_hundred_services_are_built_with_about_twelve_reads_each() {
    let mut rig = Rig::new().await;
    (0..100).for_each(|number| rig.put(service(number)));
    rig.settle().await.unwrap();
    let count = reads(&rig).len();
    println!("{count} reads");
    assert!(count < 1300, "{count}");
}

#[tokio::test]
async fn a_node_change_reads_only_backends_and_the_next_check_reads_all() {
    let mut rig = Rig::new().await;
    let ip = rig.serve(&service(1)).await;
    let firewall = format!("{GLOBAL}/firewalls/k8s-fw-{}", service(1).balancer_name());
    rig.gce.set_resource(&firewall, None);
    reads(&rig);
    let added = add_node(&mut rig);
    rig.settle().await.unwrap();
    assert_eq!(reads(&rig), ["targetPools.get"; 2]);
    assert!(
        rig.gce
            .serving(&ip)
            .unwrap()
            .backends
            .contains(&added.node_name)
    );

    rig.settle().await.unwrap();
    assert!(rig.resources().contains_key(&firewall));
}

#[tokio::test]
async fn a_node_with_a_new_tag_still_reaches_the_firewalls() {
    let mut rig = Rig::new().await;
    rig.serve(&internal(1)).await;
    let name = add_node(&mut rig).node_name;
    let retag = |settings: &mut kubemoor_sim::gce::Settings| settings.tags = vec![name.clone()];
    rig.gce.edit_instance(&name, retag).unwrap();
    rig.settle().await.unwrap();
    let firewall = format!("{GLOBAL}/firewalls/k8s-fw-{}", internal(1).balancer_name());
    let tags = rig.resources()[&firewall]["targetTags"].clone();
    assert!(tags.as_array().unwrap().contains(&name.into()));
}
