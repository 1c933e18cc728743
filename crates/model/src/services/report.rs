//! What a planner found and decided for one Service. The status, the Events, `plan` and `explain`
//! all come from this, and decide nothing again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Backends, Ingress, Membership, Protocol, Refusal, Scheme, Service, Sources};
use crate::{Event, EventReason, IpFamily, Subject, some_of};

/// One Service, as one read of the cloud shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceReport {
    /// Where it stands.
    pub status: ServiceStatus,
    /// The addresses at which it would be served if it waited for none of its steps. The frame
    /// publishes them once no step is left that traffic needs.
    pub goal: Option<Vec<Ingress>>,
    /// Those of its resources that exist, by kind and name.
    pub resources: Vec<String>,
    /// Who can reach it now, if it has an address in the cloud.
    pub exposure: Option<Exposure>,
    /// How it is open wider than it asks. The frame adds what it can tell from `exposure`.
    pub too_open: Option<String>,
    /// The IP families in which the cloud shows an address for it.
    pub families: Vec<IpFamily>,
    /// The ports that the cloud forwards for it.
    pub ports: BTreeSet<(u16, Protocol)>,
    /// What else `explain` should say, each as a phrase: why it is on this load balancer, where it is
    /// moving, or who is connected to its private link service.
    pub details: Vec<String>,
    /// Each Node's place, unless the planner did not get so far.
    pub backends: Option<Arc<Backends>>,
    /// The cloud's own finalizers that it must get before anything more is built.
    pub needed_finalizers: Vec<&'static str>,
    /// The cloud's own finalizers that it has, and for which nothing is left.
    pub spare_finalizers: Vec<&'static str>,
    /// What its owner should know, apart from the status.
    pub events: Vec<Event>,
    /// Its spec asks for an address that it has not published. The frame sets this.
    pub awaits_address: bool,
    /// More is to be written once its status has been, so it must be planned for again soon.
    pub awaits_status: bool,
    /// The cloud should change with no word from the cluster, so it must be read again soon.
    pub awaits_cloud: bool,
}

/// Where a Service stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServiceStatus {
    /// Its load balancer is complete, at these addresses.
    Served(Vec<Ingress>),
    /// It is leaving, and nothing is left that we could remove.
    Removed,
    /// Another controller serves it, for this reason.
    LeftToOthers(String),
    /// It lacks something that should come by itself.
    Waiting(String),
    /// It lacks something that will not come until someone acts.
    Refused(Refusal),
    /// Nothing can be said of it, so what it has is left alone.
    Unknown(String),
}

impl ServiceStatus {
    /// Whether nothing is left to do in the cloud.
    pub fn is_settled(&self) -> bool {
        matches!(
            self,
            Self::Served(_) | Self::Removed | Self::LeftToOthers(_)
        )
    }
}

/// Who can reach a load balancer, by the cloud's rules and not by the spec.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exposure {
    /// The scheme of its address.
    pub scheme: Scheme,
    /// The sources that reach any of its ports.
    pub sources: Sources,
}

impl From<ServiceStatus> for ServiceReport {
    fn from(status: ServiceStatus) -> Self {
        Self {
            status,
            goal: None,
            resources: Vec::new(),
            exposure: None,
            too_open: None,
            families: Vec::new(),
            ports: BTreeSet::new(),
            details: Vec::new(),
            backends: None,
            needed_finalizers: Vec::new(),
            spare_finalizers: Vec::new(),
            events: Vec::new(),
            awaits_address: false,
            awaits_status: false,
            awaits_cloud: false,
        }
    }
}

impl ServiceReport {
    /// Serves a Service that has no step left which is worth waiting for.
    pub(super) fn reach_goal(&mut self) {
        if let (ServiceStatus::Waiting(_), Some(goal)) = (&self.status, self.goal.take()) {
            self.status = ServiceStatus::Served(goal);
        }
    }
}

/// What is wrong with a load balancer's backends. Services that share a pool share this.
pub(super) struct BackendTrouble {
    /// The Nodes that should get traffic and can't, with the causes.
    blocked: Option<String>,
    /// The Nodes that should leave and can't, with the causes.
    lingering: Option<String>,
    /// No Node is a member, and none is about to become one.
    is_empty: bool,
}

impl BackendTrouble {
    /// `failures` says why the writes for some Nodes fail.
    pub(super) fn of(backends: &Backends, failures: &BTreeMap<Subject, String>) -> Self {
        let [mut blocked, mut lingering] = <[BTreeMap<&str, Vec<&str>>; 2]>::default();
        let mut is_empty = true;
        for (node, place) in backends.iter() {
            let failure = (!failures.is_empty()).then(|| Subject::Node(node.name.to_string()));
            let failure = failure
                .and_then(|node| failures.get(&node))
                .map(String::as_str);
            let (list, why) = match (&place.membership, place.is_member) {
                (Membership::Blocked(why), false) => (&mut blocked, Some(&**why)),
                (Membership::Add, false) => (&mut blocked, failure),
                (Membership::Remove(_), true) => (&mut lingering, failure),
                _ => (&mut blocked, None),
            };
            is_empty &= !place.is_member && (why.is_some() || place.membership != Membership::Add);
            if let Some(why) = why {
                list.entry(why).or_default().push(&node.name);
            }
        }
        let told = |what: &str, list: BTreeMap<&str, Vec<&str>>| {
            let causes = (list.iter()).map(|(why, names)| format!("{}: {why}", some_of(names)));
            (!list.is_empty()).then(|| format!("{what} {}", Vec::from_iter(causes).join("; ")))
        };
        Self {
            blocked: told("No traffic can reach", blocked),
            lingering: told("Traffic still goes to", lingering),
            is_empty,
        }
    }

    /// Names the trouble in an Event. A new load balancer that can never carry traffic gets no
    /// address, but a published address is never withdrawn. Unless the read `knows_all_nodes`, a Node
    /// may seem blocked only because its machine was not asked for.
    pub(super) fn add_to(
        &self,
        report: &mut ServiceReport,
        service: &Service,
        knows_all_nodes: bool,
    ) {
        let is_new =
            service.ingress.is_empty() && matches!(report.status, ServiceStatus::Served(_));
        let lingering = self.lingering.iter();
        (report.events)
            .extend(lingering.map(|why| EventReason::UpdateLoadBalancerFailed.because(why)));
        match &self.blocked {
            Some(_) if !knows_all_nodes && self.is_empty && is_new => {
                report.status = ServiceStatus::Waiting(
                    "the Nodes have changed since the cloud was read".into(),
                );
            }
            Some(_) if !knows_all_nodes => {}
            Some(why) if self.is_empty && is_new => {
                report.status = ServiceStatus::Refused(why.as_str().into());
            }
            Some(why) => (report.events).push(EventReason::UpdateLoadBalancerFailed.because(why)),
            None if self.is_empty => report.events.push(
                EventReason::UnAvailableLoadBalancer
                    .because("There are no available nodes for LoadBalancer"),
            ),
            None => {}
        }
    }
}
