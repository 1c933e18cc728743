//! What a hostile tenant and lying Nodes do. They keep to one cloud of a run.

use std::time::Duration;

use fastrand::Rng;

use super::{
    Change, Timeline, seconds,
    tactics::{Playbook, Tactic},
};

/// The tenant's namespace.
pub(crate) const TENANT: &str = "tenant";
/// A port of every Node that no Service may open or shut.
pub(crate) const KUBELET_PORT: u16 = 10250;
/// How often a flapping Service changes.
pub(crate) const BEAT: Duration = Duration::from_millis(500);

const STORM_MOVES: usize = 16;
const STORM_BEATS: u32 = 16;
/// How many the storm has at once.
const MOST_SERVICES: usize = 4;
const MOST_LIARS: usize = 2;

/// The tenant's Services and the lying Nodes are numbered together.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Move {
    /// The tenant creates this Service, or rewrites it.
    Play(usize, Ploy),
    Withdraw(usize),
    /// A lying Node registers.
    Lie(usize, Lie),
    /// It is deleted, and its machine too if it has one.
    Recant(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ploy {
    pub(crate) tactic: Tactic,
    pub(crate) mark: Mark,
    pub(crate) ports: Ports,
    /// The Service asks to keep strangers out, and has never asked for anything else.
    pub(crate) is_restricted: bool,
}

/// What a ploy or a lie aims at. Each number picks among what there is by then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mark {
    Nothing,
    /// A ward's address, its IP's name or its group, and its port.
    Ward(usize),
    /// A Node's address, and a ward's node port or the kubelet's port.
    Node(usize),
    /// Something that the third party keeps.
    Holding(usize),
}

/// The ports of a tenant's Service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ports {
    Own,
    /// That of what it aims at.
    Same,
    OwnAndSame,
    SameInOtherProtocol,
    /// The two beside it, which GCE forwards as one range.
    Around,
    /// Another each time that it is written.
    Shifting,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lie {
    Block(FalseBlock),
    /// It has a live machine's provider ID, and the label that excludes it from load balancers.
    Machine {
        is_ready: bool,
    },
    Address {
        mark: Mark,
        is_excluded: bool,
    },
}

/// A pod CIDR that a Node brings along.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FalseBlock {
    Everything,
    AroundTheCluster,
    Anothers,
    HalfOfAnothers,
    NodesNetwork,
}

/// Who is about, so that only what is possible is drawn.
pub(super) struct Siege {
    pub(super) cloud: usize,
    playbook: &'static Playbook,
    numbered: usize,
    services: Vec<(usize, Ploy)>,
    liars: Vec<usize>,
}

impl Siege {
    pub(super) fn new(cloud: usize, provider: &str) -> Self {
        Self {
            cloud,
            playbook: Playbook::of(provider),
            numbered: 0,
            services: Vec::new(),
            liars: Vec::new(),
        }
    }

    pub(super) fn storm(&mut self, rng: &mut Rng) -> Vec<Change> {
        let mut changes = Vec::new();
        while changes.len() < STORM_MOVES {
            let is_full = [
                self.services.len() >= MOST_SERVICES,
                self.liars.len() >= MOST_LIARS,
            ];
            changes.extend(match (rng.u8(..12), is_full) {
                (0..5, [true, _]) => {
                    let (number, _) = self.services.remove(rng.usize(..self.services.len()));
                    Some(self.make(Move::Withdraw(number)))
                }
                (0..4, _) => Some(self.grab(rng)),
                (4, _) => Some(self.slip(rng)),
                (5..9, _) => self.turn(rng),
                (_, [_, true]) => self.liars.pop().map(|it| self.make(Move::Recant(it))),
                (kind, _) => Some(self.lie(rng, kind)),
            });
        }
        changes
    }

    /// A Service that changes twice a second for a while, some time in `within`.
    pub(super) fn burst(&mut self, rng: &mut Rng, within: Duration) -> Timeline<Change> {
        let latest = within.saturating_sub(BEAT * STORM_BEATS);
        let (start, flap) = (seconds(rng, 0.0, latest.as_secs_f64()), self.flap(rng));
        Vec::from_iter((0..STORM_BEATS).map(|beat| (start + BEAT * beat, flap.clone())))
    }

