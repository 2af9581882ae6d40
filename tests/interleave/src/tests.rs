use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use crate::Search;
use crate::mutex::TicketMutex;
use crate::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicU8, fence};
use crate::thread::{self, Access, Body};

type Lock = TicketMutex<u8, spin::Spin>;

/// The object on which thread 0 sleeps.
const BELL: usize = 1;

#[derive(Default)]
struct Shared {
    words: [AtomicU8; 2],
    locks: [Lock; 2],
    /// What each thread has read.
    seen: RefCell<[Vec<u8>; 3]>,
}

/// Searches threads that each do `work`, and returns what they can read and how many runs that took.
fn outcomes(
    search: Search,
    work: impl Fn(&Shared, usize) + Copy + 'static,
) -> (BTreeSet<[Vec<u8>; 3]>, usize) {
    let outcomes = RefCell::new(BTreeSet::new());
    let runs = search.run(|| {
        let shared = Rc::new(Shared::default());
        let body = |number| {
            let shared = shared.clone();
            Box::new(move || {
                thread::set_open(BELL, false);
                thread::line_up();
                work(&shared, number);
            }) as Body
        };
        let outcomes = &outcomes;
        (Vec::from_iter((0..3).map(body)), move || {
            outcomes.borrow_mut().insert(shared.seen.take());
        })
    });
    (outcomes.into_inner(), runs)
}

/// Does one of the things that a thread can do, and returns what it read.
fn act(shared: &Shared, number: usize, action: u64) -> u8 {
    let word = &shared.words[action as usize & 1];
    let own = number as u8 + 1;
    let mark = |mut held: crate::mutex::TicketMutexGuard<u8, _>| std::mem::replace(&mut *held, own);
    match (action >> 1 & 7, number) {
        (0, _) => word.load(SeqCst),
        (1, _) => word.swap(own, SeqCst),
        (2, _) => mark(shared.locks[0].lock()),
        (3, _) => shared.locks[0].try_lock().map_or(u8::MAX, mark),
        (4, _) => shared.locks[0].is_locked().into(),
        // It spins until another thread has ended, or has written the other word.
        (5, 0) => loop {
            match shared.words[0].load(Acquire) | shared.words[1].load(Acquire) {
                0 => thread::relax(),
                value => break value,
            }
        },
        (6, 0) => {
            thread::step(BELL, Access::Sleep, Relaxed);
            thread::set_open(BELL, false);
            0
        }
        (5 | 6, _) => {
            thread::step(BELL, Access::Store, Relaxed);
            thread::set_open(BELL, true);
            0
        }
        // What it does next depends on what it read.
        _ => match word.load(SeqCst) {
            0 => 0,
            _ => mark(shared.locks[0].lock()),
        },
    }
}

fn compare_with_brute_force(programs: u64) {
    let mut saved = 0;
    for seed in 1..=programs {
        let program = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 20;
        let work = move |shared: &Shared, number: usize| {
            for index in 0..if number == 2 { 1 } else { 2 } {
                let value = act(shared, number, program >> (8 * number + 4 * index));
                shared.seen.borrow_mut()[number].push(value);
            }
            if number == 2 {
                shared.words[1].fetch_or(8, SeqCst);
            }
        };
        let [(found, few), (all, many)] = [false, true].map(|is_unreduced| {
            let search = Search {
                is_unreduced,
                ..Search::default()
            };
            outcomes(search, work)
        });
        assert_eq!(found, all, "program {seed}");
        saved += many - few;
    }
    assert!(saved > 0);
}

#[test]
fn the_reduction_loses_no_outcome() {
    compare_with_brute_force(50);
}

#[test]
#[ignore = "a soak"]
fn the_reduction_loses_no_outcome_at_depth() {
    compare_with_brute_force(5000);
}

#[test]
fn each_order_of_the_steps_that_conflict_is_run_once() {
    let (outcomes, runs) = outcomes(Search::default(), |shared, number| {
        shared.words[0].load(SeqCst);
        let before = std::mem::replace(&mut *shared.locks[0].lock(), number as u8 + 1);
        shared.seen.borrow_mut()[number].push(before);
    });
    assert_eq!((outcomes.len(), runs), (6, 6));
}

#[test]
#[should_panic = "hangs"]
fn a_deadlock_is_found() {
    outcomes(Search::default(), |shared, number| {
        let _held = [number % 2, 1 - number % 2].map(|lock| shared.locks[lock].lock());
    });
}

/// Thread 0 writes data and raises a flag, and the others read the data if they see that.
fn pass_a_message(release: Ordering, acquire: Ordering) {
    outcomes(Search::default(), move |shared, number| {
        if number == 0 {
            thread::data(8..9, Access::Store);
            shared.words[0].store(1, release);
        } else if shared.words[0].load(Relaxed) == 1 {
            fence(acquire);
            thread::data(0..16, Access::Load);
        }
    });
}

#[test]
fn data_needs_both_a_release_and_an_acquire() {
    pass_a_message(Release, Acquire);
    for (release, acquire) in [(Relaxed, Acquire), (Release, Release)] {
        let panic = std::panic::catch_unwind(|| pass_a_message(release, acquire)).unwrap_err();
        assert!(panic.downcast::<String>().unwrap().contains("a data race"));
    }
}
