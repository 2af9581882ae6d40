//! Who owns each core, what runs on it, and the legal transitions.
//!
//! A core's *owner* changes at once, in a [transition](Scaler::lend). Its *work* catches up: the
//! core learns that it [must leave](Scaler::must_leave), [leaves](Scaler::leave), and
//! [takes](Scaler::take_work) a work item from its new owner. So no request waits for a core, and a
//! request that is refused, or whose sender dies, leaves nothing half done.
//!
//! Whatever changes something returns the cores that have to look again, as a [`Wake`].

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod ids;
mod power;
mod rotation;
mod slices;
#[cfg(test)]
mod tests;
mod transitions;
mod work;

use bartizan_abi::image::{MAX_CORES, MAX_DOMAINS, MAX_MONITORS};
use heapless::Vec;

use self::ids::{CoreId, CoreSet, DomainId, VcpuId, VcpuSet};
pub use self::power::{CannotStart, Halt, Start, State};
pub use self::slices::NotScheduled;
pub use self::work::{Outcome, WorkItem};

/// The cores that the caller has to kick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Wake(pub CoreSet);

/// How a domain comes by its cores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Each virtual core has a physical one, for good.
    Fixed(Vec<CoreId, MAX_CORES>),
    /// Likewise, but it may lend all but the first.
    Base(Vec<CoreId, MAX_CORES>),
    /// So many virtual cores share whatever it is lent.
    Sandbox(usize),
    /// Its one virtual core has [slices](Scaler::schedule) of these free cores, or of the base's.
    Scheduled(CoreSet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    Running,
    /// Its virtual cores are being saved, so that each can resume on the next one's physical core.
    Rotating,
    /// Its cores are leaving, or it has none to finish on.
    Halting(Halt),
    /// One core is finishing the halt.
    Finishing(Halt),
    Halted(Halt),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Domain {
    kind: Kind,
    phase: Phase,
    /// The cores that it owns now.
    owned: CoreSet,
    /// The cores that are working for it, whoever owns them.
    busy: CoreSet,
    /// Its virtual cores that are on.
    on: VcpuSet,
    /// Those of them that are not on a physical core.
    waiting: VcpuSet,
    /// Where those start that have yet to run.
    starts: [Option<Start>; MAX_CORES],
    /// The virtual core that a sandbox's next free core looks at first.
    turn: usize,
    /// Odd while it runs.
    generation: u64,
    /// The time that its virtual cores ran until they last left.
    ticks: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct CoreState {
    owner: Option<DomainId>,
    work: Option<Work>,
    /// Has the core before its owner does, for one work item.
    borrower: Option<DomainId>,
    /// When it may be borrowed again.
    spared_until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Work {
    domain: DomainId,
    /// `None` while it finishes a halt.
    vcpu: Option<VcpuId>,
    since: u64,
}

/// All cores and all domains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scaler {
    cores: [CoreState; MAX_CORES],
    domains: Vec<Domain, MAX_DOMAINS>,
    /// The core that was borrowed last.
    borrowed: CoreId,
    /// The scheduled monitors that wait for a core, in the order in which they asked.
    queue: Vec<DomainId, MAX_MONITORS>,
}

impl Kind {
    fn own_cores(&self) -> &[CoreId] {
        match self {
            Self::Fixed(cores) | Self::Base(cores) => cores,
            Self::Sandbox(_) | Self::Scheduled(_) => &[],
        }
    }

    fn vcpus(&self) -> usize {
        match self {
            Self::Sandbox(vcpus) => *vcpus,
            Self::Scheduled(_) => 1,
            _ => self.own_cores().len(),
        }
    }

    fn vcpu_on(&self, core: CoreId) -> Option<VcpuId> {
        VcpuId::new(self.own_cores().iter().position(|&own| own == core)?)
    }
}

impl Scaler {
    /// Adds the next domain, which is about to boot. No other has its cores.
    pub fn add(&mut self, kind: Kind) {
        let id = DomainId::new(self.domains.len());
        let mut owned = CoreSet::EMPTY;
        for &core in kind.own_cores() {
            self.cores[core.index()].owner = id;
            owned = owned.with(core);
        }
        self.domains.extend([Domain {
            kind,
            phase: Phase::Halting(Halt::Boot),
            owned,
            busy: CoreSet::EMPTY,
            on: VcpuSet::EMPTY,
            waiting: VcpuSet::EMPTY,
            starts: [None; MAX_CORES],
            turn: 0,
            generation: 0,
            ticks: 0,
        }]);
    }

    /// Who owns `core`.
    pub fn owner(&self, core: CoreId) -> Option<DomainId> {
        self.cores[core.index()].owner
    }

    /// Whom `core` is working for.
    pub fn working_for(&self, core: CoreId) -> Option<DomainId> {
        self.cores[core.index()].work.map(|work| work.domain)
    }

    /// The cores that `domain` owns.
    pub fn cores(&self, domain: DomainId) -> CoreSet {
        self.domain(domain).owned
    }

    /// The core that `domain`'s `vcpu` is on.
    pub fn place(&self, domain: DomainId, vcpu: VcpuId) -> Option<CoreId> {
        let is_it = |work: Work| (work.domain, work.vcpu) == (domain, Some(vcpu));
        CoreId::new(
            self.cores
                .iter()
                .position(|state| state.work.is_some_and(is_it))?,
        )
    }

    /// How long `domain`'s virtual cores have run, until `now`.
    pub fn ticks(&self, domain: DomainId, now: u64) -> u64 {
        let running = self.cores.iter().filter_map(|state| state.work);
        let running = running.filter(|work| work.domain == domain && work.vcpu.is_some());
        self.domain(domain).ticks
            + running
                .map(|work| now.saturating_sub(work.since))
                .sum::<u64>()
    }

    fn domain(&self, id: DomainId) -> &Domain {
        &self.domains[id.index()]
    }

    fn domain_mut(&mut self, id: DomainId) -> &mut Domain {
        &mut self.domains[id.index()]
    }
}
