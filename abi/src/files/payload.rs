//! A payload's file: a [`signed`](crate::signed) file whose body is a [`Manifest`] in clear and the
//! payload under AES-256-GCM.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 56 | The signed file's header, with purpose 2 and the payload's version |
//! | 56 | 24 | The payload's name, padded with zeros |
//! | 80 | 8 | The format of its baseline, [`Manifest::reference_format`] |
//! | 88 | 12 | GCM's nonce: an HMAC of the header and the payload, so that signing is reproducible |
//! | 100 | 4 | The length of the ciphertext |
//! | 104 | That many | The payload's memory, from its first byte to the last that is not zero-filled |
//! | Then | 16 | GCM's tag, which also covers the first 104 bytes |
//! | Then | 64 | The signature of all the above |
//!
//! The signature covers the ciphertext, so a device verifies a file before it decrypts any of it.

use core::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::MAX_NAME;

/// The longest file.
pub const MAX_FILE: usize = 512 << 10;

/// A payload's name: ASCII, padded with zeros.
pub type Name = [u8; MAX_NAME];
/// The AES-256 key that a fleet's payloads are encrypted with.
pub type FleetKey = [u8; 32];
/// The fleet key of development images, which is no secret.
pub const DEVELOPMENT_FLEET_KEY: FleetKey = [0; _];

/// What a payload says about itself before it is decrypted.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Manifest {
    /// Only a payload of the same name can replace it.
    pub name: Name,
    /// How the payload lays out its baseline. Only one with the same number can take that over.
    pub reference_format: U64,
    /// GCM's nonce.
    pub nonce: [u8; 12],
    /// The length of the ciphertext, without its tag.
    pub length: U32,
}

/// What became of a payload, or of a piece of one. A reader takes any other value for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(pub u8);

impl Outcome {
    /// The piece was taken, and the file goes on.
    pub const MORE: Self = Self(0);
    /// The payload is running.
    pub const LOADED: Self = Self(1);
    /// It is some other kind of file.
    pub const FOREIGN: Self = Self(2);
    /// It is shorter than its manifest says.
    pub const TRUNCATED: Self = Self(3);
    /// Its signature does not fit it.
    pub const ALTERED: Self = Self(4);
    /// The boot image does not trust its signer.
    pub const WRONG_KEY: Self = Self(5);
    /// The signer is the development key, which the boot image does not trust.
    pub const DEVELOPMENT: Self = Self(6);
    /// Its version is no higher than one that has run.
    pub const NOT_NEWER: Self = Self(7);
    /// It has another name than the running one.
    pub const OTHER_PAYLOAD: Self = Self(8);
    /// It could not use the running one's baseline.
    pub const OTHER_REFERENCE: Self = Self(9);
    /// It was encrypted with another fleet key.
    pub const OTHER_FLEET: Self = Self(10);
    /// What it decrypts to is no payload for this runtime.
    pub const UNUSABLE: Self = Self(11);
    /// It is longer than [`MAX_FILE`].
    pub const TOO_LARGE: Self = Self(12);
    /// A piece did not follow the last one.
    pub const INTERRUPTED: Self = Self(13);
    /// The policy does not let the monitor load it.
    pub const DENIED: Self = Self(14);
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::MORE => "more of it is awaited",
            Self::LOADED => "it is running",
            Self::FOREIGN => "it is not a signed payload",
            Self::TRUNCATED => "it is truncated",
            Self::ALTERED => "it has been altered since it was signed",
            Self::WRONG_KEY => "it is signed by a key that is not trusted",
            Self::DEVELOPMENT => "it is signed by the development key, which is not trusted",
            Self::NOT_NEWER => "it is no newer than one that has already run",
            Self::OTHER_PAYLOAD => "it has another name than the running payload",
            Self::OTHER_REFERENCE => "it cannot take over the running payload's reference",
            Self::OTHER_FLEET => "it is encrypted for another fleet",
            Self::UNUSABLE => "it was not built for this runtime",
            Self::TOO_LARGE => "it is larger than 512 KiB",
            Self::INTERRUPTED => "its transfer was interrupted",
            Self::DENIED => "the policy does not allow it",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}

impl core::error::Error for Outcome {}
