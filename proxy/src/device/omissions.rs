//! Which checks a device does without, and when the log says so.
//!
//! They come from the proxy's own file, and from the reference values that the device's last
//! attestation matched. While no attestation is in force, the image's are unknown.

use bartizan_attestation::{Omission, Omissions};
use bartizan_proxy_api::Kind;

use super::Device;
use crate::gate::State;

impl Device {
    pub(super) fn omitted(&self) -> Omissions {
        let attested = self.protocols.attestations.omitted();
        self.settings.omitted() | attested.unwrap_or(Omission::OthersUnknown.into())
    }

    /// Records what an admitted device does without, unless the log has that already. So neither
    /// an attestation nor a link that comes and goes adds a line.
    pub(super) fn announce_omissions(&mut self) {
        let is_admitted = matches!(self.gate.state(), State::Admitted(_));
        // After a reload, a device stays admitted while it is attested against the new files.
        let is_pending =
            self.settings.expected.is_some() && self.protocols.attestations.omitted().is_none();
        let omitted = self.omitted();
        if is_admitted && !is_pending && self.announced_omissions != Some(omitted) {
            self.announced_omissions = Some(omitted);
            self.record(Kind::Notice, format_args!("checks omitted: {omitted}"));
        }
    }
}
