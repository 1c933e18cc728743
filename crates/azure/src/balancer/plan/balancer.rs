//! One load balancer's next document, which takes the edits of all Services.

use std::borrow::Cow;

use kubemoor_model::{Action, Change, services::Scheme};
use serde_json::{Value, json};

use super::{
    Bases, Blocker, Planner, ServiceInput, ServiceState, Step, access::Openings, being_written,
    change, frontend::FrontendChoice, published, service_pool::pool_for, stage::step,
};
use crate::balancer::{
    names::{self, SHARED_PROBE, unused},
    observe::Observed,
    resource::{
        Balancer, FRONTENDS, Json, POOLS, PROBES, Progress, RULES, ResourceId, differences,
        is_named_for, member_ids, progress, referred, retag,
    },
    settings::Settings,
    spec::Listener,
    write::{Kind, Write},
};

pub(super) struct BalancerDraft<'a> {
    pub(super) settings: &'a Settings,
    bases: &'a Bases<'a>,
    pub(super) cloud: &'a Observed,
    /// The balancer as it was read, if it exists.
    pub(super) old: Option<&'a Balancer>,
    openings: &'a Openings<'a>,
    pub(super) balancer: Cow<'a, Balancer>,
    pub(super) changes: Vec<Change>,
}

impl<'a> BalancerDraft<'a> {
    pub(super) fn new(
        planner: &Planner<'a>,
        openings: &'a Openings<'a>,
        id: &str,
        scheme: Scheme,
    ) -> Self {
        let (settings, bases, cloud) = (planner.settings, planner.bases, planner.cloud);
        let old = cloud.balancers.get(&ResourceId::new(id));
        let empty = || Cow::Owned(Balancer::new(id, scheme, settings.new_resource()));
        Self {
            settings,
            bases,
            cloud,
            old,
            openings,
            balancer: old.map_or_else(empty, Cow::Borrowed),
            changes: Vec::new(),
        }
    }

    /// One for each load balancer that the cluster may have.
    pub(super) fn all(planner: &Planner<'a>, openings: &'a Openings<'a>) -> Vec<Self> {
        let ids = planner.settings.balancer_ids(&planner.intent.cluster_name);
        (ids.iter()
            .map(|(id, scheme)| Self::new(planner, openings, id, *scheme)))
        .collect()
    }

    /// Gives a Service that belongs here its frontends, rules and probes. An error changes nothing.
    pub(super) fn build(&mut self, state: &mut ServiceState) -> Result<(), Blocker> {
        let input = state.input;
        let Some(spec) = input.spec.filter(|_| state.belongs_on(&self.balancer)) else {
            return Ok(());
        };
        let choices = (state.families.iter()).map(|it| self.choose_frontend(input, spec, it));
        let choices = choices.collect::<Result<Vec<_>, _>>()?;
        self.check_progress(input)?;
        if self.old.is_none() && self.changes.is_empty() && !choices.is_empty() {
            let reason = "the Service is the first to need it";
            (self.changes).push(input.change(Action::Create, &self.balancer.id, reason));
        }
        let withheld = self.withhold(state, &choices);
        let mut listeners = Vec::new();
        for (family, choice) in state.families.iter().zip(&choices) {
            let stays = |it: &&Listener| {
                !withheld.contains(&&it.name) || self.rule_at(choice, it).is_some()
            };
            listeners.extend(family.asked.listeners.iter().filter(stays));
        }
        let probes = self.probes_of(input);
        self.prune(state, &choices, &listeners);
        let mut pools = Vec::new();
        for (family, choice) in state.families.iter_mut().zip(choices) {
            // Until its frontend exists, nothing would show that an entry for it is ours.
            let is_unproven = state.narrows_first && choice.existing().is_none();
            let frontend = match choice {
                FrontendChoice::Existing(name) => name,
                FrontendChoice::New(mut frontend) => {
                    let name = unused(frontend.name(), |it| {
                        self.balancer.get(FRONTENDS, it).is_some()
                    });
                    frontend["name"] = json!(name);
                    self.put(input, FRONTENDS, frontend);
                    name
                }
            };
            let wanted = pool_for(
                self.settings,
                self.cloud,
                &self.balancer,
                input.service,
                family.asked.family,
            );
            if self.balancer.get(POOLS, &wanted).is_none() {
                self.put(input, POOLS, json!({"name": wanted}));
            }
            if family.kept_pool.is_some() {
                let why = "Nodes are joining its new backend pool".into();
                state.withheld.get_or_insert(Blocker::Waiting(why));
            }
            let pool = family.kept_pool.clone().unwrap_or_else(|| wanted.clone());
            pools.push(wanted);
            for listener in
                (family.asked.listeners.iter()).filter(|it| !withheld.contains(&&it.name))
            {
                self.listen(input, listener, &frontend, &pool);
            }
            let placed = (self.balancer.get(FRONTENDS, &frontend)).filter(|_| !is_unproven);
            family.address = placed.and_then(|frontend| self.cloud.address_of(frontend));
        }
        self.drop_unused_probes(input, probes, &listeners);
        self.drop_unused_pools(input, &pools);
        Ok(())
    }

