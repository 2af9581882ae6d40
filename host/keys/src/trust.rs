//! Which keys a boot image trusts, and so which payloads and identities fit it.
//!
//! A payload is checked by the code that the device runs, so the host and the device agree.

use bartizan_abi::identity::Identity;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, FleetKey, Outcome};
use bartizan_abi::signed::PublicKey;
use bartizan_loader::{Claims, is_development, open, verify};

use crate::error::{Error, Result, error};
use crate::keyring::{CURRENT, Keyring, fingerprint};
use crate::signing::SecretKey;
use crate::stored::Public;

/// A system's `[keys]`.
#[derive(Clone)]
pub enum Trust {
    /// The development key, and those of the ring if there is one.
    Development(Option<Keyring>),
    /// The ring's keys alone.
    Release(Keyring),
}

/// A payload's file that has passed the device's checks.
#[derive(Clone, Copy, Debug)]
pub struct Verified {
    /// What it is.
    pub claims: Claims,
    /// False if only its signature could be checked, for want of the fleet key.
    pub decrypted: bool,
}

impl Trust {
    /// The ring, if there is one.
    pub fn keyring(&self) -> Option<&Keyring> {
        match self {
            Self::Development(ring) => ring.as_ref(),
            Self::Release(ring) => Some(ring),
        }
    }

    /// Whether development keys are refused.
    pub fn is_release(&self) -> bool {
        matches!(self, Self::Release(_))
    }

    /// The keys whose payloads may run.
    pub fn signers(&self) -> Vec<PublicKey> {
        let own = self.keyring().into_iter().flat_map(Keyring::trusted);
        let development = (!self.is_release()).then(|| SecretKey::development().public());
        own.map(|key| key.public.0).chain(development).collect()
    }

    /// The key that payloads are encrypted with, and that identities carry.
    pub fn fleet_key(&self) -> Result<FleetKey> {
        (self.keyring()).map_or(Ok(DEVELOPMENT_FLEET_KEY), Keyring::fleet_key)
    }

    /// Signs and encrypts the payload whose memory starts with `image`.
    pub fn seal(&self, image: &[u8], version: u64) -> Result<Vec<u8>> {
        let key = match self.keyring() {
            Some(ring) => ring.secret_key(CURRENT)?,
            None => SecretKey::development(),
        };
        key.seal(image, version, &self.fleet_key()?)
    }

    /// Checks a payload's signature, which takes no secret.
    pub fn verify_signature(&self, file: &[u8]) -> Result<Claims> {
        verify(file, &self.signers()).map_err(|why| self.explain(why, file))
    }

    /// Checks a payload's file as the device does.
    pub fn verify(&self, file: &[u8]) -> Result<Verified> {
        let claims = self.verify_signature(file)?;
        let fleet_key = match self.keyring().filter(|_| !is_development(&claims.signer)) {
            Some(ring) => ring.has_fleet_key().then(|| ring.fleet_key()).transpose()?,
            None => Some(DEVELOPMENT_FLEET_KEY),
        };
        if let Some(fleet_key) = &fleet_key {
            open(&mut file.to_vec(), &[claims.signer], fleet_key).map_err(|why| error!("{why}"))?;
        }
        Ok(Verified {
            claims,
            decrypted: fleet_key.is_some(),
        })
    }

    fn explain(&self, why: Outcome, file: &[u8]) -> Error {
        let (Outcome::WRONG_KEY, Ok(claims)) = (why, Claims::of(file)) else {
            return error!("{why}");
        };
        let signer = Public(claims.signer);
        let mut known = self.keyring().into_iter().flat_map(|ring| &ring.signing);
        match known.find_map(|key| key.revoked.filter(|_| key.public == signer)) {
            Some(date) => error!("{why}: {signer} was revoked at {date}"),
            None => error!("{why}: {signer}"),
        }
    }

    /// Checks that a device with this identity can open the ring's payloads.
    pub fn admit(&self, identity: &Identity) -> Result<()> {
        let Some(ring) = self.keyring() else {
            return Ok(());
        };
        let error = match identity.fleet_key {
            key if fingerprint(&key) == ring.fleet => return Ok(()),
            DEVELOPMENT_FLEET_KEY if self.is_release() => {
                error!("a release takes no development identity")
            }
            DEVELOPMENT_FLEET_KEY => error!("a development identity lacks the ring's fleet key"),
            _ => error!("it belongs to another fleet"),
        };
        let folder = ring.folder.display();
        Err(error.help(format!(
            "`bartizan key provision {folder} NAME` makes one that fits"
        )))
    }
}
