//! What paging costs, in counts, which are instructions as they are for the exit benchmarks.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::timer::Timer;
use bartizan_guest::{exception, println};

use super::{PAGE, PAGES, fill, page, statistics, verify};
use crate::check::Outcome;
use crate::gic::{self, gic};
use crate::random::Random;
use crate::registers;

const TIMER: Timer = Timer::Virtual;

/// Prints the longest that a store took. Nearly every fault writes one page back and loads another.
pub fn faults() {
    fill(0, PAGES, 1);
    let before = statistics();
    let mut worst = 0;
    for index in (0..PAGES).cycle().take(3 * PAGES) {
        let start = TIMER.now();
        page(index).write64(0, 0);
        worst = worst.max(TIMER.now() - start);
    }
    let write_backs = statistics().write_backs - before.write_backs;
    println!("worst fault {worst}, write-backs {write_backs}");
}

static DUE: AtomicU64 = AtomicU64::new(0);
static TAKEN: AtomicU64 = AtomicU64::new(0);
static WORST: AtomicU64 = AtomicU64::new(0);

/// Sets the timer for a moment that falls anywhere in a fault.
fn arm() {
    let mut random = Random::new(TAKEN.load(SeqCst) as usize);
    let due = TIMER.now() + 2000 + random.below(20_000) as u64;
    DUE.store(due, SeqCst);
    TIMER.fire_at(due);
}

fn interrupt() {
    let latency = TIMER.now().saturating_sub(DUE.load(SeqCst));
    if let Some(interrupt) = gic().acknowledge() {
        WORST.fetch_max(latency, SeqCst);
        TAKEN.fetch_add(1, SeqCst);
        arm();
        gic().end(interrupt);
    }
}

/// Prints the longest from the timer being due until its handler, while every access faults. Also
/// checks that faults which are cut short so often damage neither pages nor registers.
pub fn interrupts(rounds: usize) {
    gic::start_afresh();
    gic::enable(TIMER.intid(), DEFAULT_PRIORITY);
    exception::set_interrupt_handler(interrupt);
    TAKEN.store(0, SeqCst);
    WORST.store(0, SeqCst);
    let before = statistics().faults;
    arm();
    exception::unmask();
    let outcome = thrash(rounds);
    exception::mask();
    TIMER.stop();
    assert!(outcome.is_ok(), "a fault changed a register");

    let worst = WORST.load(SeqCst);
    let taken = TAKEN.load(SeqCst);
    let faults = statistics().faults - before;
    println!("worst latency {worst}, interrupts {taken}, faults {faults}");
}

fn thrash(rounds: usize) -> Outcome {
    fill(0, PAGES, 2);
    for index in (0..PAGES).cycle().take(rounds * PAGES) {
        let word = page(index).address() as u64;
        registers::store_keeps_registers(word, super::SECRET)?;
    }
    verify(0, PAGES, 2);
    Ok(())
}

const TASKS: usize = 45;
const ROUNDS: u64 = 8;
/// These two make eight rounds take about 420,000 instructions.
const MESSAGES: usize = 10;
const WORDS: usize = 18;
/// Where in a task's page it keeps the sum of all that it has received.
const SUM: usize = PAGE - 8;

/// A ring of tasks, each with a page that is its inbox. In every round each reads its messages, and
/// sends as many to the next. Prints the time and the faults, once the pool has settled.
pub fn hackbench() {
    let run = || (0..ROUNDS).for_each(|round| (0..TASKS).for_each(|task| exchange(task, round)));
    run();
    let before = statistics();
    let start = TIMER.now();
    run();
    let time = TIMER.now() - start;
    let after = statistics();
    let faults = after.faults - before.faults;
    let minor = after.minor_faults - before.minor_faults;
    println!("hackbench {time}, faults {faults}, minor {minor}");
}

#[inline(never)]
fn exchange(task: usize, round: u64) {
    let own = page(task);
    let next = page((task + 1) % TASKS);
    for message in 0..MESSAGES {
        let mut sum = round;
        for word in 0..WORDS {
            let offset = (message * WORDS + word) * 8;
            sum = sum.rotate_left(5).wrapping_add(own.read64(offset));
            next.write64(offset, sum);
        }
        own.write64(SUM, own.read64(SUM).wrapping_add(sum));
    }
}
