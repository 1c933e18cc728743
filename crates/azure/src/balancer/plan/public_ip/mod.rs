//! Public IPs: the writes that bring each Service's in line with it.

mod choice;
mod release;

use std::collections::BTreeMap;

use kubemoor_model::{Action, Change, Difference, Standing, Subject};
use serde_json::{Value, json};

use super::{
    Blocker, FamilyIp, Planner, ServiceInput, ServiceState, frontends_of, placeholder, subjects,
};
use crate::balancer::{
    observe::{Observed, ip_group_of},
    resource::ownership::{CLUSTER_TAG, DNS_TAG, SERVICES_TAG, holders, tag},
    resource::{
        Json, Progress, differences, last_segment, progress, retag, short_id, tag_differences,
    },
    settings::Side,
    spec::{Annotations, Spec, keys},
    write::{Kind, Step},
};

/// The IPs that a round has touched, by lower-case ID. `None` is one that goes.
type Edits = BTreeMap<String, (Option<Value>, Vec<Change>)>;

impl<'a> Planner<'a> {
    /// The parties whose IPs are as they should be, and the writes for the others.
    pub(super) fn plan_ips(
        &mut self,
        inputs: &'a [ServiceInput<'a>],
    ) -> (Vec<ServiceState<'a>>, Vec<Step>) {
        let (held_by, mut edits, mut states) = (self.ips_by_holder(), Edits::new(), Vec::new());
        for input in inputs {
            let held = held_by
                .get(input.service.qualified_name().as_str())
                .map_or(&[][..], Vec::as_slice);
            match self.plan_ips_of(input, held, &mut edits) {
                Ok(ips) => states.push(ServiceState {
                    input,
                    ips,
                    addresses: Vec::new(),
                    narrows_first: false,
                    withheld: None,
                }),
                Err(blocker) => self.stop(input, blocker),
            }
        }
        let steps = self.steps(edits);
        let unready = subjects(steps.iter().flat_map(|step| &step.changes));
        states.retain(|state| !unready.contains(state.input.subject));
        (states, steps)
    }

    pub(super) fn ips_by_holder(&self) -> BTreeMap<&'a str, Vec<&'a Value>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for ip in self.cloud.ips.values() {
            // Another cluster of the same name may have a Service of the same name.
            let is_lent = self.is_used_elsewhere(ip);
            let is_proven = |holder: &&str| !is_lent || self.is_named_for(ip, holder);
            let listed = holders(ip, &self.intent.cluster_name);
            for holder in listed.into_iter().filter(is_proven) {
                held.entry(holder).or_default().push(ip);
            }
        }
        held
    }

    /// Whether anything but the cluster's load balancer uses the IP.
    fn is_used_elsewhere(&self, ip: &Value) -> bool {
        let own = (self.settings).balancer_id(&self.intent.cluster_name, Side::Public);
        let user = ip.property("ipConfiguration").key();
        !(user.is_empty() || user.starts_with(&format!("{}/", own.to_lowercase())))
            || !ip.property("natGateway").is_null()
    }

    fn is_named_for(&self, ip: &Value, holder: &str) -> bool {
        let (namespace, name) = holder.split_once('/').unwrap_or_default();
        let subject = Subject::Service {
            namespace: namespace.into(),
            name: name.into(),
        };
        let wanted = self.intent.services.get(&subject);
        wanted.is_some_and(|wanted| ip["name"].text().contains(&wanted.service.balancer_name()))
    }

    fn plan_ips_of(
        &self,
        input: &'a ServiceInput,
        held: &[&Value],
        edits: &mut Edits,
    ) -> Result<Vec<FamilyIp<'a>>, Blocker> {
        self.check_observed(input)?;
        let Some(spec) = &input.spec else {
            return Ok(Vec::new());
        };
        if self.cloud.security_group.is_none() {
            let id = self.settings.security_group.as_deref().unwrap_or_default();
            return Err(Standing::Refused(format!(
                "{} does not exist",
                short_id(id)
            )));
        }
        if spec.side == Side::Internal {
            return Ok(spec
                .families
                .iter()
                .map(|family_spec| FamilyIp {
                    family_spec,
                    ip: None,
                })
                .collect());
        }
        self.cloud
            .ip_groups
            .get(&spec.ip_group)
            .cloned()
            .transpose()?;
        let (mut ips, mut edited) = (Vec::new(), Vec::new());
        for family_spec in &spec.families {
            let Some(found) = self
                .choose(input, spec, family_spec, held)
                .map_err(Standing::Refused)?
            else {
                continue;
            };
            let (key, id) = (found.key(), found["id"].text().to_owned());
            let old = edits
                .get(&key)
                .and_then(|(ip, _)| ip.as_ref())
                .unwrap_or(&found);
            let new = self
                .with_label_and_tags(input, spec, old)
                .map_err(Standing::Refused)?;
            let change = match self.cloud.ips.get(&key).map(progress) {
                None => Some(input.change(
                    Action::Create,
                    &id,
                    "the Service needs a public address",
                    ip_differences(&Value::Null, &new),
                )),
                Some(Progress::Running) => {
                    return Err(Standing::Waiting(format!(
                        "{} is being written",
                        short_id(&id)
                    )));
                }
                Some(Progress::Failed) => Some(input.rewrite(&id)),
                Some(Progress::Done) => (new != *old).then(|| {
                    input.change(
                        Action::Update,
                        &id,
                        "it differs from what the Service asks for",
                        ip_differences(old, &new),
                    )
                }),
            };
            edited.extend(change.map(|change| (key, new, change)));
            ips.push(FamilyIp {
                family_spec,
                ip: Some(id),
            });
        }
        for (key, new, change) in edited {
            let (ip, changes) = edits.entry(key).or_default();
            *ip = Some(new);
            changes.push(change);
        }
        Ok(ips)
    }

    /// Nothing is done for a Service of which the read may have missed something.
    fn check_observed(&self, input: &ServiceInput) -> Result<(), Blocker> {
        let named = Annotations(input.service)
            .name(keys::IP_GROUP)
            .ok()
            .flatten();
        let mut groups = Vec::from_iter(named.map(str::to_lowercase));
        for balancer in self.cloud.balancers.values() {
            for frontend in frontends_of(balancer, input.service) {
                groups.extend(ip_group_of(frontend));
                if let Some(link) = self
                    .cloud
                    .private_links
                    .get(&frontend.key())
                    .filter(|_| input.spec.is_none())
                {
                    let annotation = format!("{}{}", keys::PREFIX, keys::PRIVATE_LINK);
                    return Err(Standing::Refused(format!(
                        "{annotation} is not supported; delete the private link service {link} first"
                    )));
                }
            }
        }
        groups
            .iter()
            .try_for_each(|group| match self.cloud.ip_groups.get(group) {
                None => Err(Standing::Waiting(format!(
                    "resource group {group} has yet to be read"
                ))),
                Some(Err(unknown @ Standing::Unknown(_))) => Err(unknown.clone()),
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
                return Err(format!(
                    "{}{}: the Service {label_holder} holds the DNS label of this IP",
                    keys::PREFIX,
                    keys::DNS_LABEL
                ));
            }
            if !old.property("dnsSettings")["domainNameLabel"].is(label) {
                let properties = ip.field("properties");
                match label.as_str() {
                    "" => drop(properties.fields().remove("dnsSettings")),
                    label => {
                        properties.field("dnsSettings").fields().remove("fqdn");
                        *properties.field("dnsSettings").field("domainNameLabel") = label.into();
                    }
                }
            }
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
        let is_mark = |name: &str| {
            marks
                .iter()
                .flat_map(|(names, _)| names)
                .any(|mark| mark.eq_ignore_ascii_case(name))
        };
        let asked = spec
            .tags
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .filter(|(name, _)| !is_mark(name));
        let marked = marks
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|([name, _], value)| (*name, *value));
        retag(&mut ip, &self.settings.tags.with(asked.chain(marked)));
        if self.settings.mutates_ip_tags && lacks_ip_tags(&ip, spec) {
            set_ip_tags(&mut ip, spec);
        }
        Ok(ip)
    }

    fn steps(&self, edits: Edits) -> Vec<Step> {
        let step = |(key, (new, changes)): (String, (Option<Value>, Vec<Change>))| {
            let old = self.cloud.ips.get(&key);
            // Services that share an IP may have undone each other's edits.
            if old == new.as_ref() && old.map(progress) == Some(Progress::Done) {
                return None;
            }
            let id = old.or(new.as_ref())?["id"].text().to_owned();
            Some(Step::new(
                Kind::PublicIp,
                id,
                old,
                new,
                changes,
                self.intent,
            ))
        };
        edits.into_iter().filter_map(step).collect()
    }
}

