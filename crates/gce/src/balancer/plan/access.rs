//! The firewalls that let clients and health checks reach the Nodes.

use std::collections::BTreeSet;

use kubemoor_model::services::Sources;
use serde_json::{Value, json};

use super::{BalancerKind, Builder, Chain, Document, Edit, Planner, Resource, Stage, same_set};
use crate::{balancer::names::PROBE_RANGES, network::Subnet};

const PRIORITY: u64 = 1000;
/// Where upstream puts a rule that must beat its optional deny rule, which may still be there.
const PRIORITY_OVER_DENY: u64 = 999;
const ANYWHERE: &str = "0.0.0.0/0";

struct Opening<'a> {
    resource: Resource,
    /// What will be there when it is written.
    old: Option<&'a Document>,
    description: String,
    protocol: String,
    ports: &'a BTreeSet<u16>,
    sources: Vec<&'a str>,
    destination: Option<&'a str>,
    reason: &'static str,
}

/// The writes to firewalls, by when they are due.
#[derive(Default)]
pub(super) struct Firewalls {
    pub(super) first: Stage,
    pub(super) before_rule: Chain,
    pub(super) beside_rule: Stage,
    pub(super) last: Stage,
}

impl Builder<'_> {
    /// A firewall opens an IP whichever rule has it. So it is narrowed before anything else, leaves
    /// an IP before the Service's rule does, and comes to one that may be another's only after.
    pub(super) fn firewalls(
        self,
        ip: Option<&str>,
        is_new_rule: bool,
    ) -> Result<Firewalls, String> {
        let Self {
            seen, spec, names, ..
        } = self;
        if !self.planner.settings.manages_firewalls {
            return Ok(Firewalls::default());
        }
        let is_held = self
            .rule()
            .is_some_and(|rule| Some(rule.text("IPAddress")) == ip);
        // With no reservation, only the new rule will tell the IP.
        let is_unsure = !is_held
            && (spec.requested_ip.is_some() || (ip.is_none() && seen.subnet == Subnet::Legacy));
        let mut writes = Firewalls::default();
        let mut kept = (seen.get(&names.traffic_firewall())).filter(|_| !seen.has_rule_to_delete());
        let is_astray = |old: &mut &Document| {
            is_unsure || ip.is_none() || destinations(old).any(|aim| Some(aim) != ip)
        };
        if is_new_rule && kept.take_if(is_astray).is_some() {
            let reason = "it must not open an IP that the Service doesn't have";
            writes.before_rule = vec![Edit::delete(names.traffic_firewall(), reason)];
        }
        let ip = ip.unwrap_or("(the new IP)");
        let traffic = self.open(Opening {
            resource: names.traffic_firewall(),
            old: kept,
            description: names.firewall_description(ip),
            protocol: spec.protocol.to_string().to_lowercase(),
            ports: &spec.ports,
            sources: spec.sources.iter().map(String::as_str).collect(),
            destination: Some(ip),
            reason: "it must admit the Service's clients, and no others",
        })?;
        let probes = self.open_to_probes(ip, is_new_rule)?;
        let mut own = vec![traffic];
        match spec.local {
            true => own.push(probes),
            false => writes.first.push(probes),
        }
        if !is_new_rule || kept.is_some() {
            writes.first.extend(own);
        } else if is_unsure || !writes.before_rule.is_empty() {
            writes.last = own;
        } else {
            writes.beside_rule = own;
        }
        Ok(writes)
    }

    fn open_to_probes(self, ip: &str, is_new_rule: bool) -> Result<Chain, String> {
        let Self {
            seen, spec, names, ..
        } = self;
        let resource = names.check_firewall(spec.kind, spec.local);
        let old = seen.get(&resource);
        let (description, destination) = match (spec.kind, spec.local) {
            (BalancerKind::InternalService, _) => (String::new(), None),
            (BalancerKind::ExternalPool, true) => (names.firewall_description(ip), Some(ip)),
            // Upstream limits the shared rule to one Service's IP. A new rule needs it widened.
            (BalancerKind::ExternalPool, false) => {
                let is_narrow = old.is_some_and(|old| !old.items("destinationRanges").is_empty());
                (
                    names.cluster_description(),
                    (is_new_rule && is_narrow).then_some(ANYWHERE),
                )
            }
        };
        self.open(Opening {
            resource,
            old,
            description,
            protocol: "tcp".to_owned(),
            ports: &BTreeSet::from([spec.check_port]),
            sources: PROBE_RANGES.to_vec(),
            destination,
            reason: "it must admit Google's health checks",
        })
    }

    fn open(self, opening: Opening<'_>) -> Result<Chain, String> {
        let allowed = json!([{"IPProtocol": opening.protocol, "ports": runs(opening.ports)}]);
        let mut body = Document::default()
            .with_text("description", &opening.description)
            .with("network", &*self.names.network.link)
            .with("sourceRanges", opening.sources.clone())
            .with("allowed", allowed);
        if let Some(ip) = opening.destination {
            body.set("destinationRanges", vec![ip]);
        }
        let (external, tags) = (
            self.spec.kind == BalancerKind::ExternalPool,
            self.planner.tags(),
        );
        let Some(old) = opening.old else {
            if external {
                body.set("priority", PRIORITY);
            }
            let body = body.with("targetTags", tags?);
            return Ok(vec![Edit::insert(opening.resource, body, opening.reason)]);
        };
        let priority = old.get("priority").as_u64().unwrap_or(PRIORITY);
        let is_outranked = external && ![PRIORITY, PRIORITY_OVER_DENY].contains(&priority);
        let is_aimed = tags
            .as_ref()
            .map_or(true, |tags| self.is_aimed_at(old, tags));
        if opening.is_met_by(old) && is_aimed && !is_outranked {
            return Ok(Chain::new());
        }
        if is_outranked {
            body.set("priority", PRIORITY);
        }
        if let Ok(tags) = tags {
            body.set("targetTags", tags);
        }
        Ok(vec![Edit::patch(
            opening.resource,
            old,
            body,
            opening.reason,
        )])
    }

    /// A spare tag is no reason to write, unless upstream too would take it away.
    fn is_aimed_at(self, rule: &Document, tags: &[String]) -> bool {
        let aimed: BTreeSet<_> = rule.texts("targetTags").collect();
        let wanted = tags.iter().map(String::as_str).collect();
        match self.spec.kind == BalancerKind::InternalService
            && !self.planner.settings.node_tags.is_empty()
        {
            true => aimed == wanted,
            false => aimed.is_superset(&wanted),
        }
    }
}

