//! A signed file: a [`Header`], a body, and an Ed25519 signature of both.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 8 | [`MAGIC`], `BZSIGNED` |
//! | 8 | 4 | [`FORMAT`], 1 |
//! | 12 | 4 | The [`purpose`]: 1 for a policy, 2 for a payload, 3 for a bundle, 4 for a program |
//! | 16 | 8 | The body's own version |
//! | 24 | 32 | The signer's public key |
//! | 56 | Any number | The body |
//! | The last 64 | 64 | The signature of everything before it |
//!
//! A policy's body is its compiled table, which `bartizan-havc` defines. A payload's body is in
//! [`payload`](crate::payload). The purpose is signed too, so one key can sign every kind of file and
//! none can pass for another.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Opens a signed file.
pub const MAGIC: [u8; 8] = *b"BZSIGNED";
/// The version of this format.
pub const FORMAT: u32 = 1;
/// How much longer a file is than its body.
pub const OVERHEAD: usize = size_of::<Header>() + size_of::<Signature>();

/// An Ed25519 public key.
pub type PublicKey = [u8; 32];
/// An Ed25519 signature.
pub type Signature = [u8; 64];

/// Values of [`Header::purpose`].
pub mod purpose {
    /// The body is a compiled policy.
    pub const POLICY: u32 = 1;
    /// The body is a [`payload`](crate::payload).
    pub const PAYLOAD: u32 = 2;
    /// The body is the manifest of a [`bundle`](crate::bundle).
    pub const BUNDLE: u32 = 3;
    /// The body is the manifest of a [`program`](crate::program).
    pub const PROGRAM: u32 = 4;
}

/// The start of a signed file.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`FORMAT`].
    pub format: U32,
    /// One of [`purpose`].
    pub purpose: U32,
    /// The body's own version. A device takes only one that is higher than the one it has.
    pub version: U64,
    /// The key that the file claims to be signed by.
    pub signer: PublicKey,
}

/// The parts of a signed file. Nothing in them is known to be true until the signature is verified.
#[derive(Clone, Copy, Debug)]
pub struct Unverified<'a> {
    /// The header.
    pub header: Header,
    /// The body.
    pub body: &'a [u8],
    /// What the signature is of.
    pub message: &'a [u8],
    /// The signature.
    pub signature: &'a Signature,
}

impl<'a> Unverified<'a> {
    /// `None` unless `file` has this format and that purpose.
    pub fn split(file: &'a [u8], purpose: u32) -> Option<Self> {
        let (message, signature) = file.split_last_chunk()?;
        let (header, body) = Header::read_from_prefix(message).ok()?;
        let kind = (header.magic, header.format.get(), header.purpose.get());
        (kind == (MAGIC, FORMAT, purpose)).then_some(Self {
            header,
            body,
            message,
            signature,
        })
    }
}
