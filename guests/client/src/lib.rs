//! What a guest can ask of Bartizan: byte streams to other domains, its watchdog, and the lending of cores.
//!
//! The crate brings no start-up code, allocator or panic handler, so it links into any AArch64
//! kernel. Built for another processor, it is empty. `include/bartizan_channel.h` has the channels
//! for C.

#![no_std]
#![cfg(target_arch = "aarch64")]

mod call;
mod channel;
pub mod control;
mod policy;

pub use bartizan_abi as abi;
pub use call::{feed_watchdog, reset_cause};
pub use channel::{Channel, NotAChannel};
