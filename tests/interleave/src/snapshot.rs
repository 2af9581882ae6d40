//! A copy of a program's memory, which starts each run far sooner than building that anew would.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

/// What some ranges of addresses held.
pub struct Snapshot(Vec<(usize, Box<[MaybeUninit<u8>]>)>);

impl Snapshot {
    /// The addresses of `value`.
    pub fn addresses<T: ?Sized>(value: &T) -> Range<usize> {
        let start = ptr::from_ref(value).expose_provenance();
        start..start + size_of_val(value)
    }

    /// Copies the ranges.
    ///
    /// # Safety
    ///
    /// They must stay allocated and writable for as long as the snapshot lives, and nothing in them may
    /// own other memory. No code may be using them during this call, or during [`Self::restore`].
    pub unsafe fn take(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let copy = |range: Range<usize>| {
            let mut bytes = Box::new_uninit_slice(range.len());
            let from = ptr::with_exposed_provenance(range.start);
            // SAFETY: the caller vouches for the range, and the copy is new and as long.
            unsafe { bytes.as_mut_ptr().copy_from(from, range.len()) };
            (range.start, bytes)
        };
        Self(ranges.into_iter().map(copy).collect())
    }

    /// Puts back what they held.
    pub fn restore(&self) {
        for (start, bytes) in &self.0 {
            let to = ptr::with_exposed_provenance_mut(*start);
            // SAFETY: `take` was promised that this may be done.
            unsafe { bytes.as_ptr().copy_to(to, bytes.len()) };
        }
    }
}
