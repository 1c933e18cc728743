//! One load balancer's next document, which takes the edits of all Services.

use std::{borrow::Cow, collections::BTreeSet};

use kubemoor_model::{
    Action, Change, Standing,
    services::{ServiceIntent, Wanted},
};
use serde_json::{Value, json};

use super::{
    Blocker, Planner, ServiceInput, ServiceState, access::Openings, frontend::FrontendChoice,
    frontends_of, placeholder,
};
use crate::balancer::{
    names::{self, SHARED_PROBE, pool_name, unused},
    observe::Observed,
    resource::ownership::{is_named_for, serves_only_services},
    resource::{
        Balancer, FRONTENDS, Json, POOLS, PROBES, Progress, RULES, differences, progress, referred,
        retag, short_id,
    },
    settings::{Settings, Side},
    spec::Listener,
    write::{Kind, Step},
};

pub(super) struct BalancerDraft<'a> {
    pub(super) settings: &'a Settings,
    intent: &'a ServiceIntent,
    pub(super) cloud: &'a Observed,
    side: Side,
    pub(super) balancer: Cow<'a, Balancer>,
    pub(super) changes: Vec<Change>,
}

impl<'a> BalancerDraft<'a> {
    pub(super) fn new(planner: &Planner<'a>, side: Side) -> Self {
        let Planner {
            settings,
            intent,
            cloud,
            ..
        } = *planner;
        let empty = || {
            Cow::Owned(Balancer::new(
                settings.balancer_id(&intent.cluster_name, side),
                settings.new_resource(),
            ))
        };
        let balancer = cloud.balancers.get(&side).map_or_else(empty, Cow::Borrowed);
        Self {
            settings,
            intent,
            cloud,
            side,
            balancer,
            changes: Vec::new(),
        }
    }

    /// Gives a Service that belongs here its frontends, rules and probes. An error changes nothing.
    pub(super) fn build(
        &mut self,
        state: &mut ServiceState,
        openings: &Openings,
    ) -> Result<(), Blocker> {
        let input = state.input;
        let Some(spec) = input.spec.as_ref().filter(|spec| spec.side == self.side) else {
            return Ok(());
        };
        let choices = state
            .ips
            .iter()
            .map(|family_ip| self.choose_frontend(input, spec, family_ip));
        let choices = choices.collect::<Result<Vec<_>, _>>()?;
        self.check_progress(input)?;
        if !self.cloud.balancers.contains_key(&self.side)
            && self.changes.is_empty()
            && !choices.is_empty()
        {
            let reason = "the Service is the first to need it";
            self.changes
                .push(input.change(Action::Create, &self.balancer.id, reason, Vec::new()));
        }
        let access_order = self.access_order(state, spec, &choices, openings);
        let withheld: BTreeSet<_> = access_order
            .withheld
            .iter()
            .map(|(name, _)| *name)
            .collect();
        let (mut kept, mut listeners) = (Vec::new(), Vec::new());
        for (family_ip, choice) in state.ips.iter().zip(&choices) {
            kept.extend(choice.existing());
            listeners.extend(family_ip.family_spec.listeners.iter().filter(|listener| {
                !withheld.contains(listener.name.as_str())
                    || self.rule_at(choice, listener).is_some()
            }));
        }
        let probes = self.probes_of(input);
        self.prune(input, &kept, &listeners);
        for (family_ip, choice) in state.ips.iter().zip(choices) {
            // Until its frontend exists, nothing would show that an entry for it is ours.
            let is_unproven = access_order.narrows_first && choice.existing().is_none();
            let frontend = match choice {
                FrontendChoice::Existing(name) => name,
                FrontendChoice::New(mut frontend) => {
                    let name = unused(frontend["name"].text(), |name| {
                        self.balancer.get(FRONTENDS, name).is_some()
                    });
                    frontend["name"] = json!(name);
                    self.put(input, FRONTENDS, frontend);
                    name
                }
            };
            let pool = pool_name(&self.intent.cluster_name, family_ip.family_spec.family);
            if self.balancer.get(POOLS, &pool).is_none() {
                self.put(input, POOLS, json!({"name": pool}));
            }
            for listener in &family_ip.family_spec.listeners {
                if !withheld.contains(listener.name.as_str()) {
                    self.listen(input, listener, &frontend, &pool);
                }
            }
            let placed = (self.balancer.get(FRONTENDS, &frontend)).filter(|_| !is_unproven);
            state
                .addresses
                .push(placed.and_then(|frontend| self.cloud.address_of(frontend)));
        }
        let is_wanted = |name: &String| {
            listeners
                .iter()
                .flat_map(|listener| &listener.probe)
                .any(|(wanted, _)| wanted.eq_ignore_ascii_case(name))
        };
        self.drop_unused_probes(input, probes.iter().filter(|name| !is_wanted(name)));
        state.narrows_first = access_order.narrows_first;
        state.withheld = access_order.withheld.into_iter().next().map(|(_, why)| why);
        Ok(())
    }

