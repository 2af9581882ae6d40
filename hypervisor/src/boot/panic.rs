//! The report of a bug in the hypervisor. No guest can cause one, so it ends the whole run. If several
//! cores fail, one report is printed whole.

use core::fmt;
use core::panic::PanicInfo;
use core::sync::atomic::Ordering;

use super::board::{RESETS, freeze_pins};
use super::{Board, print, stall};
use crate::arch::Cpu;
use crate::arch::crash::{self, Failure};
use crate::platform::{Clock, Processor};

/// The longest backtrace.
const MAX_CALLS: usize = 32;
/// How many milliseconds another core's report may take. It needs about 100 at 115200 baud.
const TIMEOUT: u64 = 5000;

/// Prints the place, the registers and a backtrace, and ends the run. It takes no lock, and works
/// with the MMU off.
pub fn panic<B: Board>(info: &PanicInfo) -> ! {
    match crash::note_failure() {
        Failure::First => {
            freeze_pins::<B>();
            B::SERIAL.print("\r\n");
            match info.location() {
                Some(at) => print::<B>(format_args!("panic: {} at {at}", info.message())),
                None => print::<B>(format_args!("panic: {}", info.message())),
            }
            describe::<B>();
            B::SERIAL.drain();
        }
        Failure::Later => {
            let deadline = Cpu::now() + TIMEOUT;
            while Cpu::now() < deadline {
                Cpu::relax();
            }
        }
        Failure::Second => {
            B::SERIAL.print("\r\n[hv] panic: the report has failed too\r\n");
            B::SERIAL.drain();
        }
        // The UART itself may be what fails.
        Failure::Third => {}
    }
    if RESETS.load(Ordering::Acquire) {
        B::reset();
    } else {
        B::abort();
    }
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
            Cpu::id().map_or(usize::MAX, |core| core.index())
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
