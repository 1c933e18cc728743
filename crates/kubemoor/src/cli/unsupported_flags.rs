//! Upstream's flags that do nothing here.
//!
//! One that can have no effect is ignored. One that asks for something we don't do is refused by
//! name. None appears in `--help`.

use std::marker::PhantomData;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use kubemoor_model::ConfigError;

use self::Treatment::{Ignore, Refuse, RefuseWithCloudAllocator};
use super::{
    network::CLOUD_ALLOCATOR,
    predecessor::{is_on, raw_value},
    values,
};

#[derive(Clone, Copy)]
enum Kind {
    Boolean,
    Duration,
    Number,
    /// A list of `*`, `NAME` and `-NAME`, where `*` stands for nothing.
    Selection,
    Text,
}

#[derive(Clone, Copy)]
enum Treatment {
    Ignore,
    /// Unless its value is empty, false or zero. Holds the reason.
    Refuse(&'static str),
    /// Upstream reads it only there, so it is otherwise ignored.
    RefuseWithCloudAllocator,
}

/// Flags of one treatment.
pub(crate) struct Group(Treatment, &'static [(&'static str, Kind)]);

const LACKING_ON_GCE: &str = "kubemoor lacks this feature of GCE's controller";

const SHARED: &[Group] = &[
    Group(
        Ignore,
        &[
            ("contention-profiling", Kind::Boolean),
            ("controller-start-interval", Kind::Duration),
            ("disable-http2-serving", Kind::Boolean),
            ("external-cloud-volume-plugin", Kind::Text),
            ("feature-gates", Kind::Text),
            ("http2-max-streams-per-connection", Kind::Number),
            ("kube-api-content-type", Kind::Text),
            ("log-flush-frequency", Kind::Duration),
            ("log-json-info-buffer-size", Kind::Text),
            ("log-json-split-stream", Kind::Boolean),
            ("log-text-info-buffer-size", Kind::Text),
            ("log-text-split-stream", Kind::Boolean),
            ("min-resync-period", Kind::Duration),
            ("node-sync-period", Kind::Duration),
            ("permit-address-sharing", Kind::Boolean),
            ("profiling", Kind::Boolean),
            ("vmodule", Kind::Text),
        ],
    ),
    Group(
        Refuse("kubemoor does not run as a Windows service"),
        &[("windows-service", Kind::Boolean)],
    ),
];

const CONTROLLER: &[Group] = &[
    Group(
        Refuse("kubemoor serves no webhooks"),
        &[("webhooks", Kind::Selection)],
    ),
    // None of upstream's three controllers has a webhook either.
    Group(
        Ignore,
        &[
            ("webhook-bind-address", Kind::Text),
            ("webhook-cert-dir", Kind::Text),
            ("webhook-disable-http2-serving", Kind::Boolean),
            ("webhook-secure-port", Kind::Number),
            ("webhook-tls-cert-file", Kind::Text),
            ("webhook-tls-cipher-suites", Kind::Text),
            ("webhook-tls-curve-preferences", Kind::Text),
            ("webhook-tls-min-version", Kind::Text),
            ("webhook-tls-private-key-file", Kind::Text),
            ("webhook-tls-sni-cert-key", Kind::Text),
        ],
    ),
    Group(
        Refuse("to keep a Node out, label it kubemoor.io/managed=false"),
        &[("node-filter-requirements", Kind::Text)],
    ),
    Group(
        Ignore,
        &[
            // It only permits the controller gke-tenant, which --controllers refuses.
            ("enable-gke-tenant-controller", Kind::Boolean),
            ("enable-l4-ilb-fine-grained-lock", Kind::Boolean),
            ("tagging-controller-enable-batching", Kind::Boolean),
        ],
    ),
    Group(
        Refuse("for several projects, repeat --cloud gce=FILE"),
        &[("enable-multi-project", Kind::Boolean)],
    ),
    Group(
        Refuse(LACKING_ON_GCE),
        &[
            ("enable-discrete-port-forwarding", Kind::Boolean),
            ("enable-l4-deny-firewall", Kind::Boolean),
            ("enable-l4-deny-firewall-rollback-cleanup", Kind::Boolean),
            ("enable-l4-lb-annotations", Kind::Boolean),
            ("enable-rbs-default-l4-netlb", Kind::Boolean),
        ],
    ),
    Group(
        RefuseWithCloudAllocator,
        &[
            ("enable-multi-networking", Kind::Boolean),
            ("enable-multi-subnet-cluster", Kind::Boolean),
        ],
    ),
];

