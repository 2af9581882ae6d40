//! What the commands that write a release check and say about the keys that it trusts.

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_keys::devices;
use bartizan_pack::System;
use bartizan_process::progress;

/// Refuses an identity with which the monitor would not start, or that its proxy would not admit.
pub fn check_identity(system: &System, bytes: &[u8]) -> Result<()> {
    let identity = Identity::decode(bytes)?;
    system.trust().admit(&identity)?;
    if let Some(ring) = system.trust().keyring() {
        devices::refuse_revoked(ring, &identity)?;
    }
    Ok(())
}

/// Tells the user if the image of `system` trusts the development key.
pub fn note_development(system: &System) {
    if system.monitors().next().is_some() && !system.trust().is_release() {
        progress(
            "Note",
            "this is a development image: it trusts a key that everyone has",
        );
    }
}
