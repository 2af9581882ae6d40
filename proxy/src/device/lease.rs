//! What a device's port has been told: open until some instant, or shut.

use std::time::Instant;

/// Names one unbroken opening of a gate. A renewal keeps it, and a cut or a lapse voids it for
/// good, so a frame that was queued before a cut cannot leave after the next opening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseId(u64);

#[derive(Default)]
pub struct Lease {
    until: Option<Instant>,
    /// How often the gate has opened.
    pub openings: u64,
}

impl Lease {
    /// Its ID, if it is live at `now`.
    pub fn id(&self, now: Instant) -> Option<LeaseId> {
        let is_live = self.until.is_some_and(|until| now < until);
        is_live.then_some(LeaseId(self.openings))
    }

    /// When it ends, or ended.
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    /// Returns whether that is a change, which the port has to follow.
    pub fn set(&mut self, until: Option<Instant>, now: Instant) -> bool {
        if until.is_some() && self.id(now).is_none() {
            self.openings += 1;
        }
        std::mem::replace(&mut self.until, until) != until
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_id_outlives_a_renewal_but_no_cut_or_lapse() {
        let mut lease = Lease::default();
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        lease.set(Some(at(3)), at(0));
        let first = lease.id(at(0));
        assert!(lease.set(Some(at(4)), at(1)) && !lease.set(Some(at(4)), at(2)));
        assert_eq!((lease.id(at(3)), lease.id(at(4))), (first, None));
        lease.set(Some(at(8)), at(5));
        let second = lease.id(at(5));
        assert!(lease.set(None, at(6)));
        lease.set(Some(at(9)), at(6));
        assert!(first != second && second != lease.id(at(6)));
        assert!(lease.set(None, at(10)), "a cut follows even a lapse");
    }
}
