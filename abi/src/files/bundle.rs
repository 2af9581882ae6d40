//! A bundle: one release, as the proxy delivers it.
//!
//! | Bytes | Field |
//! |---|---|
//! | [`HEAD`] | A [signed file](crate::signed) whose body is the [`Manifest`], and whose version is the release's |
//! | [`Manifest::reference_length`] | The reference values |
//! | 32 for each chunk | The SHA-256 of each chunk: first those of the boot slot, then those of the root |
//! | [`CHUNK`] for each chunk | The chunks, less those that are all zeros |
//!
//! The signature covers the chunks through a chain. A chunk's *link* is the SHA-256 of its digest and
//! the next chunk's link, and the link after the last chunk is zeros. The manifest has the first link.
//! So a device can check each chunk before it writes it, and needs room for only one.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::payload::Name;
use super::signed;

/// The bytes in a chunk. The last of a boot slot or a root is padded with zeros.
pub const CHUNK: usize = 256 << 10;
/// The length of the signed manifest.
pub const HEAD: usize = signed::OVERHEAD + size_of::<Manifest>();
/// The most systems that a bundle fits.
pub const MAX_FITS: usize = 8;
/// The highest security level, which is the number of a board's one-way bits.
pub const MAX_SECURITY: u32 = 256;

/// A SHA-256.
pub type Digest = [u8; 32];

/// What a bundle holds, and what it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Manifest {
    /// The board's name.
    pub board: Name,
    /// The names of the systems that it may replace, its own first, and then zeros.
    pub fits: [Name; MAX_FITS],
    /// Once it is committed, no release with a lower level runs again.
    pub security: U32,
    /// How many chunks the boot slot has.
    pub boot_chunks: U32,
    /// How many the root file system has, or 0 if there is none.
    pub root_chunks: U32,
    /// The length of the reference values.
    pub reference_length: U32,
    /// Their digest.
    pub reference: Digest,
    /// The first chunk's link.
    pub chain: Digest,
}

impl Manifest {
    /// How many chunks there are in all.
    pub fn chunks(&self) -> u64 {
        u64::from(self.boot_chunks.get()) + u64::from(self.root_chunks.get())
    }
}
