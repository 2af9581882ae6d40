//! The library that a monitor's payloads link.
//!
//! A payload is safe Rust that implements [`Payload`] and names itself with [`entry!`]. It runs at
//! EL0 beneath the runtime, which decides when it works, keeps the verdict and talks to the proxy.
//! A payload that panics or faults is a finding.

#![no_std]

use core::sync::atomic::AtomicU64;

pub use bartizan_abi::image::Span;
pub use bartizan_abi::wire::{Finding, Source};

#[cfg(target_os = "none")]
#[doc(hidden)]
pub mod el0;

/// The watched domain's RAM.
pub trait Memory {
    /// What `span` holds now, past any stale cache line, or `None` unless it is whole words of RAM.
    ///
    /// The watched domain may write at any moment, hence the atomics: use relaxed loads, and judge
    /// each value that was loaded, not a second load of it. A store is a fault.
    fn read(&self, span: Span) -> Option<&[AtomicU64]>;
}

/// A check on the watched domain.
///
/// The domain may be reset under either job. Its memory can then hold anything, and the runtime
/// discards the result.
pub trait Payload<'a>: Sized {
    /// Starts the payload with the settings that `pack` made for it and zeroed memory to work in.
    /// Returns `None` if they do not suit it.
    fn new(settings: &'a [u8], workspace: &'a mut [u64]) -> Option<Self>;

    /// Records what the domain holds while it is still trusted: once in each of its boots.
    fn take_reference(&mut self, memory: &impl Memory) -> Result<(), Finding>;

    /// Checks the whole domain against the latest reference.
    fn check(&mut self, memory: &impl Memory) -> Result<(), Finding>;
}

/// Makes a type that implements [`Payload`] the program.
#[macro_export]
macro_rules! entry {
    ($payload:ty) => {
        #[unsafe(no_mangle)]
        extern "C" fn payload_main(start: $crate::el0::Start) -> ! {
            start.run::<$payload>()
        }
    };
}
