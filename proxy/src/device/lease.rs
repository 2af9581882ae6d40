//! What a device's port has been told: open until some instant, or shut.

use std::time::Instant;

/// Proof that the door was open. It is void once the door shuts, even if it opens again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass(u64);

#[derive(Default)]
pub struct Door {
    until: Option<Instant>,
    /// How often it has opened.
    pub openings: u64,
}

impl Door {
    /// A pass, if it is open at `now`.
    pub fn pass(&self, now: Instant) -> Option<Pass> {
        self.until
            .filter(|&until| now < until)
            .map(|_| Pass(self.openings))
    }

    /// When its lease ends, or ended.
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    /// Returns whether that is a change, which the port has to follow.
    pub fn set(&mut self, until: Option<Instant>, now: Instant) -> bool {
        self.openings += u64::from(until.is_some() && self.pass(now).is_none());
        std::mem::replace(&mut self.until, until) != until
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_pass_outlives_a_renewal_but_no_cut_or_lapse() {
        let (mut door, start) = (Door::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        door.set(Some(at(3)), at(0));
        let first = door.pass(at(0));
        assert!(door.set(Some(at(4)), at(1)) && !door.set(Some(at(4)), at(2)));
        assert_eq!((door.pass(at(3)), door.pass(at(4))), (first, None));
        door.set(Some(at(8)), at(5));
        let second = door.pass(at(5));
        assert!(door.set(None, at(6)));
        door.set(Some(at(9)), at(6));
        assert!(first != second && second != door.pass(at(6)));
        assert!(door.set(None, at(10)), "a cut follows even a lapse");
    }
}
