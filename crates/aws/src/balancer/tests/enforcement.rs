//! A restriction holds, or the Service is not built. A served one is warned, and never opened wider.

use kubemoor_model::services::{Ingress, Scheme};

use super::*;

const HIDDEN: (&str, &str) = (
    "target-group-attributes",
    "preserve_client_ip.enabled=false",
);

#[tokio::test]
async fn the_scheme_makes_a_new_balancer_internal_and_never_moves_a_served_one() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start("").await;
        let scheme = |rig: &AwsRig, it| rig.report(it).exposure.as_ref().unwrap().scheme;
        let [new, old] = [1, 2].map(|n| service(n, &[kind, ("scheme", "internal")]));
        rig.serve(&new).await;
        assert_eq!(scheme(&rig, &new), Scheme::Internal);

        rig.serve(&service(2, &[kind, ("scheme", "internet-facing")]))
            .await;
        rig.writes();
        rig.serve(&old).await;
        assert_eq!(
            (scheme(&rig, &old), rig.writes()),
            (Scheme::Public, Vec::new())
        );
        assert!(
            rig.said(&old, EventReason::ImmutableSetting)
                .contains("scheme counts only")
        );

        rig.assert_refused(
            &service(3, &[kind, ("scheme", "Internal")]),
            "must be internal",
        )
        .await;
    }
}

#[tokio::test]
async fn an_annotation_without_effect_is_named_and_a_slip_builds_nothing() {
    let mut rig = AwsRig::start("").await;
    for slip in ["interal", "schema", "security-group"] {
        rig.assert_refused(&service(1, &[(slip, "internal")]), "looks like a slip")
            .await;
    }
    for (n, annotations, word) in [
        (
            2,
            [NLB, ("proxy-protocol", "*")],
            "proxy_protocol_v2.enabled=true",
        ),
        (
            3,
            [CLASSIC, ("eip-allocations", "eipalloc-01")],
            "no effect on a Classic",
        ),
        (4, [NLB, ("nlb-target-type", "ip")], "another controller"),
        (
            5,
            [NLB, ("ssl-certs", CERTIFICATE)],
            "reads is service.beta.kubernetes.io/aws-load-balancer-ssl-cert",
        ),
    ] {
        let web = service(n, &annotations);
        rig.serve(&web).await;
        let said = rig.said(&web, EventReason::IgnoredAnnotation);
        assert!(said.contains(word), "{said}");
    }
}

#[tokio::test]
async fn ranges_that_nothing_would_enforce_are_not_built_but_are_inherited_with_a_warning() {
    let open = AwsRig::start("").await.group_for("open", "0.0.0.0/0");
    let (common, supplied) = (
        format!("ElbSecurityGroup={open}"),
        ("security-groups", &*open),
    );
    for (config, annotations, word) in [
        ("", &[supplied][..], "admits tcp 1-65535 from 0.0.0.0/0"),
        ("", &[("extra-security-groups", &open)], "from 0.0.0.0/0"),
        (&common, &[], "from 0.0.0.0/0"),
        ("", &[NLB, HIDDEN], "clients' addresses"),
        (MANAGED, &[NLB, HIDDEN, supplied], "clients' addresses"),
        (
            "DisableSecurityGroupIngress=true",
            &[NLB],
            "DisableSecurityGroupIngress",
        ),
    ] {
        let mut rig = AwsRig::start(config).await;
        rig.allow_attributes();
        rig.group_for("open", "0.0.0.0/0");
        rig.assert_refused(&narrowed(service(1, annotations)), word)
            .await;

        let everybody = Service {
            source_ranges: vec!["0.0.0.0/0".into()],
            ..service(2, annotations)
        };
        rig.serve(&everybody).await;
        assert_eq!(rig.report(&everybody).events, []);

        let old = narrowed(service(3, annotations));
        rig.inherit(&old).await;
        rig.serve(&old).await;
        assert_eq!(rig.writes(), [""; 0]);
        assert!(
            rig.said(&old, EventReason::SourceRangesIgnored)
                .contains(word)
        );
    }
}

