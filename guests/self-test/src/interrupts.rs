//! The hypervisor's own barriers: each core sends messages to the next by SGI, while its timer fires.
//!
//! After each interrupt the core asks the emulated distributor whether it has ended. That is the race
//! between a write to the virtual CPU interface and the hypervisor's read of a list register.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};
use core::time::Duration;

use bartizan_guest::gic::{State, Targets};
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine};

use crate::report::Report;
use crate::start::SGI;
use crate::stress::{self, Count};
use crate::wait::{TIMEOUT, within};

const TIMER: Timer = Timer::Virtual;
const PERIOD: Duration = Duration::from_micros(50);

/// How many messages each core has been sent, and how many it has taken.
static SENT: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; _];
static TAKEN: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; _];
/// How many cores can take a message, and how many will send no more.
static LISTENING: AtomicUsize = AtomicUsize::new(0);
static DONE: AtomicUsize = AtomicUsize::new(0);

static TICKS: Count = Count::new();
/// Interrupts that came twice, or before their message.
static UNEXPECTED: Count = Count::new();
static STILL_ACTIVE: Count = Count::new();

pub fn check(report: &mut Report) {
    let finished = stress::on_every_core(job);
    let total = |counts: &[AtomicU64]| counts.iter().map(|count| count.load(Relaxed)).sum::<u64>();
    let sent = total(&SENT);
    let lost = sent - total(&TAKEN);
    let [ticks, unexpected, active] = [&TICKS, &UNEXPECTED, &STILL_ACTIVE].map(Count::get);
    let is_good = finished && sent != 0 && lost + unexpected + active == 0;
    let details = format_args!(
        "{sent} SGIs and {ticks} ticks, {lost} lost, {unexpected} unexpected, {active} active after their end"
    );
    report.check_silicon("interrupts", is_good, details);
}

fn job() {
    let gic = machine().gic;
    let me = cores::current();
    let next = (me + 1) % cores::count();
    let has_taken_all = |core: usize| TAKEN[core].load(Acquire) == SENT[core].load(Relaxed);
    let have_all = |count: &AtomicUsize| count.load(Acquire) == cores::count();
    gic.init_core();
    gic.set(State::Enabled, SGI);
    gic.set(State::Enabled, TIMER.intid());
    LISTENING.fetch_add(1, Release);
    within(TIMEOUT, || have_all(&LISTENING));

    TIMER.fire_after(PERIOD);
    stress::repeat(|_| {
        if has_taken_all(next) {
            SENT[next].fetch_add(1, Relaxed);
            gic.send_sgi(SGI, Targets::List(1 << next));
        }
        take_interrupt(me);
    });
    DONE.fetch_add(1, Release);
    within(TIMEOUT, || {
        take_interrupt(me);
        have_all(&DONE) && has_taken_all(me)
    });
    TIMER.stop();
    gic.clear(State::Enabled, TIMER.intid());
}

fn take_interrupt(me: usize) {
    let gic = machine().gic;
    let Some(interrupt) = gic.acknowledge() else {
        return;
    };
    let intid = interrupt.intid();
    let is_message = intid == SGI && SENT[me].load(Relaxed) > TAKEN[me].load(Relaxed);
    if intid == TIMER.intid() {
        TIMER.fire_after(PERIOD);
        TICKS.add(1);
    } else if !is_message {
        UNEXPECTED.add(1);
    }
    gic.end(interrupt);
    STILL_ACTIVE.add(gic.is(State::Active, intid).into());
    if is_message {
        TAKEN[me].fetch_add(1, Release);
    }
}
