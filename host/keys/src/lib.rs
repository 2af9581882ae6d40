//! Keys on the host: the files that hold them, the names of their devices, and their entropy.
//!
//! [`lifecycle`] changes a ring's signing keys and [`devices`] changes its devices. Both write through
//! a [`store`], which makes each change whole or not at all.
//!
//! No error from this crate quotes a secret, and no type that holds one has `Debug`.

pub mod boot_key;
pub mod device_files;
pub mod devices;
mod entropy;
mod error;
pub mod keyring;
pub mod lifecycle;
pub mod name;
pub mod proxy_key;
mod recognise;
pub mod register;
pub mod signing;
pub mod store;
pub mod stored;
pub mod trust;
pub mod tunnel;

pub use self::entropy::random;
pub use self::error::Error;
pub use self::recognise::is_key_file;
