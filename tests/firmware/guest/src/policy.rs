//! Trying the actions that the policy guards, and measuring its checks.

#![allow(unsafe_code)]

use core::fmt::Write;
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_abi::channel::RING;
use bartizan_abi::control::{Request, VERSION};
use bartizan_abi::measure::{Digest, EXTEND, JUDGE, MAX_NAME};
use bartizan_abi::policy::Question;
use bartizan_guest::timer::Timer;
use bartizan_guest::{channels, println};
use heapless::String;

use crate::psci::call_for_all;
use crate::random::Random;
use crate::scaling::{control, nap};
use crate::shell::Words;

/// How many types the benchmark has for sources, and for targets: 1,000 pairs.
const SOURCES: usize = 40;
const TARGETS: usize = 25;
const QUESTIONS: usize = 20_000;
const RINGS: usize = 101;

pub fn run(mut words: Words) {
    match words.word() {
        "obey" => obey(),
        "call" => {
            let function = words.number();
            let arguments = [0; 3].map(|_| words.number() as u64);
            println!(
                "returned {}",
                call_for_all(function as u32, arguments)[0] as i64
            );
        }
        "request" => {
            let request = Request {
                version: VERSION,
                operation: words.number() as u16,
                domain: words.number() as u32,
                core: words.number() as u32,
                ..Request::default()
            };
            println!("{:?}", control().request(&request, &[]).map(drop));
        }
        "resolve" => match control().resolve([0; 4].map(|_| words.word())) {
            Ok(q) => println!(
                "question {} {} {} {} {}",
                q.sequence, q.source, q.target, q.class, q.permission
            ),
            Err(error) => println!("{error:?}"),
        },
        "decide" => {
            let question = Question {
                sequence: words.number() as u64,
                source: words.number() as u16,
                target: words.number() as u16,
                class: words.number() as u8,
                permission: words.number() as u8,
                reserved: 0,
            };
            println!(
                "{:?}",
                control().decide(&question).map(|answer| answer.allowed)
            );
        }
        "ring" => {
            let channel = channel().open();
            let rung = (0..words.number()).filter(|_| channel.ring().is_ok());
            println!("rang {}", rung.count());
        }
        "stream" => stream(),
        "time-ring" => time_ring(),
        "time-extend" => time_extend(),
        "time-miss" => time_miss(),
        "traces" => traces(),
        unknown => panic!("there is no command {unknown:?}"),
    }
}

fn channel() -> channels::End {
    channels::all().next().expect("it has a channel")
}

/// Runs the commands that the host writes into memory, since only one domain can be typed to.
fn obey() -> ! {
    static COMMAND: [AtomicU8; 128] = [const { AtomicU8::new(0) }; _];
    crate::gic::start_afresh();
    println!("obeying at {:p}", &COMMAND);
    loop {
        nap(Duration::from_millis(5));
        if COMMAND[0].load(SeqCst) != 0 {
            let command = COMMAND.each_ref().map(|byte| byte.swap(0, SeqCst));
            crate::run(bartizan_abi::image::unpadded(&command));
            println!("done");
        }
    }
}

/// Counts for ever in the first word of its ring, with no exit to the hypervisor.
fn stream() -> ! {
    let [own, _] = channel().halves();
    // SAFETY: the word is aligned, mapped as RAM, and written by nothing else.
    let count = unsafe { AtomicU64::from_ptr((own.start + RING) as *mut u64) };
    count.store(1, SeqCst);
    println!("done");
    loop {
        count.store(count.load(SeqCst) + 1, SeqCst);
    }
}

/// Instructions, under QEMU's `-icount shift=4`.
fn time<T>(work: impl FnOnce() -> T) -> u64 {
    let start = Timer::Virtual.now();
    core::hint::black_box(work());
    Timer::Virtual.now() - start
}

fn time_ring() {
    let channel = channel().open();
    let mut times = [0; RINGS].map(|_| time(|| channel.ring().expect("it may ring")));
    times.sort_unstable();
    println!("measured ring {}", times[RINGS / 2] - time(|| ()));
}

fn time_extend() {
    println!("counter frequency {}", CNTFRQ_EL0.get());
    let mut control = control();
    let mut data = [b'/'; size_of::<Digest>() + MAX_NAME];
    let mut random = Random::new(1);
    let request = Request {
        version: VERSION,
        operation: EXTEND,
        argument: JUDGE,
        ..Request::default()
    };
    for length in [64, MAX_NAME] {
        let data = &mut data[..size_of::<Digest>() + length];
        let mut times = [0; RINGS].map(|_| {
            // A digest that has been listed already would extend nothing.
            data[..size_of::<Digest>()].fill_with(|| random.next() as u8);
            time(|| {
                control
                    .request(&request, data)
                    .map(drop)
                    .expect("it may extend")
            })
        });
        times.sort_unstable();
        println!(
            "measured extend {length} {}",
            times[RINGS / 2] - time(|| ())
        );
    }
}

/// The question about the types `sN` and `tN` that `key` stands for.
fn question(key: usize) -> Question {
    let [source, target] = [('s', key % SOURCES), ('t', key / SOURCES)].map(|(letter, number)| {
        let mut name = String::<8>::new();
        write!(name, "{letter}{number}").expect("it fits");
        name
    });
    let question = control().resolve([&source, &target, "thing", "use"]);
    question.expect("the policy has those names")
}

fn misses() -> u64 {
    let status = control().policy_status().expect("it may read the counters");
    status.counters.iter().map(|&[_, misses, _]| misses).sum()
}

/// How much longer the first asking of a question takes than the second, where one miss is why.
fn time_miss() {
    let mut control = control();
    let mut costs = heapless::Vec::<_, { SOURCES * TARGETS }>::new();
    for question in (0..SOURCES * TARGETS).map(question) {
        let before = misses();
        let [first, second] =
            [0; 2].map(|_| time(|| control.decide(&question).expect("it may ask")));
        if misses() == before + 1 {
            costs.push(first.saturating_sub(second)).expect("it fits");
        }
    }
    costs.sort_unstable();
    println!("measured miss {}", costs[costs.len() / 2]);
}

/// Misses in random questions about 1,000 keys: all alike, then nine in ten about 50 of them.
fn traces() {
    // The stack has no room for all the questions.
    let sources: [_; SOURCES] = core::array::from_fn(question);
    let targets: [_; TARGETS] = core::array::from_fn(|number| question(number * SOURCES).target);
    let mut control = control();
    let mut random = Random::new(6);
    println!("measured questions {QUESTIONS}");
    for (name, tenths) in [("uniform", 0), ("skewed", 9)] {
        let before = misses();
        for _ in 0..QUESTIONS {
            let key = if random.below(10) < tenths {
                random.below(50) * 19
            } else {
                random.below(SOURCES * TARGETS)
            };
            let target = targets[key / SOURCES];
            let question = Question {
                target,
                ..sources[key % SOURCES]
            };
            control.decide(&question).expect("it may ask");
        }
        println!("measured {name} {}", misses() - before);
    }
}