impl Planner<'_> {
    /// Keeps the firewalls that exist in step with the source ranges, however the rest fares. Those
    /// of a refused Service also follow the Nodes' tags. It never opens one to everybody.
    pub(super) fn follow_sources(self, kind: BalancerKind, is_refused: bool) -> Stage {
        let (names, tags) = (&self.seen.names, self.tags().ok().filter(|_| is_refused));
        let limits = Some(&self.wanted.parsed.sources)
            .filter(|it| !it.is_open() && !it.ipv4_ranges().is_empty());
        let follow = |resource: Resource| {
            let (old, mut body) = (self.seen.get(&resource)?, Document::default());
            if let Some(ranges) = limits.map(Sources::ipv4_ranges)
                && resource == names.traffic_firewall()
                && !same_set(old.texts("sourceRanges"), ranges.iter().map(String::as_str))
            {
                body.set("sourceRanges", Vec::from_iter(ranges));
            }
            let lacks = |tag: &String| old.texts("targetTags").all(|aimed| aimed != tag);
            if let Some(tags) = tags.clone().filter(|tags| tags.iter().any(lacks)) {
                body.set("targetTags", tags);
            }
            body.fields().next()?;
            let reason = "it must admit the Service's clients to the Nodes, and no others";
            Some(vec![Edit::patch(resource, old, body, reason)])
        };
        names
            .firewalls(kind)
            .into_iter()
            .filter_map(follow)
            .collect()
    }

    /// Never empty: a rule without tags would open every instance of the network.
    fn tags(self) -> Result<Vec<String>, String> {
        if !self.settings.node_tags.is_empty() {
            return Ok(self.settings.node_tags.clone());
        }
        let unset = "node-tags is not set in the cloud config";
        let mut tags = BTreeSet::new();
        for ((_, name), tag) in self.seen.hosts.iter() {
            let lack =
                || format!("{unset}, and {name} has no network tag that its name starts with");
            tags.insert(tag.as_ref().ok_or_else(lack)?);
        }
        match tags.is_empty() {
            true => Err(format!("{unset}, and there is no Node to take tags from")),
            false => Ok(tags.into_iter().cloned().collect()),
        }
    }
}

impl Opening<'_> {
    fn is_met_by(&self, rule: &Document) -> bool {
        let [entry] = rule.items("allowed") else {
            return false;
        };
        let ports = entry["ports"].as_array().into_iter().flatten();
        let ports = || ports.clone().filter_map(Value::as_str).map(str::to_owned);
        (self.description.is_empty() || rule.text("description") == self.description)
            && entry["IPProtocol"] == self.protocol
            && (same_set(ports(), runs(self.ports))
                || same_set(ports(), self.ports.iter().map(u16::to_string)))
            && same_set(rule.texts("sourceRanges"), self.sources.iter().copied())
            && (self.destination.is_none() || same_set(destinations(rule), self.destination))
    }
}

fn destinations(rule: &Document) -> impl Iterator<Item = &str> {
    (rule.texts("destinationRanges")).map(|range| range.trim_end_matches("/32"))
}

/// Neighbouring ports as ranges: `80-82`, `443`.
fn runs(ports: &BTreeSet<u16>) -> Vec<String> {
    let ports = Vec::from_iter(ports.iter().copied());
    let spell = |run: &[u16]| match run {
        [first, .., last] => Some(format!("{first}-{last}")),
        _ => run.first().map(u16::to_string),
    };
    ports
        .chunk_by(|a, b| b - a == 1)
        .filter_map(spell)
        .collect()
}
