//! `loads KIND THREADS` works until it reads `end`. It answers each other line with
//! `work STEPS MICROSECONDS`: how much is done, and how long that took.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;
use std::{env, io, thread};

/// The words that each thread of the memory-bound load copies, in pieces.
const AREA: usize = 1 << 20;
const PIECE: usize = 1 << 12;
/// The steps that each thread of the synchronised load takes between two barriers.
const PHASE: u64 = 3;

static STEPS: AtomicU64 = AtomicU64::new(0);
static ARRIVALS: AtomicU64 = AtomicU64::new(0);

/// One step of arithmetic: about 10,000 instructions.
fn calculate() {
    let mix = |value: u64, _| (value ^ value >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    black_box((0..black_box(2500)).fold(black_box(1), mix));
    STEPS.fetch_add(1, SeqCst);
}

fn compute(_: u64) {
    loop {
        calculate();
    }
}

fn copy(_: u64) {
    let (from, mut to) = (vec![1_u64; AREA], vec![2; AREA]);
    loop {
        for (from, to) in from.chunks(PIECE).zip(to.chunks_mut(PIECE)) {
            black_box(to).copy_from_slice(black_box(from));
            STEPS.fetch_add(1, SeqCst);
        }
    }
}

/// A thread that waits keeps its core, and so hides from Linux that it has nothing to do.
fn synchronise(threads: u64) {
    for phase in 1.. {
        (0..PHASE).for_each(|_| calculate());
        ARRIVALS.fetch_add(1, SeqCst);
        while ARRIVALS.load(SeqCst) < phase * threads {
            (0..100).for_each(|turn| _ = black_box(turn));
        }
    }
}

fn main() {
    let arguments = Vec::from_iter(env::args());
    let work = match arguments[1].as_str() {
        "cpu" => compute,
        "memory" => copy,
        "barrier" => synchronise,
        other => panic!("there is no load called {other}"),
    };
    let (threads, start) = (arguments[2].parse().expect("a number"), Instant::now());
    for _ in 0..threads {
        thread::spawn(move || work(threads));
    }
    println!("working");
    let lines = io::stdin().lines().map_while(Result::ok);
    for _ in lines.take_while(|line| line != "end") {
        let (steps, time) = (STEPS.load(SeqCst), start.elapsed());
        println!("work {steps} {}", time.as_micros());
    }
}
