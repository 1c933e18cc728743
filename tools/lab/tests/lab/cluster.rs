//! The control plane.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kubemoor_lab::{Lab, NodeFixture, Rights, UNINITIALIZED_TAINT, eventually, has_taint};

#[tokio::test]
async fn rights_are_enforced_calls_are_logged_and_data_outlives_the_api_server() -> Result<()> {
    let mut lab = Lab::start().await?;
    let node = lab
        .create_node(NodeFixture::new("a").realistic().pod_cidr("10.244.0.0/24"))
        .await?;
    assert!(has_taint(&node, UNINITIALIZED_TAINT));
    lab.set_ready("a", false).await?;
    for provider in ["azure", "aws", "gce"] {
        lab.user(provider, Rights::controller(provider)).await?;
    }

    let user = lab.user("agent", Rights::node_manager()).await?;
    let nodes = Api::<Node>::all(lab.client_as(&user)?);
    nodes.get("a").await?;
    assert!(nodes.delete("a", &Default::default()).await.is_err());
    assert_eq!(
        lab.calls()?.by("agent").summary(),
        ["get nodes", "delete nodes"]
    );
    eventually("the refusal to be logged", async || {
        anyhow::ensure!(lab.calls()?.forbidden().writes().count() == 1);
        Ok(())
    })
    .await?;
    lab.reset_calls()?;
    assert_eq!(lab.calls()?.count(), 0);

    lab.stop_api_server();
    assert!(nodes.get("a").await.is_err());
    lab.start_api_server().await?;
    assert_eq!(nodes.get("a").await?.metadata.uid, node.metadata.uid);
    assert_eq!(lab.calls()?.by("agent").count(), 1);
    Ok(())
}
