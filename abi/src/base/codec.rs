//! The two helpers with which messages are decoded and encoded.
//!
//! [`take`] is safe on hostile input. [`join`] assumes that its caller has bounded the parts.

use zerocopy::FromBytes;

/// Removes a `T` from the front of `bytes`, or returns `None` if they are too few.
pub(crate) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// Lays `parts` end to end in `out`, and returns the part that they fill.
///
/// # Panics
///
/// If they do not fit.
pub(crate) fn join<'a>(out: &'a mut [u8], parts: &[&[u8]]) -> &'a [u8] {
    let mut length = 0;
    for part in parts {
        out[length..][..part.len()].copy_from_slice(part);
        length += part.len();
    }
    &out[..length]
}
