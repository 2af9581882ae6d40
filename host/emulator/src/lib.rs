//! Boots a system in QEMU, with the proxy in its only path to the network.
//!
//! A [`session`] is one boot. It uses [`qemu`] to find the emulator, [`network`] to wire it to the proxy,
//! and [`raspi_firmware`] for a board that boots from a card. A release also gets a `loader` and `fuses`.
//! The proxy is run as a program, and is never linked. [`debug`] shows gdb a single domain.

#![forbid(unsafe_code)]

pub mod debug;
mod fuses;
mod loader;
pub mod network;
pub mod qemu;
pub mod raspi_firmware;
pub mod session;
