//! A signed program, which replaces that of a domain while the system runs.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 56 | A [`signed`] file's header, with purpose 4 and the program's version |
//! | 56 | 288 | The [`Manifest`] |
//! | 344 | 64 | The signature of all the above |
//! | 408 | The rest | The program, whose digest is in the manifest |
//!
//! The first [`HEAD`] bytes are a signed file of their own. Only those go to the monitor, and the
//! program goes straight to the hypervisor, which compares its digest.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::signed;
use crate::base::MAX_NAME;

/// How many bytes come before the program.
pub const HEAD: usize = signed::OVERHEAD + size_of::<Manifest>();

/// What a program is for, and where it goes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Manifest {
    /// The domain's name: ASCII, padded with zeros.
    pub domain: [u8; MAX_NAME],
    /// A hash of that name, the system's, and the layout that the program was checked against.
    pub layout: [u8; 32],
    /// The SHA-256 of the program.
    pub digest: [u8; 32],
    /// Where it starts.
    pub entry: u64,
    /// For each segment, its address, its offset in the program and its size. The rest are zeros.
    pub segments: [[u64; 3]; 8],
}

const _: () = assert!(HEAD == 408);
