//! Bounds-checked reads from an arm64 `Image`.
//!
//! Offsets come from the file itself, so a read beyond its end is `None` and never a panic.

use crate::error::Error;

/// A file with an arm64 Linux header, small enough that every offset fits 31 bits.
#[derive(Clone, Copy)]
pub struct Image<'a>(&'a [u8]);

impl<'a> Image<'a> {
    const SIZE: u64 = 16;
    const FLAGS: u64 = 24;
    const BIG_ENDIAN: u32 = 1;
    const MAGIC: u64 = 56;

    pub fn new(file: &'a [u8]) -> Result<Self, Error> {
        let image = Self(file);
        let recognised = image.array(Self::MAGIC) == Some(*b"ARM\x64")
            && image.u32(Self::FLAGS).map(|flags| flags & Self::BIG_ENDIAN) == Some(0)
            && i32::try_from(file.len()).is_ok();
        recognised.then_some(image).ok_or(Error::NotAnImage)
    }

    /// Whether the kernel's pages are 4 KiB.
    pub fn has_small_pages(self) -> bool {
        self.u32(Self::FLAGS)
            .is_some_and(|flags| flags >> 1 & 3 == 1)
    }

    /// The length with the variables that start out zero.
    pub fn size_in_memory(self) -> u64 {
        self.u32(Self::SIZE).map_or(0, u64::from)
    }

    pub(crate) fn len(self) -> u64 {
        self.0.len() as u64
    }

    /// Everything from `at` on.
    pub fn tail(self, at: u64) -> Option<&'a [u8]> {
        self.0.get(usize::try_from(at).ok()?..)
    }

    pub fn bytes(self, at: u64, len: u64) -> Option<&'a [u8]> {
        self.tail(at)?.get(..usize::try_from(len).ok()?)
    }

    fn array<const N: usize>(self, at: u64) -> Option<[u8; N]> {
        self.tail(at)?.first_chunk().copied()
    }

    pub fn u8(self, at: u64) -> Option<u8> {
        self.array(at).map(u8::from_le_bytes)
    }

    pub fn u16(self, at: u64) -> Option<u16> {
        self.array(at).map(u16::from_le_bytes)
    }

    pub fn u32(self, at: u64) -> Option<u32> {
        self.array(at).map(u32::from_le_bytes)
    }

    pub fn u64(self, at: u64) -> Option<u64> {
        self.array(at).map(u64::from_le_bytes)
    }

    /// Follows the signed 32-bit distance stored at `at`.
    pub fn relative(self, at: u64) -> Option<u64> {
        at.checked_add_signed(i32::from_le_bytes(self.array(at)?).into())
    }
}
