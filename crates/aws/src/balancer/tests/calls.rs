//! How many calls a round makes.

use super::*;

#[tokio::test]
async fn services_that_need_nothing_share_their_listings() {
    let mut rig = AwsRig::start("").await;
    for n in 1..=6 {
        rig.put(service(n, &[[("type", ""), NLB][usize::from(n % 2)]]));
    }
    rig.serve_all().await;
    rig.restart();
    rig.writes();
    rig.serve_all().await;
    let mut counts = BTreeMap::new();
    let calls = rig.cloud.server().log().calls();
    for call in &calls {
        *counts.entry(call.operation.as_str()).or_insert(0) += 1;
    }
    assert_eq!(
        Vec::from_iter(counts),
        [
            ("DescribeAvailabilityZones", 1),
            ("DescribeInstances", 1),
            ("DescribeListeners", 3),
            ("DescribeLoadBalancerAttributes", 6),
            ("DescribeLoadBalancers", 2),
            ("DescribeRouteTables", 1),
            ("DescribeSecurityGroups", 1),
            ("DescribeSubnets", 1),
            ("DescribeTargetGroups", 1),
            ("DescribeTargetHealth", 3),
        ]
    );
}

#[tokio::test]
async fn waiting_for_an_instance_costs_few_of_elbs_reads() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[NLB]));
    rig.cloud.stop_machine(&rig.machines[0].node_name).unwrap();
    rig.serve(&web).await;
    rig.writes();
    for (seconds, reads) in [(1, 0), (2, 0), (4, 0), (30, 1)] {
        pass(seconds).await;
        rig.serve_all().await;
        let log = rig.cloud.server().log();
        assert_eq!(log.count_of("DescribeTargetHealth"), reads);
    }
}
