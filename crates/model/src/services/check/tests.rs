//! The checker on one Service, `shop/web`, which is published at 192.0.2.1.

use super::*;
use crate::services::{Scheme, ServicePort, Source};

struct Case {
    leaving: bool,
    is_valid: bool,
    request: AddressRequest,
    exclusion: Option<Exclusion>,
    cloud_rule: Membership,
    /// The value of the annotation `ask`.
    ask: &'static str,
}

fn case() -> Case {
    Case {
        leaving: false,
        is_valid: true,
        request: AddressRequest {
            family: IpFamily::V4,
            scheme: Scheme::Public,
            ip: None,
            traits: vec![("tier", "Premium".into())],
        },
        exclusion: None,
        cloud_rule: Membership::Add,
        ask: "",
    }
}

fn passes(effect: &Effect, edit: impl FnOnce(&mut Case)) -> bool {
    let mut case = case();
    edit(&mut case);
    let service = Arc::new(Service {
        namespace: "shop".into(),
        name: "web".into(),
        uid: "12-34".into(),
        annotations: [("ask".into(), case.ask.into())].into(),
        families: vec![IpFamily::V4, IpFamily::V6],
        ports: vec![ServicePort {
            name: String::new(),
            protocol: Protocol::Tcp,
            port: 53,
            node_port: None,
            app_protocol: None,
        }],
        ingress: vec![Ingress::Ip("192.0.2.1".into())],
        ..Service::default()
    });
    let parsed = Parsed {
        sources: Sources::from_iter([Source::from("10.0.0.0/8")]),
        basics: (),
        spec: case.is_valid.then_some(()).ok_or("invalid".into()),
        addresses: vec![case.request],
        watched_labels: Vec::new(),
        warnings: Vec::new(),
        unenforced: None,
    };
    let wanted = Wanted {
        service,
        leaving: case.leaving,
        revision: 0,
        parsed: Arc::new(parsed),
    };
    let node = BackendNode {
        name: "a".into(),
        provider_id: Some(ProviderId::new("aws:///eu-west-1a/i-0123456789abcdef0")),
        labels: Default::default(),
        internal_ips: Vec::new(),
        exclusion: case.exclusion,
    };
    let intent = ServiceIntent {
        cluster_name: String::new(),
        cluster_id: String::new(),
        services: Arc::new([(wanted.service.subject(), wanted)].into()),
        nodes: [node].into(),
        nodes_revision: 0,
    };
    let mut marks = MarkIndex::default();
    (intent.services.values()).for_each(|it| marks.insert(&it.service));
    let checker = Checker {
        marks: &marks,
        intent: &intent,
        own: None,
        cloud_rule: &|_, _| case.cloud_rule.clone(),
    };
    checker.check(effect).is_ok()
}

#[test]
fn only_what_bears_our_mark_may_go() {
    let may_go = |mark: &str| {
        let (what, mark) = ("x".into(), mark.into());
        passes(&Effect::Remove { what, mark }, |_| {})
    };
    assert!(
        ["A1234-TCP-80", "other/x,shop/web", "192.0.2.1"]
            .into_iter()
            .all(may_go)
    );
    assert!(
        !["a9999-TCP-80", "shop/web-2", "192.0.2.10"]
            .into_iter()
            .any(may_go)
    );
}

#[test]
fn an_entry_goes_only_if_its_address_is_marked_and_not_for_being_named() {
    let address = IpAddr::from([203, 0, 113, 7]);
    let entry = |mark: &str| Effect::RemoveEntry {
        what: "an entry".into(),
        address,
        mark: mark.into(),
    };
    assert!(!passes(&entry("other/web"), |_| {}));
    assert!(passes(&entry("shop/web"), |_| {}));
    assert!(!passes(&entry(""), |case| case.request.ip = Some(address)));
}

