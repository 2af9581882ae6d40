//! The report of a bug in the hypervisor.

use core::fmt;
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicBool, Ordering};

use super::Board;
use super::start::{print, stall};
use crate::arch::{cpu, crash};

/// The longest backtrace.
const MAX_CALLS: usize = 32;

/// Prints the place, the registers and a backtrace, and ends the run. It takes no lock, and works
/// with the MMU off.
pub fn panic<B: Board>(info: &PanicInfo) -> ! {
    static PANICKING: AtomicBool = AtomicBool::new(false);
    if !PANICKING.load(Ordering::Relaxed) {
        PANICKING.store(true, Ordering::Relaxed);
        B::SERIAL.print("\r\n");
        match info.location() {
            Some(location) => print::<B>(format_args!("panic: {} at {location}", info.message())),
            None => print::<B>(format_args!("panic: {}", info.message())),
        }
        describe::<B>();
    }
    B::SERIAL.drain();
    B::abort();
    stall::<B>("")
}

fn describe<B: Board>() {
    let (snapshot, pc) = crash::snapshot();
    let line = |write: &dyn Fn(&mut fmt::Formatter) -> fmt::Result| {
        print::<B>(format_args!("{}", fmt::from_fn(write)));
    };
    line(&|f| {
        write!(
            f,
            "core {}",
            cpu::id().map_or(usize::MAX, |core| core.index())
        )?;
        let mut registers = crash::last_exception().into_iter();
        registers.try_for_each(|(name, value)| write!(f, ", {name} {value:#x}"))
    });
    for first in (0..32).step_by(4) {
        line(&|f| {
            (first..)
                .zip(&snapshot.0[first..][..4])
                .try_for_each(|(number, value)| match number {
                    31 => write!(f, " sp  {value:016x}"),
                    _ => write!(f, " x{number:<2} {value:016x}"),
                })
        });
    }
    line(&|f| {
        f.write_str("backtrace:")?;
        let mut places = pc.into_iter().chain(snapshot.calls()).take(MAX_CALLS);
        places.try_for_each(|at| write!(f, " {at:#x}"))
    });
}
