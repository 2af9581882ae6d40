//! Barriers and exclusive accesses between all the cores, in the patterns that locks and queues use.
//!
//! They go wrong if the cores are not coherent, or if stage 2 does not make RAM shareable.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, fence};

use bartizan_guest::cores;

use crate::report::Report;
use crate::stress::{self, Count};

/// A word with a cache line of its own, so that only a barrier orders it against another.
#[repr(align(128))]
struct Line(AtomicU64);

type EachCore = [Line; cores::MAX];

static DATA: EachCore = [const { Line(AtomicU64::new(0)) }; _];
static FLAGS: EachCore = [const { Line(AtomicU64::new(0)) }; _];
static WANTS_LOCK: EachCore = [const { Line(AtomicU64::new(0)) }; _];
static UNDER_LOCK: Line = Line(AtomicU64::new(0));
static EXCLUSIVE: Line = Line(AtomicU64::new(0));

static ROUNDS: Count = Count::new();
static LOCKED: Count = Count::new();
static OVERTAKEN: Count = Count::new();

pub fn check(report: &mut Report) {
    let finished = stress::on_every_core(job);
    let rounds = ROUNDS.get();
    let overtaken = OVERTAKEN.get();
    let locked = LOCKED.get();
    let collisions = locked.abs_diff(UNDER_LOCK.0.load(Relaxed));
    let lost = rounds.abs_diff(EXCLUSIVE.0.load(Relaxed));
    let is_good = finished && locked != 0 && overtaken + collisions + lost == 0;
    let details = format_args!(
        "{rounds} rounds, {overtaken} flags before their data, {collisions} collisions in {locked} locks, {lost} lost additions"
    );
    report.check_silicon("barriers", is_good, details);
}

fn job() {
    let me = cores::current();
    let others = || (0..cores::count()).filter(move |&core| core != me);
    let mut locked = 0;
    ROUNDS.add(stress::repeat(|round| {
        // Message passing: whoever sees a flag sees the data that came before it.
        DATA[me].0.store(round, Relaxed);
        FLAGS[me].0.store(round, Release);
        for core in others() {
            let flag = FLAGS[core].0.load(Acquire);
            OVERTAKEN.add((DATA[core].0.load(Relaxed) < flag).into());
        }

        // Store buffering: of two cores that raise their flags, at least one sees the other's.
        WANTS_LOCK[me].0.store(1, Relaxed);
        fence(SeqCst);
        if others().all(|core| WANTS_LOCK[core].0.load(Acquire) == 0) {
            UNDER_LOCK.0.store(UNDER_LOCK.0.load(Relaxed) + 1, Relaxed);
            locked += 1;
        }
        WANTS_LOCK[me].0.store(0, Release);

        EXCLUSIVE.0.fetch_add(1, Relaxed);
    }));
    LOCKED.add(locked);
}
