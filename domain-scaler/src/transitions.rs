//! The base's requests: separating a core, switching it between sandboxes and merging it back. Each
//! happens whole or is refused, and the base always keeps its first core.

use bartizan_abi::control::Refusal;

use crate::ids::{CoreId, CoreSet, DomainId};
use crate::{Halt, Kind, Phase, Scaler, Wake};

impl Scaler {
    /// Whether `base` could lend `core` to `sandbox`, once it has turned that core off.
    pub fn can_lend(&self, base: DomainId, core: CoreId, sandbox: DomainId) -> Result<(), Refusal> {
        self.check_lendable(base, core)?;
        if self.owner(core) != Some(base) {
            return Err(Refusal::AlreadyLent);
        }
        self.check_room(sandbox)
    }

    /// Gives `sandbox` one of `base`'s cores.
    pub fn lend(
        &mut self,
        base: DomainId,
        core: CoreId,
        sandbox: DomainId,
    ) -> Result<Wake, Refusal> {
        self.can_lend(base, core, sandbox)?;
        let lender = self.domain(base);
        if lender.busy.contains(core)
            || lender
                .kind
                .vcpu_on(core)
                .is_some_and(|v| lender.on.contains(v))
        {
            return Err(Refusal::CoreIsOn);
        }
        Ok(self.give(core, base, sandbox))
    }

    /// Gives the sandbox `to` a core of `base`'s that the sandbox `from` has.
    pub fn switch(
        &mut self,
        base: DomainId,
        core: CoreId,
        from: DomainId,
        to: DomainId,
    ) -> Result<Wake, Refusal> {
        self.check_lent(base, core, from)?;
        if from == to {
            return Err(Refusal::AlreadyLent);
        }
        self.check_room(to)?;
        Ok(self.give(core, from, to))
    }

    /// Returns to `base` a core that `sandbox` has.
    pub fn reclaim(
        &mut self,
        base: DomainId,
        core: CoreId,
        sandbox: DomainId,
    ) -> Result<Wake, Refusal> {
        self.check_lent(base, core, sandbox)?;
        Ok(self.give(core, sandbox, base))
    }

    /// Has any domain but the base boot afresh, whatever it is doing. Any loading that has begun is
    /// thrown away.
    pub fn restart(&mut self, id: DomainId) -> Result<Wake, Refusal> {
        if !matches!(self.domain(id).kind, Kind::Fixed(_)) {
            self.capacity(id)?;
        }
        let _ = self.halt(id, Halt::Restart);
        let domain = self.domain_mut(id);
        domain.phase = Phase::Halting(if domain.generation == 0 {
            Halt::Boot
        } else {
            Halt::Restart
        });
        Ok(Wake(domain.owned | domain.busy))
    }

    fn capacity(&self, sandbox: DomainId) -> Result<usize, Refusal> {
        match self.domain(sandbox).kind {
            Kind::Sandbox(vcpus) => Ok(vcpus),
            _ => Err(Refusal::NotASandbox),
        }
    }

    fn check_room(&self, sandbox: DomainId) -> Result<(), Refusal> {
        let room = self.cores(sandbox).count() < self.capacity(sandbox)?;
        room.then_some(()).ok_or(Refusal::EnoughCores)
    }

    fn check_lendable(&self, base: DomainId, core: CoreId) -> Result<(), Refusal> {
        match &self.domain(base).kind {
            Kind::Base(cores) if cores.first() == Some(&core) => Err(Refusal::LastCore),
            Kind::Base(cores) if cores.contains(&core) => Ok(()),
            _ => Err(Refusal::NotLendable),
        }
    }

    fn check_lent(&self, base: DomainId, core: CoreId, sandbox: DomainId) -> Result<(), Refusal> {
        self.capacity(sandbox)?;
        self.check_lendable(base, core)?;
        (self.owner(core) == Some(sandbox))
            .then_some(())
            .ok_or(Refusal::NotLent)
    }

    /// The only place where a core changes hands.
    fn give(&mut self, core: CoreId, from: DomainId, to: DomainId) -> Wake {
        self.cores[core.index()].owner = Some(to);
        let mut wake = CoreSet::only(core);
        for id in [from, to] {
            let domain = self.domain_mut(id);
            domain.owned = if id == to {
                domain.owned.with(core)
            } else {
                domain.owned.without(core)
            };
            if let Kind::Sandbox(_) = domain.kind {
                // Its other cores may have to start or stop taking turns.
                wake = wake | domain.owned;
                let (Phase::Halting(halt) | Phase::Finishing(halt) | Phase::Halted(halt)) =
                    domain.phase
                else {
                    continue;
                };
                if id == to && matches!(halt, Halt::PowerOff | Halt::Stop) {
                    domain.phase = Phase::Halting(Halt::Restart);
                    wake = wake | domain.busy;
                }
            }
        }
        Wake(wake)
    }
}
