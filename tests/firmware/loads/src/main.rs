//! `loads KIND THREADS` says `step NANOSECONDS`, how long one step takes undisturbed, and works until
//! it reads `end`. It answers each other line with `work STEPS MICROSECONDS`, both from its start.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, io, thread};

/// The words that each thread of the memory-bound load copies, a piece in each step.
const AREA: usize = 1 << 20;
const PIECE: usize = 1 << 12;
/// The steps that each thread of the synchronised load takes between two barriers.
const PHASE: u64 = 3;

static STEPS: AtomicU64 = AtomicU64::new(0);
static ARRIVALS: AtomicU64 = AtomicU64::new(0);

type Step = Box<dyn FnMut() + Send>;

/// About 10,000 instructions of arithmetic.
fn calculation() -> Step {
    let mix = |value: u64, _| (value ^ value >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    Box::new(move || _ = black_box((0..black_box(2500)).fold(black_box(1), mix)))
}

fn copy() -> Step {
    let from = vec![1_u64; AREA];
    let mut to = vec![2; AREA];
    let mut at = 0;
    Box::new(move || {
        black_box(&mut to[at..][..PIECE]).copy_from_slice(black_box(&from[at..][..PIECE]));
        at = (at + PIECE) % AREA;
    })
}

/// A thread that waits for the `party` keeps its core, and so hides from Linux that it is idle.
fn work(mut step: Step, party: Option<u64>) {
    for phase in 1.. {
        (0..PHASE).for_each(|_| step());
        STEPS.fetch_add(PHASE, SeqCst);
        if let Some(threads) = party {
            ARRIVALS.fetch_add(1, SeqCst);
            while ARRIVALS.load(SeqCst) < phase * threads {
                (0..100).for_each(|turn| _ = black_box(turn));
            }
        }
    }
}

fn shortest(mut action: impl FnMut()) -> Duration {
    let time = |_| {
        let start = Instant::now();
        action();
        start.elapsed()
    };
    (0..200).map(time).min().unwrap_or_default()
}

fn main() {
    let arguments = Vec::from_iter(env::args());
    let threads = arguments[2].parse().expect("a number");
    let (step, party): (fn() -> Step, _) = match arguments[1].as_str() {
        "cpu" => (calculation, None),
        "memory" => (copy, None),
        "barrier" => (calculation, Some(threads)),
        other => panic!("there is no load called {other}"),
    };
    let time = shortest(step()) - shortest(|| ());
    let start = Instant::now();
    for step in (0..threads).map(|_| step()) {
        thread::spawn(move || work(step, party));
    }
    println!("step {}", time.as_nanos());
    let lines = io::stdin().lines().map_while(Result::ok);
    for _ in lines.take_while(|line| line != "end") {
        let steps = STEPS.load(SeqCst);
        let time = start.elapsed();
        println!("work {steps} {}", time.as_micros());
    }
}
