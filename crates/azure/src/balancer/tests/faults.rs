//! Listings that mislead, writes that fail, and edits by third parties.

use super::*;

#[tokio::test]
async fn a_write_that_failed_late_is_repeated_before_the_address_is_published() {
    for steps in 0..3 {
        let mut azure = AzureRig::start(&BY_INTERFACE).await;
        azure.want("web", "TCP/80");
        azure.run(steps).await;
        azure.cloud.fail_next_operation("InternalServerError");
        azure.settle().await;
        assert_eq!((azure.errors.len(), azure.ingress("web").len()), (1, 0));
        azure.settle().await;
        azure.assert_all_served();
        assert_eq!(azure.count(CallKind::Write), 10);
    }
}

#[tokio::test]
async fn listings_that_never_catch_up_cost_no_address_and_leak_none() {
    let mut azure = AzureRig::small().await;
    let before = azure.cloud.balancer_resources();
    azure.cloud.set_stale_listings(true);
    azure.want("web", "TCP/80 IPv6");
    azure.settle().await;
    azure.assert_all_served();
    let address = azure.ingress("web").remove(0);

    // Its IP would now have another name.
    azure.want("web", "TCP/80 IPv6 IPv4");
    azure.restart();
    azure.settle().await;
    azure.assert_all_served();
    assert!(azure.ingress("web").contains(&address));
    azure.want("web", "TCP/80");
    azure.settle().await;

    azure.want("unborn", "TCP/80");
    azure.run(1).await;
    azure.restart();
    azure.delete_all().await;
    azure.assert_resources(&before);
}

#[tokio::test]
async fn an_ip_that_is_still_listed_after_its_deletion_is_not_used() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.cloud.set_stale_listings(true);
    for words in ["TCP/80 internal", "TCP/80"] {
        azure.want("web", words);
        // A write under the listing's ETag is a conflict.
        azure.settle().await;
        azure.settle().await;
        azure.assert_all_served();
    }
    assert!(azure.cloud.admits(STRANGER, &azure.ingress("web")[0], 80));
}

#[tokio::test]
async fn a_removal_that_failed_late_is_repeated() {
    for steps in 0..2 {
        let mut azure = AzureRig::small().await;
        azure.want("web", "TCP/80");
        azure.want("other", "TCP/81");
        azure.settle().await;
        azure.delete("web");
        azure.run(steps).await;
        azure.cloud.fail_next_operation("InternalServerError");
        azure.run(1).await;
        azure.restart();
        azure.settle().await;
        // The security group, the balancer and the IP.
        assert_eq!(azure.count(CallKind::Write), 3 - steps);
    }
}

#[tokio::test]
async fn no_service_is_called_removed_on_a_read_that_cannot_show_it() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80");
    let reconciler = azure.balancers.reconciler.clone();
    let scope = reconciler.scopes_of(&azure.intent).remove(0);
    let earlier = reconciler
        .clone()
        .read(&scope, &azure.intent)
        .await
        .unwrap();
    azure.delete("web");
    let reports = earlier.plan(&azure.intent, &Default::default()).reports;
    assert!(matches!(
        reports[&subject("web")].status,
        ServiceStatus::Waiting(_)
    ));

    let proxy = Fault::status(404).on_operation("LoadBalancers_Get");
    azure.cloud.server().inject(proxy);
    assert!(reconciler.read(&scope, &azure.intent).await.is_err());
}

#[tokio::test]
async fn an_edit_between_a_read_and_a_write_is_a_conflict_and_survives() {
    let mut azure = AzureRig::small().await;
    azure.want("first", "TCP/22");
    azure.settle().await;
    azure.want("web", "TCP/80");
    azure.run(1).await;
    let plan = azure.plan().await;
    // A security rule and a frontend.
    let edits = [2, 4].map(|choice| azure.cloud.meddle(choice));
    let theirs = azure.cloud.belongings();
    assert_eq!(plan.stages[0].len(), 2);
    for step in &plan.stages[0] {
        let error = step.apply(&Permit::unlimited()).await.unwrap_err();
        assert_eq!(error.class, ErrorClass::Conflict, "{edits:?}");
    }
    azure.settle().await;
    azure.assert_all_served();
    azure.delete_all().await;
    assert_eq!(azure.cloud.belongings(), theirs);
    assert_eq!(azure.cloud.held_for_services(), [""; 0]);
}

