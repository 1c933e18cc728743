//! What upstream built for a corpus of Services, as the end-to-end test `aws::oracle` recorded it.

use super::*;

/// A health rule that several balancers need is named for whichever came first, and upstream
/// does not mark its rules for supplied groups.
fn comparable(resource: &Value) -> Value {
    let owner = regex::Regex::new("health=a[0-9a-f]+").unwrap();
    let mark = regex::Regex::new(r#""kubemoor.io/rule/elb/supplied=a[0-9a-f]+""#).unwrap();
    json!(mark.replace_all(&owner.replace_all(&resource.to_string(), "health"), "null"))
}

#[tokio::test]
async fn we_build_what_upstream_built_and_take_that_over_with_no_write() {
    for corpus in [corpus::DEFAULT, corpus::SHARED] {
        let mut rig = corpus.start().await;
        let (empty, services, theirs) = (rig.state(), corpus.services(), corpus.resources());
        services.iter().for_each(|service| rig.put(service.clone()));

        let listed = rig.listed().await.unwrap();
        let built = rig.serve_all().await;
        let done = rig.applied.iter().map(name).collect();
        assert_eq!(Vec::from_iter(listed.symmetric_difference(&done)), [""; 0]);
        assert_eq!(rig.planned().await.unwrap(), []);
        let ours = rig.state();
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
        for (name, resource) in &theirs {
            assert_eq!(comparable(&ours[name]), comparable(resource), "{name}");
        }

        rig.cloud.set_balancer_resources(theirs);
        rig.restart();
        rig.writes();
        assert_eq!(rig.serve_all().await, built);
        assert_eq!(rig.writes(), [""; 0]);
        for service in &services {
            let said = rig.said(service, EventReason::IgnoredAnnotation);
            assert_eq!(
                said.matches("has no effect").count(),
                said.matches("on a Network").count(),
                "{said}"
            );
            assert!(
                !rig.said(service, EventReason::DoubtfulAnnotation)
                    .contains("slip")
            );
        }
        rig.remove(&services).await;

        // Only upstream's rules for the two supplied groups stay, as they could be an operator's.
        let leftovers = rig.leftovers().await.unwrap();
        assert!(
            leftovers
                .iter()
                .all(|it| it.departed.is_none() && it.evidence.contains("operator's"))
        );
        assert_eq!(
            (leftovers.len(), rig.cloud.held_for_services().len()),
            (2, 2)
        );
        rig.edit(NODE_GROUP, |it| it["_rules"] = json!([]));
        assert_eq!(rig.state(), empty);
    }
}
