//! Scheduled runs and attestations, and when their absence is their own fault.
//!
//! Both stop whenever the device is silent or restarts, and their leases then run out too. That
//! shuts the gate all the same. But they are named as the cause only if the monitor has been
//! answering for as long as they may take.

use std::time::Instant;

use super::{Lapse, Validity};

/// Something that a device has to do over and over, beside answering.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PeriodicTask {
    pub lease: Validity,
    /// From then on, the device has had its chance.
    late_from: Option<Instant>,
}

impl PeriodicTask {
    /// Notes that the monitor is answering, and so should have done it `by` then at the latest.
    pub fn expect(&mut self, by: Instant) {
        self.late_from.get_or_insert(by);
    }

    /// Notes a break in the monitor's answers, which explains any lateness so far.
    pub fn excuse(&mut self) {
        self.late_from = None;
        self.lease
            .take_if(|it| matches!(it, Err(Lapse::LateRun(_) | Lapse::LateAttestation(_))));
    }

    /// Has it done afresh. A lapse stands until then.
    pub fn withdraw(&mut self) {
        self.lease = self.lease.filter(Result::is_err);
        self.late_from = None;
    }

    /// What it comes to at `now`. `silence` is set if the monitor has stopped answering.
    pub fn validity(&self, now: Instant, late: Lapse, silence: Option<Lapse>) -> Validity {
        match (self.lease, silence) {
            (Some(Err(_)), _) => self.lease,
            (Some(Ok(until)), _) if now < until => self.lease,
            (Some(Ok(_)), Some(silence)) => Some(Err(silence)),
            (_, None) if self.late_from.is_some_and(|from| from <= now) => Some(Err(late)),
            _ => None,
        }
    }
}
