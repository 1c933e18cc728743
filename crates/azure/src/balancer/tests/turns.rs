//! Services take turns, and narrowing goes first.

use super::*;

impl AzureRig {
    /// Reads once and sends all that is ready, whatever comes of it.
    pub(super) async fn round(&mut self) {
        for step in self.plan().await.stages.into_iter().take(1).flatten() {
            _ = step.apply(&Permit::unlimited()).await;
        }
    }
}

#[tokio::test]
async fn a_service_that_never_stops_changing_holds_up_no_other() {
    let edits: [fn(usize) -> String; 3] = [
        |n| format!("TCP/80 azure-pip-tags=n={n}"),
        |n| format!("TCP/80 TCP/{} range=10.{n}.0.0/16", 100 + n),
        |n| format!("TCP/{}", 100 + n),
    ];
    for edit in edits {
        let mut azure = AzureRig::small().await;
        azure.want("restless", "TCP/80");
        azure.want("web", "TCP/80");
        azure.settle().await;
        azure.want("web", "TCP/80 TCP/81 range=192.0.2.0/24");
        azure.want("late", "TCP/80");
        azure.want("inner", "TCP/80 internal");
        for round in 0..7 {
            azure.want("restless", &edit(round));
            azure.round().await;
            assert!(
                !azure.cloud.admits(STRANGER, &azure.ingress("web")[0], 80),
                "{}",
                edit(round)
            );
        }
        azure.run(0).await;
        assert_eq!(azure.ports("web"), [80, 81], "{}", edit(0));
        assert!(
            ["late", "inner"]
                .iter()
                .all(|it| azure.ingress(it).len() == 1 && azure.backends(it) == ["plain-0"]),
            "{}",
            edit(0)
        );
    }
}

#[tokio::test]
async fn a_rule_that_azure_rejects_delays_a_narrowing_by_one_write_at_most() {
    for head_start in 0..2 {
        let mut azure = AzureRig::small().await;
        azure.want("restless", "TCP/80");
        azure.want("web", "TCP/80");
        azure.settle().await;
        for round in 0..head_start + 2 {
            azure.want(
                "restless",
                &format!("TCP/80 azure-allowed-service-tags=Unknown{round}"),
            );
            if round == head_start {
                azure.want("web", "TCP/80 range=192.0.2.0/24");
            }
            azure.round().await;
            assert!(azure.cloud.admits(FRIEND, &azure.ingress("web")[0], 80));
        }
        azure.run(0).await;
        assert_eq!(
            [azure.admits("web"), azure.admits("restless")],
            [[true, false], [false, false]]
        );
    }
}

#[tokio::test]
async fn a_narrowing_to_a_new_tag_takes_one_write() {
    let mut azure = AzureRig::small().await;
    for words in [
        "",
        "azure-allowed-service-tags=Storage",
        "azure-allowed-service-tags=AzureCloud",
    ] {
        azure.want("web", &format!("TCP/80 {words}"));
        assert!(azure.run(if words.is_empty() { 9 } else { 1 }).await);
    }
    assert!(azure.security_rules().contains("AzureCloud"));
}

#[tokio::test]
async fn sources_are_shut_out_even_if_the_group_has_no_room_for_the_rest() {
    let ranges = |first: usize| {
        Vec::from_iter((0..3000).map(|n| format!("{first}.{}.{}.0/25", n / 250, n % 250))).join(",")
    };
    let mut azure = AzureRig::small().await;
    azure.want(
        "big",
        &format!("TCP/80 azure-allowed-ip-ranges={}", ranges(11)),
    );
    azure.want("web", "TCP/80");
    azure.want("other", "TCP/80");
    azure.settle().await;
    azure.want(
        "web",
        &format!("TCP/80 azure-allowed-ip-ranges={}", ranges(12)),
    );
    azure.want("other", "TCP/80 range=192.0.2.0/24");
    assert!(azure.run(1).await);
    assert!(azure.refusal("web").contains("no room"));
    assert_eq!(
        [azure.admits("web"), azure.admits("other")],
        [[false, false], [true, false]]
    );
}
