//! Policies, locks and narrow roles.

use super::*;

#[tokio::test]
async fn a_policy_that_undoes_tags_withholds_no_address() {
    for (tag, system_tags) in [("env", ""), ("cost", "aks-"), ("service", "aks-")] {
        let mut azure = AzureRig::small().await;
        (azure.config["tags"], azure.config["systemTags"]) = ("env=dev".into(), system_tags.into());
        azure.restart();
        azure.cloud.restrict(Restriction::Tagged(tag, "prod"));
        for name in ["web", "late"] {
            azure.want(name, "TCP/80 range=192.0.2.0/24");
            for _ in 0..4 {
                azure.round().await;
            }
            azure.run(0).await;
            azure.assert_all_served();
            assert_eq!(azure.admits(name), [true, false]);
        }
        let steps = Vec::from_iter(azure.plan().await.stages.into_iter().flatten());
        assert!(steps.len() >= 4 && steps.iter().all(|it| it.lane.part() == Part::Upkeep));
        // No other Service takes over the shared resources' upkeep from one that backs off.
        let reconciler = azure.balancers.reconciler.clone();
        let read = reconciler
            .clone()
            .read(&reconciler.scopes_of(&azure.intent)[0], &azure.intent)
            .await
            .unwrap();
        let all = Vec::from_iter(steps.iter().flat_map(|it| &it.changes));
        for name in ["web", "late"] {
            let rest = read
                .plan(&azure.intent, &[subject(name)].into())
                .stages
                .into_iter()
                .flatten();
            assert!(rest.flat_map(|it| it.changes).all(|it| all.contains(&&it)));
        }
        azure.delete_all().await;
        assert_eq!(azure.cloud.held_for_services(), [""; 0]);
    }
}

#[tokio::test]
async fn the_tag_that_lists_an_ips_services_is_no_upkeep() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.want("guest", &format!("TCP/81 ip={}", azure.ingress("web")[0]));
    let first = azure.plan().await.stages.remove(0);
    assert!(
        matches!(&first[..], [ip] if ip.lane.part() == Part::Rest && ip.changes[0].resource.starts_with("publicIP"))
    );
}

#[tokio::test]
async fn what_an_administrator_forbids_is_denied_with_azures_code() {
    for (restriction, words, code) in [
        (
            Restriction::ReadOnly("loadBalancers/kubernetes-internal"),
            "internal",
            "ScopeLocked",
        ),
        (
            Restriction::CanNotJoin("subnets/front"),
            "internal azure-load-balancer-internal-subnet=front",
            "LinkedAuthorizationFailed",
        ),
        (
            Restriction::Disallowed("secret"),
            "azure-pip-tags=secret=1",
            "RequestDisallowedByPolicy",
        ),
    ] {
        let mut azure = AzureRig::small().await;
        azure.cloud.restrict(restriction);
        azure.want("odd", &format!("TCP/80 {words}"));
        azure.want("web", "TCP/80");
        azure.settle().await;
        assert_eq!(
            (azure.errors[0].class, &*azure.errors[0].code),
            (ErrorClass::Denied, code)
        );
        assert_eq!(azure.backends("web"), ["plain-0"]);
        azure.cloud.lift_restrictions();
        azure.settle().await;
        azure.assert_all_served();
    }
}

#[tokio::test]
async fn a_lock_on_an_ip_keeps_its_service_but_not_its_ports() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure
        .cloud
        .restrict(Restriction::CanNotDelete("publicIPAddresses"));
    azure.delete("web");
    azure.settle().await;
    assert_eq!(azure.errors[0].code, "ScopeLocked");
    assert!(azure.cloud.serving(&azure.ingress("web")[0]).is_none());
}
