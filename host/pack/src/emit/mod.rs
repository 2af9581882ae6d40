//! Writes what a planned system comes to: device trees, the boot image, reference values,
//! `config.txt`, QEMU's arguments and the summary that `check` prints.
//!
//! Everything here is a function of the model, the plan and the [`Parts`]. Nothing reads the clock
//! or draws random bytes, so the same inputs always give the same output.

mod assemble;
mod boot;
pub mod card;
mod guest;
mod hooks;
mod hypervisor;
mod image;
mod loader;
mod modules;
mod monitor;
mod omissions;
mod paging;
mod parts;
mod payload;
mod policy;
mod prepare;
mod preview;
mod program;
pub(crate) mod qemu;
mod reference;
mod rehearse;
mod release;
mod summary;
mod tree;
mod writer;

pub(crate) use self::assemble::assemble;
pub use self::boot::Contents;
pub use self::image::Image;
pub(crate) use self::monitor::memory_for_fetched_kernel;
pub use self::parts::{InitramfsRequest, Parts};
pub(crate) use self::payload::verify_payload;
pub use self::preview::Preview;
pub(crate) use self::preview::preview;
pub(crate) use self::program::sign_program;
pub(crate) use self::rehearse::rehearse;
pub use self::release::padded;
pub(crate) use self::summary::summary;
pub(crate) use self::tree::board_tree::debian_series as tree_series;
