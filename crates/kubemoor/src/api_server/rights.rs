//! Waiting for the rights without which a leader could do only half its work.

use std::time::Duration;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::{Api, Client, api::PostParams};
use kubemoor_controllers::describe;
use tokio::time::sleep;

const PERIOD: Duration = Duration::from_secs(2);
/// Where the controllers record what they have done in a cloud.
const PATCHED: [&str; 3] = ["nodes", "nodes/status", "services/status"];

/// Returns once the API server says that `client` may patch Nodes and the status of Services.
pub(crate) async fn wait(client: Client) {
    let reviews = Api::all(client);
    let mut said = String::new();
    for resource in PATCHED {
        loop {
            let obstacle = match may_patch(&reviews, resource).await {
                Ok(true) => break,
                Ok(false) => format!("it may not patch {resource}; apply rbac.yaml"),
                Err(error) => describe(&error),
            };
            if obstacle != said {
                tracing::warn!("the controller waits for its rights: {obstacle}");
                said = obstacle;
            }
            sleep(PERIOD).await;
        }
    }
}

async fn may_patch(reviews: &Api<SelfSubjectAccessReview>, path: &str) -> kube::Result<bool> {
    let mut parts = path.split('/').map(str::to_owned);
    let attributes = ResourceAttributes {
        verb: Some("patch".into()),
        resource: parts.next(),
        subresource: parts.next(),
        ..Default::default()
    };
    let review = SelfSubjectAccessReview {
        spec: SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            ..Default::default()
        },
        ..Default::default()
    };
    let answer = reviews.create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
