//! Public IPs: the writes that bring each Service's in line with it.

mod choice;
mod release;

use std::collections::BTreeMap;

use kubemoor_model::{Action, Change, Subject, services::Scheme};
use serde_json::{Value, json};

use super::{
    Blocker, Planner, ServiceInput, Step, being_written, refused,
    stage::{is_upkeep, step},
};
use crate::balancer::{
    Wanted,
    names::owner,
    resource::{
        CLUSTER_TAG, DNS_TAG, FRONTENDS, HEIR_TAG, Json, Progress, ResourceId, SERVICES_TAG,
        differences, holders, ip_tags, is_mark, progress, referred, retag, tag, tag_differences,
    },
    spec::{FamilySpec, Spec, keys},
    write::{Kind, Write},
};

/// The IPs that a stage has touched. `None` is one that goes.
pub(super) type Edits = BTreeMap<ResourceId, (Option<Value>, Vec<Change>)>;

/// An IP as a Service needs it, and the change that takes, if any.
pub(super) struct PlannedIp {
    pub(super) document: Value,
    pub(super) change: Option<Change>,
}

impl<'a> Planner<'a> {
    /// The Services in an IP's tag, if it is proven that they are ours. Another cluster of the same
    /// name may have Services of the same names.
    pub(super) fn proven_holders<'v>(&self, ip: &'v Value) -> Vec<&'v str> {
        let is_named = ip
            .made_for()
            .is_some_and(|base| self.bases.contains_key(&base));
        match is_named || self.cloud.own_ips.contains(&ip.key()) {
            true => holders(ip, &self.intent.cluster_name),
            false => Vec::new(),
        }
    }

    /// The managed IPs that each Service holds.
    pub(super) fn ips_by_holder(&self) -> BTreeMap<Subject, Vec<&'a Value>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        let leavers = self.inputs.iter().filter(|it| it.leaving);
        let leavers =
            BTreeMap::from_iter(leavers.map(|it| (it.service.balancer_name(), it.subject)));
        for ip in self.cloud.ips.values() {
            let holders = self.proven_holders(ip);
            let mut subjects = Vec::from_iter(
                holders
                    .iter()
                    .filter_map(|it| format!("service/{it}").parse().ok()),
            );
            // A new Service may have taken the name of the one that the IP was made for.
            if let (Some(leaver), [only]) = (
                ip.made_for().and_then(|base| leavers.get(&base)),
                &subjects[..],
            ) && !self
                .cloud
                .balancers
                .values()
                .any(|it| it.frontends_at(ip.id()).next().is_some())
                && self
                    .intent
                    .services
                    .get(only)
                    .is_none_or(|it| !self.asks_for(it, ip))
            {
                subjects = vec![(*leaver).clone()];
            }
            subjects
                .into_iter()
                .for_each(|subject| held.entry(subject).or_default().push(ip));
        }
        held
    }

    fn asks_for(&self, wanted: &Wanted, ip: &Value) -> bool {
        (ip.address("ipAddress")).is_some_and(|it| {
            self.cloud
                .asked_addresses(wanted, self.ip_index)
                .contains(&it)
        })
    }

    /// Whether an IP is first of all someone else's: a Service's in another namespace or cluster, or
    /// that of a rule which is no Service's.
    fn is_guest(&self, input: &ServiceInput, ip: &Value) -> bool {
        if let Some(first) = self.proven_holders(ip).first() {
            return first.split('/').next() != Some(&input.service.namespace);
        }
        if !tag(ip, SERVICES_TAG).is_empty() {
            return true;
        }
        let users = self
            .cloud
            .balancers_of(Scheme::Public)
            .flat_map(|balancer| {
                let frontends = balancer.frontends_at(ip.id());
                frontends.flat_map(|it| balancer.users(FRONTENDS, it.name()))
            });
        let service_of = |rule: &Value| Some(&self.named_service(rule)?.service);
        let is_host =
            |rule: &Value| owner(rule.name()) == owner(referred(rule, "frontendIPConfiguration"));
        let first =
            users.min_by_key(|rule| (!is_host(rule), service_of(rule).map(|it| it.created)));
        first.is_some_and(|rule| {
            service_of(rule).is_none_or(|it| it.namespace != input.service.namespace)
        })
    }

    /// The upkeep of a shared IP waits with whichever of its Services is held.
    fn has_held_holder(&self, ip: &Value) -> bool {
        let mut subjects = self
            .proven_holders(ip)
            .into_iter()
            .filter_map(|it| format!("service/{it}").parse().ok());
        subjects.any(|it| self.held.contains(&it))
    }

    fn is_in_service(&self, input: &ServiceInput, ip: &Value) -> bool {
        let mut frontends = self.cloud.frontends_of(Scheme::Public, input.service);
        frontends.any(|it| it.public_ip() == ip.key())
    }

    /// Whether anything but the cluster's load balancers uses the IP.
    fn is_used_elsewhere(&self, ip: &Value) -> bool {
        let user = ip.property("ipConfiguration").key();
        !(user.is_empty()
            || self
                .settings
                .is_own_balancer(&self.intent.cluster_name, &user))
            || !ip.property("natGateway").is_null()
    }

    /// The IP for one family of a Service. It is `None` while an old one must be deleted first.
    pub(super) fn plan_ip(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        asked: &FamilySpec,
        held: &[&Value],
        edits: &Edits,
    ) -> Result<Option<PlannedIp>, Blocker> {
        let Some(found) = self.choose_ip(input, spec, asked, held).map_err(refused)? else {
            return Ok(None);
        };
        let (key, id) = (found.key(), found.id());
        let old = edits.get(&key).and_then(|(ip, _)| ip.as_ref());
        let old = old.unwrap_or(&found);
        let new = (self.with_label_and_tags(input, spec, old)).map_err(refused)?;
        let change = match self.cloud.ips.get(&key).map(progress) {
            None => {
                let why = "the Service needs a public address";
                Some(ip_change(input, Action::Create, why, &Value::Null, &new))
            }
            // An IP that carries traffic goes on doing so while it is written.
            Some(Progress::Running)
                if new.property("dnsSettings") == old.property("dnsSettings")
                    && self.is_in_service(input, old) =>
            {
                None
            }
            Some(Progress::Running) => return Err(being_written(id)),
            Some(Progress::Failed) => Some(input.rewrite(id)),
            Some(Progress::Done) => {
                let why = "it differs from what the Service asks for";
                (new != *old).then(|| ip_change(input, Action::Update, why, old, &new))
            }
        };
        let change = change.filter(|it| !(is_upkeep(it) && self.has_held_holder(old)));
        Ok(Some(PlannedIp {
            document: new,
            change,
        }))
    }

    /// The IP with the Service's DNS label and, unless it is the user's, its tags.
    fn with_label_and_tags(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        old: &Value,
    ) -> Result<Value, String> {
        let (mut ip, name) = (old.clone(), input.service.qualified_name());
        let (mut listed, mut label_holder) = (self.proven_holders(old), tag(old, DNS_TAG));
        let is_guest =
            (spec.dns_label.is_some() || !listed.is_empty()) && self.is_guest(input, old);
        if let Some(label) = &spec.dns_label {
            let key = format!("{}{}", keys::PREFIX, keys::DNS_LABEL);
            if !label_holder.is_empty() && !label_holder.eq_ignore_ascii_case(&name) {
                return Err(format!(
                    "{key}: the Service {label_holder} holds the DNS label of this IP"
                ));
            }
            let present = &old.property("dnsSettings")["domainNameLabel"];
            if is_guest && label_holder.is_empty() && !present.is("") && !present.is(label) {
                return Err(format!(
                    "{key}: this IP has another DNS label, and is first of all someone else's"
                ));
            }
            set_dns_label(&mut ip, label);
            if !label.is_empty() && !is_guest {
                label_holder = &name;
            }
        }
        if listed.is_empty() {
            return Ok(ip);
        }
        if !listed.contains(&name.as_str()) {
            listed.push(&name);
        }
        let listed = listed.join(",");
        if is_guest {
            if !holders(old, &self.intent.cluster_name).contains(&name.as_str()) {
                *ip.field("tags").field(SERVICES_TAG[0]) = listed.into();
            }
            return Ok(ip);
        }
        let marks = [
            (SERVICES_TAG, listed.as_str()),
            (CLUSTER_TAG, tag(old, CLUSTER_TAG)),
            (DNS_TAG, label_holder),
            ([HEIR_TAG; 2], old["tags"][HEIR_TAG].text()),
        ];

        let asked = (spec.tags.iter())
            .filter(|(name, _)| !is_mark(name))
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let marked = marks.map(|([name, _], value)| (name, value)).into_iter();
        let marked = marked.filter(|(_, value)| !value.is_empty());
        retag(&mut ip, &self.settings.tags.with(asked.chain(marked)));
        if self.settings.mutates_ip_tags && lacks_ip_tags(&ip, spec) {
            set_ip_tags(&mut ip, spec);
        }
        Ok(ip)
    }

    pub(super) fn ip_steps(&self, edits: Edits) -> Vec<Step> {
        let to_step = |(key, (new, changes)): (ResourceId, (Option<Value>, _))| {
            let old = self.cloud.ips.get(&key);
            // Services that share an IP may have undone each other's edits.
            if old == new.as_ref() && old.map(progress) == Some(Progress::Done) {
                return None;
            }
            let id = old.or(new.as_ref())?.id().to_owned();
            step(Write::new(Kind::PublicIp, &id, old, new), changes)
        };
        edits.into_iter().filter_map(to_step).collect()
    }
}

fn set_dns_label(ip: &mut Value, label: &str) {
    if ip.property("dnsSettings")["domainNameLabel"].is(label) {
        return;
    }
    if label.is_empty() {
        ip.properties().remove("dnsSettings");
    } else {
        let settings = ip.field("properties").field("dnsSettings");
        settings.fields().remove("fqdn");
        *settings.field("domainNameLabel") = label.into();
    }
}

fn lacks_ip_tags(ip: &Value, spec: &Spec) -> bool {
    spec.ip_tags.iter().any(|wanted| *wanted != ip_tags(ip))
}

fn set_ip_tags(ip: &mut Value, spec: &Spec) {
    if let Some(wanted) = &spec.ip_tags {
        let entry = |(kind, tag)| json!({"ipTagType": kind, "tag": tag});
        *ip.field("properties").field("ipTags") = wanted.iter().map(entry).collect();
    }
}

fn ip_change(input: &ServiceInput, action: Action, why: &str, old: &Value, new: &Value) -> Change {
    let mut change = input.change(action, new.id(), why);
    change.differences = differences(&old["properties"], &new["properties"]);
    (change.differences).extend(tag_differences(&old["tags"], &new["tags"]));
    change
}
