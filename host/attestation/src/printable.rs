//! Escapes names that a device chose, so that none can forge a line or control a terminal.

use std::fmt::{self, Display};

/// Bytes from a device, as one line that is safe to print.
pub fn printable(bytes: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        bytes.iter().try_for_each(|byte| match byte {
            b'\'' | b'"' => write!(f, "{}", char::from(*byte)),
            _ => byte.escape_ascii().fmt(f),
        })
    })
}
