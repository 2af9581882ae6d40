//! Keys on the host: the files that hold them, the names of their devices, and their entropy.
//!
//! No error from this crate quotes a secret, and no type that holds one has `Debug`.

mod entropy;
mod error;
pub mod keyring;
pub mod name;
pub mod proxy_key;
pub mod signing;
pub mod stored;
pub mod trust;

pub use self::entropy::random;
pub use self::error::Error;