#[tokio::test]
async fn each_refusal_has_the_class_that_says_what_to_do() {
    use ErrorClass::{Busy, Conflict, Denied, Invalid, Throttled};
    let retryable = |cause: &str| json!({"code": "RetryableError", "details": [{"code": cause}]});
    let bucket = |name: &str| json!({"code": "OperationNotAllowed", "details": [{"code": "TooManyRequests", "target": name}]});
    let code = |code: &str| json!({"code": code});
    for (status, error, class) in [
        (429, code("RetryableError"), Busy),
        (429, retryable("RetryableErrorDueToAnotherOperation"), Busy),
        (429, retryable("ReferencedResourceNotProvisioned"), Busy),
        (429, retryable("RetryableErrorDueToTooManyCalls"), Throttled),
        (429, bucket("VMScaleSetVMActionsResource"), Busy),
        (429, bucket("HighCostGetVMScaleSet30Min"), Throttled),
        (429, code("SubscriptionRequestsThrottled"), Throttled),
        (409, code("AnotherOperationInProgress"), Busy),
        (409, code("ConflictingConcurrentWriteNotAllowed"), Busy),
        (409, code("ScopeLocked"), Denied),
        (409, code("OperationNotAllowed"), Invalid),
        (400, code("ReferencedResourceNotProvisioned"), Busy),
        (400, code("PublicIPCountLimitReached"), Invalid),
        (412, code("PreconditionFailed"), Conflict),
    ] {
        let mut azure = AzureRig::small().await;
        let reply =
            Response::json(status, &json!({"error": error})).with_header("retry-after", 1200);
        azure
            .cloud
            .server()
            .inject(Fault::respond(reply).on_method("PUT"));
        azure.want("web", "TCP/80");
        let step = azure.plan().await.stages.remove(0).remove(0);
        let found = step.apply(&Permit::unlimited()).await.unwrap_err();
        assert_eq!(
            (found.class, azure.count(CallKind::Write)),
            (class, 1),
            "{error}"
        );
        assert!(found.message.contains(error["code"].as_str().unwrap()));
        // The reads go on.
        assert_eq!(azure.plan().await.stages[0].len(), 1);
    }
}

#[tokio::test]
async fn an_ip_that_stays_in_use_after_its_frontend_still_goes() {
    let mut azure = AzureRig::small().await;
    let before = azure.cloud.balancer_resources();
    azure.cloud.set_release_time(Duration::from_secs(60));
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.delete("web");
    while azure.errors.is_empty() {
        azure.run(1).await;
    }
    assert_eq!(
        (azure.errors[0].class, &*azure.errors[0].code),
        (ErrorClass::Busy, "PublicIPAddressCannotBeDeleted")
    );
    advance(60).await;
    azure.restart();
    azure.delete_all().await;
    azure.assert_resources(&before);
}

#[tokio::test]
async fn an_operation_is_followed_through_a_spent_bucket_of_polls() {
    let mut azure = AzureRig::small().await;
    let spent = AzureCloud::compute_throttling("GetOperationResource", Duration::ZERO);
    azure
        .cloud
        .server()
        .inject(Fault::respond(spent).on_kind(CallKind::Poll).times(2));
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.assert_all_served();
}

#[tokio::test]
async fn a_service_over_the_quota_of_ips_holds_up_no_other() {
    let mut azure = AzureRig::small().await;
    azure.cloud.cap_public_ips(0);
    azure.want("web", "TCP/80");
    azure.want("supplied", "TCP/80 azure-pip-name=by-name");
    azure.settle().await;
    assert_eq!(azure.errors[0].code, "PublicIPCountLimitReached");
    assert_eq!(azure.backends("supplied"), ["plain-0"]);
}

#[tokio::test]
async fn an_empty_success_is_asked_again_and_leaks_no_ip() {
    let mut azure = AzureRig::small().await;
    let before = azure.cloud.balancer_resources();
    azure.cloud.set_stale_listings(true);
    azure.want("web", "TCP/80");
    azure.run(1).await;
    for (operation, body) in [("PublicIPAddresses_Get", "{}"), ("LoadBalancers_Get", "")] {
        let empty = Fault::respond(Response::new(200, "application/json", body));
        azure
            .cloud
            .server()
            .inject(empty.on_operation(operation).times(1));
    }
    azure.restart();
    azure.delete_all().await;
    azure.assert_resources(&before);
}

#[tokio::test]
async fn overlapping_ranges_and_a_rule_for_an_application_group_are_written_as_azure_needs() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80 range=192.0.2.0/24 range=192.0.2.8/29");
    azure.settle().await;
    assert_eq!(azure.admits("web"), [true, false]);

    let mut group = azure.cloud.balancer_resources().remove(GROUP).unwrap();
    let link = json!([{"id": format!("{ID_START}/applicationSecurityGroups/web")}]);
    let field = "destinationApplicationSecurityGroups";
    group["properties"]["securityRules"][0]["properties"][field] = link.clone();
    azure.cloud.set_resource(GROUP, group);
    azure.delete_all().await;
    let rule = &azure.cloud.balancer_resources()[GROUP]["properties"]["securityRules"][0];
    assert_eq!(rule["properties"][field], link);
}
