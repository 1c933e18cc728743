//! IPv6 and dual stack.

use IpFamily::{V4, V6};
use kubemoor_sim::Carrying;

use super::{calls::reads, faults::refusal, *};

const HTTP: (u16, Protocol) = (80, Protocol::Tcp);

fn asking(service: Service, value: &str) -> Service {
    annotated(service, ASK, value)
}

fn families_of(ips: &[String]) -> Vec<IpFamily> {
    Vec::from_iter(ips.iter().map(|ip| IpFamily::of(ip.parse().unwrap())))
}

#[tokio::test]
async fn a_new_service_gets_the_families_of_its_spec_in_their_order() {
    let mut project = Project::with_ipv6().await;
    let before = project.resources();
    for plain in [service(1), internal(1), local(service(1), 31000)] {
        for families in [&[V4, V6][..], &[V6, V4], &[V6]] {
            let service = with_families(plain.clone(), families);
            let ips = project.serve_all(&service).await;
            assert_eq!(families_of(&ips), families);
            let is_canonical =
                |ip: &String| *ip == ip.parse::<std::net::IpAddr>().unwrap().to_string();
            assert!(ips.iter().all(is_canonical) && project.events().is_empty());
            // Google's probes of each address get through to each Node.
            let wiring = project.gce.wiring();
            assert_eq!(wiring.listeners.len(), families.len());
            for listener in &wiring.listeners {
                let from = [listener.health_check.as_ref().unwrap().from.into()];
                let verdict = wiring.hosts[0].inbound.iter().find(|it| it.sources == from);
                assert!(verdict.unwrap().allows, "{listener:?}");
            }
            project.restart("").await;
            assert_eq!(project.planned().await.unwrap(), []);
            project.clear(&before).await;
        }
    }
}

#[tokio::test]
async fn a_served_service_gains_ipv6_only_when_asked_and_ipv4_is_not_written() {
    for plain in [service(1), internal(1)] {
        let mut project = Project::with_ipv6().await;
        let ip = project.serve(&plain).await;
        let as_upstream = project.resources();
        reads(&project);
        project.settle().await.unwrap();
        let usual_reads = reads(&project).len();

        assert_eq!(project.serve_all(&dual(plain.clone())).await, [&*ip]);
        assert!(project.event("IPFamilyNotServed").contains(ASK));
        assert_eq!(reads(&project).len(), usual_reads);
        assert_eq!(project.resources(), as_upstream);

        let ips = (project.serve_all(&asking(dual(plain.clone()), "dualstack"))).await;
        assert_eq!((&ips[0], families_of(&ips)), (&ip, vec![V4, V6]));
        let is_new = |path: &String| !as_upstream.contains_key(path);
        assert!(project.applied.iter().all(|it| is_new(&it.resource)));
        assert_eq!(project.serve_all(&dual(plain.clone())).await, ips);

        assert_eq!(
            project
                .serve_all(&asking(dual(plain.clone()), "ipv4"))
                .await,
            [ip]
        );
        assert!(project.applied.iter().all(|it| is_new(&it.resource)));
        assert_eq!(project.resources(), as_upstream);
        assert_eq!(project.current(&plain).finalizers.len(), 1);
    }
}

#[tokio::test]
async fn source_ranges_of_one_family_admit_nobody_of_the_other() {
    for plain in [service(1), internal(1)] {
        let mut project = Project::with_ipv6().await;
        let mut service = dual(plain);
        for (ranges, admitted) in [
            (&["0.0.0.0/0"][..], [true, false, false]),
            (&[], [true, true, true]),
            (&["2001:db8:a::/48"], [false, true, false]),
            (&["192.0.2.0/24", "2001:db8:b::/48"], [true, false, true]),
            (&["office"], [false, false, false]),
        ] {
            service.source_ranges = ranges.iter().map(ToString::to_string).collect();
            let ips = project.serve_all(&service).await;
            let clients = [("192.0.2.7", 0), ("2001:db8:a::7", 1), ("2001:db8:b::7", 1)];
            let reached = clients.map(|(client, at)| project.reaches(client, &ips[at], HTTP));
            assert_eq!(reached, admitted, "{ranges:?}");
        }
    }
}

#[tokio::test]
async fn a_refused_service_keeps_both_addresses_and_follows_sources_and_nodes() {
    let mut project = Project::with_ipv6().await;
    let ips = project.serve_all(&dual(service(1))).await;
    let mut refused = annotated(dual(service(1)), TIER, "Standard");
    refused.source_ranges = vec!["2001:db8:b::/48".into()];
    project.put(refused);
    calls::add_node(&mut project);
    project.settle().await.unwrap();
    let refusal = &project.refusals()[0];
    assert!(refusal.contains("IPv6") && refusal.contains(&format!("{TIER}: Standard")));
    assert!(project.reaches("2001:db8:b::7", &ips[1], HTTP));
    for ip in &ips {
        assert!(project.open_ports(ip).is_empty());
        assert_eq!(project.gce.serving(ip).unwrap().backends.len(), 5);
    }
}

