//! Checks that the guest judges for itself. Each prints `ok NAME` or `failed NAME`.

use core::fmt::{Arguments, Debug};
use core::panic::Location;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::time::Duration;

use bartizan_guest::println;
use bartizan_guest::timer::{self, Timer};

use crate::gic;

/// A check has failed, and has printed why.
pub struct Failed;

pub type Outcome<T = ()> = Result<T, Failed>;

pub type Checks = &'static [(&'static str, fn() -> Outcome)];

/// Lists functions as [`Checks`], under their own names.
macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        &[$((stringify!($name), $name)),*]
    };
}
pub(crate) use checks;

static TIMEOUT_SECONDS: AtomicUsize = AtomicUsize::new(30);

/// Sets how many seconds a check waits for an event before it fails.
pub fn set_timeout(seconds: usize) {
    TIMEOUT_SECONDS.store(seconds, Relaxed);
}

pub fn timeout() -> Duration {
    Duration::from_secs(TIMEOUT_SECONDS.load(Relaxed) as u64)
}

pub fn run(checks: Checks) {
    for (name, check) in checks {
        gic::start_afresh();
        match check() {
            Ok(()) => println!("ok {name}"),
            Err(Failed) => println!("failed {name}"),
        }
    }
}

#[track_caller]
pub fn fail(reason: Arguments) -> Failed {
    println!("  {}: {reason}", Location::caller());
    Failed
}

#[track_caller]
pub fn ensure(holds: bool, promise: &str) -> Outcome {
    if holds {
        return Ok(());
    }
    Err(fail(format_args!("not true: {promise}")))
}

#[track_caller]
pub fn same<T: PartialEq + Debug>(found: T, expected: T) -> Outcome {
    if found == expected {
        return Ok(());
    }
    Err(fail(format_args!("found {found:?}, not {expected:?}")))
}

/// Polls for an event that is already on its way. A check cannot sleep instead, since waking up
/// takes the interrupts that it is checking.
#[track_caller]
pub fn wait_for<T>(event: &str, mut poll: impl FnMut() -> Option<T>) -> Outcome<T> {
    let deadline = Timer::Virtual.now() + timer::counts(timeout());
    loop {
        let is_late = Timer::Virtual.now() > deadline;
        match poll() {
            Some(value) => return Ok(value),
            None if is_late => return Err(fail(format_args!("waited in vain for {event}"))),
            None => {}
        }
    }
}

#[track_caller]
pub fn wait_until(event: &str, mut holds: impl FnMut() -> bool) -> Outcome {
    wait_for(event, || holds().then_some(()))
}
