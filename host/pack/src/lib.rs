//! Turns a system file into a boot image.
//!
//! [`System::load`] does everything that needs only the user's own files: it reads and checks
//! them, shares out the board's devices and lays out its memory. [`System::pack`] then asks its
//! caller for the [`Parts`] that must be built or fetched, and joins them into an [`Image`].

#![forbid(unsafe_code)]

pub mod board;
mod boot;
pub mod card;
mod channel;
mod cmdline;
mod describe;
mod devices;
mod error;
mod image;
mod layout;
mod measurement;
mod monitor;
mod page_size;
mod paging;
mod payload;
mod policy;
mod qemu;
mod read;
mod series;
mod space;
mod summary;
mod system;
mod tree;
mod units;
mod vendor;

use bartizan_program::{elf, program};

pub use board::{Board, Device};
pub use boot::Contents;
pub use channel::Channel;
pub use error::Error;
pub use image::{Image, InitramfsRequest, Parts};
pub use layout::{Layout, Placement};
pub use measurement::Measurement;
pub use monitor::KERNEL_INTEGRITY;
pub use paging::Paging;
pub use payload::payload_image;
pub use policy::{Policy, Ruling};
pub use series::{Flavour, Origin, Series};
pub use system::{Domain, Monitor, Rights, Role, Sandbox, System};

#[cfg(test)]
mod tests;
