//! Whether a [bundle](bartizan_abi::bundle) is signed, and is for this device.

use bartizan_abi::bundle::{Digest, HEAD, Manifest};
use bartizan_abi::monitor::Release;
use bartizan_abi::signed::{PublicKey, Unverified, purpose};
use bartizan_abi::update::Outcome;
use ed25519_dalek::{Signature, VerifyingKey};
use sha2::{Digest as _, Sha256};
use zerocopy::FromBytes;

use crate::Result;

/// A manifest whose signature fits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signed {
    /// The release's version.
    pub version: u64,
    /// Who signed it, which says nothing of whether they are trusted.
    pub signer: PublicKey,
    /// What they signed.
    pub manifest: Manifest,
}

impl Signed {
    /// Checks `head` against the key that it names.
    pub fn verify(head: &[u8; HEAD]) -> Result<Self> {
        let file = Unverified::split(head, purpose::BUNDLE).ok_or(Outcome::FOREIGN)?;
        VerifyingKey::from_bytes(&file.header.signer)
            .and_then(|key| key.verify_strict(file.message, &Signature::from_bytes(file.signature)))
            .or(Err(Outcome::ALTERED))?;
        Ok(Self {
            version: file.header.version.get(),
            signer: file.header.signer,
            manifest: Manifest::read_from_bytes(file.body).or(Err(Outcome::FOREIGN))?,
        })
    }

    /// Checks that it may replace `running`, which trusts `signers`, on a board with that `counter`.
    pub(crate) fn may_replace(
        &self,
        running: &Release,
        signers: &[PublicKey],
        counter: u32,
    ) -> Result<()> {
        let manifest = &self.manifest;
        if !signers.contains(&self.signer) {
            Err(Outcome::WRONG_KEY)
        } else if manifest.board != running.board || !manifest.fits.contains(&running.name) {
            Err(Outcome::OTHER_SYSTEM)
        } else if manifest.security.get() < counter.max(running.security) {
            Err(Outcome::SUPERSEDED)
        } else if self.version <= running.version {
            Err(Outcome::NOT_NEWER)
        } else {
            Ok(())
        }
    }
}

/// The link of the chunk that has `digest`, and comes before the one whose link is `next`.
pub fn link(digest: &Digest, next: &Digest) -> Digest {
    Sha256::new_with_prefix(digest)
        .chain_update(next)
        .finalize()
        .into()
}
