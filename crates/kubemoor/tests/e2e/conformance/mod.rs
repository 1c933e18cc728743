//! What load balancers do alike on every cloud: one list of scenarios, played through the real
//! controller and a real API server.
//!
//! A scenario starts with a running controller, the Nodes of machines 0 and 1, and no Service. It
//! must leave the cloud as it found it. `KUBEMOOR_SCENARIO` keeps only those whose names hold it.

mod apart;
mod closed;
mod dialect;
mod leftovers;
mod previews;
mod scene;

use anyhow::{Context, Result};

use self::{dialect::Dialect, scene::Scene};

macro_rules! play {
    ($scene:ident: $($scenario:path),+ $(,)?) => {
        let chosen = std::env::var("KUBEMOOR_SCENARIO").unwrap_or_default();
        anyhow::ensure!([$(stringify!($scenario)),+].iter().any(|name| name.contains(&chosen)));
        $(
        let name = stringify!($scenario);
        if name.contains(&chosen) {
            kubemoor_sim::Cloud::rest($scene.cloud);
            Box::pin($scenario(&mut $scene)).await.context(name)?;
            $scene.reset().await.with_context(|| format!("cleaning up after {name}"))?;
        }
    )+};
}

async fn conforms(cloud: impl Dialect) -> Result<()> {
    let mut scene = Scene::start(&cloud).await?;
    play!(scene:
        // This gives the cluster its random ID, which no plan could foretell.
        previews::explain_says_what_the_cloud_lets_through,
        previews::the_plan_is_what_the_controller_then_does,
        previews::the_plan_lists_conditions_and_warnings,
        previews::a_failed_write_shows_in_explain_and_doctor,
        previews::a_served_service_that_would_be_refused_fails_the_plan,
        previews::a_node_that_gets_no_traffic_is_named,
        apart::a_refused_spec_stops_neither_backends_nor_narrowing,
        apart::a_failing_write_stops_neither_backends_nor_narrowing,
        apart::a_slow_write_holds_up_only_what_depends_on_it,
        apart::a_draining_node_keeps_its_connections,
        closed::a_slip_in_a_range_never_leaves_a_service_open,
        closed::a_misspelt_restriction_opens_nothing,
        closed::a_stale_node_takes_no_live_machine_out,
        leftovers::prune_deletes_only_what_is_proven_ours,
    );
    Ok(())
}

#[tokio::test]
async fn on_azure() -> Result<()> {
    conforms(kubemoor_sim::AzureCloud::start().await?).await
}

#[tokio::test]
async fn on_aws() -> Result<()> {
    conforms(kubemoor_sim::AwsCloud::start().await?).await
}

#[tokio::test]
async fn on_gce() -> Result<()> {
    conforms(kubemoor_sim::gce::Gce::start().await?).await
}
