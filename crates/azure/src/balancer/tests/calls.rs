//! How many calls the work takes.

use super::*;

#[tokio::test]
async fn a_hundred_services_share_their_writes_and_reads() {
    let mut site = Site::start(&BY_INTERFACE).await;
    (0..100).for_each(|number| site.want(&format!("web-{number}"), "TCP/80"));
    site.settle().await;
    site.assert_all_served();
    // The IPs, the balancer, the security group, two models and four machines.
    assert_eq!(site.count(CallKind::Write), 108);

    site.restart();
    site.settle().await;
    assert_eq!(site.count(CallKind::Write), 0);
    assert!(site.count(CallKind::Read) <= 10);

    site.want("late", "TCP/80");
    let plan = site.plan().await;
    assert_eq!(Vec::from_iter(plan.stages.iter().map(Vec::len)), [1, 2]);
}
