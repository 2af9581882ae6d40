//! Stand-ins for what is on either side of a proxy, so that it can be tested without QEMU.
//!
//! A [`device`] speaks the real protocol, and says whatever its test tells it to. A [`wire`] sends and
//! receives Ethernet frames beside a gate. Neither starts a process.

#![forbid(unsafe_code)]

pub mod device;
pub mod wire;
