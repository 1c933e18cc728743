//! The last look at a load balancer's write. It sees the cloud's state, the Services' specs and
//! what the write would do, and never the planner's reasons.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use super::{
    AddressRequest, BackendNode, Effect, Exclusion, HeldAddress, Ingress, Membership, Parsed,
    Protocol, Service, ServiceIntent, Sources, Target, Wanted, families::DUAL_STACK, family_name,
    marks::MarkIndex,
};
use crate::{IpFamily, ProviderId, Subject};

type Input<B, S> = Wanted<Arc<Parsed<B, S>>>;

pub(super) struct Checker<'a, B, S> {
    pub(super) intent: &'a ServiceIntent<Arc<Parsed<B, S>>>,
    pub(super) marks: &'a MarkIndex,
    /// The Service whose own scope the write is in. Another that has the same address holds it by
    /// resources of its own.
    pub(super) own: Option<&'a Subject>,
    /// The cloud's own rule for a Node in a Service's load balancer.
    pub(super) cloud_rule: &'a dyn Fn(&Input<B, S>, &BackendNode) -> Membership,
}

impl<B, S> Checker<'_, B, S> {
    /// Says why `effect` must not happen, if so.
    pub(super) fn check(&self, effect: &Effect) -> Result<(), String> {
        match effect {
            Effect::Remove { what, mark } => self.owners(what, mark).map(drop),
            Effect::RemoveEntry { address, .. } if self.is_a_nodes(*address) => Ok(()),
            Effect::RemoveEntry { what, mark, .. } => self.owners(what, mark).map(drop),
            Effect::RemoveShared { users, .. } if users.is_empty() => Ok(()),
            Effect::RemoveShared { what, users } => {
                Err(format!("{what} is still used by {}", users.join(", ")))
            }
            Effect::CutOff { what, mark } => {
                let staying = self.owners(what, mark)?.into_iter().find(|it| !it.leaving);
                staying.map_or(Ok(()), |it| {
                    Err(format!("{} still needs {what}", it.service.subject()))
                })
            }
            Effect::LoseAddress { address, mark } => {
                let holders = self.owners(&address.address, mark)?;
                self.check_address(address, holders)
            }
            Effect::LoseBackends {
                what,
                mark,
                targets,
            } => self.check_backends(what, mark, targets),
            Effect::Admit {
                what,
                mark,
                port,
                sources,
            } => self.check_sources(what, mark, *port, sources),
            Effect::ShutOutOf {
                what,
                mark,
                protocol,
                port,
                sources,
            } => self.check_clients(what, mark, *protocol, *port, sources),
            Effect::GainFamily {
                what,
                mark,
                family,
                asked_by,
            } => self.check_family(what, mark, *family, asked_by),
            Effect::Disconnect { connections: 0, .. } => Ok(()),
            Effect::Disconnect {
                what,
                mark,
                asked_by,
                ..
            } => self.check_connections(what, mark, asked_by),
        }
    }

    /// A Service that has an address gains a family only if its annotation asks for it.
    fn check_family(
        &self,
        what: &str,
        mark: &str,
        family: IpFamily,
        asked_by: &str,
    ) -> Result<(), String> {
        let is_asked = |service: &Service| {
            let has = |it: &Ingress| match it.as_str().parse() {
                Ok(ip) => IpFamily::of(ip) == family,
                Err(_) => family == IpFamily::V4,
            };
            match service.annotation(asked_by).unwrap_or_default() {
                DUAL_STACK => true,
                "" if service.ingress.is_empty() => {
                    family == IpFamily::V4 || service.families.contains(&family)
                }
                "" => service.ingress.iter().any(has),
                _ => family == IpFamily::V4,
            }
        };
        let mut owners = self.owners(what, mark)?.into_iter();
        owners
            .find(|it| !is_asked(&it.service))
            .map_or(Ok(()), |it| {
                let (subject, family) = (it.service.subject(), family_name(family));
                Err(format!(
                    "{what} would give {subject} an {family} address, which it has not asked for"
                ))
            })
    }

    /// Live connections end only when none of their Services asks for them any more.
    fn check_connections(&self, what: &str, mark: &str, asked_by: &str) -> Result<(), String> {
        let still_asks = |it: &&Input<B, S>| {
            let value = it.service.annotation(asked_by).unwrap_or_default();
            !it.leaving && (it.parsed.spec.is_err() || value.trim().eq_ignore_ascii_case("true"))
        };
        let mut owners = self.owners(what, mark)?.into_iter();
        owners.find(still_asks).map_or(Ok(()), |it| {
            let subject = it.service.subject();
            Err(format!(
                "{subject} would lose the live connections of {what}"
            ))
        })
    }

    /// In a shared scope only the marked `holders` count, as any Service can publish another's address.
    fn check_address(&self, held: &HeldAddress, holders: Vec<&Input<B, S>>) -> Result<(), String> {
        let holders = match self.own {
            Some(own) => Vec::from_iter(self.intent.services.get(own)),
            None => holders,
        };
        holders
            .into_iter()
            .find(|it| needs(it, held))
            .map_or(Ok(()), |it| {
                Err(format!(
                    "{} would lose its address {}",
                    it.service.subject(),
                    held.address
                ))
            })
    }

    /// A Node leaves a load balancer that stays only if it is excluded, or its cloud's rule says so.
    fn check_backends(&self, what: &str, mark: &str, targets: &[Target]) -> Result<(), String> {
        let ids = targets.iter().filter_map(|it| it.provider_id.as_ref());
        let ids: HashSet<_> = ids.map(ProviderId::key).collect();
        let ips: HashSet<_> = targets.iter().filter_map(|it| it.ip).collect();
        let names = targets.iter().filter_map(|it| it.name.as_deref());
        let names: HashSet<_> = names.map(host_name).collect();
        let is_lost = |node: &&BackendNode| {
            let is_named = match &node.provider_id {
                Some(id) => ids.contains(&id.key()),
                None => names.contains(&host_name(&node.name)),
            };
            matches!(node.exclusion, None | Some(Exclusion::Draining))
                && (is_named || node.internal_ips.iter().any(|ip| ips.contains(ip)))
        };
        let marked = self.marked_by(mark);
        for node in self.intent.nodes.iter().filter(is_lost) {
            let needs_it = |it: &&Input<B, S>| !it.leaving && (self.cloud_rule)(it, node).stays();
            if let Some(wanted) = marked.iter().copied().find(needs_it) {
                let (subject, node) = (wanted.service.subject(), &node.name);
                return Err(format!("{subject} would lose its backend {node} in {what}"));
            }
        }
        Ok(())
    }

    /// A source that a Service allows keeps its way to each port that the Service has.
    fn check_clients(
        &self,
        what: &str,
        mark: &str,
        protocol: Protocol,
        port: u16,
        sources: &Sources,
    ) -> Result<(), String> {
        for wanted in self.marked_by(mark).into_iter().filter(|it| !it.leaving) {
            let ports = wanted.service.ports.iter();
            let mut ports = ports.filter(|it| it.protocol == protocol);
            let has_port = ports.any(|it| it.port == port || it.node_port == Some(port));
            let is_allowed = |source: &&super::Source| {
                let alone = Sources::from_iter([(*source).clone()]);
                wanted.parsed.sources.first_outside(&alone).is_none()
            };
            if let Some(source) = sources.iter().filter(|_| has_port).find(is_allowed) {
                let subject = wanted.service.subject();
                return Err(format!(
                    "{what} would shut {source} out of {subject}, which allows it"
                ));
            }
        }
        Ok(())
    }

    /// Only a source that a Service's owner allows is newly let in to it.
    fn check_sources(
        &self,
        what: &str,
        mark: &str,
        port: Option<u16>,
        sources: &Sources,
    ) -> Result<(), String> {
        let mut reached = self.owners(what, mark)?;
        let has_port = |wanted: &&Input<B, S>| {
            let mut ports = wanted.service.ports.iter();
            port.is_some() && ports.any(|it| Some(it.port) == port || it.node_port == port)
        };
        if reached.iter().any(has_port) {
            reached.retain(has_port);
        }
        // A Service that takes over a port from a leaving one answers for it alone.
        if reached.iter().any(|wanted| !wanted.leaving) {
            reached.retain(|wanted| !wanted.leaving);
        }
        reached.into_iter().try_for_each(|wanted| {
            let allowed = &wanted.parsed.sources;
            allowed.first_outside(sources).map_or(Ok(()), |source| {
                let subject = wanted.service.subject();
                Err(format!(
                    "{what} would open {subject} to {source}, which it does not allow"
                ))
            })
        })
    }

    fn is_a_nodes(&self, address: IpAddr) -> bool {
        let is_ours = |node: &&BackendNode| node.exclusion != Some(Exclusion::Elsewhere);
        let mut nodes = self.intent.nodes.iter().filter(is_ours);
        nodes.any(|node| node.internal_ips.contains(&address))
    }

    fn owners(&self, what: &str, mark: &str) -> Result<Vec<&Input<B, S>>, String> {
        Some(self.marked_by(mark))
            .filter(|owners| !owners.is_empty())
            .ok_or_else(|| format!("nothing shows that {what} belongs to one of our Services"))
    }

    fn marked_by(&self, mark: &str) -> Vec<&Input<B, S>> {
        let marked = self.marks.marked_by(mark).into_iter();
        Vec::from_iter(marked.filter_map(|it| self.intent.services.get(it)))
    }
}

