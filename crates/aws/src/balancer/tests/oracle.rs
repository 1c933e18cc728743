//! What upstream built for a corpus of Services, as the end-to-end test `aws::oracle` recorded it.

use serde_json::json;

use super::*;

/// A health rule that several balancers need is named for whichever came first.
fn comparable(resource: &Value) -> Value {
    let owner = regex::Regex::new("health=a[0-9a-f]+").unwrap();
    json!(owner.replace_all(&resource.to_string(), "health"))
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
        rig.remove(&services).await;
        assert_eq!(rig.state(), empty);
    }
}
