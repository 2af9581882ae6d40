//! Bartizan's board-independent EL2 kernel.
//!
//! The modules that are always built hold the logic. They are safe Rust, reach hardware through
//! small traits, and are tested on the host. `arch` and `drivers` implement those traits and hold
//! all `unsafe` code, and `kernel` joins the two. A board implements `Board`, and makes a binary
//! with `entry!`.

#![cfg_attr(not(test), no_std)]

pub mod access;
pub mod channel;
pub mod console;
pub mod cores;
pub mod devices;
pub mod download;
pub mod features;
pub mod firmware;
pub mod hints;
pub mod ids;
pub mod ledger;
pub mod load;
pub mod lock;
pub mod memory;
pub mod pace;
pub mod patching;
mod pl011;
pub mod psci;
pub mod syndrome;
pub mod tables;
#[cfg(test)]
mod testing;
pub mod validate;
pub mod vgic;

#[cfg(target_os = "none")]
pub mod arch;
#[cfg(target_os = "none")]
pub mod drivers;
#[cfg(target_os = "none")]
pub mod kernel;

pub use self::lock::Lock;
