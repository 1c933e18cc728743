//! Failed writes, restarts, and listings that are behind or denied.

use kubemoor_sim::{Effect, Response};

use super::*;

#[tokio::test]
async fn a_listing_that_is_behind_proves_nothing_gone() {
    for restarts in [false, true] {
        let mut rig = AwsRig::start("").await;
        rig.cloud.server().keep_answers();
        let built = service(1, &[]);
        rig.put(built.clone());
        rig.planned().await.unwrap();
        outlast_lag().await;
        let stale = Fault::new(Effect::Stale(Duration::from_secs(3600)));
        rig.cloud.server().inject(stale.on_kind(CallKind::Read));
        let lost = Fault::new(Effect::LoseReply).on_kind(CallKind::Write);
        rig.cloud.server().inject(lost);
        rig.settle().await.unwrap_err();
        assert_eq!(rig.cloud.held_for_services().len(), 1);
        if restarts {
            rig.restart();
        }
        rig.put_leaving(&built);
        rig.settle().await.unwrap();
        assert!(matches!(
            rig.report(&built).status,
            ServiceStatus::Waiting(_)
        ));
        rig.cloud.server().clear_faults();
        rig.remove(&[built]).await;
        assert_eq!(rig.cloud.held_for_services(), [""; 0]);
    }
}

#[tokio::test]
async fn a_denied_listing_does_not_hide_the_balancer_that_a_service_has() {
    let mut rig = AwsRig::start("").await;
    rig.serve(&service(1, &[NLB])).await;
    let retyped = service(1, &[]);
    let denial = "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>";
    let fault = Fault::respond(Response::text(403, denial));
    (rig.cloud.server()).inject(fault.on_operation("DescribeTargetGroups"));
    rig.put_leaving(&retyped);
    let outcome = rig.settle().await;
    assert_eq!(outcome.unwrap_err().class, ErrorClass::Denied);
    // A policy may allow only the kind in use.
    rig.intent.services = Arc::default();
    rig.serve(&service(2, &[])).await;
}

/// From the `n`th write on, all fail or lose their replies. Then a new process deletes the Service.
#[tokio::test]
async fn nothing_leaks_whichever_write_fails() {
    let tls = [
        ("ssl-cert", CERTIFICATE),
        ("ssl-negotiation-policy", "Strict"),
        ("proxy-protocol", "*"),
    ];
    for (annotations, least) in [
        (&tls[..], 10),
        (&[NLB, ("healthcheck-port", "8080")][..], 8),
    ] {
        let mut rig = AwsRig::start("NLBSecurityGroupMode=Managed").await;
        let (before, built) = (rig.state(), service(1, annotations));
        for n in 0.. {
            let mut survived = false;
            for effect in [Fault::status(400), Fault::new(Effect::LoseReply)] {
                rig.cloud
                    .server()
                    .inject(effect.on_kind(CallKind::Write).after(n));
                survived = rig.offer(&built).await.is_ok();
                rig.cloud.server().clear_faults();

                rig.restart();
                rig.put_leaving(&built);
                rig.cloud
                    .server()
                    .inject(Fault::status(400).on_kind(CallKind::Write).after(n % 4));
                rig.settle().await.ok();
                rig.cloud.server().clear_faults();

                rig.restart();
                rig.remove(&[service(1, &[])]).await;
                assert_eq!(rig.state(), before, "after write {n}");
            }
            if survived {
                assert!(n >= least, "{n}");
                break;
            }
        }
    }
}

#[tokio::test]
async fn an_unused_target_group_is_known_by_its_name_alone() {
    let mut rig = AwsRig::start("").await;
    // Their target groups' names differ only in the hash.
    let named = |n, name: &str| Service {
        name: name.into(),
        ..service(n, &[NLB])
    };
    let (ours, theirs) = (named(1, "storefront-a"), named(2, "storefront-b"));
    rig.cloud
        .server()
        .inject(Fault::status(400).on_operation("CreateLoadBalancer"));
    rig.offer(&theirs).await.unwrap_err();
    rig.intent.services = Arc::default();
    let before = rig.state();
    rig.offer(&ours).await.unwrap_err();
    assert_eq!(rig.state().len(), before.len() + 1);
    rig.restart();
    rig.remove(&[Service {
        ports: vec![port(81, 31000)],
        ..ours
    }])
    .await;
    assert_eq!(rig.state(), before);
}

#[tokio::test]
async fn a_rejected_certificate_costs_no_listener() {
    for kind in [("type", ""), NLB] {
        let mut rig = AwsRig::start("").await;
        rig.serve(&service(1, &[kind, ("ssl-cert", CERTIFICATE)]))
            .await;
        let before = rig.state();
        let broken = service(1, &[kind, ("ssl-cert", &format!("{CERTIFICATE}-missing"))]);
        for _ in 0..2 {
            rig.writes();
            assert_eq!(
                rig.offer(&broken).await.unwrap_err().code,
                "CertificateNotFound"
            );
            assert_eq!(rig.state(), before);
        }
        assert!(!rig.writes().iter().any(|name| name.starts_with("Delete")));
    }
}

#[tokio::test]
async fn a_rejected_replacement_is_not_tried_at_the_listeners_cost_without_end() {
    let duplicate = "<ErrorResponse><Error><Code>DuplicateListener</Code></Error></ErrorResponse>";
    // Whether ELB looks first at the certificate or at the port is not documented.
    for (looks_at_port_first, deletions) in [(false, 1), (true, 4)] {
        let mut rig = AwsRig::start("").await;
        rig.serve(&service(1, &[("ssl-cert", CERTIFICATE)])).await;
        let broken = service(1, &[("ssl-cert", &format!("{CERTIFICATE}-missing"))]);
        for _ in 0..7 {
            assert_eq!(
                rig.offer(&broken).await.unwrap_err().class,
                ErrorClass::Invalid
            );
            assert!(rig.admits(&broken, INSIDER, 80));
            pass(4000).await;
            if looks_at_port_first {
                let fault = Fault::respond(Response::text(400, duplicate)).times(1);
                (rig.cloud.server()).inject(fault.on_operation("CreateLoadBalancerListeners"));
            }
        }
        let log = rig.cloud.server().log();
        assert_eq!(log.count_of("DeleteLoadBalancerListeners"), deletions);
    }
}
