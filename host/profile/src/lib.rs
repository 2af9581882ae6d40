//! Paging profiles: which of a domain's pages to pin, and how large a pool to give it.
//!
//! The domain runs unpaged in QEMU, whose plugin `host/tracer` tells a [`Recorder`] of each block of
//! code and each access. That writes a trace. [`Advice`] reads the trace, pins whatever an interrupt
//! would have waited for, and replays the rest through the pager's own replacement code.
//!
//! Addresses are offsets from the start of the domain's RAM, unless they are called something else.

#![forbid(unsafe_code)]

mod advice;
mod pins;
mod recorder;
mod replay;
mod trace;
mod walk;

pub use self::advice::{Advice, Subject};
pub use self::pins::Section;
pub use self::recorder::Recorder;
pub use self::walk::{Core, Register};

#[cfg(test)]
mod tests;
