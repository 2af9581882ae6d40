//! What attestation needs on the host.
//!
//! `pack` writes a [`Reference`]. A [`Verifier`] checks a device's quote and list against some of
//! those, and an [`AllowList`]. [`ima`] reads and writes lists as Linux does, for the standard tools.

#![forbid(unsafe_code)]

mod allow;
pub mod files;
pub mod ima;
mod reference;
mod verify;

use std::fmt::{self, Display};

use bartizan_abi::measure::{Digest, Entry};
use sha2::{Digest as _, Sha256};

pub use allow::AllowList;
pub use reference::{Measured, Reference};
pub use verify::{Evidence, Expectations, Failure, Fault, Verifier};

/// Why a file cannot be used: a clause that calls the file "it".
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self(cause.to_string())
    }
}

/// What `register` becomes when it is extended with `hash`.
pub fn extended(register: &Digest, hash: &[u8]) -> Digest {
    Sha256::new_with_prefix(register)
        .chain_update(hash)
        .finalize()
        .into()
}

/// The hash that `entry` extends the register with.
pub fn template_hash(entry: &Entry<'_>) -> Digest {
    let mut hash = Sha256::new();
    entry.template(|bytes| hash.update(bytes));
    hash.finalize().into()
}

/// Bytes from a device, as one line that is safe to print.
pub fn printable(bytes: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        bytes.iter().try_for_each(|byte| match byte {
            b'\'' | b'"' => write!(f, "{}", char::from(*byte)),
            _ => byte.escape_ascii().fmt(f),
        })
    })
}
