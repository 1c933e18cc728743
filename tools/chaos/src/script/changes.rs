//! What users, kubelets and the third party do.

use std::{collections::BTreeSet, net::Ipv4Addr};

use fastrand::Rng;

use super::Oddity;

const FIRST_NODES: usize = 21;
pub(super) const FIRST_SERVICES: usize = 10;

/// The ports that Services choose from.
pub(crate) const PORTS: [u16; 3] = [80, 443, 8080];

/// Clients. A Service may name the /24 of the first two, and never names the third.
pub(crate) const SOURCES: [Ipv4Addr; 3] = [
    Ipv4Addr::new(198, 51, 100, 7),
    Ipv4Addr::new(192, 0, 2, 7),
    Ipv4Addr::new(203, 0, 113, 7),
];

/// Hosts and Services are numbered in the order in which they first appear.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    /// A new machine registers its Node.
    Join {
        cloud: usize,
        with_id: bool,
    },
    /// Nodes that aren't Ready and are in no cloud, and a Service of another controller.
    Bystanders,
    /// The kubelet stops reporting, and the machine lives on.
    Silence(usize),
    Stop(usize),
    /// The machine runs, and its kubelet reports.
    Recover(usize),
    Terminate(usize),
    /// Another machine takes the name, and has yet to register.
    Replace(usize),
    /// Someone deletes the Node.
    Unregister(usize),
    /// The old Node is deleted, if it is still there, and a new one is registered.
    Rejoin {
        host: usize,
        with_id: bool,
    },
    /// The label that keeps a Node out of load balancers is set or removed.
    Exclude(usize, bool),
    /// Someone gives the Node a label and a taint of their own.
    Mark(usize),
    /// `namesake` is an earlier Service, whose name is taken if that one is gone by then.
    Create {
        wish: Wish,
        namesake: Option<usize>,
    },
    Edit(usize, Wish),
    Delete(usize),
    /// Someone else writes an odd value to the Service.
    MakeOdd(usize, Oddity),
    /// Services with odd specs are created for this cloud.
    OddServicesCome(usize),
    OddServicesGo,
    Meddle {
        cloud: usize,
        choice: u64,
    },
}

/// What a Service asks for. An edit changes nothing that would rightly change its address.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wish {
    pub(crate) cloud: usize,
    pub(crate) annotation: Option<(&'static str, &'static str)>,
    pub(crate) internal: bool,
    /// Or else it is of type `ClusterIP`.
    pub(crate) balanced: bool,
    pub(crate) ports: BTreeSet<u16>,
    /// Empty means everyone.
    pub(crate) sources: Vec<Ipv4Addr>,
    pub(crate) local: bool,
}

