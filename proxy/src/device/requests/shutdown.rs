//! A clean shutdown: a monitor sends a notice, and keeps the power on until the proxy acknowledges
//! it.
//!
//! The proxy does so only once the notice is stored, so the next boot is never taken for one that
//! followed a power cut. The measurement list goes with the power too, so an attested device's
//! notice counts only after an attestation that began later.

use std::time::Instant;

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::wire::Introduction;

use crate::device::Device;
use crate::gate::Event;

#[derive(Debug, thiserror::Error)]
#[error("the response to the acknowledgement of a shutdown is of another kind")]
pub struct NotAcknowledged;

/// Where one monitor's notice stands.
#[derive(Clone, Copy, Default, PartialEq)]
enum Notice {
    #[default]
    None,
    AwaitsAttestation,
    /// It is acknowledged once the journal has stored that.
    Accepted,
}

#[derive(Default)]
pub struct Shutdowns([Notice; MAX_MONITORS]);

impl Shutdowns {
    pub fn forget(&mut self, monitor: u8) {
        self.0[usize::from(monitor)] = Notice::None;
    }

    pub fn awaits_attestation(&self) -> bool {
        self.0[0] == Notice::AwaitsAttestation
    }
}

pub fn check_response(response: ManagementResponse<'_>) -> Result<(), NotAcknowledged> {
    match response {
        ManagementResponse::ShutdownStored | ManagementResponse::Denied(_) => Ok(()),
        _ => Err(NotAcknowledged),
    }
}

impl Device {
    /// Acts on a monitor's notice that the device is shutting down.
    pub fn take_shutdown_notice(&mut self, from: Introduction, now: Instant) {
        let is_attested = self.settings.expected.is_some() && self.persistent.quarantine.is_none();
        if from.index == 0 && is_attested {
            self.protocols.shutdowns.0[0] = Notice::AwaitsAttestation;
            self.protocols.attestations.abandon_round();
        } else {
            self.accept_shutdown(from.index);
        }
        self.apply(Event::Left(from), now);
    }

    pub(super) fn accept_shutdown(&mut self, monitor: u8) {
        let index = usize::from(monitor);
        self.persistent_mut().boots[index].owes_shutdown_notice = false;
        self.protocols.shutdowns.0[index] = Notice::Accepted;
    }

    pub(super) fn next_in_shutdown(&mut self, monitor: u8) -> Option<ManagementRequest> {
        let shutdowns = &mut self.protocols.shutdowns;
        if !self.is_recorded || shutdowns.0[usize::from(monitor)] != Notice::Accepted {
            return None;
        }
        shutdowns.forget(monitor);
        Some(ManagementRequest::ShutdownStored)
    }
}
