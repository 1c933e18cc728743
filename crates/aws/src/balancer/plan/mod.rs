//! What to write for one Service. Pure.
//!
//! Only a plan's first stage is sent, so later ones use names in place of IDs that are yet to come.

mod access;
mod backends;
mod classic;
mod network;
mod node_rules;
mod own_group;
mod subnets;
mod target_groups;

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, Change, Difference, Standing,
    services::{Ingress, Remark, Removal, Service, ServiceIntent, ServiceOutcome, Wanted},
};

use super::{
    Settings,
    apply::Step,
    observe::Observed,
    observe::listings::VpcSnapshot,
    spec::annotations::{Annotations, PREFIX, Pairs},
    spec::{ANYWHERE, Kind, Spec},
};
use crate::api::{Api, Write};

/// When a step is due. What is new is complete before what it replaces goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// Goes with whichever stage is first, so that no failure holds up backends.
    Any,
    /// Shuts out sources. Nothing new listens before that, and no other failure delays it.
    Narrow,
    Group,
    Create,
    Wire,
    Switch,
    Trim,
    Delete,
    Last,
}

/// All that a plan is made from.
#[derive(Clone, Copy)]
struct PlanInput<'a> {
    settings: &'a Settings,
    intent: &'a ServiceIntent,
    observed: &'a Observed,
    vpc: &'a VpcSnapshot,
    service: &'a Service,
    /// The balancer's.
    name: &'a str,
}

/// A plan in the making.
pub(super) struct Draft {
    template: Change,
    balancer: String,
    revision: u64,
    stages: BTreeMap<Stage, Vec<Step>>,
    remarks: Vec<Remark>,
    /// Where the Service stands, despite the steps, when something else is amiss.
    blocker: Option<Standing<ServiceOutcome>>,
    /// Its DNS name; none if it is leaving.
    host: Option<String>,
}

pub(super) fn draft(settings: &Settings, intent: &ServiceIntent, observed: &Observed) -> Draft {
    let (service, vpc) = (&*observed.wanted.service, &*observed.vpc);
    let name = &service.balancer_name();
    let input = PlanInput {
        settings,
        intent,
        observed,
        vpc,
        service,
        name,
    };
    let mut draft = Draft {
        template: Change {
            action: Action::Create,
            resource: String::new(),
            subject: service.subject(),
            reason: String::new(),
            differences: Vec::new(),
        },
        balancer: name.clone(),
        revision: observed.wanted.revision,
        stages: BTreeMap::new(),
        remarks: Vec::new(),
        blocker: None,
        host: None,
    };
    if observed.wanted.leaving {
        remove(input, &mut draft);
    } else if let Err(why) = build(input, &mut draft) {
        draft.stages.clear();
        draft.blocker = Some(Standing::Refused(why));
    }
    if observed.may_lag {
        let why = "AWS may not list the latest writes yet".to_owned();
        draft.blocker.get_or_insert(Standing::Waiting(why));
    }
    draft
}

fn build(input: PlanInput, draft: &mut Draft) -> Result<(), String> {
    let spec = Spec::of(input.service, input.settings)?;
    let other_kind = match spec.kind {
        Kind::Classic(_) => input.vpc.network_named(input.name).map(|_| "Network"),
        Kind::Network(_) => input.vpc.classic_named(input.name).map(|_| "Classic"),
    };
    if let Some(kind) = other_kind {
        return Err(format!(
            "{PREFIX}type cannot change once the Service has a {kind} Load Balancer; restore it, or make a new Service"
        ));
    }
    let is_listed = input.vpc.classic_named(input.name).is_some()
        || input.vpc.network_named(input.name).is_some();
    if input.observed.may_lag && !is_listed {
        // One of the other kind may be about to show.
        return Ok(());
    }
    let annotations = Annotations(input.service);
    if spec.internal && annotations.flag("internal") == Ok(false) {
        draft.warn(
            "DoubtfulAnnotation",
            annotations.refusal("internal", "means internal; only \"false\" does not"),
        );
    }
    match &spec.kind {
        Kind::Classic(classic) => classic::build(input, &spec, classic, draft),
        Kind::Network(network) => network::build(input, &spec, network, draft),
    }
}

/// Goes by what exists, of either kind.
fn remove(input: PlanInput, draft: &mut Draft) {
    if input.vpc.subnets.is_empty() && input.vpc.groups.is_empty() {
        let why = format!(
            "{} shows nothing, so this may be the wrong account",
            input.vpc.cluster.vpc
        );
        draft.blocker = Some(Standing::Unknown(why));
        return;
    }
    classic::remove(input, draft);
    network::remove(input, draft);
    own_group::delete_unused(input, &[], draft);
}

impl Draft {
    fn step(&mut self, stage: Stage, action: Action, resource: String, reason: &str) -> &mut Step {
        self.stages.entry(stage).or_default().push_mut(Step {
            change: Change {
                action,
                resource,
                reason: reason.to_owned(),
                ..self.template.clone()
            },
            balancer: self.balancer.clone(),
            revision: self.revision,
            writes: Vec::new(),
            undo: Vec::new(),
            removals: Vec::new(),
            sets_user_tags: None,
        })
    }

    fn update(&mut self, stage: Stage, reason: &str) -> &mut Step {
        self.step(stage, Action::Update, self.resource(), reason)
    }

    fn resource(&self) -> String {
        format!("load balancer {}", self.balancer)
    }

    fn create_balancer(&mut self, spec: &Spec, subnets: &[String], write: Write) -> &mut Step {
        let scheme = if spec.internal {
            "internal"
        } else {
            "internet-facing"
        };
        let step = self.step(
            Stage::Create,
            Action::Create,
            self.resource(),
            "the Service has none",
        );
        step.showing(Difference::of("scheme", None, Some(scheme.to_owned())))
            .showing(list_change("subnets", &[], subnets))
            .send([write.with("Scheme", scheme)])
    }

