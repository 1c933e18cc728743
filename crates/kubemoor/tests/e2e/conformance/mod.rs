//! What load balancers do alike on every cloud: one list of scenarios, played through the real
//! controller and a real API server.
//!
//! A scenario starts with a running controller, the Nodes of machines 0 and 1, and no Service. It
//! must leave the cloud as it found it. `KUBEMOOR_SCENARIO` keeps only those whose names hold it.

mod apart;
mod aws;
mod azure;
mod closed;
mod dialect;
mod families;
mod leftovers;
mod narrow;
mod previews;
mod scene;
mod stuck;

use anyhow::{Context, Result, ensure};
use kubemoor_sim::{AwsCloud, AzureCloud, gce::Gce};

use self::{dialect::Dialect, scene::Scene};

macro_rules! play {
    ($scene:ident: $($scenario:path),+ $(,)?) => {$(
        let name = stringify!($scenario);
        if name.contains(&std::env::var("KUBEMOOR_SCENARIO").unwrap_or_default()) {
            kubemoor_sim::Cloud::rest($scene.cloud);
            Box::pin($scenario(&mut $scene)).await.context(name)?;
            $scene.reset().await.with_context(|| format!("cleaning up after {name}"))?;
            $scene.played += 1;
        }
    )+};
}

/// Plays what all clouds share, on an account as it comes and then on one that has IPv6.
async fn conforms<'a, C: Dialect>([plain, dual]: &'a [C; 2]) -> Result<Scene<'a, C>> {
    let mut scene = Scene::start(plain).await?;
    play!(scene:
        // This gives the cluster its random ID, which no plan could foretell.
        previews::explain_says_what_the_cloud_lets_through,
        previews::the_plan_is_what_the_controller_then_does,
        previews::the_plan_lists_conditions_and_warnings,
        previews::a_failed_write_shows_in_explain_and_doctor,
        previews::a_served_service_that_would_be_refused_fails_the_plan,
        previews::a_node_that_gets_no_traffic_is_named,
        narrow::explain_costs_no_more_among_many_services,
        apart::a_refused_spec_stops_neither_backends_nor_narrowing,
        apart::a_failing_write_stops_neither_backends_nor_narrowing,
        apart::a_slow_write_holds_up_only_what_depends_on_it,
        apart::a_draining_node_keeps_its_connections,
        closed::a_slip_in_a_range_never_leaves_a_service_open,
        closed::a_misspelt_restriction_opens_nothing,
        closed::a_stale_node_takes_no_live_machine_out,
        stuck::a_refusal_is_written_once_and_goes_with_its_cause,
        stuck::a_narrowing_that_fails_shows_as_an_exposure,
        leftovers::prune_deletes_only_what_is_proven_ours,
    );
    dual.give_ipv6()?;
    scene.move_to(dual).await?;
    play!(scene:
        families::ranges_of_one_family_admit_nobody_of_the_other,
        families::a_takeover_adds_no_ipv6_address_unasked,
        families::ipv6_that_cannot_be_had_is_named,
        families::tcp_and_udp_share_a_port_and_its_ranges,
    );
    Ok(scene)
}

fn finish<C>(scene: &Scene<'_, C>) -> Result<()> {
    ensure!(
        scene.played > 0,
        "KUBEMOOR_SCENARIO names no scenario of this cloud"
    );
    Ok(())
}

#[tokio::test]
async fn on_azure() -> Result<()> {
    let clouds = [AzureCloud::start().await?, AzureCloud::start().await?];
    let abroad = AzureCloud::start().await?;
    abroad.move_network_to_another_tenant();
    let mut scene = conforms(&clouds).await?;
    play!(scene:
        azure::a_node_that_joins_costs_no_read_of_addresses_or_rules,
        azure::a_private_link_keeps_its_connections_through_edits,
        azure::services_follow_their_selectors_over_several_balancers,
    );
    scene.move_to(&abroad).await?;
    play!(scene: azure::a_network_in_another_tenant_gets_balancers_and_routes);
    finish(&scene)
}

#[tokio::test]
async fn on_aws() -> Result<()> {
    let clouds = [AwsCloud::start().await?, AwsCloud::start().await?];
    let mut scene = conforms(&clouds).await?;
    play!(scene:
        aws::a_listener_has_just_the_certificates_that_are_named,
        aws::a_node_in_a_new_zone_with_two_tagged_groups_gets_traffic,
        aws::every_tagged_table_gets_the_routes,
    );
    finish(&scene)
}

#[tokio::test]
async fn on_gce() -> Result<()> {
    let clouds = [Gce::start().await?, Gce::start().await?];
    finish(&conforms(&clouds).await?)
}