    /// Notes how a Service's edits must give way to the security group, and returns the names of
    /// the rules that must not forward yet.
    fn withhold<'s>(
        &self,
        state: &mut ServiceState<'s>,
        choices: &[FrontendChoice],
    ) -> Vec<&'s String> {
        let (input, openings, mut withheld) = (state.input, self.openings, Vec::new());
        for (family, choice) in state.families.iter().zip(choices) {
            let asked = family.asked;
            let frontend = match choice {
                FrontendChoice::Existing(name) => self.balancer.get(FRONTENDS, name),
                FrontendChoice::New(frontend) => Some(frontend),
            };
            let address = frontend.and_then(|frontend| self.cloud.address_of(frontend));
            for listener in &asked.listeners {
                let why = openings.overexposure(input, family, address.as_deref(), listener);
                let Some(why) = why else { continue };
                state.narrows_first = true;
                let port = (self.rule_at(choice, listener)).map(|it| it.property("backendPort"));
                if port != Some(&listener.properties["backendPort"]) {
                    withheld.push(&listener.name);
                    state.withheld.get_or_insert(why);
                }
            }
        }
        // An address that is not in the status is forgotten with its frontend, so its entries go first.
        state.narrows_first |= (self.balancer.frontends_of(input.service).into_iter())
            .filter(|old| choices.iter().all(|it| it.existing() != Some(old.name())))
            .filter_map(|old| self.cloud.address_of(old))
            .any(|old| openings.has_entry(&old) && published(input.service).all(|ip| ip != old));
        withheld
    }

    /// Removes the parts of each Service that is leaving, or belongs on another load balancer.
    pub(super) fn withdraw(&mut self, states: &[&ServiceState]) {
        let Some(old) = self.old else { return };
        for state in states.iter().filter(|it| !it.belongs_on(old)) {
            let (input, probes) = (state.input, self.probes_of(state.input));
            self.prune(state, &[], &[]);
            self.drop_unused_probes(input, probes, &[]);
            self.drop_unused_pools(input, &[]);
            // The parts that the balancer no longer lists may still be in force.
            if input.is_leaving(old.scheme) && progress(&self.balancer.shell) == Progress::Failed {
                self.changes.push(input.rewrite(&self.balancer.id));
            }
        }
        // The config's tags are written on behalf of the first Service here.
        if let Some(ServiceState { input, .. }) = states.iter().find(|it| it.belongs_on(old))
            && self.changes.is_empty()
        {
            let differences = retag(&mut old.shell.clone(), &self.settings.tags);
            self.changes.extend(input.retag(&old.id, differences));
        }
    }

    pub(super) fn finish(mut self, states: &[ServiceState]) -> Option<Step> {
        let (balancer, mut inputs) = (&*self.balancer, states.iter().map(|it| it.input));
        // A read can't know that a Service will move, but pools that list addresses need no emptying.
        let is_unbound = self.settings.has_several()
            && self.old.is_some()
            && balancer.all(POOLS).all(|it| member_ids(it).is_empty());
        let is_spent = balancer.all(FRONTENDS).next().is_none()
            && (is_unbound || self.cloud.unwanted.contains(&ResourceId::new(&balancer.id)))
            && !states.iter().any(|it| it.belongs_on(balancer))
            && self.cloud.is_disposable(self.settings, balancer);
        let body = if is_spent {
            // With no other change, the deletion of an empty balancer is put down to any leaving Service.
            let leaver = inputs.find(|input| input.leaving).map(|it| it.subject);
            let subject = self.changes.last().map(|it| &it.subject).or(leaver)?;
            let deletion = change(subject, Action::Delete, &balancer.id, "no frontend is left");
            self.changes.push(deletion);
            None
        } else {
            self.changes.first()?;
            let mut document = balancer.document();
            retag(&mut document, &self.settings.tags);
            Some(document)
        };
        let kind = Kind::Balancer(balancer.scheme);
        let old = self.old.map(|it| &it.shell);
        step(Write::new(kind, &balancer.id, old, body), self.changes)
    }

    /// Waits for a write of the Service's parts that still runs, and repeats one that failed. A
    /// balancer lists what a write asked for in both cases.
    fn check_progress(&mut self, input: &ServiceInput) -> Result<(), Blocker> {
        let base = input.service.balancer_name();
        let is_new = input.service.ingress.is_empty();
        let is_concerned = ([FRONTENDS, RULES, PROBES].iter())
            .flat_map(|kind| self.balancer.named_for(kind, &base))
            .any(|part| is_new || progress(part) != Progress::Done);
        match progress(&self.balancer.shell) {
            Progress::Running if is_concerned => return Err(being_written(&self.balancer.id)),
            Progress::Failed if is_concerned => self.changes.push(input.rewrite(&self.balancer.id)),
            _ => {}
        }
        Ok(())
    }

    /// Removes a Service's other rules, and its other frontends unless someone else needs them.
    fn prune(&mut self, state: &ServiceState, kept: &[FrontendChoice], listeners: &[&Listener]) {
        let input = state.input;
        let (service, base) = (input.service, input.service.balancer_name());
        let is_spare = |name: &&str| {
            let is_owned = |base: String| self.bases.get(&base).is_some_and(|it| !it.leaving);
            kept.iter().all(|choice| choice.existing() != Some(name))
                && names::owner(name).is_some()
                && self.cloud.link_on(&self.balancer, name).is_none()
                && (self.balancer.users(FRONTENDS, name)).all(|rule| is_named_for(rule, service))
                && (name.starts_with(&base) || !names::owner(name).is_some_and(is_owned))
        };
        let is_unwanted = |rule: &&Value| listeners.iter().all(|it| !rule["name"].is(&it.name));
        let rules = self.balancer.named_for(RULES, &base).filter(is_unwanted);
        let mut spare = Vec::from_iter(rules.map(|rule| (RULES, rule.name().to_owned())));
        let own = self.balancer.frontends_of(service).into_iter();
        // A Service that moves takes its address along, and so keeps its deny entry.
        let own = own
            .filter(|it| state.must_vacate() || !self.awaits_denial(it))
            .map(Json::name);
        spare.extend(own.filter(is_spare).map(|it| (FRONTENDS, it.to_owned())));
        for (kind, name) in spare {
            self.remove(input, kind, &name);
        }
    }

    /// Whether a frontend must outlive its rules. Their deny entry can go only after them, and the
    /// frontend is what shows that the entry is ours.
    fn awaits_denial(&self, frontend: &Value) -> bool {
        let forwards = |old: &Balancer| {
            old.is_being_written() || old.users(FRONTENDS, frontend.name()).next().is_some()
        };
        self.balancer.scheme == Scheme::Internal
            && (self.cloud.address_of(frontend)).is_some_and(|it| self.openings.has_denial(&it))
            && self.old.is_some_and(forwards)
    }

    /// The probes that are named for a Service, and the shared one if its rules use that.
    fn probes_of(&self, input: &ServiceInput) -> Vec<String> {
        let base = input.service.balancer_name();
        let mut rules = self.balancer.named_for(RULES, &base);
        let shares = rules.any(|rule| referred(rule, "probe").eq_ignore_ascii_case(SHARED_PROBE));
        let own = self.balancer.named_for(PROBES, &base).map(Json::name);
        Vec::from_iter(own.chain(shares.then_some(SHARED_PROBE)).map(str::to_owned))
    }

    fn drop_unused_probes(&mut self, input: &ServiceInput, names: Vec<String>, kept: &[&Listener]) {
        for name in names {
            let mut wanted = kept.iter().flat_map(|listener| &listener.probe);
            if !wanted.any(|(wanted, _)| wanted.eq_ignore_ascii_case(&name))
                && self.balancer.users(PROBES, &name).next().is_none()
            {
                self.remove(input, PROBES, &name);
            }
        }
    }

    fn listen(&mut self, input: &ServiceInput, listener: &Listener, frontend: &str, pool: &str) {
        let link = |kind, name: &str| json!({"id": self.balancer.part_id(kind, name)});
        let (mut rule, probe) = (listener.properties.clone(), listener.probe.clone());
        rule["frontendIPConfiguration"] = link(FRONTENDS, frontend);
        rule["backendAddressPool"] = link(POOLS, pool);
        rule["probe"] = probe.as_ref().map(|(name, _)| link(PROBES, name)).into();
        if let Some((name, mut properties)) = probe {
            properties.field("requestPath");
            self.conform(input, PROBES, &name, properties);
        }
        self.conform(input, RULES, &listener.name, rule);
    }

    /// Gives a part these properties, where `null` asks for none, and keeps its others.
    fn conform(&mut self, input: &ServiceInput, kind: &'static str, name: &str, mut wanted: Value) {
        let (present, wanted) = (self.balancer.get(kind, name), wanted.fields());
        if let Some(part) = present {
            wanted.retain(|field, value| !means_the_same(field, part.property(field), value));
        }
        if wanted.is_empty() {
            return;
        }
        let mut part = present.cloned().unwrap_or_else(|| json!({"name": name}));
        let properties = part.properties();
        if wanted.contains_key("backendAddressPool") {
            // Azure repeats the pool in this list, which would then contradict it.
            properties.remove(POOLS);
        }
        properties.append(wanted);
        properties.retain(|_, value| !value.is_null());
        self.put(input, kind, part);
    }

    fn put(&mut self, input: &ServiceInput, kind: &'static str, part: Value) {
        let id = self.balancer.part_id(kind, part.name());
        let old = self.balancer.get(kind, part.name());
        let (action, why) = match old {
            Some(_) => (Action::Update, "it differs from what the Service asks for"),
            None => (Action::Create, "the Service needs it"),
        };
        let (mut change, old) = (input.change(action, &id, why), old.unwrap_or(&Value::Null));
        change.differences = differences(&old["properties"], &part["properties"]);
        self.changes.push(change);
        self.balancer.to_mut().put(kind, part);
    }

    pub(super) fn remove(&mut self, input: &ServiceInput, kind: &str, name: &str) {
        if self.balancer.to_mut().remove(kind, name).is_some() {
            (self.changes).push(input.removal(&self.balancer.part_id(kind, name)));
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
        (Value::String(_), Value::String(text)) if field != "requestPath" => present.is(text),
        (_, Value::Object(_)) => present["id"].is(wanted.id()),
        _ => present == wanted,
    }
}