    fn delete_balancer(&mut self, stage: Stage, name: &str, host: &str, write: Write) {
        let step = self.step(
            stage,
            Action::Delete,
            self.resource(),
            "the Service no longer wants one",
        );
        step.send([write]).removals.push(Removal::Address {
            address: host.to_owned(),
            mark: name.to_owned(),
            asked: false,
        });
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.remarks.push(Remark {
            warning: true,
            reason,
            message,
        });
    }

    fn found(&mut self, spec: &Spec, host: &str, scheme: &str) {
        self.host = Some(host.to_owned());
        if spec.internal != (scheme == "internal") {
            let scheme = if spec.internal {
                "internet-facing"
            } else {
                "internal"
            };
            let message = format!(
                "the load balancer stays {scheme}: {PREFIX}internal counts only at its creation; make a new Service"
            );
            self.warn("ImmutableSetting", message);
        }
    }

    /// For a Service whose source ranges no rule of ours can enforce.
    fn warn_of_ranges(&mut self, spec: &Spec, cause: &str) {
        if !spec.sources.contains(ANYWHERE) {
            let message = format!("the source ranges are not enforced: {cause}");
            self.warn("SourceRangesIgnored", message);
        }
    }

    /// Whether the listings show all that the Service wants.
    pub(super) fn is_complete(&self) -> bool {
        self.stages.is_empty() && self.blocker.is_none()
    }

    pub(super) fn removes_anything(&self) -> bool {
        self.stages
            .values()
            .flatten()
            .any(|step| !step.removals.is_empty())
    }

    pub(super) fn finish(mut self) -> (Vec<Vec<Step>>, Standing<ServiceOutcome>) {
        let unordered_steps = self.stages.remove(&Stage::Any).unwrap_or_default();
        let mut stages: Vec<_> = self.stages.into_values().collect();
        match stages.first_mut() {
            Some(first) => first.extend(unordered_steps),
            None => stages.push(unordered_steps),
        }
        let standing = match (stages.iter().flatten().next(), self.blocker, self.host) {
            (Some(Step { change, .. }), ..) => {
                Standing::Waiting(format!("{}: {}", change.resource, change.reason))
            }
            (None, Some(blocker), _) => blocker,
            (None, None, None) => Standing::Settled(ServiceOutcome::Removed),
            (None, None, Some(host)) if host.is_empty() => {
                Standing::Waiting("it has no DNS name yet".into())
            }
            (None, None, Some(host)) => Standing::Settled(ServiceOutcome::Served {
                ingress: vec![Ingress::Hostname(host)],
                remarks: self.remarks,
            }),
        };
        (stages, standing)
    }
}

impl PlanInput<'_> {
    fn leaving(self) -> bool {
        self.observed.wanted.leaving
    }

    /// The tags of a security group. Ours beat the user's.
    fn group_tags(self, spec: &Spec) -> Pairs {
        spec.user_tags
            .clone()
            .into_iter()
            .chain(self.vpc.cluster.owner_tags())
            .collect()
    }

    /// The tags of everything else.
    fn tags(self, spec: &Spec) -> Pairs {
        let mut tags = self.group_tags(spec);
        tags.insert(
            "kubernetes.io/service-name".to_owned(),
            self.service.qualified_name(),
        );
        tags
    }

    /// What the other Services that stay ask for, with their balancers' names.
    fn other_specs(self) -> Vec<(String, Spec)> {
        let others = self
            .intent
            .services
            .values()
            .filter(|it| !it.leaving && it.service.uid != self.service.uid);
        let parse = |it: &Wanted| {
            Some((
                it.service.balancer_name(),
                Spec::of(&it.service, self.settings).ok()?,
            ))
        };
        others.filter_map(parse).collect()
    }

    /// The balancers whose needs don't count when this one gives up something shared. Without the
    /// leaving ones here, two that go at once would each leave it to the other.
    fn departing(self) -> BTreeSet<String> {
        balancer_names(self.intent, |it| {
            it.leaving || it.service.uid == self.service.uid
        })
    }

    fn classic_write(self, action: &'static str) -> Write {
        Api::Classic
            .write(action)
            .with("LoadBalancerName", self.name)
    }
}

pub(super) fn balancer_names(
    intent: &ServiceIntent,
    test: impl Fn(&Wanted) -> bool,
) -> BTreeSet<String> {
    let chosen = intent.services.values().filter(|wanted| test(wanted));
    chosen
        .map(|wanted| wanted.service.balancer_name())
        .collect()
}

/// The fields that `wanted` gives another value. One that it leaves empty is not compared.
fn field_changes<'a>(
    actual: impl IntoIterator<Item = (&'a str, String)>,
    wanted: impl IntoIterator<Item = (&'a str, String)>,
) -> Vec<Difference> {
    let mut actual: BTreeMap<_, _> = actual
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .collect();
    let given = wanted.into_iter().filter(|(_, value)| !value.is_empty());
    given
        .filter_map(|(name, value)| Difference::of(name, actual.remove(name), Some(value)))
        .collect()
}

fn fields(pairs: &Pairs) -> impl Iterator<Item = (&str, String)> {
    pairs
        .iter()
        .map(|(key, value)| (key.as_str(), value.clone()))
}

/// `None` if both have the same items, in any order.
fn list_change(field: &str, from: &[String], to: &[String]) -> Option<Difference> {
    let joined = |items: &[String]| {
        let sorted: BTreeSet<_> = items.iter().map(String::as_str).collect();
        (!items.is_empty()).then(|| Vec::from_iter(sorted).join(", "))
    };
    Difference::of(field, joined(from), joined(to))
}
