//! A stuck Service has a condition with the cause, and any other costs no write for it.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kubemoor_lab::{Lab, ServiceFixture, consistently, eventually, until};
use kubemoor_sim::{CallKind, Fault};
use serde_json::json;

use super::{
    dialect::Dialect,
    scene::{OFFICE, STRANGER, Scene, annotated},
};
use crate::services::USER;

async fn condition(lab: &Lab, service: &str) -> Result<Option<Condition>> {
    let all = lab
        .service(service)
        .await?
        .status
        .and_then(|it| it.conditions);
    Ok((all.into_iter().flatten()).find(|it| it.type_ == "kubemoor.io/LoadBalancerReady"))
}

/// Waits for the condition to have `reason`, and `words` in its message.
async fn wait_stuck(lab: &Lab, service: &str, reason: &str, words: &str) -> Result<()> {
    eventually(&format!("{service} to be {reason}"), async || {
        let found = condition(lab, service).await?;
        let fits = |it: &Condition| {
            it.status == "False" && it.reason == reason && it.message.contains(words)
        };
        ensure!(found.as_ref().is_some_and(fits), "it has {found:?}");
        Ok(())
    })
    .await
}

async fn wait_cleared(lab: &Lab, service: &str) -> Result<()> {
    eventually(&format!("{service} to lose its condition"), async || {
        let found = condition(lab, service).await?;
        ensure!(found.is_none(), "it has {found:?}");
        Ok(())
    })
    .await
}

fn writes(lab: &Lab) -> Result<Vec<String>> {
    let calls = lab.calls()?.by(USER).writes();
    Ok(calls
        .matching(|it| it.resource.starts_with("services"))
        .summary())
}

pub(super) async fn a_refusal_is_written_once_and_goes_with_its_cause<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let (key, _) = C::INVALID;
    scene.serve(ServiceFixture::new("sound")).await?;
    ensure!(condition(&scene.lab, "sound").await?.is_none());
    for name in ["mended", "retyped"] {
        (scene.lab.create_service(annotated(name, &[C::INVALID]))).await?;
        wait_stuck(&scene.lab, name, "Refused", key).await?;
    }

    scene.pause().await?;
    scene.lab.reset_calls()?;
    let log = scene.cloud.server().log();
    log.reset();
    scene.resume()?;
    let lab = &scene.lab;
    until("a read of the cloud", || log.count(CallKind::Read) > 0).await?;
    consistently(
        "no write to a Service",
        Duration::from_secs(3),
        async || {
            ensure!(writes(lab)?.is_empty(), "{:?}", writes(lab)?);
            Ok(())
        },
    )
    .await?;

    let mend = json!({"metadata": {"annotations": {key: null}}});
    lab.edit_service("mended", mend).await?;
    let retype = json!({"spec": {"type": "NodePort"}});
    lab.edit_service("retyped", retype).await?;
    lab.wait_address("mended").await?;
    wait_cleared(lab, "mended").await?;
    wait_cleared(lab, "retyped").await
}

pub(super) async fn a_narrowing_that_fails_shows_as_an_exposure<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let (lab, server) = (&scene.lab, scene.cloud.server());
    let address = scene.serve(ServiceFixture::new("open")).await?;
    let narrowed = scene.serve(ServiceFixture::new("narrowed")).await?;
    lab.reset_calls()?;
    scene.narrow("narrowed", &narrowed).await?;
    scene.wait_empty_plan().await?;
    ensure!(writes(lab)?.is_empty(), "{:?}", writes(lab)?);

    server.inject(Fault::status(403).on_kind(CallKind::Write));
    let ranges = json!({"spec": {"loadBalancerSourceRanges": [OFFICE]}});
    lab.edit_service("open", ranges).await?;
    wait_stuck(lab, "open", "Exposed", "403").await?;
    lab.create_service(ServiceFixture::new("new")).await?;
    wait_stuck(lab, "new", "Failing", "403").await?;
    ensure!(condition(lab, "narrowed").await?.is_none());

    server.clear_faults();
    wait_cleared(lab, "open").await?;
    ensure!(!scene.cloud.admits(STRANGER, &address, 80));
    wait_cleared(lab, "new").await
}
