//! The IP. It is reserved before a rule is made or deleted, and released only once a rule has it.

use kubemoor_model::services::{Ingress, Scheme};

use super::{Builder, Chain, Document, Edit, SkippedWrite};
use crate::{names::last_segment, network::Subnet};

pub(super) struct AddressPlan<'a> {
    /// `None` until GCE has picked one.
    pub(super) ip: Option<&'a str>,
    pub(super) tier: &'a str,
    pub(super) before: Chain,
    pub(super) after: Chain,
}

impl<'a> Builder<'a> {
    pub(super) fn address(self, rebuild: bool) -> Result<AddressPlan<'a>, String> {
        let (own, requested) = (self.seen.own_address(), self.spec.requested_ip.as_deref());
        let rule = self.rule().filter(|rule| self.is_placed_well(rule));
        let held = rule.map(|rule| rule.text("IPAddress"));
        let own_ip = own
            .filter(|own| self.suits(own))
            .map(|own| own.text("address"));
        let is_legacy = self.seen.subnet == Subnet::Legacy;
        let recoverable = self.recoverable_ip();
        // A reservation may be left from a request for an IP that another rule turned out to have.
        let usable = (own_ip.filter(|ip| recoverable.is_none() || !self.is_taken(ip)))
            .filter(|ip| self.occupant(ip).is_none());
        let ip = requested.or(held).or(usable).or(recoverable);

