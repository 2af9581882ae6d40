//! Stand-ins for what is on either side of a proxy, so that it can be tested without QEMU.
//!
//! A [`device`] speaks the real protocol, and says whatever its test tells it to. A [`wire`] sends and
//! receives Ethernet frames beside a gate. A [`board`] is a device's card and fuses, and a [`courier`] is
//! a proxy that sends any step of an update. None starts a process.

#![forbid(unsafe_code)]

pub mod board;
pub mod courier;
pub mod device;
pub mod wan;
pub mod wire;
