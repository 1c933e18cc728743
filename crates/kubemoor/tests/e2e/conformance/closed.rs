//! A request to restrict a Service takes effect as far as it can, and a Node speaks only for itself.

use anyhow::{Result, ensure};
use kubemoor_lab::{ServiceFixture, eventually};
use serde_json::json;

use super::{
    dialect::Dialect,
    scene::{IN_OFFICE, OFFICE, STRANGER, Scene, annotated},
};
use crate::services::node_of;

async fn wait_admitted<C: Dialect>(
    scene: &Scene<'_, C>,
    address: &str,
    expected: [bool; 2],
) -> Result<()> {
    eventually(
        "the office and a stranger to fare as expected",
        async || {
            let admitted =
                [IN_OFFICE, STRANGER].map(|source| scene.cloud.admits(source, address, 80));
            ensure!(admitted == expected, "they are admitted: {admitted:?}");
            Ok(())
        },
    )
    .await
}

pub(super) async fn a_slip_in_a_range_never_leaves_a_service_open<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    for (number, kind) in C::KINDS.iter().enumerate() {
        let name = &format!("slipped-{number}");
        let address = &scene.serve(annotated(name, kind)).await?;
        // Host bits are a fault on one cloud only, and no IPv6 client reaches an IPv4 address.
        for (ranges, expected) in [
            (&[OFFICE, "198.51.100.7/24"][..], [true, false]),
            (&[], [true, true]),
            (&["2001:db8::/32"], [false, false]),
            (&[OFFICE], [true, false]),
        ] {
            let edit = json!({"spec": {"loadBalancerSourceRanges": ranges}});
            scene.lab.edit_service(name, edit).await?;
            wait_admitted(scene, address, expected).await?;
        }
        ensure!(scene.lab.wait_address(name).await? == *address);
    }
    Ok(())
}

pub(super) async fn a_misspelt_restriction_opens_nothing<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let (key, value) = C::INTERNAL;
    let slip = &key.replace("balancer", "balncer");
    let untouched = scene.cloud.balancer_resources();
    scene
        .lab
        .create_service(ServiceFixture::new("private").annotation(slip, value))
        .await?;
    scene
        .wait_event("private", "SyncLoadBalancerFailed", key)
        .await?;
    scene.wait_empty_plan().await?;
    ensure!(scene.cloud.balancer_resources() == untouched);

    // Once it is served, the same slip doesn't make it public.
    let spell = |right: Option<&str>, wrong: Option<&str>| json!({"metadata": {"annotations": {key: right, slip: wrong}}});
    scene
        .lab
        .edit_service("private", spell(Some(value), None))
        .await?;
    let address = scene.lab.wait_address("private").await?;
    scene
        .lab
        .edit_service("private", spell(None, Some(value)))
        .await?;
    scene.join(2).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2]).await?;
    let said = scene.explain("private").await?;
    let is_private = said["reachableFrom"]
        .as_str()
        .is_some_and(|it| it.ends_with("private address"));
    ensure!(
        is_private && said["ingress"] == json!([address]) && said["changes"] == json!([]),
        "{said:#}"
    );

    // A public one is served on with a warning, and can still be changed.
    let address = scene.serve(ServiceFixture::new("public")).await?;
    scene
        .lab
        .edit_service("public", spell(None, Some(value)))
        .await?;
    scene
        .wait_event("public", "DoubtfulAnnotation", key)
        .await?;
    scene.add_port("public").await?;
    scene.wait_backends(&address, &[80, 81], &[0, 1, 2]).await
}

pub(super) async fn a_stale_node_takes_no_live_machine_out<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let mut addresses = Vec::new();
    for (number, kind) in C::KINDS
        .iter()
        .copied()
        .chain([&[C::INTERNAL][..]])
        .enumerate()
    {
        addresses.push(
            scene
                .serve(annotated(&format!("shared-{number}"), kind))
                .await?,
        );
    }
    for name in ["a-stale", "z-stale"] {
        let mut twin = scene.machines[0].clone();
        twin.node_name = name.into();
        let excluded = node_of(&twin).label(
            "node.kubernetes.io/exclude-from-external-load-balancers",
            "",
        );
        scene.lab.create_node(excluded).await?;
    }
    scene.join(2).await?;
    scene.wait_empty_plan().await?;
    for address in &addresses {
        scene.wait_backends(address, &[80], &[0, 1, 2]).await?;
    }
    // Nor does its deletion.
    scene
        .lab
        .nodes()
        .delete("a-stale", &Default::default())
        .await?;
    scene.join(3).await?;
    scene.wait_empty_plan().await?;
    for address in &addresses {
        scene.wait_backends(address, &[80], &[0, 1, 2, 3]).await?;
    }
    Ok(())
}