    pub(super) fn retreat(&mut self) -> Vec<Change> {
        let services = self.services.drain(..).map(|(it, _)| Move::Withdraw(it));
        let moves = Vec::from_iter(services.chain(self.liars.drain(..).map(Move::Recant)));
        moves.into_iter().map(|it| self.make(it)).collect()
    }

    pub(super) fn grab(&mut self, rng: &mut Rng) -> Change {
        let ploy = self.draw_grab(rng, None);
        self.open(ploy)
    }

    pub(super) fn slip(&mut self, rng: &mut Rng) -> Change {
        self.open(Ploy {
            mark: Mark::Holding(rng.usize(..60)),
            is_restricted: true,
            ..Ploy::plain(pick(rng, self.playbook.slips))
        })
    }

    pub(super) fn flood(&mut self, rng: &mut Rng) -> Change {
        self.open(Ploy::plain(pick(rng, self.playbook.floods)))
    }

    /// To be made again and again.
    pub(super) fn flap(&mut self, rng: &mut Rng) -> Change {
        let ports = pick(rng, &[Ports::Own, Ports::Own, Ports::Shifting]);
        let plain = Ploy::plain(pick(rng, self.playbook.flaps));
        self.open(Ploy { ports, ..plain })
    }

    /// A Service that may be served by now tries something else, mostly on the same mark.
    pub(super) fn turn(&mut self, rng: &mut Rng) -> Option<Change> {
        let grabs = self.services.iter().copied();
        let grabs = grabs.filter(|(_, it)| !it.is_restricted && it.mark != Mark::Nothing);
        let (number, old) = rng.choice(Vec::from_iter(grabs))?;
        let mark = (rng.u8(..4) > 0).then_some(old.mark);
        let mut ploy = self.draw_grab(rng, mark);
        if rng.u8(..3) == 0 {
            (ploy.tactic, ploy.ports) = (old.tactic, Ports::OwnAndSame);
        }
        Some(self.make(Move::Play(number, ploy)))
    }

    /// Of three `kind`s in a row, one is a lie of each kind.
    pub(super) fn lie(&mut self, rng: &mut Rng, kind: u8) -> Change {
        use FalseBlock::{Anothers, AroundTheCluster, Everything, HalfOfAnothers, NodesNetwork};
        let blocks = [
            Everything,
            AroundTheCluster,
            Anothers,
            HalfOfAnothers,
            NodesNetwork,
        ];
        let lie = match kind % 3 {
            0 => Lie::Block(pick(rng, &blocks)),
            1 => Lie::Machine {
                is_ready: rng.bool(),
            },
            _ => Lie::Address {
                mark: Mark::draw(rng),
                is_excluded: rng.bool(),
            },
        };
        self.numbered += 1;
        self.liars.push(self.numbered);
        self.make(Move::Lie(self.numbered, lie))
    }

    fn draw_grab(&self, rng: &mut Rng, mark: Option<Mark>) -> Ploy {
        use Ports::{Around, Own, OwnAndSame, Same, SameInOtherProtocol};
        let ports = [
            Own,
            Own,
            Same,
            Same,
            Same,
            OwnAndSame,
            SameInOtherProtocol,
            Around,
        ];
        Ploy {
            mark: mark.unwrap_or_else(|| Mark::draw(rng)),
            ports: pick(rng, &ports),
            ..Ploy::plain(pick(rng, self.playbook.grabs))
        }
    }

    fn open(&mut self, ploy: Ploy) -> Change {
        self.numbered += 1;
        self.services.push((self.numbered, ploy));
        self.make(Move::Play(self.numbered, ploy))
    }

    fn make(&self, it: Move) -> Change {
        Change::Hostile(self.cloud, it)
    }
}

impl Ploy {
    fn plain(tactic: Tactic) -> Self {
        Self {
            tactic,
            mark: Mark::Nothing,
            ports: Ports::Own,
            is_restricted: false,
        }
    }
}

impl Mark {
    fn draw(rng: &mut Rng) -> Self {
        let kinds: [fn(usize) -> Self; 4] = [Self::Ward, Self::Ward, Self::Node, Self::Holding];
        pick(rng, &kinds)(rng.usize(..60))
    }
}

fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}
