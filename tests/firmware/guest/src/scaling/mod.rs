//! Core lending and channels, as a bare-metal base and its sandboxes find them.
//!
//! The base runs the checks. Every other domain runs [`remote::serve`], and has a channel to the
//! base that bears its name.

pub mod bench;
mod channels;
mod downloads;
mod handover;
pub mod remote;
pub mod state;
mod transitions;

use core::time::Duration;

use bartizan_abi::control::CALLER;
use bartizan_client::control::Control;
use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::timer::Timer;

use crate::check::{Checks, Outcome, wait_until};
use crate::gic::{self, gic};

/// PSCI's answer to `CPU_ON` for a core that the caller does not have.
const DENIED: i32 = -3;

/// The group of checks called `name`.
pub fn group(name: &str) -> Option<Checks> {
    Some(match name {
        "transitions" => transitions::CHECKS,
        "crowd" => transitions::CROWD_CHECKS,
        "before-reboot" => transitions::BEFORE_REBOOT_CHECKS,
        "after-reboot" => transitions::AFTER_REBOOT_CHECKS,
        "lent-state" => state::CHECKS,
        "hand-over" => handover::CHECKS,
        "downloads" => downloads::CHECKS,
        "channels" => channels::CHECKS,
        "examples" => channels::EXAMPLE_CHECKS,
        _ => return None,
    })
}

#[allow(unsafe_code)]
pub fn control() -> Control {
    // SAFETY: the guest maps all of its RAM one to one.
    unsafe { Control::new() }
}

/// The physical number of one of this domain's own cores.
fn physical(core: usize) -> u32 {
    let status = control().status(CALLER).expect("a domain can see itself");
    status.own_cores[core].into()
}

/// Leaves the host's processors to the other cores for a moment.
pub fn nap(length: Duration) {
    let timer = Timer::Physical;
    gic::enable(timer.intid(), DEFAULT_PRIORITY);
    let due = timer.fire_after(length);
    while timer.now() < due {
        aarch64_cpu::asm::wfi();
    }
    let interrupt = gic().acknowledge();
    timer.stop();
    interrupt.inspect(|&interrupt| gic().end(interrupt));
}

/// Waits for something that another domain does, and sleeps between looks so that it can run.
#[track_caller]
pub fn poll_until(event: &str, mut holds: impl FnMut() -> bool) -> Outcome {
    wait_until(event, || {
        let has_happened = holds();
        if !has_happened {
            nap(Duration::from_micros(200));
        }
        has_happened
    })
}