    /// Takes out all that a Service has here, if it belongs here no more.
    pub(super) fn withdraw(&mut self, state: &ServiceState) {
        let input = state.input;
        if input
            .spec
            .as_ref()
            .is_none_or(|spec| spec.side != self.side)
        {
            let probes = self.probes_of(input);
            self.prune(input, &[], &[]);
            self.drop_unused_probes(input, probes.iter());
        }
        // The parts that it no longer lists may still be in force.
        if input.is_leaving(self.side) && progress(&self.balancer.shell) == Progress::Failed {
            self.changes.push(input.rewrite(&self.balancer.id));
        }
    }

    /// The config's tags are written on behalf of the first Service here.
    pub(super) fn retag(&mut self, states: &[&ServiceState]) {
        let is_here = |state: &&&ServiceState| {
            state
                .input
                .spec
                .as_ref()
                .is_some_and(|spec| spec.side == self.side)
        };
        if let Some(state) = states
            .iter()
            .find(is_here)
            .filter(|_| self.changes.is_empty())
        {
            let differences = retag(&mut self.balancer.shell.clone(), &self.settings.tags);
            if !differences.is_empty() && self.cloud.balancers.contains_key(&self.side) {
                self.changes.push(state.input.change(
                    Action::Update,
                    &self.balancer.id,
                    "the cloud config asks for these tags",
                    differences,
                ));
            }
        }
    }

    pub(super) fn finish(mut self, states: &[ServiceState]) -> Option<Step> {
        let old = self
            .cloud
            .balancers
            .get(&self.side)
            .map(|balancer| &balancer.shell);
        let is_needed = states
            .iter()
            .flat_map(|state| &state.input.spec)
            .any(|spec| spec.side == self.side);
        let is_spent = !is_needed
            && self.cloud.draining.contains(&self.side)
            && self.balancer.all(FRONTENDS).next().is_none()
            && serves_only_services(&self.balancer, self.intent);
        let body = if is_spent {
            // It may have been left empty for a Service that then never came to use it.
            let leaver = states
                .iter()
                .find(|state| state.input.spec.is_none())
                .map(|state| state.input.subject);
            let subject = self
                .changes
                .last()
                .map(|change| &change.subject)
                .or(leaver)?
                .clone();
            self.changes.push(super::change(
                subject,
                Action::Delete,
                &self.balancer.id,
                "no frontend is left",
                Vec::new(),
            ));
            None
        } else {
            self.changes.first()?;
            let mut document = self.balancer.document();
            retag(&mut document, &self.settings.tags);
            Some(document)
        };
        Some(Step::new(
            Kind::Balancer(self.side),
            self.balancer.id.clone(),
            old,
            body,
            self.changes,
            self.intent,
        ))
    }

    /// A document lists what a write asked for, even while that write runs or after it failed.
    fn check_progress(&mut self, input: &ServiceInput) -> Result<(), Blocker> {
        let (last_write, base) = (
            progress(&self.balancer.shell),
            input.service.balancer_name(),
        );
        let is_unproven =
            |part: &Value| input.service.ingress.is_empty() || progress(part) != Progress::Done;
        let is_concerned = [FRONTENDS, RULES, PROBES]
            .iter()
            .any(|kind| self.balancer.named_for(kind, &base).any(is_unproven));
        match last_write {
            Progress::Running if is_concerned => {
                return Err(Standing::Waiting(format!(
                    "{} is being written",
                    short_id(&self.balancer.id)
                )));
            }
            Progress::Failed if is_concerned => self.changes.push(input.rewrite(&self.balancer.id)),
            _ => {}
        }
        Ok(())
    }

    /// Removes a Service's other rules, and its other frontends unless someone else needs them.
    fn prune(&mut self, input: &ServiceInput, kept_frontends: &[&str], listeners: &[&Listener]) {
        let (service, base) = (input.service, input.service.balancer_name());
        let is_spare = |name: &&str| {
            let is_owner = |wanted: &Wanted| {
                !wanted.leaving
                    && wanted.service.uid != service.uid
                    && name.starts_with(&wanted.service.balancer_name())
            };
            !kept_frontends.contains(name)
                && names::owner(name).is_some()
                && self
                    .balancer
                    .users(FRONTENDS, name)
                    .all(|rule| is_named_for(rule, service))
                && (name.starts_with(&base) || !self.intent.services.values().any(is_owner))
        };
        let own = frontends_of(&self.balancer, service)
            .into_iter()
            .map(|frontend| frontend["name"].text());
        let frontends = own
            .filter(is_spare)
            .map(|name| (FRONTENDS, name.to_owned()));
        let rules = self
            .balancer
            .named_for(RULES, &base)
            .map(|rule| rule["name"].text());
        let rules = rules.filter(|name| {
            !listeners
                .iter()
                .any(|listener| listener.name.eq_ignore_ascii_case(name))
        });
        let spare: Vec<_> = rules
            .map(|name| (RULES, name.to_owned()))
            .chain(frontends)
            .collect();
        for (kind, name) in spare {
            self.remove(input, kind, &name);
        }
    }

