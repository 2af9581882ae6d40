//! A range of addresses or offsets.
//!
//! A [`Span`] is only a claim: it may come from a guest, and may wrap around the end of the address
//! space. Its methods never overflow, and a span that wraps lies inside no other, so
//! [`Span::contains`] is a complete bounds check.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A range of addresses or offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub start: u64,
    /// The number of bytes.
    pub size: u64,
}

impl Span {
    /// The `size` bytes at `start`.
    pub const fn new(start: u64, size: u64) -> Self {
        Self { start, size }
    }

    /// One past the last byte, or `u64::MAX` if that would wrap.
    pub const fn end(self) -> u64 {
        self.start.saturating_add(self.size)
    }

    /// Whether all of `other` lies inside. A span that wraps lies inside nothing.
    pub const fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end() && other.end() != u64::MAX
    }

    /// Whether the two share a byte.
    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end().min(other.end())
    }
}
