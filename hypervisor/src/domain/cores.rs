//! The scaler, which says who owns each core and what runs there, behind permits: one domain moves or
//! restarts another's cores only with one in hand.

use core::ops::Deref;

use bartizan_abi::control::{Refusal, state};
use bartizan_domain_scaler::{
    CannotStart, Halt, Kind, NotScheduled, Outcome, Scaler, Start, Wake, WorkItem,
};

use crate::access::{Permit, may};
use crate::ids::{CoreId, CoreSet, DomainId, VcpuId};

/// All cores and all domains. The [`Scaler`] describes each change.
pub struct Cores(Scaler);

impl Deref for Cores {
    type Target = Scaler;

    fn deref(&self) -> &Scaler {
        &self.0
    }
}

impl FromIterator<Kind> for Cores {
    fn from_iter<I: IntoIterator<Item = Kind>>(kinds: I) -> Self {
        let mut scaler = Scaler::default();
        kinds.into_iter().for_each(|kind| scaler.add(kind));
        Self(scaler)
    }
}

/// Asks whether the caller may start a sandbox.
pub trait MayStart: FnOnce(DomainId) -> Option<Permit<may::Start>> {}
impl<F: FnOnce(DomainId) -> Option<Permit<may::Start>>> MayStart for F {}

/// What one domain does to another.
impl Cores {
    /// A sandbox that is to get a core. If that would boot it, the caller must be allowed to start it.
    fn taker(&self, sandbox: DomainId, may_start: impl MayStart) -> Result<DomainId, Refusal> {
        match self.state(sandbox) {
            state::RUNNING | state::SUSPENDED => Ok(sandbox),
            _ => Ok(may_start(sandbox).ok_or(Refusal::Denied)?.object()),
        }
    }

    /// [`Scaler::can_lend`].
    pub fn rehearse(
        &self,
        to: &Permit<may::Lend>,
        core: CoreId,
        may_start: impl MayStart,
    ) -> Result<(), Refusal> {
        self.can_lend(to.subject(), core, self.taker(to.object(), may_start)?)
    }

    /// [`Scaler::lend`].
    pub fn lend(
        &mut self,
        to: &Permit<may::Lend>,
        core: CoreId,
        may_start: impl MayStart,
    ) -> Result<Wake, Refusal> {
        let sandbox = self.taker(to.object(), may_start)?;
        self.0.lend(to.subject(), core, sandbox)
    }

    /// [`Scaler::switch`].
    pub fn switch(
        &mut self,
        from: &Permit<may::Reclaim>,
        to: &Permit<may::Switch>,
        core: CoreId,
        may_start: impl MayStart,
    ) -> Result<Wake, Refusal> {
        let sandbox = self.taker(to.object(), may_start)?;
        self.0.switch(to.subject(), core, from.object(), sandbox)
    }

    /// [`Scaler::reclaim`].
    pub fn reclaim(&mut self, from: &Permit<may::Reclaim>, core: CoreId) -> Result<Wake, Refusal> {
        self.0.reclaim(from.subject(), core, from.object())
    }

    /// [`Scaler::restart`].
    pub fn restart(&mut self, domain: &Permit<may::Restart>) -> Result<Wake, Refusal> {
        self.0.restart(domain.object())
    }

    /// Has a domain that is running boot afresh, whatever its cores are.
    pub fn reboot(&mut self, domain: &Permit<may::Restart>) -> Wake {
        self.0.halt(domain.object(), Halt::Restart)
    }

    /// Has a sandbox that has no core boot afresh, for the sake of a new program.
    pub fn reload(&mut self, sandbox: &Permit<may::Load>) -> Result<Wake, Refusal> {
        match self.cores(sandbox.object()) {
            CoreSet::EMPTY => self.0.restart(sandbox.object()),
            _ => Err(Refusal::NotStopped),
        }
    }

    /// [`Scaler::schedule`].
    pub fn schedule(
        &mut self,
        monitor: DomainId,
        now: u64,
        may_borrow: impl FnOnce(DomainId) -> Option<Permit<may::Borrow>>,
    ) -> Result<CoreId, NotScheduled> {
        self.0
            .schedule(monitor, now, |base| may_borrow(base).is_some())
    }
}

/// What a core or a domain does to itself, and what the hypervisor does of its own accord.
impl Cores {
    /// [`Scaler::take_work`].
    pub fn take_work(&mut self, core: CoreId, now: u64) -> Option<(DomainId, WorkItem)> {
        self.0.take_work(core, now)
    }

    /// [`Scaler::take_start`].
    pub fn take_start(&mut self, domain: DomainId, vcpu: VcpuId) -> Option<Start> {
        self.0.take_start(domain, vcpu)
    }

    /// [`Scaler::leave`].
    pub fn leave(&mut self, core: CoreId, outcome: Outcome, now: u64) -> Wake {
        self.0.leave(core, outcome, now)
    }

    /// [`Scaler::halt`], after the domain's own request or failure.
    pub fn halt(&mut self, domain: DomainId, halt: Halt) -> Wake {
        self.0.halt(domain, halt)
    }

    /// [`Scaler::rotate`].
    pub fn rotate(&mut self, domain: DomainId) -> Wake {
        self.0.rotate(domain)
    }

    /// [`Scaler::turn_on`], at the request of another of the domain's cores.
    pub fn turn_on(
        &mut self,
        domain: DomainId,
        vcpu: VcpuId,
        start: Start,
    ) -> Result<Wake, CannotStart> {
        self.0.turn_on(domain, vcpu, start)
    }
}