    /// The probes that are named for a Service, and the shared one if its rules use that.
    fn probes_of(&self, input: &ServiceInput) -> Vec<String> {
        let base = input.service.balancer_name();
        let shares = self
            .balancer
            .named_for(RULES, &base)
            .any(|rule| referred(rule, "probe").eq_ignore_ascii_case(SHARED_PROBE));
        let own = self
            .balancer
            .named_for(PROBES, &base)
            .map(|probe| probe["name"].text());
        own.chain(shares.then_some(SHARED_PROBE))
            .map(str::to_owned)
            .collect()
    }

    fn drop_unused_probes<'n>(
        &mut self,
        input: &ServiceInput,
        names: impl Iterator<Item = &'n String>,
    ) {
        for name in names {
            if self.balancer.users(PROBES, name).next().is_none() {
                self.remove(input, PROBES, name);
            }
        }
    }

    fn listen(&mut self, input: &ServiceInput, listener: &Listener, frontend: &str, pool: &str) {
        let link = |kind, name: &str| json!({"id": self.balancer.part_id(kind, name)});
        let mut rule = listener.properties.clone();
        rule["frontendIPConfiguration"] = link(FRONTENDS, frontend);
        rule["backendAddressPool"] = link(POOLS, pool);
        rule["probe"] = listener
            .probe
            .as_ref()
            .map(|(name, _)| link(PROBES, name))
            .into();
        if let Some((name, properties)) = &listener.probe {
            let mut probe = properties.clone();
            probe.field("requestPath");
            self.conform(input, PROBES, name, probe);
        }
        self.conform(input, RULES, &listener.name, rule);
    }

    /// Gives a part these properties, where `null` asks for none, and keeps its others.
    fn conform(&mut self, input: &ServiceInput, kind: &'static str, name: &str, mut wanted: Value) {
        let present = self.balancer.get(kind, name);
        if let Some(part) = present {
            wanted
                .fields()
                .retain(|field, value| !means_the_same(field, part.property(field), value));
            if wanted.fields().is_empty() {
                return;
            }
        }
        let mut part = present.cloned().unwrap_or_else(|| json!({"name": name}));
        let properties = part.field("properties").fields();
        if wanted.get("backendAddressPool").is_some() {
            // Azure repeats the pool in this list, which would then contradict it.
            properties.remove(POOLS);
        }
        properties.append(wanted.fields());
        properties.retain(|_, value| !value.is_null());
        self.put(input, kind, part);
    }

    fn put(&mut self, input: &ServiceInput, kind: &'static str, part: Value) {
        let name = part["name"].text();
        let (action, reason, old) = match self.balancer.get(kind, name) {
            Some(old) => (
                Action::Update,
                "it differs from what the Service asks for",
                &old["properties"],
            ),
            None => (Action::Create, "the Service needs it", &Value::Null),
        };
        self.changes.push(input.change(
            action,
            &self.balancer.part_id(kind, name),
            reason,
            differences(old, &part["properties"]),
        ));
        self.balancer.to_mut().put(kind, part);
    }

    fn remove(&mut self, input: &ServiceInput, kind: &str, name: &str) {
        if self.balancer.to_mut().remove(kind, name).is_some() {
            self.changes.push(input.change(
                Action::Delete,
                &self.balancer.part_id(kind, name),
                input.why_unwanted(),
                Vec::new(),
            ));
        }
    }
}

/// Compares a property as Azure returns it with the one that we would send.
fn means_the_same(field: &str, present: &Value, wanted: &Value) -> bool {
    match (present, wanted) {
        (Value::Null, Value::Bool(on)) => !on,
        (Value::Null, _) if field == "idleTimeoutInMinutes" => *wanted == 4,
        (Value::Null, _) if field == "loadDistribution" => *wanted == "Default",
        (Value::String(text), Value::Null) => text.is_empty(),
        (Value::String(text), Value::String(other)) if field != "requestPath" => {
            text.eq_ignore_ascii_case(other)
        }
        (_, Value::Object(_)) => present["id"].is(wanted["id"].text()),
        _ => present == wanted,
    }
}

pub(super) fn simulate(step: &Step, side: Side, cloud: &mut Observed) {
    let Some(mut document) = step.body.clone() else {
        cloud.balancers.remove(&side);
        cloud.draining.remove(&side);
        return;
    };
    let properties = document.field("properties").fields();
    properties.remove("provisioningState");
    let frontends = properties.get_mut(FRONTENDS).and_then(Value::as_array_mut);
    for frontend in frontends
        .into_iter()
        .flatten()
        .filter(|_| side == Side::Internal)
    {
        let address = placeholder(frontend["name"].text());
        frontend
            .field("properties")
            .fields()
            .entry("privateIPAddress")
            .or_insert(address);
    }
    cloud
        .balancers
        .insert(side, Balancer::new(step.id.clone(), document));
}
