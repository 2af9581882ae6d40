//! The library that a monitor's payloads link.
//!
//! A payload is safe Rust that implements [`Payload`] and names itself with [`entry!`]. It runs at
//! EL0 beneath the runtime, which decides when it works, keeps the verdict and talks to the proxy.
//! A payload that panics, faults or hangs is a finding.
//!
//! A payload's *reference* is its baseline: its record of the watched domain, taken once in each
//! boot while that domain is still trusted.

#![no_std]

mod order;
mod space;

use core::fmt::Arguments;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

pub use bartizan_abi::call::ControlRegisters;
pub use bartizan_abi::image::{PAGE, Span};
pub use bartizan_abi::wire::{Finding, Source};

pub use crate::order::Order;
pub use crate::space::{AddressSpace, Translation};

#[cfg(target_os = "none")]
#[doc(hidden)]
pub mod el0;

/// The watched domain's RAM, by that domain's physical addresses.
pub trait Memory {
    /// What `span` holds now, past any stale cache line, or `None` unless it is whole words of RAM
    /// that the monitor may read.
    ///
    /// The watched domain may write at any moment, hence the atomics: use relaxed loads, and judge
    /// each value that was loaded, not a second load of it. A store is a fault.
    fn read(&self, span: Span) -> Option<&[AtomicU64]>;

    /// The aligned 64-bit word at `address`.
    fn word(&self, address: u64) -> Option<u64> {
        Some(self.read(Span::new(address, 8))?.first()?.load(Relaxed))
    }
}

/// The number of words that [`are_equal`] takes.
pub const RUN: usize = 64;

/// Whether `live` holds what `copy` does, in little more than a quarter of an instruction a byte.
#[inline(always)]
pub fn are_equal(live: &[AtomicU64; RUN], copy: &[u64; RUN]) -> bool {
    #[cfg(target_os = "none")]
    return el0::are_equal(live, copy);
    #[cfg(not(target_os = "none"))]
    core::iter::zip(live, copy).all(|(live, &copy)| live.load(Relaxed) == copy)
}

/// The watched domain, during one job.
pub trait Watched: Memory {
    /// How many cores it has.
    fn cores(&self) -> usize;

    /// A core's registers, or `None` if it is off. They are sampled once in a job, when they are
    /// first asked for. The monitor's `access` must include `registers`, or asking is a finding.
    fn registers(&self, core: usize) -> Option<ControlRegisters>;

    /// The numbers below `count`, for the order in which to check things. Each check gets a secret
    /// order of its own, because the watched domain can tell when a check begins.
    fn order(&self, count: usize) -> Order;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// Makes a finding without ending the job. `detail` is escaped, and cut to 160 characters.
    fn report(&self, finding: Finding, detail: Arguments);

    /// Has `text` logged on the console and at the proxy, escaped and cut as a detail is. It is no finding.
    fn notice(&self, text: Arguments);
}

/// A check on the watched domain.
///
/// The domain may be reset under either job. Its memory can then hold anything, and the runtime
/// discards the result.
pub trait Payload<'a>: Sized {
    /// Up to 24 letters, digits, `-` and `_`. Only a payload of the same name can replace this one.
    const NAME: &'static str;
    /// Names the layout of the workspace. An update with another number is refused.
    const REFERENCE_FORMAT: u64 = 1;

    /// Starts the payload with its settings and its workspace, or returns `None` if they do not
    /// suit it.
    ///
    /// The workspace starts out zero, and is all that an update inherits. An update goes straight
    /// to [`check`](Self::check), so the whole reference belongs there.
    fn new(settings: &'a [u8], workspace: &'a mut [u64]) -> Option<Self>;

    /// Records what the domain holds while it is still trusted: once in each of its boots.
    fn take_reference(&mut self, watched: &impl Watched) -> Result<(), Finding>;

    /// Checks the whole domain against the latest reference.
    fn check(&mut self, watched: &impl Watched) -> Result<(), Finding>;
}

/// Makes a type that implements [`Payload`] the program.
#[macro_export]
macro_rules! entry {
    ($payload:ty) => {
        const _: () = {
            #[unsafe(export_name = "payload_label")]
            #[unsafe(link_section = ".payload_label")]
            static LABEL: $crate::el0::Label = $crate::el0::Label::of::<$payload>();

            #[unsafe(no_mangle)]
            extern "C" fn payload_main(start: $crate::el0::Start) -> ! {
                start.run::<$payload>()
            }
        };
    };
}
