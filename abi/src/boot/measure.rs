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
}
