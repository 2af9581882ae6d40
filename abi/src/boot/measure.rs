//! Integrity measurement's part of the boot image: what to measure at power-on, and the allow-list.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::Span;

/// The boot image's part. All zeros if nothing is measured.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// Physical memory: whole pages for the list, and then as many for its index.
    pub memory: Span,
    /// The [`Item`]s, as offsets from the start of the image.
    pub items: Span,
    /// The digests of the programs that may start, in rising order, as offsets in the image.
    pub allowed: Span,
    /// 1 if no other program may start.
    pub enforces: u64,
}

/// A part of the boot image, which is measured before any domain starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Item {
    /// Offsets from the start of the image.
    pub file: Span,
    /// ASCII, padded with zeros.
    pub name: [u8; 48],
    /// SHA-256's state at the start of each quarter, so that the four can be hashed side by side.
    /// A quarter is whole blocks, rounded down.
    pub quarters: [[u32; 8]; 4],
}

/// SHA-256's initial hash value.
pub const SHA256_START: [u32; 8] = [
    0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19,
];

impl Item {
    /// Fills [`Self::quarters`] for the part's `bytes`, with SHA-256's function `compress`.
    pub fn note_quarters(&mut self, bytes: &[u8], compress: fn(&mut [u32; 8], &[[u8; 64]])) {
        let blocks = bytes.as_chunks().0;
        let quarter = blocks.len() / 4;
        self.quarters[0] = SHA256_START;
        for done in 0..3 {
            let mut state = self.quarters[done];
            compress(&mut state, &blocks[done * quarter..][..quarter]);
            self.quarters[done + 1] = state;
        }
    }
}
