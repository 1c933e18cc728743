//! Listings that mislead, writes that fail, and edits by third parties.

use super::*;

#[tokio::test]
async fn a_write_that_failed_late_is_repeated_before_the_address_is_published() {
    for steps in 0..3 {
        let mut site = Site::start(&BY_INTERFACE).await;
        site.want("web", "TCP/80");
        site.run(steps).await;
        site.cloud.fail_next_operation("InternalServerError");
        site.settle().await;
        assert_eq!((site.errors.len(), site.ingress("web").len()), (1, 0));
        site.settle().await;
        site.assert_all_served();
        assert_eq!(site.count(CallKind::Write), 10);
    }
}

#[tokio::test]
async fn listings_that_never_catch_up_cost_no_address_and_leak_none() {
    let mut site = Site::small().await;
    let before = site.cloud.balancer_resources();
    site.cloud.set_stale_listings(true);
    site.want("web", "TCP/80 IPv6");
    site.settle().await;
    site.assert_all_served();
    let address = site.ingress("web").remove(0);

    // Its IP would now have another name.
    site.want("web", "TCP/80 IPv6 IPv4");
    site.restart();
    site.settle().await;
    site.assert_all_served();
    assert!(site.ingress("web").contains(&address));
    site.want("web", "TCP/80");
    site.settle().await;

    site.want("unborn", "TCP/80");
    site.run(1).await;
    site.restart();
    site.delete_all().await;
    site.assert_resources(&before);
}

#[tokio::test]
async fn an_ip_that_is_still_listed_after_its_deletion_is_not_used() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80");
    site.settle().await;
    site.cloud.set_stale_listings(true);
    for words in ["TCP/80 internal", "TCP/80"] {
        site.want("web", words);
        // A write under the listing's ETag is a conflict.
        site.settle().await;
        site.settle().await;
        site.assert_all_served();
    }
    assert!(site.cloud.admits(STRANGER, &site.ingress("web")[0], 80));
}

#[tokio::test]
async fn a_removal_that_failed_late_is_repeated() {
    for steps in 0..2 {
        let mut site = Site::small().await;
        site.want("web", "TCP/80");
        site.want("other", "TCP/81");
        site.settle().await;
        site.delete("web");
        site.run(steps).await;
        site.cloud.fail_next_operation("InternalServerError");
        site.run(1).await;
        site.restart();
        site.settle().await;
        // The security group, the balancer and the IP.
        assert_eq!(site.count(CallKind::Write), 3 - steps);
    }
}

#[tokio::test]
async fn no_service_is_called_removed_on_a_read_that_cannot_show_it() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80");
    let reconciler = site.balancers.reconciler.clone();
    let scope = reconciler.scopes_of(&site.intent).remove(0);
    let earlier = reconciler.clone().read(&scope, &site.intent).await.unwrap();
    site.delete("web");
    let reports = earlier.plan(&site.intent, &Default::default()).reports;
    assert!(matches!(
        reports[&subject("web")].status,
        ServiceStatus::Waiting(_)
    ));

    let proxy = Fault::status(404).on_operation("LoadBalancers_Get");
    site.cloud.server().inject(proxy);
    assert!(reconciler.read(&scope, &site.intent).await.is_err());
}

#[tokio::test]
async fn an_edit_between_a_read_and_a_write_is_a_conflict_and_survives() {
    let mut site = Site::small().await;
    site.want("first", "TCP/22");
    site.settle().await;
    site.want("web", "TCP/80");
    site.run(1).await;
    let plan = site.plan().await;
    // A security rule and a frontend.
    let edits = [2, 4].map(|choice| site.cloud.meddle(choice));
    let theirs = site.cloud.belongings();
    assert_eq!(plan.stages[0].len(), 2);
    for step in &plan.stages[0] {
        let error = step.apply(&Permit::unlimited()).await.unwrap_err();
        assert_eq!(error.class, ErrorClass::Conflict, "{edits:?}");
    }
    site.settle().await;
    site.assert_all_served();
    site.delete_all().await;
    assert_eq!(site.cloud.belongings(), theirs);
    assert_eq!(site.cloud.held_for_services(), [""; 0]);
}

#[tokio::test]
async fn a_429_for_a_locked_resource_is_a_conflict_but_any_other_is_throttling() {
    for (cause, writes) in [("AnotherOperation", 1), ("TooManyCalls", 2)] {
        let mut site = Site::small().await;
        let details = json!([{"code": format!("RetryableErrorDueTo{cause}")}]);
        let body = json!({"error": {"code": "RetryableError", "details": details}});
        let fault = Fault::respond(Response::json(429, &body));
        site.cloud.server().inject(fault.on_method("PUT").times(1));
        site.want("web", "TCP/80");
        site.run(1).await;
        assert_eq!(site.count(CallKind::Write), writes, "{cause}");
    }
}