/// A published address goes only with its Service, or when a valid spec asks for another.
fn needs<B, S>(wanted: &Input<B, S>, held: &HeldAddress) -> bool {
    let requests = &wanted.parsed.addresses;
    let asks_for_another = wanted.parsed.spec.is_ok()
        && !requests.is_empty()
        && !requests.iter().any(|request| fits(held, request));
    let is_published = |ingress: &Ingress| ingress.as_str() == held.address;
    !wanted.leaving && wanted.service.ingress.iter().any(is_published) && !asks_for_another
}

fn fits(held: &HeldAddress, request: &AddressRequest) -> bool {
    let ip = held.address.parse::<IpAddr>().ok();
    let has = |(key, value): &(&str, String)| {
        (held.traits.iter()).any(|(has, is)| has == key && is.eq_ignore_ascii_case(value))
    };
    let has_any = |(key, _): &(&str, String)| {
        (request.traits.iter()).any(|asked| asked.0 == *key && has(asked))
    };
    held.scheme == request.scheme
        && ip.is_none_or(|ip| IpFamily::of(ip) == request.family)
        && request.ip.is_none_or(|wanted| Some(wanted) == ip)
        && request.traits.iter().all(has_any)
}

fn host_name(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_lowercase()
}

#[cfg(test)]
mod tests;
