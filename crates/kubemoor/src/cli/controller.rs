//! The controller's flags, which `plan`, `explain` and `doctor` take too.

use std::time::Duration;

use clap::Args;
use kubemoor_controllers::{
    ApproverSettings, DrainSettings, LabelSettings, LifecycleSettings, NodeSettings,
    ServiceSettings, Settings, TaggingSettings,
};
use kubemoor_model::ConfigError;

use super::{
    election::ElectionFlags,
    network::{Network, NetworkFlags},
    node_life::NodeLifeFlags,
    predecessor::Predecessor,
    selection::{self, Controller},
    tagging::TaggingFlags,
    unsupported_flags::{ControllerManager, UnsupportedFlags},
    values,
};
use crate::{
    api_server::ClusterFlags,
    clouds::{CloudFlags, Setting},
    serve::ServingFlags,
};

#[derive(Args)]
pub(crate) struct ControllerFlags {
    // These two look at other groups' values, which clap removes as it reads them.
    #[command(flatten)]
    predecessor: Predecessor,
    #[command(flatten)]
    pub(crate) unsupported_flags: UnsupportedFlags<ControllerManager>,
    #[command(flatten)]
    pub(crate) clouds: CloudFlags,
    #[command(flatten)]
    controllers: Choice,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    tagging: TaggingFlags,
    #[command(flatten)]
    node_life: NodeLifeFlags,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
    #[command(flatten)]
    pub(crate) election: ElectionFlags,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Controllers")]
struct Choice {
    /// Which to run: *, NAME or -NAME, of cloud-node, cloud-node-lifecycle, service, route and nodeipam,
    /// and of tagging, kubelet-serving-approver and interruption-drain, which * leaves out
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*")]
    controllers: Vec<String>,

    /// Write as each controller's own ServiceAccount in kube-system
    #[arg(long)]
    use_service_account_credentials: bool,

    /// Do nothing until this identity may patch Nodes, and the status of Nodes and Services
    #[arg(long)]
    wait_for_rights: bool,

    /// The time between the two reads that must both find a machine gone before its Node is deleted
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    node_deletion_grace: Duration,

    /// Delete a Node that has no provider ID once it has been not Ready, and has matched no
    /// machine, for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    delete_unmatched_nodes_after: Option<Duration>,

    /// How often the machines of Nodes that are not Ready are looked at
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = values::period)]
    node_monitor_period: Duration,

    /// How often every machine is read again
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::period)]
    node_status_update_frequency: Duration,

    /// The most Nodes to initialise at once [default: 32]
    #[arg(long, value_name = "N", value_parser = values::count)]
    concurrent_node_syncs: Option<usize>,

    /// The most Nodes to refresh at once; 0 is the default [default: as --concurrent-node-syncs]
    #[arg(long, value_name = "N")]
    concurrent_node_status_updates: Option<usize>,

    /// The most load balancers to work on at once [default: 200]
    #[arg(long, value_name = "N", value_parser = values::count)]
    concurrent_service_syncs: Option<usize>,

    /// How often load balancers are checked for drift
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::period)]
    service_reconciliation_period: Duration,
}

/// The controllers that the flags turn on.
pub(crate) struct Chosen {
    pub(crate) selected: Vec<Controller>,
    network: Network,
    tagging: Option<TaggingSettings>,
    labels: LabelSettings,
    approver: ApproverSettings,
    drain: DrainSettings,
}

impl ControllerFlags {
    pub(crate) fn waits_for_rights(&self) -> bool {
        self.controllers.wait_for_rights
    }