impl Wish {
    pub(crate) fn admits(&self, source: Ipv4Addr, port: u16) -> bool {
        self.balanced
            && self.ports.contains(&port)
            && (self.sources.is_empty() || self.sources.contains(&source))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Host {
    /// It always runs and reports, so that every cloud has backends.
    Anchor,
    Ready,
    NotReady,
    Away,
    Gone,
}

/// Who there is, so that only what is possible is drawn.
pub(super) struct Cast {
    providers: Vec<&'static str>,
    hosts: Vec<Host>,
    /// `None` once deleted.
    services: Vec<Option<Wish>>,
    /// The Service last touched. Edits come in runs, to overtake one another.
    recent: usize,
}

impl Cast {
    pub(super) fn new(providers: &[&'static str]) -> Self {
        Self {
            providers: providers.to_vec(),
            hosts: Vec::new(),
            services: Vec::new(),
            recent: 0,
        }
    }

    pub(super) fn opening(&mut self, rng: &mut Rng) -> Vec<Change> {
        let clouds = self.providers.len();
        let mut changes = vec![Change::Bystanders];
        for number in 0..FIRST_NODES {
            changes.push(self.join(rng, number % clouds));
            if number < 2 * clouds {
                self.hosts[number] = Host::Anchor;
            }
            if number % 2 == 1 && self.services.len() < FIRST_SERVICES {
                changes.push(self.create(rng, number % clouds));
            }
            if number % 3 == 0 {
                changes.push(self.meddle(rng));
            }
        }
        changes
    }

    pub(super) fn change(&mut self, rng: &mut Rng) -> Change {
        loop {
            let cloud = rng.usize(..self.providers.len());
            let drawn = match rng.u8(..100) {
                0..7 => Some(self.join(rng, cloud)),
                7..42 => self.change_host(rng),
                42..50 => Some(self.create(rng, cloud)),
                50..82 => self.change_service(rng),
                _ => Some(self.meddle(rng)),
            };
            if let Some(change) = drawn {
                return change;
            }
        }
    }

    /// Every machine that lacks its Node registers.
    pub(super) fn returns(&mut self) -> Vec<Change> {
        let hosts = self.hosts.iter_mut().enumerate();
        let away = hosts.filter(|(_, state)| **state == Host::Away);
        let back = |(host, state): (usize, &mut Host)| {
            *state = Host::Ready;
            let with_id = true;
            Change::Rejoin { host, with_id }
        };
        away.map(back).collect()
    }

    pub(super) fn departures(&self, rng: &mut Rng) -> Vec<Change> {
        let services = (0..self.services.len()).filter(|at| self.services[*at].is_some());
        let mut groups: Vec<_> = services.map(|at| vec![Change::Delete(at)]).collect();
        for (host, state) in self.hosts.iter().enumerate() {
            groups.push(match state {
                Host::Gone => vec![Change::Unregister(host)],
                _ => vec![Change::Terminate(host), Change::Unregister(host)],
            });
        }
        groups.extend((0..4).map(|_| vec![self.meddle(rng)]));
        groups.push(vec![Change::OddServicesGo]);
        rng.shuffle(&mut groups);
        groups.concat()
    }

    /// How many Services there have been.
    pub(super) fn services(&self) -> usize {
        self.services.len()
    }

    pub(super) fn join(&mut self, rng: &mut Rng, cloud: usize) -> Change {
        self.hosts.push(Host::Ready);
        let with_id = rng.bool();
        Change::Join { cloud, with_id }
    }

    fn meddle(&self, rng: &mut Rng) -> Change {
        let (cloud, choice) = (rng.usize(..self.providers.len()), rng.u64(..));
        Change::Meddle { cloud, choice }
    }

    fn change_host(&mut self, rng: &mut Rng) -> Option<Change> {
        let (host, flag) = (rng.usize(..self.hosts.len()), rng.bool());
        let with_id = flag;
        let (state, change) = match (self.hosts[host], rng.u8(..12)) {
            (Host::Anchor | Host::Gone, _) => return None,
            (Host::Away, _) => (Host::Ready, Change::Rejoin { host, with_id }),
            (Host::NotReady, 0..5) => (Host::Ready, Change::Recover(host)),
            (Host::NotReady, 5..8) | (Host::Ready, 0..2) => (Host::Gone, Change::Terminate(host)),
            (Host::NotReady, _) => return None,
            (Host::Ready, 2..5) => (Host::NotReady, Change::Silence(host)),
            (Host::Ready, 5..7) => (Host::NotReady, Change::Stop(host)),
            (Host::Ready, 7) => (Host::Away, Change::Replace(host)),
            (Host::Ready, 8) => (Host::Away, Change::Unregister(host)),
            (Host::Ready, 9) => (Host::Ready, Change::Rejoin { host, with_id }),
            (Host::Ready, 10) => (Host::Ready, Change::Exclude(host, flag)),
            (Host::Ready, _) => (Host::Ready, Change::Mark(host)),
        };
        self.hosts[host] = state;
        Some(change)
    }

    pub(super) fn create(&mut self, rng: &mut Rng, cloud: usize) -> Change {
        let annotation = flavour(self.providers[cloud], rng.u8(..4));
        let is_internal =
            |(key, value): (&str, _)| key.ends_with("internal") || value == "Internal";
        let wish = Wish {
            cloud,
            annotation,
            internal: annotation.is_some_and(is_internal),
            balanced: true,
            ports: ports(rng),
            sources: sources(rng),
            local: rng.u8(..4) == 0,
        };
        let namesake = self.services.iter().rposition(Option::is_none);
        self.recent = self.services.len();
        self.services.push(Some(wish.clone()));
        Change::Create { wish, namesake }
    }

    fn change_service(&mut self, rng: &mut Rng) -> Option<Change> {
        if rng.u8(..3) > 0 {
            self.recent = rng.usize(..self.services.len());
        }
        let slot = &mut self.services[self.recent];
        let wish = slot.as_mut()?;
        match rng.u8(..12) {
            0..2 => {
                *slot = None;
                return Some(Change::Delete(self.recent));
            }
            _ if !wish.balanced => wish.balanced = true,
            2..4 => wish.balanced = false,
            4..6 => wish.ports = ports(rng),
            6..9 => wish.sources = sources(rng),
            9 => wish.local = !wish.local,
            _ => (wish.ports, wish.sources) = (ports(rng), sources(rng)),
        }
        Some(Change::Edit(self.recent, wish.clone()))
    }
}

/// The annotation that picks a kind of load balancer.
fn flavour(provider: &str, number: u8) -> Option<(&'static str, &'static str)> {
    const AZURE_INTERNAL: &str = "service.beta.kubernetes.io/azure-load-balancer-internal";
    const AZURE_NO_FLOATING_IP: &str =
        "service.beta.kubernetes.io/azure-disable-load-balancer-floating-ip";
    const AWS_INTERNAL: &str = "service.beta.kubernetes.io/aws-load-balancer-internal";
    const AWS_TYPE: &str = "service.beta.kubernetes.io/aws-load-balancer-type";
    match (provider, number) {
        ("azure", 0) => Some((AZURE_INTERNAL, "true")),
        ("azure", 1) => Some((AZURE_NO_FLOATING_IP, "true")),
        ("aws", 0) => Some((AWS_INTERNAL, "true")),
        ("aws", 1 | 2) => Some((AWS_TYPE, "nlb")),
        ("gce", 0 | 1) => Some(("networking.gke.io/load-balancer-type", "Internal")),
        _ => None,
    }
}

fn ports(rng: &mut Rng) -> BTreeSet<u16> {
    (0..2).filter_map(|_| rng.choice(PORTS)).collect()
}

fn sources(rng: &mut Rng) -> Vec<Ipv4Addr> {
    SOURCES[..2]
        .iter()
        .filter(|_| rng.bool())
        .copied()
        .collect()
}
