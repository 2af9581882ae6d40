//! The SD card of a Raspberry Pi: two boot slots, perhaps two root slots, and perhaps a partition for
//! the user's data.
//!
//! [`contents`] says which files a release has, and [`disk`] lays them out as a new card. [`data`]
//! carries the user's partition over from an old card. [`update`] changes a card in place. A numbered
//! release is [`signed`], and has its identity [beside the slots](enrol).
//!
//! A card that is read may be damaged in any way.

#![forbid(unsafe_code)]

pub mod contents;
pub mod data;
pub mod disk;
pub mod enrol;
mod medium;
mod release;
mod roots;
pub mod signed;
mod slot;
pub mod sums;
pub mod update;

use std::collections::BTreeMap;

pub use medium::Card;
pub use release::{Checked, SUMS};

/// The files that a board boots from, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The file that tells the boot loader what to load.
pub const CONFIG: &str = "config.txt";
