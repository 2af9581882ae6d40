//! Embassy on a GIC: an executor for each priority, and a periodic tick.
//!
//! An executor above the lowest runs in the handler of an SGI of its own, with interrupts unmasked.
//! So the GIC does the scheduling: waking a task pre-empts every task of a lower priority.

#![allow(unsafe_code)]

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use bartizan_guest::gic::{State, Targets};
use bartizan_guest::timer::{self, Timer};
use bartizan_guest::{exception, machine};
use embassy_executor::SendSpawner;
use embassy_executor::raw::Executor;
use embassy_sync::blocking_mutex::raw::CriticalSectionRawMutex;
use embassy_sync::signal::Signal;
use spin::Once;

/// How urgent a task is. For all but the lowest, the number is its executor's SGI.
#[derive(Clone, Copy)]
pub enum Priority {
    Background = 0,
    Normal = 1,
    Urgent = 2,
}

const TIMER: Timer = Timer::Virtual;

/// The GIC's priority for each interrupt. Lower is more urgent.
const INTERRUPTS: [(u32, u8); 3] = [
    (TIMER.intid(), 0x20),
    (Priority::Urgent as u32, 0x40),
    (Priority::Normal as u32, 0x80),
];

struct Level(Executor);

// SAFETY: there is one core. An executor is polled only at its own priority, and is otherwise only
// given tasks that are `Send`.
unsafe impl Sync for Level {}
// SAFETY: its context is a number, and not really a pointer.
unsafe impl Send for Level {}

static LEVELS: [Once<Level>; 3] = [const { Once::new() }; _];
static BACKGROUND_IS_DUE: AtomicBool = AtomicBool::new(false);

/// In counts.
static PERIOD: AtomicU64 = AtomicU64::new(0);
static NEXT_TICK: AtomicU64 = AtomicU64::new(0);
static TICK: Signal<CriticalSectionRawMutex, u64> = Signal::new();

/// Starts the tasks that `spawn` makes, and a tick in each `period`.
pub fn run(period: Duration, spawn: impl FnOnce()) -> ! {
    let gic = machine().gic;
    gic.init_distributor();
    gic.init_core();
    for (intid, priority) in INTERRUPTS {
        gic.set_priority(intid, priority);
        gic.set(State::Enabled, intid);
    }
    exception::set_interrupt_handler(interrupt);
    spawn();
    PERIOD.store(timer::counts(period), Relaxed);
    NEXT_TICK.store(TIMER.fire_after(period), Relaxed);

    exception::unmask();
    loop {
        exception::sleep_until(|| BACKGROUND_IS_DUE.swap(false, Relaxed));
        // SAFETY: this is the only place that polls this executor.
        unsafe { executor(Priority::Background as usize).poll() };
    }
}

/// What starts tasks at `priority`.
pub fn spawner(priority: Priority) -> SendSpawner {
    executor(priority as usize).spawner().make_send()
}

/// Waits for a tick, and returns the count at which it was due. Only the latest is kept.
pub async fn tick() -> u64 {
    TICK.wait().await
}

/// The counter.
pub fn now() -> u64 {
    TIMER.now()
}

fn executor(level: usize) -> &'static Executor {
    let context = core::ptr::without_provenance_mut(level);
    &LEVELS[level].call_once(|| Level(Executor::new(context))).0
}

fn interrupt() {
    let gic = machine().gic;
    let Some(interrupt) = gic.acknowledge() else {
        return;
    };
    if interrupt.intid() == TIMER.intid() {
        // Each tick follows from the last one's due time, so that lateness does not add up.
        let period = PERIOD.load(Relaxed);
        let due = NEXT_TICK.fetch_add(period, Relaxed);
        TIMER.fire_at(due + period);
        TICK.signal(due);
    } else {
        exception::unmask();
        // SAFETY: the SGI stays active until the poll is over, so it cannot be entered again.
        unsafe { executor(interrupt.intid() as usize).poll() };
        exception::mask();
    }
    gic.end(interrupt);
}

/// Embassy calls this when an executor has a task to poll.
#[unsafe(export_name = "__pender")]
fn pend(context: *mut ()) {
    match context.addr() {
        0 => BACKGROUND_IS_DUE.store(true, Relaxed),
        sgi => machine().gic.send_sgi(sgi as u32, Targets::Myself),
    }
}

struct MaskInterrupts;
critical_section::set_impl!(MaskInterrupts);

// SAFETY: on one core, nothing else runs while interrupts are masked.
unsafe impl critical_section::Impl for MaskInterrupts {
    unsafe fn acquire() -> bool {
        let was_masked = exception::is_masked();
        exception::mask();
        was_masked
    }

    unsafe fn release(was_masked: bool) {
        if !was_masked {
            exception::unmask();
        }
    }
}
