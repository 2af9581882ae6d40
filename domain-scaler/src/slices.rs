//! Finding a core for a domain that owns none, one duty at a time.

use crate::ids::{CoreId, CoreSet, DomainId};
use crate::{Kind, Phase, Scaler};

/// Why a visitor gets no core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoVisit {
    /// None can be had at the moment.
    Later,
    /// It has stopped for good, is no visitor, or has one already.
    Needless,
}

impl Scaler {
    /// Gives `visitor` the next duty of the core that this returns, which the caller has to wake.
    ///
    /// That is a free core if there is one. Otherwise it is the next in turn of those that the base
    /// has not lent, if `may_borrow` from it. After a visit a core stays with the base for as long
    /// again, so visitors never have more than half of it. One that is told [`NoVisit::Later`] keeps
    /// its place ahead of others, and so has to ask again.
    pub fn summon(
        &mut self,
        visitor: DomainId,
        now: u64,
        may_borrow: impl FnOnce(DomainId) -> bool,
    ) -> Result<CoreId, NoVisit> {
        let domain = self.domain(visitor);
        let (&Kind::Visitor(free), Phase::Running | Phase::Halting(_), CoreSet::EMPTY) =
            (&domain.kind, domain.phase, domain.busy)
        else {
            self.leave_queue(visitor);
            return Err(NoVisit::Needless);
        };
        let unvisited = |core: &CoreId| self.seats[core.index()].visitor.is_none();
        let found = match free.iter().find(unvisited) {
            Some(core) => Some((core, None)),
            None => self.borrowable(now),
        };
        let is_first = self.queue.first().is_none_or(|&first| first == visitor);
        let Some((core, lender)) = found.filter(|_| is_first) else {
            if !self.queue.contains(&visitor) {
                // There is room for every monitor.
                let _ = self.queue.push(visitor);
            }
            return Err(NoVisit::Later);
        };
        // Even if it is refused, so that it holds nobody up.
        self.leave_queue(visitor);
        if let Some(base) = lender {
            may_borrow(base).then_some(()).ok_or(NoVisit::Later)?;
            self.borrowed = core;
        }
        self.seats[core.index()].visitor = Some(visitor);
        self.domain_mut(visitor).busy = CoreSet::only(core);
        Ok(core)
    }

    fn leave_queue(&mut self, visitor: DomainId) {
        if let Some(place) = self.queue.iter().position(|&other| other == visitor) {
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
            let seat = &self.seats[core.index()];
            let is_loading = seat.work.is_some_and(|work| work.vcpu.is_none());
            seat.visitor.is_none() && seat.spared_until <= now && !is_loading
        })?;
        Some((core, Some(base)))
    }
}
