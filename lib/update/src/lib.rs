//! A device's side of an update, and what else it keeps on its card. The monitor's runtime runs it.
//!
//! | Module | Job |
//! |---|---|
//! | [`manifest`] | Whether a bundle is signed, and is for this device |
//! | `transfer` | Writes the spare slot, one verified chunk at a time |
//! | `updater` | The stages of an attempt, from the offer to the commit or the fall-back |
//! | `record` | What is remembered across a reset |
//! | [`backlog`] | The programs that no proxy has judged |
//! | [`identity`] | The device's keys, sealed under the board's |
//!
//! The power may fail at any write. A card is assumed to write a sector whole or not at all, which
//! only the partition table depends on. Nothing here does I/O but through a [`Board`].

#![no_std]
#![forbid(unsafe_code)]

pub mod backlog;
mod board;
pub mod identity;
pub mod manifest;
mod record;
mod transfer;
mod updater;

pub use self::board::{Board, Booted, Result, Row};
pub use self::transfer::Buffer;
pub use self::updater::{StartError, Updater};