/// What is in the way of IPv6, by a word of its cause. Each leaves IPv4 as upstream builds it.
#[tokio::test]
async fn where_ipv6_cannot_be_had_only_a_service_that_asks_is_refused() {
    for cause in [
        "no external IPv6 range",
        "Premium",
        "none of that name",
        "no instance of theirs",
        "firewall-rules-management",
        "regionHealthChecks.get",
        "regionBackendServices.insert",
    ] {
        let (mut project, mut service) = (Project::new().await, dual(service(1)));
        if cause != "no external IPv6 range" {
            project.gce.enable_ipv6();
        }
        let before = project.resources();
        match cause {
            "no external IPv6 range" => {}
            "Premium" => service = annotated(service, TIER, "Standard"),
            "none of that name" => service = annotated(service, IPV6_SUBNET, "../x"),
            "no instance of theirs" => project.machines.iter().for_each(|it| {
                (project
                    .gce
                    .edit_instance(&it.node_name, |it| it.dual_stack = false))
                .unwrap();
            }),
            "firewall-rules-management" => {
                project
                    .restart("firewall-rules-management = Disabled")
                    .await;
                service.source_ranges = vec!["0.0.0.0/0".into()];
            }
            method => project
                .gce
                .server()
                .inject(refusal(403, "forbidden").on_operation(method)),
        }
        // The cause comes with the address. Later reports only say how to ask for IPv6.
        project.put(service.clone());
        while project.current(&service).ingress.is_empty() && !project.run(1).await {}
        assert!(
            project.event("IPFamilyNotServed").contains(cause),
            "{:?}",
            project.events()
        );
        assert_eq!(
            families_of(&project.serve_all(&service).await),
            [V4],
            "{cause}"
        );
        assert!(project.resources().keys().all(|it| !it.contains("-v6")));
        assert_eq!(project.current(&service).finalizers.len(), 1);

        project.put(asking(service.clone(), "dualstack"));
        let said = match project.settle().await {
            Ok(()) => project.refusals().concat(),
            Err(error) => error.message,
        };
        assert!(said.contains(cause), "{cause}: {said}");
        assert_eq!(project.current(&service).ingress.len(), 1);
        project.clear(&before).await;
    }
}

#[tokio::test]
async fn a_service_that_turns_internal_does_not_stay_public_for_want_of_ipv6() {
    let mut project = Project::with_ipv6().await;
    let public = project.serve_all(&dual(service(1))).await;
    let private = (project.serve_all(&annotated(dual(service(1)), TYPE, "Internal"))).await;
    assert!(matches!(&private[..], [ip] if ip.starts_with("10.")));
    assert!(public.iter().all(|ip| project.gce.serving(ip).is_none()));
}

#[tokio::test]
async fn ingress_gce_keeps_its_services_and_its_rules() {
    let mut project = Project::with_ipv6().await;
    let name = service(1).balancer_name();
    let theirs = serde_json::json!({
        "name": format!("{name}-v6"), "loadBalancingScheme": "EXTERNAL", "backendService": "theirs",
        "description": r#"{"networking.gke.io/service-name":"default/web-1"}"#,
    });
    (project.gce).set_resource(&format!("{REGION}/forwardingRules/{name}-v6"), Some(theirs));
    let before = project.resources();
    project.put(annotated(
        dual(service(2)),
        "cloud.google.com/l4-rbs",
        "enabled",
    ));
    project.put(dual(service(1)));
    project.settle().await.unwrap();
    let status = &project.reports[&service(2).subject()].status;
    assert!(matches!(status, ServiceStatus::LeftToOthers(_)));
    assert!(project.refusals()[0].contains("someone else's forwarding rule"));
    assert!(project.leftovers().await.unwrap().is_empty());
    project.clear(&before).await;
    assert_eq!(project.writes(), 0);

    // It goes by this finalizer before it looks at a rule, and ours have none of its names.
    let only_ipv6 = with_families(service(3), &[V6]);
    project.serve_all(&only_ipv6).await;
    assert!(
        (project.current(&only_ipv6).finalizers).contains(&"gke.networking.io/l4-netlb-v1".into())
    );
    let is_theirs = |name: &str| name.starts_with("k8s2-") || name.ends_with("-ipv6");
    assert!(
        !project
            .resources()
            .keys()
            .any(|it| is_theirs(crate::names::last_segment(it)))
    );
}

#[tokio::test]
async fn a_node_that_ipv6_cannot_reach_is_named() {
    let mut project = Project::with_ipv6().await;
    let [plain, _, _, astray] = [0, 1, 2, 3].map(|at| project.machines[at].node_name.clone());
    (project
        .gce
        .edit_instance(&plain, |it| it.dual_stack = false))
    .unwrap();
    (project
        .gce
        .edit_instance(&astray, |it| it.subnet = "balancers"))
    .unwrap();
    project.put(dual(service(1)));
    project.settle().await.unwrap();
    let events = project.events();
    for (name, cause) in [(plain, "no IPv6 address"), (astray, "wrongSubnetwork")] {
        let names_it = |it: &&Event| it.message.contains(&name) && it.message.contains(cause);
        assert!(events.iter().any(names_it), "{events:?}");
    }
    assert_eq!(
        project
            .gce
            .serving(&project.ip(&service(1)))
            .unwrap()
            .backends
            .len(),
        4
    );
}
