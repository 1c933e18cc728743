//! The fixtures: how each distribution starts upstream's programs, and what those then do.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Deserialize;

const FIXTURES: [(&str, &str); 3] = [
    ("aws", include_str!("fixtures/aws.yaml")),
    ("azure", include_str!("fixtures/azure.yaml")),
    ("gce", include_str!("fixtures/gce.yaml")),
];

/// One distribution on one cloud. In `args` and `config`, `${NAME}` is a site's own value.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Case {
    #[serde(skip)]
    pub(super) provider: &'static str,
    /// Where the flags, the config and the rights come from.
    pub(super) source: String,
    pub(super) controller: Manifest,
    pub(super) node_manager: Option<Manifest>,
    /// The cloud config, which goes into the file or the Secret that the flags name.
    pub(super) config: Option<String>,
    #[serde(default)]
    pub(super) machines: Machines,
    /// The sets of rights.yaml that the distribution installs.
    pub(super) rights: Vec<String>,
    /// The range from which the distribution's kube-controller-manager allocates, if it does.
    pub(super) kube_controller_manager: Option<IpNet>,
    /// The pod CIDRs that upstream's controller gives.
    pub(super) pod_cidrs: PodCidrs,
    /// Whether upstream's controller makes a route for each pod CIDR.
    #[serde(default)]
    pub(super) routes: bool,
    /// Whether the config tells the controller to leave GCE's firewalls to the site.
    #[serde(default)]
    pub(super) leaves_firewalls: bool,
    /// These three vary what `migrate` has to find. They are the tests' choice, not the source's.
    #[serde(default)]
    pub(super) kind: Kind,
    #[serde(default)]
    pub(super) config_volume: ConfigVolume,
    /// The controller runs in another cluster than the one that it serves.
    #[serde(default)]
    pub(super) is_hosted: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    #[default]
    Deployment,
    DaemonSet,
    StaticPod,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ConfigVolume {
    #[default]
    Host,
    Secret,
    ConfigMap,
    EmptyDir,
}

/// A container, as its manifest has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    #[serde(default = "usual_account")]
    pub(super) account: String,
    /// Without one, the image's entry point runs.
    pub(super) command: Option<String>,
    pub(super) args: String,
    /// Whether a bash script starts the command, as on OpenShift.
    #[serde(default)]
    pub(super) through_bash: bool,
}

fn usual_account() -> String {
    "cloud-controller-manager".into()
}

/// What holds the VMs together on Azure.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Machines {
    #[default]
    ScaleSet,
    AvailabilitySet,
    Standalone,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PodCidrs {
    None,
    /// A /24 of this range.
    Range(IpNet),
    /// The instance's alias range. In the other cases, instances have none.
    AliasRange,
}

impl Case {
    pub(super) fn all() -> Result<BTreeMap<String, Self>> {
        let mut all = BTreeMap::new();
        for (provider, text) in FIXTURES {
            let cases: BTreeMap<String, Self> = serde_saphyr::from_str(text).context(provider)?;
            let cases = cases.into_iter();
            all.extend(cases.map(|(name, case)| (name, Self { provider, ..case })));
        }
        Ok(all)
    }

    pub(super) fn named(name: &str) -> Result<Self> {
        Self::all()?.remove(name).context("there is no such case")
    }
}

impl Manifest {
    /// The value of `flag`, unless that is absent or empty.
    pub(super) fn value(&self, flag: &str) -> Option<&str> {
        let mut words = self.args.split_whitespace();
        let value = words.find_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
        value.filter(|value| !value.is_empty())
    }
}
