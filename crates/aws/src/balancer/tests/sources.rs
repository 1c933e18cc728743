//! Who may connect while a Service changes.

use kubemoor_sim::{Fault, Filtering};

use super::*;

const INSIDER: [u8; 4] = [192, 0, 2, 7];
const OUTSIDER: [u8; 4] = [198, 51, 100, 7];

fn narrowed(service: Service) -> Service {
    Service {
        source_ranges: vec!["192.0.2.0/24".into()],
        ..service
    }
}

impl Rig {
    fn admits(&self, service: &Service, source: [u8; 4], port: u16) -> bool {
        let (state, name) = (self.state(), service.balancer_name());
        let balancer = state.values().find(|it| it["LoadBalancerName"] == name);
        let host = balancer.unwrap()["DNSName"].as_str().unwrap();
        self.cloud.admits(source.into(), host, port)
    }
}

#[tokio::test]
async fn a_new_port_never_has_the_old_sources_and_no_welcome_client_is_cut_off() {
    let mut rig = Rig::start("").await;
    let open = service(1, &[NLB]);
    // The new port has the old one's node port, and so its rule on the Nodes.
    let moved = narrowed(Service {
        ports: vec![port(81, 30001)],
        ..open.clone()
    });
    rig.serve(&open).await;
    // One write at a time gets through.
    for round in 0..30 {
        let failure = Fault::status(400).on_kind(CallKind::Write).after(1);
        rig.cloud.server().inject(failure);
        let is_done = rig.offer(&moved).await.is_ok();
        rig.cloud.server().clear_faults();
        assert!(!rig.admits(&moved, OUTSIDER, 81), "{round}");
        assert!([80, 81].iter().any(|it| rig.admits(&moved, INSIDER, *it)));
        if is_done {
            break;
        }
    }
    assert!(rig.admits(&moved, INSIDER, 81) && !rig.admits(&moved, INSIDER, 80));
}

#[tokio::test]
async fn a_change_that_aws_rejects_does_not_keep_the_old_sources_in() {
    let missing = format!("{CERTIFICATE}-missing");
    for kind in [("type", ""), NLB] {
        let mut rig = Rig::start("").await;
        rig.serve(&service(1, &[kind])).await;
        let broken = narrowed(service(1, &[kind, ("ssl-cert", &missing)]));
        rig.offer(&broken).await.unwrap_err();
        assert!(rig.admits(&broken, INSIDER, 80) && !rig.admits(&broken, OUTSIDER, 80));
    }
}

#[tokio::test]
async fn a_node_port_is_not_served_while_its_last_holder_keeps_it_open() {
    let mut rig = Rig::start("").await;
    let on = |n, node_port| Service {
        ports: vec![port(80, node_port)],
        ..service(n, &[NLB])
    };
    rig.serve(&on(1, 30001)).await;
    rig.put(&on(1, 31001), false);
    let heir = narrowed(on(2, 30001));
    let outcome = rig.offer(&heir).await;
    assert!(matches!(outcome, Ok(Standing::Waiting(why)) if why.contains("give up")));
    assert!(!rig.admits(&heir, OUTSIDER, 80));
    rig.serve(&on(1, 31001)).await;
    rig.serve(&heir).await;
    assert!(rig.admits(&heir, INSIDER, 80) && !rig.admits(&heir, OUTSIDER, 80));
}

#[tokio::test]
async fn ranges_that_cannot_be_enforced_earn_a_warning() {
    let mut rig = Rig::start("").await;
    rig.cloud.set_allowed("DescribeTargetGroupAttributes", true);
    rig.cloud.set_allowed("ModifyTargetGroupAttributes", true);
    let group = rig.cloud.add_security_group("supplied", None);
    let hidden = (
        "target-group-attributes",
        "preserve_client_ip.enabled=false",
    );
    for (service, warnings) in [
        (service(1, &[("security-groups", &group)]), 1),
        (service(2, &[NLB, hidden]), 1),
        (service(3, &[NLB]), 0),
    ] {
        let outcome = rig.offer(&narrowed(service)).await;
        let Ok(Standing::Settled(ServiceOutcome::Served { remarks, .. })) = outcome else {
            panic!("{outcome:?}");
        };
        let ignored = remarks
            .iter()
            .filter(|it| it.reason == "SourceRangesIgnored");
        assert_eq!(ignored.count(), warnings);
    }
}