/// One of upstream's programs.
pub(crate) trait Program {
    /// Its flags, beyond those that all have.
    const OWN: &[Group];
}

pub(crate) struct NodeManager;
pub(crate) struct ControllerManager;

impl Program for NodeManager {
    const OWN: &[Group] = &[];
}

impl Program for ControllerManager {
    const OWN: &[Group] = CONTROLLER;
}

/// Those of `P`'s unsupported flags that ask for something.
pub(crate) struct UnsupportedFlags<P> {
    /// Each with the reason to refuse it, if there is one, and its values.
    pub(super) given: Vec<(&'static str, Option<&'static str>, Vec<String>)>,
    program: PhantomData<P>,
}

impl<P: Program> UnsupportedFlags<P> {
    /// Refuses the first flag that must be refused, and logs those that are ignored.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if let Some(refusal) = self.refused().next() {
            return Err(refusal);
        }
        for (name, _, values) in &self.given {
            if *name == "feature-gates" {
                for gate in values.iter().flat_map(|list| list.split(',')) {
                    tracing::info!("the feature gate {gate} has no effect in kubemoor");
                }
            } else {
                tracing::info!("--{name} has no effect in kubemoor");
            }
        }
        Ok(())
    }

    /// Why each flag that must be refused is.
    pub(crate) fn refused(&self) -> impl Iterator<Item = ConfigError> {
        self.given.iter().filter_map(|(name, reason, _)| {
            let cause = format!("is not supported: {}", (*reason)?);
            Some(ConfigError::new(format!("--{name}"), cause))
        })
    }

    /// Whether `name` is one of these flags, given or not.
    pub(crate) fn declares(&self, name: &str) -> bool {
        Self::flags().any(|(known, ..)| known == name)
    }

    fn flags() -> impl Iterator<Item = (&'static str, Kind, Treatment)> {
        SHARED
            .iter()
            .chain(P::OWN)
            .flat_map(|Group(treatment, flags)| {
                flags.iter().map(|&(name, kind)| (name, kind, *treatment))
            })
    }
}

fn asks_for_nothing(kind: Kind, value: &str) -> bool {
    match kind {
        Kind::Boolean => values::boolean(value) == Ok(false),
        Kind::Number => value.parse() == Ok(0.0),
        Kind::Selection => (value.split(',').map(values::unquoted))
            .all(|word| word.is_empty() || word == "*" || word.starts_with('-')),
        Kind::Duration | Kind::Text => value.is_empty(),
    }
}

impl<P: Program> Args for UnsupportedFlags<P> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::flags().map(|(name, kind, _)| {
            let flag = Arg::new(name).long(name).hide(true);
            match kind {
                Kind::Boolean => flag.action(ArgAction::SetTrue),
                Kind::Duration => flag.value_parser(values::duration),
                Kind::Number => flag.value_parser(clap::value_parser!(f64)),
                Kind::Selection | Kind::Text => flag.action(ArgAction::Append),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<P: Program> FromArgMatches for UnsupportedFlags<P> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let asks_cloud = is_on(matches, "allocate_node_cidrs")
            && raw_value(matches, "cidr_allocator_type") == Some(CLOUD_ALLOCATOR);
        let given = Self::flags().filter_map(|(name, kind, treatment)| {
            let values = matches.get_raw(name)?.map(|raw| raw.display().to_string());
            let values: Vec<_> = values.filter(|v| !asks_for_nothing(kind, v)).collect();
            let reason = match treatment {
                Refuse(reason) => Some(reason),
                RefuseWithCloudAllocator => asks_cloud.then_some(LACKING_ON_GCE),
                Ignore => None,
            };
            (!values.is_empty()).then_some((name, reason, values))
        });
        Ok(Self {
            given: given.collect(),
            program: PhantomData,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