        let users = ip.and_then(|ip| self.reservation(ip));
        let holder = users
            .or(rule.filter(|_| ip == held))
            .or(own.filter(|_| ip.is_some() && ip == own_ip));
        let tier = holder.map(tier_of).or(self.spec.tier).unwrap_or("PREMIUM");
        let mut plan = AddressPlan {
            ip,
            tier,
            before: Chain::new(),
            after: Chain::new(),
        };
        let release = |why| Edit::delete(self.names.address(), why);
        // An external IP that the Service names must outlast the rule, and only we reserve it.
        let keeps = |reserved| {
            self.spec.scheme() == Scheme::Public && requested.is_some() && reserved == requested
        };
        if !rebuild {
            let is_spare = own.is_some() && !keeps(own_ip);
            plan.after
                .extend(is_spare.then(|| release("the forwarding rule holds the IP")));
            return Ok(plan);
        }
        if let Some(requested) = requested {
            self.allow_request(requested, holder, ip == held)?;
            if let Some(flaw) = self.occupant(requested) {
                return Err(format!("spec.loadBalancerIP: {requested} {flaw}"));
            }
        }
        // If the user holds the new IP, the old one is kept in case the new rule fails.
        let to_reserve = match users {
            _ if is_legacy => None,
            None => Some(ip),
            Some(_) if held.is_some_and(|old| self.reservation(old).is_none()) => Some(held),
            Some(_) => None,
        };
        if let Some(wanted) = to_reserve.filter(|wanted| wanted.is_none() || *wanted != own_ip) {
            if own.is_none() && self.seen.get(&self.names.address()).is_some() {
                let name = &self.names.balancer;
                return Err(format!("someone else's address is named {name}"));
            }
            plan.before
                .extend(own.map(|_| release("it is not the IP that the Service needs")));
            let tier = rule.filter(|_| wanted == held).map_or(tier, tier_of);
            plan.before.push(self.reserve(wanted, tier));
        }
        if to_reserve.map_or(own.is_some(), |reserved| !keeps(reserved)) {
            plan.after.push(release("the forwarding rule holds the IP"));
        }
        Ok(plan)
    }

    /// The IP in the Service's status.
    pub(super) fn published_ip(self) -> Option<&'a str> {
        match self.planner.wanted.service.ingress.first()? {
            Ingress::Ip(ip) => Some(ip),
            Ingress::Hostname(_) => None,
        }
    }

    /// The published IP, if its rule is gone and it can be had again. An external one is lost
    /// unless the user reserved it. An internal one is ours to ask for while it is free.
    fn recoverable_ip(self) -> Option<&'a str> {
        let ip = self.published_ip().filter(|_| self.rule().is_none())?;
        let is_free = self.spec.scheme() == Scheme::Internal
            && self.seen.to_delete.is_empty()
            && !self.is_taken(ip);
        let is_to_be_had = self.reservation(ip).map_or(is_free, |r| self.suits(r));
        (is_to_be_had && self.occupant(ip).is_none()).then_some(ip)
    }

    fn is_taken(self, ip: &str) -> bool {
        self.seen
            .skipped
            .contains(&SkippedWrite::Taken(ip.to_owned()))
    }

    /// The subnet that an internal address must be in, as a name or a link.
    pub(super) fn subnet(self) -> Option<&'a str> {
        match (&self.seen.subnet, &self.spec.subnet) {
            (Subnet::Legacy, _) | (Subnet::Unknown, None) => None,
            (_, Some(subnet)) | (Subnet::Named(subnet), None) => Some(subnet),
        }
    }

    /// The same as a link, or where none is known, that of what exists.
    pub(super) fn subnet_link(self) -> String {
        let existing = self.rule().or(self.seen.own_address());
        match self.subnet() {
            Some(subnet) => self.names.subnet_link(subnet),
            None => existing
                .map_or("", |holder| holder.text("subnetwork"))
                .to_owned(),
        }
    }

    /// Whether a rule or a reservation is in the tier or the subnet that the Service wants.
    pub(super) fn is_placed_well(self, holder: &Document) -> bool {
        let subnet = last_segment(holder.text("subnetwork"));
        self.spec.tier.is_none_or(|tier| tier == tier_of(holder))
            && (subnet.is_empty() || self.subnet().is_none_or(|s| last_segment(s) == subnet))
    }

    fn suits(self, address: &Document) -> bool {
        let internal = address.text("addressType") == "INTERNAL";
        internal == (self.spec.scheme() == Scheme::Internal) && self.is_placed_well(address)
    }

    /// Other networks may have the same internal IP, so one that suits goes first.
    pub(super) fn reservation(self, ip: &str) -> Option<&'a Document> {
        let all = self.seen.reservations.iter();
        all.filter(|r| r.text("address") == ip)
            .max_by_key(|r| self.suits(r))
    }

    fn allow_request(
        self,
        ip: &str,
        holder: Option<&Document>,
        is_held: bool,
    ) -> Result<(), String> {
        let wanted = self.spec.tier.unwrap_or("PREMIUM");
        let flaw = match (holder, self.spec.scheme()) {
            _ if is_held => return Ok(()),
            (None, Scheme::Internal) => return Ok(()),
            (None, Scheme::Public) => format!("is not reserved in {}", self.names.region),
            (Some(holder), Scheme::Public) if tier_of(holder) != wanted => {
                format!("is in the network tier {}, not {wanted}", tier_of(holder))
            }
            (Some(holder), _) if self.suits(holder) => return Ok(()),
            (Some(_), Scheme::Public) => "is an internal address".to_owned(),
            (Some(_), Scheme::Internal) => "is not an internal address of the subnet".to_owned(),
        };
        Err(format!("spec.loadBalancerIP: {ip} {flaw}"))
    }

    fn reserve(self, ip: Option<&str>, tier: &str) -> Edit {
        let address = Document::default()
            .with("description", self.names.description())
            .with_text("address", ip.unwrap_or_default());
        let address = match self.spec.scheme() {
            Scheme::Public => address.with("networkTier", tier),
            Scheme::Internal => (address.with("addressType", "INTERNAL"))
                .with_text("subnetwork", &self.subnet_link()),
        };
        let reason = "it holds the IP until the forwarding rule is made";
        Edit::insert(self.names.address(), address, reason)
    }
}

fn tier_of(holder: &Document) -> &str {
    holder.text_or("networkTier", "PREMIUM")
}