    pub(crate) fn choose(&self, clouds: &[Setting]) -> Result<Chosen, ConfigError> {
        let mut selected = selection::select(&self.controllers.controllers)?;
        let providers: Vec<_> = clouds.iter().map(|setting| setting.cloud).collect();
        let names_allocator = Controller::PodCidrs.is_named_in(&self.controllers.controllers);
        let network = self.network.settings(
            &mut selected,
            names_allocator,
            self.predecessor.0,
            &self.clouds.cluster_name,
            &providers,
        )?;
        let tags = selected.contains(&Controller::Tagging);
        let tagging = self.tagging.settings(tags, &providers)?;
        let keeps_labels =
            (selected.iter()).any(|it| matches!(it, Controller::Nodes | Controller::Lifecycle));
        Ok(Chosen {
            labels: self.node_life.labels(keeps_labels)?,
            approver: self.node_life.approver()?,
            drain: self.node_life.drain()?,
            selected,
            network,
            tagging,
        })
    }

    pub(crate) fn uses_own_accounts(&self) -> bool {
        self.controllers.use_service_account_credentials
    }

    /// The settings of those `chosen` that are `allowed` to run.
    pub(crate) fn settings(
        &self,
        chosen: &Chosen,
        allowed: &[Controller],
        some_account_absent: bool,
    ) -> Settings {
        let flags = &self.controllers;
        let runs = |controller| allowed.contains(&controller);
        Settings {
            some_account_absent,
            services: runs(Controller::Services).then(|| ServiceSettings {
                cluster_name: self.clouds.cluster_name.clone(),
                drift_period: flags.service_reconciliation_period,
                concurrent_syncs: flags.concurrent_service_syncs,
            }),
            tagging: chosen.tagging.clone().filter(|_| runs(Controller::Tagging)),
            labels: chosen.labels.clone(),
            approver: runs(Controller::Approver).then(|| chosen.approver.clone()),
            drain: runs(Controller::Drain).then(|| chosen.drain.clone()),
            refresh_period: flags.node_status_update_frequency,
            ipam: chosen
                .network
                .ipam
                .clone()
                .filter(|_| runs(Controller::PodCidrs)),
            routes: chosen
                .network
                .routes
                .clone()
                .filter(|_| runs(Controller::Routes)),
            nodes: runs(Controller::Nodes).then_some(NodeSettings {
                concurrent_syncs: flags.concurrent_node_syncs,
                concurrent_status_updates: flags
                    .concurrent_node_status_updates
                    .filter(|most| *most > 0),
            }),
            lifecycle: runs(Controller::Lifecycle).then_some(LifecycleSettings {
                monitor_period: flags.node_monitor_period,
                deletion_grace: flags.node_deletion_grace,
                delete_unmatched_after: flags.delete_unmatched_nodes_after,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};
    use kubemoor_model::Cloud;

    use super::*;

    fn parse(line: &str) -> ControllerFlags {
        let command = ControllerFlags::augment_args(Command::new("test").no_binary_name(true));
        let line = format!("--allocate-node-cidrs --cluster-cidr=10.0.0.0/8 {line}");
        let matches = crate::cli::go_flags::adapt(command).get_matches_from(line.split(' '));
        ControllerFlags::from_arg_matches(&matches).unwrap()
    }

    #[test]
    fn a_second_cloud_in_an_aws_manifest_starts_no_allocator() {
        let clouds = [Cloud::Aws, Cloud::Gce].map(|it| Setting::from_file("", it, "").unwrap());
        for (line, allocates) in [
            ("--cloud-provider=aws --cloud=gce=", false),
            (
                "--cloud-provider=aws --cloud=gce= --controllers=*,node-ipam-controller",
                true,
            ),
            (
                "--cloud-provider=aws --cloud=gce= --controllers=-nodeipam,node-ipam",
                false,
            ),
            ("--cloud-provider=gce --cloud=aws=", true),
            ("--cloud=aws= --cloud=gce=", true),
        ] {
            let chosen = parse(line).choose(&clouds).unwrap();
            assert_eq!(chosen.network.ipam.is_some(), allocates, "{line}");
        }
    }

    #[test]
    fn a_refusal_can_depend_on_another_groups_flag() {
        let flags = parse("--enable-multi-networking --cidr-allocator-type=CloudAllocator");
        assert_eq!(flags.unsupported_flags.refused().count(), 1);
    }
}
