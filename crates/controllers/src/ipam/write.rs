//! The writes that give a Node its pod CIDRs.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use ipnet::IpNet;

use crate::{
    cluster::{Cluster, ClusterError, NodePatch, NodeRecord},
    keys::CIDR_FENCE_ANNOTATION,
    routes::condition::Network,
    run::DEFAULT_WRITERS,
};

/// The API server abandons a request after this long.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

/// Makes sure that no write of an earlier process can still give one of `nodes` a block.
///
/// Such a write names the version of the Node that it read, so any change to the Node voids it.
/// If it has landed already, we learn that here.
pub(super) async fn fence(cluster: &Cluster, mut nodes: Vec<Arc<NodeRecord>>) {
    nodes.retain(|node| node.pod_cidrs.is_empty());
    let mark = NodePatch::Annotation(
        CIDR_FENCE_ANNOTATION,
        Some(uuid::Uuid::new_v4().to_string()),
    );
    let why = "an earlier process may be giving it a pod CIDR";
    let plan = |node: &NodeRecord| node.pod_cidrs.is_empty().then(|| mark.clone().because(why));
    let fence_one = |node: Arc<NodeRecord>| async move {
        // What refuses this write for good would refuse the earlier one too.
        while let Err(ClusterError::OutcomeUnknown(cause) | ClusterError::Conflict(cause)) =
            cluster.amend_node(&node, plan).await
        {
            tracing::warn!(
                node = &*node.name,
                cause,
                "no pod CIDR is given out until this Node can be written"
            );
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let fence_all = stream::iter(nodes).for_each_concurrent(DEFAULT_WRITERS, fence_one);
    let _ = tokio::time::timeout(REQUEST_LIFETIME, fence_all).await;
}

/// Gives `node` the `cidrs`, unless it has any. `routed` says that the cloud routes them already.
pub(super) async fn assign(
    cluster: &Cluster,
    node: &NodeRecord,
    cidrs: &[IpNet],
    routed: bool,
) -> Result<(), ClusterError> {
    let plan = |node: &NodeRecord| {
        let mut edits = Vec::new();
        if node.pod_cidrs.is_empty() {
            let mut edit = NodePatch::PodCidrs(cidrs.to_vec()).because("it has no pod CIDR");
            if node.annotations.get(CIDR_FENCE_ANNOTATION).is_some() {
                edit.patch
                    .push(NodePatch::Annotation(CIDR_FENCE_ANNOTATION, None));
            }
            edits.push(edit);
        }
        if routed && node.pod_cidrs.iter().all(|cidr| cidrs.contains(cidr)) {
            edits.extend(Network::IMPLICIT.patch(node));
        }
        Ok::<_, ClusterError>(edits)
    };
    let written = cluster.edit_node(node, plan).await?;
    if node.pod_cidrs.is_empty() && written.pod_cidrs == cidrs {
        tracing::info!(node = &*node.name, ?cidrs, "assigned pod CIDRs");
    }
    Ok(())
}
