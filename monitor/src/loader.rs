//! The secure loader: gathers a payload's file in the runtime's own memory, and only then verifies,
//! decrypts and installs it. The boot image's payload and the proxy's take the same path.
//!
//! A file that is refused leaves the running payload untouched. The staging memory is erased after
//! every attempt, so no decrypted payload stays there.

use bartizan_abi::image::unpadded;
use bartizan_abi::monitor::{Config, MAX_SIGNERS};
use bartizan_abi::payload::{FleetKey, MAX_FILE, Outcome};
use bartizan_abi::signed::PublicKey;
use bartizan_abi::wire::Piece;
use bartizan_loader::{Claims, open};
use sha2::{Digest, Sha256};

use crate::Platform;

/// Room for a payload's file, out of the payload's reach.
pub type Staging = [u8; MAX_FILE];

pub struct PayloadLoader {
    signers: [PublicKey; MAX_SIGNERS],
    fleet_key: FleetKey,
    staging: &'static mut Staging,
    /// How much of a file has come.
    received: usize,
    /// The newest payload that has run.
    last: Option<Claims>,
}

impl PayloadLoader {
    /// `staging` holds the boot image's payload.
    pub fn boot(
        config: &Config,
        fleet_key: FleetKey,
        staging: &'static mut Staging,
        platform: &mut impl Platform,
    ) -> Result<Self, Outcome> {
        let mut loader = Self {
            signers: config.signers,
            fleet_key,
            staging,
            received: (config.payload_length as usize).min(MAX_FILE),
            last: None,
        };
        let loaded = loader.load(platform);
        loader.forget();
        loaded.map(|()| loader)
    }

    pub fn version(&self) -> u64 {
        self.last.map_or(0, |last| last.version)
    }

    /// Takes a piece. Unless the answer is [`Outcome::LOADED`], the running payload is untouched.
    pub fn receive(&mut self, piece: Piece<'_>, platform: &mut impl Platform) -> Outcome {
        let outcome = match self.store(piece) {
            Ok(false) => return Outcome::MORE,
            Ok(true) => self.load(platform),
            Err(refusal) => Err(refusal),
        };
        self.forget();
        let refusal = outcome.err();
        refusal.inspect(|why| platform.log(format_args!("payload refused: {why}")));
        refusal.unwrap_or(Outcome::LOADED)
    }

    /// Returns whether the file is whole.
    fn store(&mut self, piece: Piece<'_>) -> Result<bool, Outcome> {
        let start = piece.offset as usize;
        let total = piece.total as usize;
        let end = start + piece.bytes.len();
        if start == 0 {
            self.forget();
        }
        if total > MAX_FILE {
            return Err(Outcome::TOO_LARGE);
        }
        if start != self.received || end > total {
            return Err(Outcome::INTERRUPTED);
        }
        self.staging[start..end].copy_from_slice(piece.bytes);
        self.received = end;
        Ok(end == total)
    }

    fn load(&mut self, platform: &mut impl Platform) -> Result<(), Outcome> {
        let trusted = self
            .signers
            .iter()
            .take_while(|key| **key != [0; _])
            .count();
        let file = &mut self.staging[..self.received];
        // The hypervisor has measured the boot image's. Opening a file decrypts it in place.
        let digest = self.last.map(|_| Sha256::digest(&*file).into());
        let opened = open(file, &self.signers[..trusted], &self.fleet_key)?;
        let claims = opened.claims;
        self.last
            .iter()
            .try_for_each(|last| claims.may_replace(last))?;
        if digest.is_some_and(|digest| !platform.admit_payload(&digest)) {
            return Err(Outcome::DENIED);
        }
        platform.install(&opened.header, opened.image);
        self.last = Some(claims);
        let name = unpadded(&claims.name);
        let version = claims.version;
        platform.log(format_args!("running {name}, version {version}"));
        Ok(())
    }

    /// Erases the file, which may have been decrypted.
    fn forget(&mut self) {
        self.staging[..self.received].fill(0);
        self.received = 0;
    }
}