#[test]
fn an_address_goes_only_with_its_service_or_when_a_valid_spec_asks_for_another() {
    let address = HeldAddress {
        address: "192.0.2.1".into(),
        scheme: Scheme::Public,
        traits: vec![("tier", "PREMIUM".into())],
    };
    let mark = "shop/web".into();
    let loss = &Effect::LoseAddress { address, mark };
    assert!(!passes(loss, |_| {}));
    assert!(!passes(loss, |case| case.request.ip = "192.0.2.1".parse().ok()));
    assert!(passes(loss, |case| case.leaving = true));
    assert!(passes(loss, |case| case.request.ip = "192.0.2.2".parse().ok()));
    assert!(passes(loss, |case| case.request.scheme = Scheme::Internal));
    assert!(passes(loss, |case| case.request.family = IpFamily::V6));
    assert!(passes(loss, |case| case.request.traits[0].1 = "Standard".into()));
    assert!(!passes(loss, |case| case
        .request
        .traits
        .push(("tier", "Standard".into()))));
    assert!(!passes(loss, |case| {
        (case.request.scheme, case.is_valid) = (Scheme::Internal, false);
    }));
}

#[test]
fn a_backend_goes_only_for_a_cause() {
    let loss = |id: &str| Effect::LoseBackends {
        what: "pool".into(),
        mark: "a1234".into(),
        targets: vec![Target {
            provider_id: Some(ProviderId::new(format!("aws:///{id}"))),
            ..Target::default()
        }],
    };
    let of_node = &loss("i-0123456789abcdef0");
    assert!(passes(&loss("i-0aaaaaaaaaaaaaaa0"), |_| {}));
    assert!(!passes(of_node, |_| {}));
    assert!(!passes(of_node, |case| case.exclusion = Some(Exclusion::Draining)));
    assert!(passes(of_node, |case| case.exclusion = Some(Exclusion::Labelled)));
    assert!(passes(of_node, |case| case.cloud_rule =
        Membership::Remove("no".into())));
    assert!(passes(of_node, |case| case.leaving = true));
}

#[test]
fn only_an_allowed_source_is_let_in() {
    let admits = |mark: &str, source: &str| {
        let opening = Effect::Admit {
            what: "rule".into(),
            mark: mark.into(),
            port: None,
            sources: Sources::from_iter([source.into()]),
        };
        passes(&opening, |_| {})
    };
    assert!(admits("a1234", "10.1.0.0/16"));
    assert!(!admits("a1234", "0.0.0.0/0") && !admits("a1234", "Internet"));
    assert!(!admits("a9999", "10.1.0.0/16"));
}

#[test]
fn a_served_service_gains_a_family_only_by_its_annotation() {
    let gain = |family| Effect::GainFamily {
        what: "rule".into(),
        mark: "a1234".into(),
        family,
        asked_by: "ask",
    };
    assert!(passes(&gain(IpFamily::V4), |_| {}));
    for (ask, may) in [("", false), ("ipv4", false), ("dualstack", true)] {
        assert_eq!(passes(&gain(IpFamily::V6), |case| case.ask = ask), may);
    }
}

#[test]
fn live_connections_end_only_when_they_are_no_longer_asked_for() {
    let cut = |connections| Effect::Disconnect {
        what: "link".into(),
        mark: "shop/web".into(),
        connections,
        asked_by: "ask".into(),
    };
    assert!(!passes(&cut(1), |case| case.ask = "true"));
    assert!(!passes(&cut(1), |case| case.is_valid = false));
    assert!(passes(&cut(0), |case| case.ask = "true"));
    assert!(passes(&cut(1), |case| (case.ask, case.leaving) = ("true", true)));
    assert!(passes(&cut(1), |_| {}));
}

#[test]
fn a_port_may_be_shut_for_the_protocol_that_it_has_lost() {
    let shut = |protocol| Effect::ShutOutOf {
        what: "rule".into(),
        mark: "a1234".into(),
        protocol,
        port: 53,
        sources: Sources::from_iter(["10.0.0.0/8".into()]),
    };
    assert!(passes(&shut(Protocol::Udp), |_| {}));
    assert!(!passes(&shut(Protocol::Tcp), |_| {}));
}