#[tokio::test]
async fn ranges_that_some_group_enforces_are_built() {
    let mut rig = AwsRig::start(MANAGED).await;
    rig.allow_attributes();
    let (office, open) = (
        rig.group_for("office", "192.0.2.0/25"),
        rig.group_for("open", "0.0.0.0/0"),
    );
    let all = [
        &[NLB, HIDDEN][..],
        &[("security-groups", &office)],
        &[("extra-security-groups", &office)],
        &[NLB, ("security-groups", &open)],
    ];
    for (n, annotations) in (1..).zip(all) {
        let web = narrowed(service(n, annotations));
        rig.serve(&web).await;
        assert!(
            rig.admits(&web, INSIDER, 80) && !rig.admits(&web, OUTSIDER, 80),
            "{n}"
        );
        assert_eq!(rig.report(&web).events, []);
    }
    let empty = rig.cloud.add_security_group("empty", None);
    rig.assert_refused(
        &narrowed(service(5, &[("security-groups", &empty)])),
        "none is for its ports",
    )
    .await;
    // The Nodes would admit all that passes the fourth Service's group.
    rig.assert_refused(
        &service(6, &[("security-groups", &open)]),
        "would no longer hold",
    )
    .await;
}

#[tokio::test]
async fn an_edit_that_would_undo_the_ranges_is_refused() {
    let mut rig = AwsRig::start("").await;
    rig.allow_attributes();
    let open = rig.group_for("open", "0.0.0.0/0");
    rig.serve(&narrowed(service(1, &[]))).await;
    rig.serve(&narrowed(service(2, &[NLB]))).await;
    for edit in [
        narrowed(service(1, &[("security-groups", &open)])),
        narrowed(service(1, &[("extra-security-groups", &open)])),
        narrowed(service(2, &[NLB, HIDDEN])),
        service(2, &[NLB, ("security-groups", &open)]),
    ] {
        rig.assert_refused(&edit, "would not be enforced").await;
        assert!(rig.admits(&edit, INSIDER, 80) && !rig.admits(&edit, OUTSIDER, 80));
    }
}

#[tokio::test]
async fn groups_that_a_network_balancer_would_not_get_are_not_built() {
    let mut rig = AwsRig::start("").await;
    let office = rig.group_for("office", "192.0.2.0/24");
    let [new, old] = [1, 2].map(|n| service(n, &[NLB, ("security-groups", &office)]));
    let restored = Service {
        ingress: vec![Ingress::Hostname("a1.elb.example".into())],
        ..service(3, &[NLB, ("security-groups", &office)])
    };
    rig.assert_refused(&restored, "NLBSecurityGroupMode").await;
    rig.assert_refused(&new, "NLBSecurityGroupMode").await;
    rig.inherit(&old).await;
    rig.config = MANAGED.into();
    rig.restart();
    rig.serve(&new).await;
    assert!(rig.admits(&new, INSIDER, 80) && !rig.admits(&new, OUTSIDER, 80));
    assert!(
        rig.said(&old, EventReason::SourceRangesIgnored)
            .contains("security-groups")
    );
    assert!(rig.admits(&old, INSIDER, 80));
}

#[tokio::test]
async fn what_the_cloud_has_can_defeat_the_ranges_too() {
    let mut rig = AwsRig::start("").await;
    rig.allow_attributes();
    rig.serve(&service(1, &[NLB, HIDDEN])).await;
    let still_hidden = narrowed(service(1, &[NLB]));
    rig.serve(&still_hidden).await;
    assert!(
        rig.said(&still_hidden, EventReason::SourceRangesIgnored)
            .contains("enabled=true")
    );

    rig.add_rule(
        NODES,
        json!(["tcp", "30000", "32767", "0.0.0.0/0", "node ports"]),
    );
    rig.assert_refused(&narrowed(service(2, &[NLB])), "30000-32767 from 0.0.0.0/0")
        .await;
}
