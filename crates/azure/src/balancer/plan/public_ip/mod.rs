//! Public IPs: the writes that bring each Service's in line with it.

mod choice;
mod release;

use std::collections::BTreeMap;

use kubemoor_model::{Action, Change, services::Scheme};
use serde_json::{Value, json};

use super::{
    Blocker, FamilyState, Planner, ServiceInput, ServiceState, Step, being_written, refused,
    stage::step,
};
use crate::balancer::{
    resource::{
        CLUSTER_TAG, DNS_TAG, Json, Progress, ResourceId, SERVICES_TAG, differences, holders,
        ip_tags, progress, retag, short_id, tag, tag_differences,
    },
    spec::{Spec, keys},
    write::{Kind, Write},
};

/// The IPs that a stage has touched. `None` is one that goes.
type Edits = BTreeMap<ResourceId, (Option<Value>, Vec<Change>)>;

impl<'a> Planner<'a> {
    /// The Services that nothing stops so far, and the writes that their IPs need.
    pub(super) fn plan_ips(&mut self) -> (Vec<ServiceState<'a>>, Vec<Step>) {
        let (held_by, mut edits, mut states) = (self.ips_by_holder(), Edits::new(), Vec::new());
        for input in self.inputs {
            let held = held_by.get(&*input.service.qualified_name());
            match self.plan_ips_of(input, held.map_or(&[], Vec::as_slice), &mut edits) {
                Ok(families) => states.push(ServiceState {
                    input,
                    families,
                    narrows_first: false,
                    withheld: None,
                }),
                Err(blocker) => self.set_status(input, blocker),
            }
        }
        (states, self.ip_steps(edits))
    }

    pub(super) fn ips_by_holder(&self) -> BTreeMap<&'a str, Vec<&'a Value>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for ip in self.cloud.ips.values() {
            // Another cluster of the same name may have a Service of the same name.
            let is_proven = |holder: &&str| {
                let subject = format!("service/{holder}").parse().ok();
                let wanted = subject.and_then(|subject| self.intent.services.get(&subject));
                wanted.is_some_and(|wanted| ip.name().contains(&wanted.service.balancer_name()))
            };
            let is_lent = self.is_used_elsewhere(ip);
            for holder in holders(ip, &self.intent.cluster_name) {
                if !is_lent || is_proven(&holder) {
                    held.entry(holder).or_default().push(ip);
                }
            }
        }
        held
    }

    /// Whether anything but the cluster's load balancer uses the IP.
    fn is_used_elsewhere(&self, ip: &Value) -> bool {
        let own = (self.settings).balancer_id(&self.intent.cluster_name, Scheme::Public);
        let user = ip.property("ipConfiguration").key();
        !(user.is_empty() || user.owner() == ResourceId::new(&own))
            || !ip.property("natGateway").is_null()
    }

    fn plan_ips_of(
        &self,
        input: &'a ServiceInput,
        held: &[&Value],
        edits: &mut Edits,
    ) -> Result<Vec<FamilyState<'a>>, Blocker> {
        input.refusal.clone().map_or(Ok(()), Err)?;
        self.check_observed(input)?;
        let Some(spec) = input.spec else {
            return Ok(Vec::new());
        };
        if self.cloud.security_group.is_none() {
            let id = self.settings.security_group.as_deref().unwrap_or_default();
            return Err(refused(format!("{} does not exist", short_id(id))));
        }
        let state = |asked, ip| FamilyState {
            asked,
            ip,
            address: None,
        };
        if spec.scheme == Scheme::Internal {
            return Ok(spec.families.iter().map(|it| state(it, None)).collect());
        }
        (self.cloud.ip_groups.get(&input.basics.ip_group).cloned()).transpose()?;
        let (mut families, mut edited) = (Vec::new(), Vec::new());
        for asked in &spec.families {
            let Some(found) = self.choose_ip(input, spec, asked, held).map_err(refused)? else {
                continue;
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
                Some(Progress::Running) => return Err(being_written(id)),
                Some(Progress::Failed) => Some(input.rewrite(id)),
                Some(Progress::Done) => {
                    let why = "it differs from what the Service asks for";
                    (new != *old).then(|| ip_change(input, Action::Update, why, old, &new))
                }
            };
            edited.extend(change.map(|change| (key, new, change)));
            families.push(state(asked, Some(id.to_owned())));
        }
        for (key, new, change) in edited {
            let (ip, changes) = edits.entry(key).or_default();
            *ip = Some(new);
            changes.push(change);
        }
        Ok(families)
    }

    /// Stops a Service of which the read may have missed something.
    fn check_observed(&self, input: &ServiceInput) -> Result<(), Blocker> {
        let mut groups = vec![input.basics.ip_group.clone()];
        for frontend in
            (self.cloud.balancers.values()).flat_map(|it| it.frontends_of(input.service))
        {
            groups.extend(frontend.public_ip().group().map(str::to_owned));
            if let (Some(link), true) =
                (self.cloud.private_links.get(&frontend.key()), input.leaving)
            {
                let key = format!("{}{}", keys::PREFIX, keys::PRIVATE_LINK);
                let advice = format!("delete the private link service {link} first");
                return Err(refused(format!("{key} is not supported; {advice}")));
            }
        }
        let unread = |group| Blocker::Waiting(format!("resource group {group} has yet to be read"));
        (groups.iter()).try_for_each(|group| match self.cloud.ip_groups.get(group) {
            None => Err(unread(group)),
            Some(Err(unknown @ Blocker::Unknown(_))) => Err(unknown.clone()),
            Some(_) => Ok(()),
        })
    }

    /// The IP with the Service's DNS label and, unless it is the user's, its tags.
    fn with_label_and_tags(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        old: &Value,
    ) -> Result<Value, String> {
        let (mut ip, name) = (old.clone(), input.service.qualified_name());
        let mut listed = holders(old, &self.intent.cluster_name);
        let mut label_holder = tag(old, DNS_TAG);
        if let Some(label) = &spec.dns_label {
            if !label_holder.is_empty() && !label_holder.eq_ignore_ascii_case(&name) {
                let key = format!("{}{}", keys::PREFIX, keys::DNS_LABEL);
                return Err(format!(
                    "{key}: the Service {label_holder} holds the DNS label of this IP"
                ));
            }
            set_dns_label(&mut ip, label);
            if !label.is_empty() {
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
        let marks = [
            (SERVICES_TAG, listed.as_str()),
            (CLUSTER_TAG, tag(old, CLUSTER_TAG)),
            (DNS_TAG, label_holder),
        ];
        let reserved = [SERVICES_TAG, CLUSTER_TAG, DNS_TAG].concat();
        let asked = (spec.tags.iter())
            .filter(|(name, _)| !reserved.iter().any(|it| it.eq_ignore_ascii_case(name)))
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let marked = marks.map(|([name, _], value)| (name, value)).into_iter();
        let marked = marked.filter(|(_, value)| !value.is_empty());
        retag(&mut ip, &self.settings.tags.with(asked.chain(marked)));
        if self.settings.mutates_ip_tags && lacks_ip_tags(&ip, spec) {
            set_ip_tags(&mut ip, spec);
        }
        Ok(ip)
    }

    fn ip_steps(&self, edits: Edits) -> Vec<Step> {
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
