//! A physical core's side: taking a work item from its owner, and giving it up. A core has one item at
//! a time, and no virtual core is ever on two.

use bartizan_abi::image::MAX_CORES;

use crate::ids::{CoreId, CoreSet, DomainId, VcpuId, VcpuSet};
use crate::{Domain, Halt, Kind, Phase, Scaler, Start, Wake, Work};

/// What a core should do for a domain, until it calls [`Scaler::leave`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkItem {
    /// Run a virtual core, from its [start](Scaler::take_start) or else from its saved state.
    Run(VcpuId),
    /// Finish a halt, now that every other core has left: quieten the domain, and load it if it is
    /// to boot.
    Finish(Halt),
}

/// How a work item ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was cut short. A virtual core has been saved; a halt has to be finished anew.
    Evicted,
    /// The virtual core turned itself off, or the domain is quiet and stays so.
    Off,
    /// The domain is loaded, and its first virtual core starts here.
    Loaded(Start),
}

impl Domain {
    /// The virtual core that `core` should run.
    fn choose(&mut self, core: CoreId) -> Option<VcpuId> {
        if let Kind::Fixed(cores) | Kind::Base(cores) = &self.kind {
            return (self.waiting.iter()).find(|vcpu| cores.get(vcpu.index()) == Some(&core));
        }
        let from_turn = VcpuSet(self.waiting.0.rotate_right(self.turn as u32))
            .iter()
            .next()?;
        let index = (self.turn + from_turn.index()) % MAX_CORES;
        self.turn = index + 1;
        VcpuId::new(index)
    }
}

impl Scaler {
    /// Hands a core with no work its next work item, if it has one.
    pub fn take_work(&mut self, core: CoreId, now: u64) -> Option<(DomainId, WorkItem)> {
        let state = &self.cores[core.index()];
        let id = state.borrower.or(state.owner)?;
        let domain = self.domain_mut(id);
        let (vcpu, item) = match domain.phase {
            Phase::Running => {
                let vcpu = domain.choose(core)?;
                domain.waiting = domain.waiting.without(vcpu);
                (Some(vcpu), WorkItem::Run(vcpu))
            }
            Phase::Halting(halt) if domain.busy.without(core) == CoreSet::EMPTY => {
                domain.phase = Phase::Finishing(halt);
                domain.on = VcpuSet::EMPTY;
                domain.waiting = VcpuSet::EMPTY;
                (None, WorkItem::Finish(halt))
            }
            _ => return None,
        };
        domain.busy = domain.busy.with(core);
        self.cores[core.index()].work = Some(Work {
            domain: id,
            vcpu,
            since: now,
        });
        Some((id, item))
    }

    /// Where a virtual core that is about to run starts, if it has been turned on since it last ran.
    pub fn take_start(&mut self, domain: DomainId, vcpu: VcpuId) -> Option<Start> {
        self.domain_mut(domain).starts[vcpu.index()].take()
    }

    /// Whether `core` has to give up its work.
    pub fn must_leave(&self, core: CoreId) -> bool {
        let state = self.cores[core.index()];
        state.work.is_some_and(|work| {
            let wanted = matches!(
                self.domain(work.domain).phase,
                Phase::Running | Phase::Finishing(_)
            );
            // A halt is finished before a slice begins.
            let borrower = state
                .borrower
                .filter(|&id| id == work.domain || work.vcpu.is_some());
            !wanted || borrower.or(state.owner) != Some(work.domain)
        })
    }

    /// Whether `core`'s owner has more virtual cores on than it has cores, so that they take turns.
    pub fn is_shared(&self, core: CoreId) -> bool {
        let owner = self.owner(core).map(|owner| self.domain(owner));
        let sandbox = owner.filter(|domain| matches!(domain.kind, Kind::Sandbox(_)));
        sandbox.is_some_and(|domain| domain.on.count() > domain.owned.count())
    }

    /// Ends `core`'s work item. It then looks for another without being woken.
    pub fn leave(&mut self, core: CoreId, outcome: Outcome, now: u64) -> Wake {
        let state = &mut self.cores[core.index()];
        let Some(work) = state.work.take() else {
            return Wake(CoreSet::EMPTY);
        };
        if state.borrower.take_if(|id| *id == work.domain).is_some() && work.vcpu.is_some() {
            state.spared_until = now.saturating_add(now.saturating_sub(work.since));
        }
        let domain = self.domain_mut(work.domain);
        domain.busy = domain.busy.without(core);
        match (work.vcpu, outcome, domain.phase) {
            (Some(vcpu), Outcome::Evicted, _) => domain.waiting = domain.waiting.with(vcpu),
            (Some(vcpu), ..) => domain.on = domain.on.without(vcpu),
            (None, Outcome::Evicted, Phase::Finishing(halt)) => domain.phase = Phase::Halting(halt),
            (None, Outcome::Off, Phase::Finishing(halt)) => domain.phase = Phase::Halted(halt),
            (None, Outcome::Loaded(start), Phase::Finishing(_)) => {
                domain.phase = Phase::Running;
                domain.generation += 1;
                domain.on = VcpuSet::first(1);
                domain.waiting = VcpuSet::first(1);
                domain.starts[0] = Some(start);
            }
            // A restart overtook it.
            (None, ..) => {}
        }
        if work.vcpu.is_some() {
            domain.ticks += now.saturating_sub(work.since);
        }
        if let (Phase::Rotating, CoreSet::EMPTY) = (domain.phase, domain.busy) {
            if let Kind::Fixed(cores) | Kind::Base(cores) = &mut domain.kind {
                (1..cores.len()).for_each(|next| cores.swap(next - 1, next));
            }
            domain.phase = Phase::Running;
        }
        let has_work =
            domain.waiting != VcpuSet::EMPTY || matches!(domain.phase, Phase::Halting(_));
        let idle = CoreSet(domain.owned.0 & !domain.busy.0).without(core);
        Wake(if has_work { idle } else { CoreSet::EMPTY })
    }
}