fn lacks_ip_tags(ip: &Value, spec: &Spec) -> bool {
    let pair = |each: &Value| {
        (
            each["ipTagType"].text().to_owned(),
            each["tag"].text().to_owned(),
        )
    };
    let present = || {
        ip.property("ipTags")
            .items()
            .iter()
            .map(pair)
            .collect::<BTreeMap<_, _>>()
    };
    spec.ip_tags
        .as_ref()
        .is_some_and(|wanted| *wanted != present())
}

fn set_ip_tags(ip: &mut Value, spec: &Spec) {
    if let Some(wanted) = &spec.ip_tags {
        let entries = wanted
            .iter()
            .map(|(kind, tag)| json!({"ipTagType": kind, "tag": tag}));
        *ip.field("properties").field("ipTags") = entries.collect();
    }
}

fn ip_differences(old: &Value, new: &Value) -> Vec<Difference> {
    [
        differences(&old["properties"], &new["properties"]),
        tag_differences(&old["tags"], &new["tags"]),
    ]
    .concat()
}

pub(super) fn simulate(step: &Step, cloud: &mut Observed) {
    let key = step.id.to_lowercase();
    let Some(mut ip) = step.body.clone() else {
        cloud.ips.remove(&key);
        return;
    };
    let properties = ip.field("properties").fields();
    properties.remove("provisioningState");
    properties
        .entry("ipAddress")
        .or_insert_with(|| placeholder(last_segment(&step.id)));
    cloud.ips.insert(key, ip);
}
