//! Decisions that are made ahead for a real-time domain, so that its ring never waits for the policy's
//! table or for that table's lock.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::{Guard, Permit, may};
use crate::ids::DomainId;

/// A bit for each channel that one domain may ring, with nothing to log.
#[derive(Default)]
pub struct Standing(AtomicU32);

impl Standing {
    /// Decides anew. A policy that loads does so before it waits for every core.
    pub fn renew(&self, guard: Guard, subject: DomainId) {
        let mut allowed = 0;
        for index in 0..guard.system.channels.len() {
            let mut is_logged = false;
            let ring = may::NotifyChannel(index);
            let mut peers = DomainId::all(guard.system.domains.len());
            let may_ring = peers.any(|peer| {
                guard
                    .check(subject, ring, peer, |_| is_logged = true)
                    .is_some()
            });
            allowed |= u32::from(may_ring && !is_logged) << index;
        }
        self.0.store(allowed, Relaxed);
    }

    /// The permit for its domain, `subject`, to ring `object` at the other end of a channel.
    #[inline(always)]
    pub fn permit(
        &self,
        subject: DomainId,
        index: usize,
        object: DomainId,
    ) -> Option<Permit<may::NotifyChannel>> {
        let action = may::NotifyChannel(index);
        (self.0.load(Relaxed) >> index & 1 != 0).then_some(Permit {
            subject,
            object,
            action,
        })
    }
}
