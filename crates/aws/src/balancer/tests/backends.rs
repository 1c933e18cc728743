//! Which instances get a Service's traffic.

use super::*;

#[tokio::test]
async fn a_node_change_touches_only_backends() {
    let mut rig = Rig::start("").await;
    rig.serve(&service(1, &[])).await;
    rig.serve(&service(2, &[NLB])).await;
    rig.writes();
    rig.machines.remove(0);
    rig.machines.extend(rig.cloud.add_machines(2));
    rig.cloud
        .edit_instance(&rig.machines[3].node_name, |it| it.tags.clear())
        .unwrap();
    let mut nodes = nodes(&rig.machines).to_vec();
    nodes[0].provider_id = None;
    nodes.push(BackendNode {
        provider_id: Some(kubemoor_model::ProviderId::aws(
            "us-east-1a",
            "i-0123456789abcdef0",
        )),
        ..nodes[1].clone()
    });
    rig.intent.nodes = nodes.into();
    let expected: BTreeSet<_> = rig.machines[..3]
        .iter()
        .map(|it| it.node_name.clone())
        .collect();
    assert_eq!(rig.serve(&service(1, &[])).await.backends, expected);
    assert_eq!(rig.serve(&service(2, &[NLB])).await.backends, expected);
    assert_eq!(
        rig.writes(),
        [
            "DeregisterInstancesFromLoadBalancer",
            "DeregisterTargets",
            "RegisterInstancesWithLoadBalancer",
            "RegisterTargets"
        ]
    );
}
