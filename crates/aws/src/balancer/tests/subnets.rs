//! Which subnets a balancer has, and how a Classic one gets to others.

use super::*;

const PLAIN: &str = "subnet-00000000000000002";

impl AwsRig {
    fn subnets(&self, service: &Service) -> Value {
        self.state()[&format!("classic/{}", service.balancer_name())]["Subnets"].clone()
    }
}

#[tokio::test]
async fn every_subnet_can_be_replaced_though_the_last_can_never_be_detached() {
    for (from, to) in [
        ("public-b", "public-plain"),
        ("public-a", "public-b"),
        ("public-b,public-c", "public-plain"),
        ("public-b,public-c", "public-plain,public-untagged"),
    ] {
        let mut rig = AwsRig::start("").await;
        let (moved, model) = (
            service(1, &[("subnets", to)]),
            service(2, &[("subnets", to)]),
        );
        rig.serve(&service(1, &[("subnets", from)])).await;
        rig.serve(&moved).await;
        assert_eq!(rig.errors, []);
        rig.serve(&model).await;
        assert_eq!(rig.subnets(&moved), rig.subnets(&model), "{from} to {to}");
    }
}

#[tokio::test]
async fn a_subnet_in_use_stays_while_it_is_eligible() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start("").await;
        rig.serve(&service(1, &[kind])).await;
        rig.cloud
            .set_subnet_role("public-plain", "kubernetes.io/role/elb");
        rig.writes();
        rig.restart();
        rig.serve(&service(1, &[kind])).await;
        assert_eq!(rig.writes(), [""; 0]);

        let new = service(2, &[]);
        rig.serve(&new).await;
        assert_eq!(rig.subnets(&new)[0], PLAIN);
    }
}

#[tokio::test]
async fn a_subnet_that_is_no_longer_eligible_is_left() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[]));
    rig.serve(&service(1, &[("subnets", "private-b")])).await;
    rig.serve(&web).await;
    let public = ['a', 'b', 'c'].map(|zone| format!("subnet-0a00000000000000{zone}"));
    assert_eq!(rig.subnets(&web), json!(public));
}
