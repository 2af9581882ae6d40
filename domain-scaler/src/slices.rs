//! Finding a core for a scheduled monitor, which owns none, one time slice at a time. It gets only a
//! free core or one that the base holds, and never more than half of the latter.

use crate::ids::{CoreId, CoreSet, DomainId};
use crate::{Kind, Phase, Scaler};

/// Why a scheduled monitor gets no core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotScheduled {
    /// None can be had at the moment.
    Later,
    /// It has stopped for good, is no scheduled monitor, or has one already.
    Needless,
}

impl Scaler {
    /// Gives `monitor` the next work item of the core that this returns, which the caller has to wake.
    ///
    /// That is a free core if there is one. Otherwise it is the next in turn of those that the base
    /// has not lent, if `may_borrow` from it. After a slice a core stays with the base for as long
    /// again, so monitors never have more than half of it. One that is told [`NotScheduled::Later`]
    /// keeps its place ahead of others, and so has to ask again.
    pub fn schedule(
        &mut self,
        monitor: DomainId,
        now: u64,
        may_borrow: impl FnOnce(DomainId) -> bool,
    ) -> Result<CoreId, NotScheduled> {
        let domain = self.domain(monitor);
        let has_work = matches!(
            (domain.phase, domain.on.count()),
            (Phase::Running, 1..) | (Phase::Halting(_), _)
        );
        let (&Kind::Scheduled(free), true, CoreSet::EMPTY) = (&domain.kind, has_work, domain.busy)
        else {
            self.leave_queue(monitor);
            return Err(NotScheduled::Needless);
        };
        let is_unborrowed = |core: &CoreId| self.cores[core.index()].borrower.is_none();
        let found = match free.iter().find(is_unborrowed) {
            Some(core) => Some((core, None)),
            None => self.borrowable(now),
        };
        let is_first = self.queue.first().is_none_or(|&first| first == monitor);
        let Some((core, lender)) = found.filter(|_| is_first) else {
            if !self.queue.contains(&monitor) {
                // There is room for every monitor.
                let _ = self.queue.push(monitor);
            }
            return Err(NotScheduled::Later);
        };
        // Even if it is refused, so that it holds nobody up.
        self.leave_queue(monitor);
        if let Some(base) = lender {
            may_borrow(base).then_some(()).ok_or(NotScheduled::Later)?;
            self.borrowed = core;
        }
        self.cores[core.index()].borrower = Some(monitor);
        self.domain_mut(monitor).busy = CoreSet::only(core);
        Ok(core)
    }

    fn leave_queue(&mut self, monitor: DomainId) {
        if let Some(place) = self.queue.iter().position(|&other| other == monitor) {
            self.queue.remove(place);
        }
    }

    /// The base's next core that can be had, and the base.
    fn borrowable(&self, now: u64) -> Option<(CoreId, Option<DomainId>)> {
        let is_base = |domain: &crate::Domain| matches!(domain.kind, Kind::Base(_));
        let base = DomainId::new(self.domains.iter().position(is_base)?)?;
        let owned = self.domain(base).owned.0;
        let later = owned & (0xFE << self.borrowed.index());
        let mut in_turn = CoreSet(later).iter().chain(CoreSet(owned & !later).iter());
        let core = in_turn.find(|core| {
            let state = &self.cores[core.index()];
            let is_loading = state.work.is_some_and(|work| work.vcpu.is_none());
            state.borrower.is_none() && state.spared_until <= now && !is_loading
        })?;
        Some((core, Some(base)))
    }
}
