//! The device's identity, which lies beside the slots, sealed under a key that only this board has.
//!
//! `bartizan enrol` leaves the identity in clear. The next boot burns a random key into the board if it
//! has none, writes the sealed copy, and only then erases the other.
//!
//! | Offset | Bytes | Field of the sealed sector |
//! |---|---|---|
//! | 0 | 16 | [`MAGIC`] |
//! | 16 | 12 | A random nonce |
//! | 28 | 468 | The identity file and its padding, encrypted with AES-256-GCM |
//! | 496 | 16 | The tag |
//!
//! The cipher's key is the SHA-256 of the magic and the board's key.

use core::fmt;

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use bartizan_abi::card::{IDENTITY, SEALED_IDENTITY, SECTOR, Sector};
use bartizan_abi::identity::{self, Identity};
use bartizan_abi::update::Outcome;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::board::{Board, Row, read_sector, write_sector};

/// Opens the sealed sector, and has its version.
pub const MAGIC: [u8; 16] = *b"BARTIZAN SEAL 1\0";
const NONCE: usize = 12;
const BODY: core::ops::Range<usize> = MAGIC.len() + NONCE..SECTOR - 16;

/// Why the device has no identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The card has none.
    NotEnrolled,
    /// The card's is sealed under another key, or is damaged.
    OtherBoard,
    /// What is to be sealed is no identity.
    Unusable(identity::Error),
    /// The card or the fuses have failed.
    Board(Outcome),
}

impl From<Outcome> for Error {
    fn from(outcome: Outcome) -> Self {
        Self::Board(outcome)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotEnrolled => {
                f.write_str("the card has no identity; run `bartizan enrol` on it")
            }
            Self::OtherBoard => f.write_str("the card's identity is sealed to another board"),
            Self::Unusable(error) => error.fmt(f),
            Self::Board(outcome) => outcome.fmt(f),
        }
    }
}

/// The identity, which is first sealed if it is in clear. `seed` is secret, and new at each boot.
pub(crate) fn open(board: &mut dyn Board, seed: &[u8; 32]) -> Result<Identity, Error> {
    let clear = Zeroizing::new(read_sector(board, IDENTITY)?);
    let mut sealed = Zeroizing::new(read_sector(board, SEALED_IDENTITY)?);
    let mut key = Zeroizing::new(board.fuses(Row::Key)?);
    match Identity::decode(&*clear) {
        Ok(identity) => {
            complete_key(&mut key, board, seed)?;
            *sealed = seal(&identity, &key, seed);
            write_sector(board, SEALED_IDENTITY, &sealed)?;
        }
        // The erasure below may have been torn.
        Err(_) if sealed.starts_with(&MAGIC) => {}
        Err(identity::Error::Missing) => return Err(Error::NotEnrolled),
        Err(error) => return Err(Error::Unusable(error)),
    }
    let identity = unseal(&mut sealed, &key).ok_or(Error::OtherBoard)?;
    if *clear != [0; SECTOR] {
        write_sector(board, IDENTITY, &[0; _])?;
    }
    Ok(identity)
}

/// Burns each word of the key that is blank. The power may have failed between two of them.
fn complete_key(key: &mut [u8; 32], board: &mut dyn Board, seed: &[u8; 32]) -> Result<(), Outcome> {
    let has_blank = |key: &[u8; 32]| key.as_chunks().0.contains(&[0; 4]);
    if !has_blank(key) {
        return Ok(());
    }
    let mut bits = derive(b"board key", seed);
    for (new, old) in bits.as_chunks_mut().0.iter_mut().zip(key.as_chunks().0) {
        if *old != [0; 4] {
            *new = *old;
        }
    }
    board.burn(Row::Key, &bits)?;
    *key = board.fuses(Row::Key)?;
    (*key == *bits).then_some(()).ok_or(Outcome::FUSES_FAILED)
}

fn derive(label: &[u8], secret: &[u8; 32]) -> Zeroizing<[u8; 32]> {
    let hash = Sha256::new_with_prefix(label).chain_update(secret);
    Zeroizing::new(hash.finalize().into())
}

fn cipher(key: &[u8; 32]) -> Aes256Gcm {
    Aes256Gcm::new((&*derive(&MAGIC, key)).into())
}

fn seal(identity: &Identity, key: &[u8; 32], seed: &[u8; 32]) -> Sector {
    let nonce: [u8; NONCE] = *derive(b"seal nonce", seed)
        .first_chunk()
        .expect("it is longer");
    let mut sector = [0; _];
    sector[..MAGIC.len()].copy_from_slice(&MAGIC);
    sector[MAGIC.len()..BODY.start].copy_from_slice(&nonce);
    sector[BODY][..identity::LENGTH].copy_from_slice(&identity.encode());
    let tag = cipher(key).encrypt_inout_detached(&nonce.into(), &[], (&mut sector[BODY]).into());
    sector[BODY.end..].copy_from_slice(&tag.expect("a sector is not too long"));
    sector
}

fn unseal(sector: &mut Sector, key: &[u8; 32]) -> Option<Identity> {
    let nonce: [u8; NONCE] = *sector[MAGIC.len()..].first_chunk()?;
    let tag: [u8; 16] = *sector.last_chunk()?;
    let body = &mut sector[BODY];
    cipher(key)
        .decrypt_inout_detached(&nonce.into(), &[], (&mut *body).into(), &tag.into())
        .ok()?;
    Identity::decode(body).ok()
}
