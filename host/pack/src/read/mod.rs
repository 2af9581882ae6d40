//! Turns a system file, and the files that it names, into the model.
//!
//! Any text at all may come in. Each mistake is reported at its line, as many as possible in one
//! run, and none that only follows from another. Each kind of table has a module of its own.

mod boot_loader;
mod channel;
mod cores;
mod declarations;
mod document;
mod domain;
mod files;
mod gpio;
mod hardware;
mod integrity;
mod keys;
mod loader;
mod measurement;
mod monitor;
mod names;
mod paging;
pub(crate) mod payload;
pub(crate) mod pins;
mod policy;
mod release;
mod sandbox;
mod supervision;
mod updates;
pub(crate) mod watched_kernel;

pub(crate) use self::boot_loader::{boot_loader, device_tree};
pub(crate) use self::declarations::{Declarations, declarations};
pub(crate) use self::document::Document;
pub(crate) use self::domain::cmdline;
pub(crate) use self::keys::trust;
pub(crate) use self::measurement::measurement;
pub use self::payload::payload_image;
pub(crate) use self::policy::{check_declared, policy};
pub(crate) use self::release::release;
