//! What to write for one Service. Pure.
//!
//! Only a plan's first stage is sent, so later ones use names in place of IDs that are yet to come.

mod access;
mod backends;
mod basis;
mod certificates;
mod classic;
mod draft;
mod enforcement;
mod families;
mod network;
mod node_groups;
mod node_rules;
mod own_group;
mod refused;
mod report;
mod room;
mod stale;
mod subnet_moves;
mod subnets;
mod supplied;
mod target_groups;
mod zones;

use kubemoor_model::{
    Action, EventReason, Part, quoted,
    services::{Refusal, Scheme, Service, ServicePlan, ServiceStatus},
};

pub(super) use self::backends::membership;
use self::{
    backends::Selection,
    draft::{Draft, Stage, field_changes, fields, list_change},
    families::Families,
};
use super::{
    Basics, Followup, Intent, Observed, Settings, Wanted, Write, names,
    observe::VpcSnapshot,
    spec::{Kind, PREFIX, Pairs, Spec},
};

/// All that a plan is made from.
#[derive(Clone, Copy)]
pub(super) struct PlanInput<'a> {
    settings: &'a Settings,
    intent: &'a Intent,
    wanted: &'a Wanted,
    service: &'a Service,
    basics: &'a Basics,
    seen: &'a Observed,
    vpc: &'a VpcSnapshot,
    /// The name of the Service's balancer.
    name: &'a str,
    /// The Service is refused or a write has failed, so no listener is about to be replaced.
    is_stuck: bool,
    /// The balancer has IPv6 clients, or is about to.
    has_ipv6: bool,
}

pub(super) fn plan(input: PlanInput) -> ServicePlan<Write> {
    let mut draft = draft(input);
    // The cluster may have changed since the followups, so that the plan needs more than they read.
    if basis::lack(input, &draft).is_some() {
        let why = "more of the cloud must be read".to_owned();
        (draft.steps, draft.blocker) = (Vec::new(), Some(ServiceStatus::Waiting(why)));
    }
    ServicePlan {
        reports: [(input.service.subject(), report::of(input, &draft))].into(),
        stages: draft.into_stages(input),
    }
}

pub(super) fn followup(input: PlanInput) -> Option<Followup> {
    let draft = draft(input);
    if !draft.expected.is_empty() && !input.seen.has_sought_expected {
        return Some(Followup::Expected(draft.expected));
    }
    if let Some(needs) = basis::lack(input, &draft) {
        return Some(Followup::Widen(needs));
    }
    if draft.steps.is_empty() {
        let awaits_instances = !draft.expected.is_empty();
        return match draft.blocker {
            None => Some(Followup::Confirm { awaits_instances }),
            Some(ServiceStatus::Refused(_)) if !input.seen.may_lag => Some(Followup::Blocked),
            Some(_) => None,
        };
    }
    let mut rule_edits = draft.steps.iter().filter(|it| it.part == Part::Access);
    let revokes = rule_edits.any(|it| it.action != Action::Create);
    (revokes && !input.seen.has_fresh_instances).then_some(Followup::FreshInstances)
}

fn draft(mut input: PlanInput) -> Draft {
    let mut draft = Draft::default();
    if let Some(why) = &input.seen.left_to_others {
        draft.blocker = Some(ServiceStatus::LeftToOthers(why.clone()));
    } else if input.wanted.leaving {
        remove(input, &mut draft);
    } else {
        input.has_ipv6 = families::keeps_ipv6(input);
        let (families, had_ipv6) = (families::decide(input), input.has_ipv6);
        input.has_ipv6 |= families.as_ref().is_ok_and(|it| it.is_dual_stack);
        let needs_ipv6 = families.as_ref().is_ok_and(|it| it.spec.has_ipv6_targets());
        let mut selection = backends::select(input, needs_ipv6, &mut draft);
        if let Err(refusal) = build(input, families, &selection, &mut draft) {
            (draft, input.is_stuck, input.has_ipv6) = (Draft::refused(refusal), true, had_ipv6);
            refused::follow(input, &selection, &mut draft);
        }
        if families::must_shed_ipv6(input) {
            families::shed_ipv6(input, &mut draft);
        }
        if !input.has_ipv6 {
            families::warn_of_ipv4_alone(input, &mut draft);
        }
        stale::close_listeners(input, &mut draft);
        zones::follow_nodes(input, &mut selection, &mut draft);
        backends::follow_nodes(input, &selection, &mut draft);
        room::offer(input, &mut draft);
        warn_of_twin(input, &mut draft);
        draft.expected = selection.expected;
        draft.backends = Some(selection.backends.into());
    }
    if input.seen.may_lag {
        draft.wait("AWS may not list the latest writes yet".to_owned());
    }
    draft
}

