//! What attestation needs on the host.
//!
//! `pack` writes a [`Reference`]. A [`Verifier`] checks a device's quote and list against some of
//! those, and an [`AllowList`]. [`ima`] reads and writes lists as Linux does, for the standard
//! tools.
//!
//! A list comes from a device that may be compromised, so nothing here trusts its lengths or names.

#![forbid(unsafe_code)]

mod allow;
mod edition;
mod error;
pub mod files;
pub mod ima;
mod omissions;
mod printable;
mod reference;
mod register;
mod verify;

pub use self::allow::{AllowList, SavedList};
pub use self::edition::Edition;
pub use self::error::Error;
pub use self::omissions::{Omission, Omissions};
pub use self::printable::printable;
pub use self::reference::{Measured, Reference};
pub use self::register::{extended, template_hash};
pub use self::verify::{Evidence, Expectations, Failure, Fault, Verifier};
