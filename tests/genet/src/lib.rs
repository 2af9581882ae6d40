//! A model of the Pi 4's Ethernet controller, which QEMU lacks. It never ships.
//!
//! The same [`Controller`] stands behind the filter in two places: at EL2 in
//! `tests/firmware/raspi4-genet`, where Linux's driver runs against it, and on the host, where a
//! [`hostile`] owner does. It is written from what Linux's, U-Boot's and Broadcom's drivers expect,
//! and shares no definition with the filter. Only a board can show that it is right.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod controller;
pub mod hostile;
mod phy;
pub mod reflector;
pub mod registers;
#[cfg(test)]
mod tests;

pub use self::controller::{Bus, Controller, LONGEST};