fn build(
    input: PlanInput,
    families: Result<Families, Refusal>,
    selection: &Selection,
    draft: &mut Draft,
) -> Result<(), Refusal> {
    let spec = input.wanted.parsed.spec.as_ref().map_err(Clone::clone)?;
    let other_kind = match spec.kind {
        Kind::Classic(_) => input.seen.network().map(|_| "Network"),
        Kind::Network(_) => input.seen.classic().map(|_| "Classic"),
    };
    if let Some(kind) = other_kind {
        return Err(format!(
            "{PREFIX}type cannot change once the Service has a {kind} Load Balancer; restore it, or make a new Service"
        )
        .into());
    }
    let families = families?;
    let spec = &*families.spec;
    draft.events.extend(families.warning.clone());
    match input.seen.balancer() {
        // A balancer of the other kind may be about to show.
        None if input.seen.may_lag => return Ok(()),
        Some(balancer) if balancer.scheme != spec.scheme => {
            let scheme = scheme_name(balancer.scheme);
            let key = if spec.is_internal_by_scheme {
                "scheme"
            } else {
                "internal"
            };
            let message = format!(
                "the load balancer stays {scheme}: {PREFIX}{key} counts only at its creation; make a new Service"
            );
            draft.warn(EventReason::ImmutableSetting, message);
        }
        _ => {}
    }
    if let Some(message) = spec.doubtful_scheme.clone() {
        draft.warn(EventReason::DoubtfulAnnotation, message);
    }
    let (tags, mut left_out) = (input.tags(), input.basics.ownership_tags.iter());
    if let Some((key, _)) = left_out.find(|(key, value)| tags.get(*key) != Some(value)) {
        let message = format!(
            "{PREFIX}additional-resource-tags: {} is left out, as such tags say whose a resource is",
            quoted(key)
        );
        draft.warn(EventReason::IgnoredAnnotation, message);
    }
    match &spec.kind {
        Kind::Classic(classic) => classic::build(input, spec, classic, selection, draft),
        Kind::Network(network) => network::build(input, &families, network, selection, draft),
    }
}

/// Clients may still use a leaked balancer, so only its Service's deletion removes it.
fn warn_of_twin(input: PlanInput, draft: &mut Draft) {
    if let Some(twin) = input.seen.twin() {
        let kind = if twin.is_network {
            "Network"
        } else {
            "Classic"
        };
        let message = format!(
            "the Service also has a {kind} Load Balancer at {}, which follows neither its ports, its source ranges nor the Nodes; delete that one",
            twin.host
        );
        draft.warn(EventReason::ImmutableSetting, message);
    }
}

/// Goes by what exists, of either kind.
fn remove(input: PlanInput, draft: &mut Draft) {
    if input.vpc.is_empty() {
        let vpc = &input.vpc.cluster.vpc;
        let why = format!("{vpc} shows nothing, so this may be the wrong account");
        draft.blocker = Some(ServiceStatus::Unknown(why));
        return;
    }
    classic::remove(input, draft);
    network::remove(input, draft);
    own_group::delete_unused(input, &[], draft);
}

fn scheme_name(scheme: Scheme) -> &'static str {
    match scheme {
        Scheme::Internal => "internal",
        Scheme::Public => "internet-facing",
    }
}

impl<'a> PlanInput<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        intent: &'a Intent,
        wanted: &'a Wanted,
        seen: &'a Observed,
    ) -> Self {
        Self {
            settings,
            intent,
            wanted,
            service: &wanted.service,
            basics: &wanted.parsed.basics,
            seen,
            vpc: &seen.vpc,
            name: &seen.name,
            is_stuck: seen.has_failed,
            has_ipv6: seen.is_dual_stack(),
        }
    }

    /// The balancer, as a change names it.
    fn resource(self) -> String {
        format!("load balancer {}", self.name)
    }

    /// The tags of a security group.
    fn group_tags(self) -> Pairs {
        let user_tags = self.basics.user_tags.clone().into_iter();
        user_tags.chain(self.vpc.cluster.owner_tags()).collect()
    }

    /// The tags of everything else.
    fn tags(self) -> Pairs {
        let (mut tags, service) = (self.group_tags(), self.service.qualified_name());
        tags.insert("kubernetes.io/service-name".to_owned(), service);
        tags
    }

    /// Whether the Service has published an address, so that what it has must go on working.
    /// A status that names some other balancer, as after a restore from a backup, does not count.
    fn is_served(self) -> bool {
        let mut hosts = self.service.ingress.iter();
        hosts.any(|it| it.as_str().contains(self.name) || self.seen.balancer().is_some())
    }

    /// The security groups that its balancer has now.
    fn attached(self) -> &'a [String] {
        self.seen.balancer().map_or(&[], |it| it.groups)
    }

    /// Whether a node port is another Service's now, or could become one's behind a listener that stays.
    fn has_lost(self, port: u16) -> bool {
        let has_it = |it: &Wanted| it.parsed.basics.node_ports.contains(&port);
        !has_it(self.wanted) && (self.is_stuck || self.others().any(has_it))
    }

    /// The other Services that stay.
    fn others(self) -> impl Iterator<Item = &'a Wanted> {
        let all = self.intent.services.values();
        all.filter(move |it| !it.leaving && it.service.uid != self.service.uid)
    }

    /// The other Services that stay and are not refused, with what they ask for.
    fn other_specs(self) -> impl Iterator<Item = (&'a Wanted, &'a Spec)> {
        (self.others()).filter_map(|it| Some((it, it.parsed.spec.as_ref().ok()?)))
    }

    /// Whether any of these balancers keeps something shared in use. Those of leaving Services do
    /// not, or two that go at once would each leave it to the other.
    fn any_stays<'b>(self, mut balancers: impl Iterator<Item = &'b str>) -> bool {
        let stays = |name: &str| names::service_of(self.intent, name).is_none_or(|it| !it.leaving);
        balancers.any(|name| name != self.name && stays(name))
    }
}
