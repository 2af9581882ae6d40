//! Keys on the host: the files that hold them, the names of their devices, and their entropy.
//!
//! No error from this crate quotes a secret, and no type that holds one has `Debug`.

mod entropy;
pub mod name;
pub mod proxy_key;

pub use self::entropy::random;
