//! Verifies and decrypts a [payload's file](bartizan_abi::payload), for the monitor's runtime and
//! for `bartizan payload verify` alike.
//!
//! The file is hostile until its signature has been verified, and nothing is decrypted before that.
//! The caller must hold the file in memory that no one else can change.

#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "seal")]
mod seal;

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use bartizan_abi::monitor::PayloadHeader;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, FleetKey, MAX_FILE, Manifest, Name, Outcome};
use bartizan_abi::signed::{self, FORMAT, Header, MAGIC, PublicKey, purpose};
use ed25519_dalek::{Signature, SigningKey, VerifyingKey};
use zerocopy::FromBytes;

#[cfg(feature = "seal")]
pub use crate::seal::seal;

/// The bytes in clear at the start of a file.
const PREAMBLE: usize = size_of::<Header>() + size_of::<Manifest>();
const TAG: usize = 16;
/// How much longer a file is than its payload.
const OVERHEAD: usize = PREAMBLE + TAG + size_of::<signed::Signature>();

/// The key that signs payloads until a system names its own keys. Everyone has it.
pub fn development_key() -> SigningKey {
    SigningKey::from_bytes(b"Bartizan's public developer key.")
}

/// Whether `signer` is the [`development_key`].
pub fn is_development(signer: &PublicKey) -> bool {
    development_key().verifying_key().as_bytes() == signer
}

/// What a file says in clear. None of it is known to be true until the file is [`open`]ed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claims {
    /// The payload's name.
    pub name: Name,
    /// Its version.
    pub version: u64,
    /// How it lays out its reference.
    pub reference_format: u64,
    /// Who signed it.
    pub signer: PublicKey,
    /// Its length once decrypted.
    pub length: usize,
    nonce: [u8; 12],
}

impl Claims {
    /// Reads the start of a file, which may be cut short or altered further on.
    pub fn of(file: &[u8]) -> Result<Self, Outcome> {
        if !MAGIC.starts_with(file.get(..MAGIC.len()).unwrap_or(file)) {
            return Err(Outcome::FOREIGN);
        }
        let (header, body) = Header::read_from_prefix(file).or(Err(Outcome::TRUNCATED))?;
        if (header.format.get(), header.purpose.get()) != (FORMAT, purpose::PAYLOAD) {
            return Err(Outcome::FOREIGN);
        }
        let (manifest, _) = Manifest::read_from_prefix(body).or(Err(Outcome::TRUNCATED))?;
        Ok(Self {
            name: manifest.name,
            version: header.version.get(),
            reference_format: manifest.reference_format.get(),
            signer: header.signer,
            length: manifest.length.get() as usize,
            nonce: manifest.nonce,
        })
    }

    /// Whether this payload may take the place of `last`.
    pub fn may_replace(&self, last: &Self) -> Result<(), Outcome> {
        if self.name != last.name {
            Err(Outcome::OTHER_PAYLOAD)
        } else if self.version <= last.version {
            Err(Outcome::NOT_NEWER)
        } else if self.reference_format != last.reference_format {
            Err(Outcome::OTHER_REFERENCE)
        } else {
            Ok(())
        }
    }
}

/// Checks that one of `signers` signed exactly this file.
pub fn verify(file: &[u8], signers: &[PublicKey]) -> Result<Claims, Outcome> {
    let claims = Claims::of(file)?;
    if file.len() > MAX_FILE {
        return Err(Outcome::TOO_LARGE);
    }
    if file.len() < claims.length + OVERHEAD {
        return Err(Outcome::TRUNCATED);
    }
    if !signers.contains(&claims.signer) {
        return Err(if is_development(&claims.signer) {
            Outcome::DEVELOPMENT
        } else {
            Outcome::WRONG_KEY
        });
    }
    let (message, signature) = file.split_at(claims.length + PREAMBLE + TAG);
    let key = VerifyingKey::from_bytes(&claims.signer).or(Err(Outcome::WRONG_KEY))?;
    Signature::from_slice(signature)
        .and_then(|signature| key.verify_strict(message, &signature))
        .or(Err(Outcome::ALTERED))?;
    Ok(claims)
}

/// A payload that is fit to run.
pub struct Opened<'a> {
    /// What it is.
    pub claims: Claims,
    /// How to map it.
    pub header: PayloadHeader,
    /// The start of its memory.
    pub image: &'a [u8],
}

/// Verifies a file, and only then decrypts it in place.
pub fn open<'a>(
    file: &'a mut [u8],
    signers: &[PublicKey],
    fleet_key: &FleetKey,
) -> Result<Opened<'a>, Outcome> {
    let claims = verify(file, signers)?;
    let (preamble, rest) = file.split_at_mut(PREAMBLE);
    let (image, rest) = rest.split_at_mut(claims.length);
    let tag: &[u8; TAG] = rest.first_chunk().ok_or(Outcome::TRUNCATED)?;
    cipher(&claims.signer, fleet_key)
        .decrypt_inout_detached(&claims.nonce.into(), preamble, image.into(), tag.into())
        .or(Err(Outcome::OTHER_FLEET))?;
    let header = PayloadHeader::of(image).ok_or(Outcome::UNUSABLE)?;
    Ok(Opened {
        claims,
        header,
        image,
    })
}

/// What the development key signs opens on any device that trusts that key, whatever its fleet.
fn cipher(signer: &PublicKey, fleet_key: &FleetKey) -> Aes256Gcm {
    Aes256Gcm::new(if is_development(signer) {
        (&DEVELOPMENT_FLEET_KEY).into()
    } else {
        fleet_key.into()
    })
}
