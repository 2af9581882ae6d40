//! Nothing passes between a slice and the base whose core it is on.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bartizan_guest::gic::{DEFAULT_PRIORITY, Targets};
use bartizan_guest::timer::Timer;
use bartizan_guest::{channels, cores, machine, println};

use super::{MS, beside, do_wait_until, find_monitor, is_over, now, take_turn, undisturbed_until};
use crate::check::{Outcome, ensure, fail, same};
use crate::clock::Clock;
use crate::gic::{self, TIMERS, gic};
use crate::hostile::mailbox;
use crate::registers;
use crate::scaling::poll_until;
use crate::scaling::remote::{self, Remote};
use crate::scaling::state::{booted_clean, keeps_state};

const SGI: u32 = 3;

/// An interrupt that is raised again only once it has been taken, so that a lost one stays
/// outstanding.
struct InterruptTally {
    is_outstanding: AtomicBool,
    taken: AtomicU64,
}

impl InterruptTally {
    const fn new() -> Self {
        Self {
            is_outstanding: AtomicBool::new(false),
            taken: AtomicU64::new(0),
        }
    }

    fn raise_once(&self, raise: impl FnOnce()) {
        if !self.is_outstanding.swap(true, SeqCst) {
            raise();
        }
    }

    fn count_taken(&self) {
        assert!(
            self.is_outstanding.swap(false, SeqCst),
            "an interrupt came twice"
        );
        self.taken.fetch_add(1, SeqCst);
    }
}

/// One of the base's two cores.
struct Side {
    /// When it last had a turn.
    seen: AtomicU64,
    sgi: InterruptTally,
    device: InterruptTally,
    timers: [InterruptTally; 2],
}

static SIDES: [Side; 2] = [const {
    Side {
        seen: AtomicU64::new(u64::MAX),
        sgi: InterruptTally::new(),
        device: InterruptTally::new(),
        timers: [InterruptTally::new(), InterruptTally::new()],
    }
}; _];
/// Whether new interrupts are raised.
static IS_STORMY: AtomicBool = AtomicBool::new(true);

/// Takes this core's interrupts until `is_over`, with its timers always about to fire. While the
/// other core is borrowed, raises that one's interrupts and calls `disturb`, over and over.
fn storm(clock: Clock, is_over: impl Fn() -> bool, disturb: impl Fn()) {
    let this = cores::current();
    let other = 1 - cores::current();
    let own = &SIDES[this];
    let victim = &SIDES[other];
    let intids = [SGI, TIMERS[0].intid(), TIMERS[1].intid()];
    intids
        .into_iter()
        .for_each(|intid| gic::enable(intid, DEFAULT_PRIORITY));
    let mut disturbed = 0;
    while !is_over() {
        take_turn();
        own.seen.store(now(), SeqCst);
        while let Some(interrupt) = gic().acknowledge() {
            let is_it = |timer: &Timer| timer.intid() == interrupt.intid();
            match TIMERS.iter().position(is_it) {
                Some(index) => {
                    TIMERS[index].stop();
                    own.timers[index].count_taken();
                }
                None if interrupt.intid() == SGI => own.sgi.count_taken(),
                None => {
                    clock.silence();
                    own.device.count_taken();
                }
            }
            gic().end(interrupt);
        }
        if !IS_STORMY.load(SeqCst) {
            continue;
        }
        for (timer, tally) in TIMERS.iter().zip(&own.timers) {
            tally.raise_once(|| timer.fire_at(now() + MS / 2));
        }
        if now().saturating_sub(victim.seen.load(SeqCst).max(disturbed)) > MS / 2 {
            disturbed = now();
            (victim.sgi).raise_once(|| gic().send_sgi(SGI, Targets::List(1 << other)));
            if !own.device.is_outstanding.load(SeqCst) {
                victim.device.raise_once(|| {
                    gic().route(clock.intid, other);
                    clock.ring();
                });
            }
            disturb();
        }
    }
}

/// A job that returns the shortest time between two of its exits, until it is released.
fn shortest_slice(_: u64) -> Outcome<u64> {
    let release = remote::release();
    remote::progress().fetch_add(1, SeqCst);
    // The job began in the middle of a slice.
    undisturbed_until(u64::MAX);
    let mut shortest = u64::MAX;
    while release.load(SeqCst) == 0 {
        let start = now();
        shortest = shortest.min(undisturbed_until(u64::MAX) - start);
    }
    Ok(shortest)
}

pub fn nothing_interrupts_a_slice_and_nothing_is_lost() -> Outcome {
    fn ringer() -> impl Fn() {
        let channel = channels::find("scheduled")
            .expect("there is no channel")
            .open();
        move || {
            channel.ring().expect("the base may ring");
            println!(".");
        }
    }
    fn clock() -> Clock {
        Clock::find().expect("the base has the clock")
    }

    let mut monitor = find_monitor()?;
    let (device, _) = machine().device("virtio,mmio").expect("it has a mailbox");
    let ring_mailbox = mailbox::doorbell(device)?;
    gic::enable(clock().intid, DEFAULT_PRIORITY);
    let there = || {
        gic::start_core_afresh();
        storm(clock(), is_over, ringer());
    };
    let shortest = beside(1..2, there, || {
        let clock = clock();
        let ring_and_print = ringer();
        poll_until("the storm", || SIDES[1].seen.load(SeqCst) != u64::MAX)?;
        let end = now() + 60 * MS;
        monitor.begin(shortest_slice, 0);
        let disturb = || {
            ring_mailbox();
            ring_and_print();
        };
        storm(clock, || now() > end, disturb);
        IS_STORMY.store(false, SeqCst);
        storm(clock, || now() > end + 10 * MS, || ());
        monitor.finish()
    })?;
    if !(7 * MS / 2..4 * MS).contains(&shortest) {
        return Err(fail(format_args!("an exit came after {shortest} counts")));
    }
    for (core, side) in SIDES.iter().enumerate() {
        let tallies = [&side.sgi, &side.device, &side.timers[0], &side.timers[1]];
        let owed = tallies.map(|tally| tally.is_outstanding.load(SeqCst));
        same((core, owed), (core, [false; _]))?;
        let were_raised = tallies.iter().all(|tally| tally.taken.load(SeqCst) >= 3);
        ensure(were_raised, "every kind of interrupt was tried")?;
    }
    Ok(())
}

/// Fills the core with the patterns of one `side`, and checks them after several slices.
fn hold(side: u64) -> Outcome<u64> {
    let wait = || registers::keeps(do_wait_until, &[now() + 30 * MS], &[1]);
    keeps_state(side, wait).map(|()| 0)
}

/// The two sides' patterns are complements, so a bit that either took from the other would show.
pub fn each_side_keeps_its_own_registers() -> Outcome {
    let mut monitor = Remote::find("scheduled");
    monitor.run(booted_clean, 0)?;
    for side in 0..2 {
        monitor.begin(hold, side);
        hold(1 - side)?;
        monitor.finish()?;
    }
    Ok(())
}
