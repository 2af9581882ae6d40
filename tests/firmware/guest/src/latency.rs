//! An RTOS for `tests/counter` to time. Its timer interrupts at random moments, for ever.
//!
//! Meanwhile it does all that an RTOS does in its steady state, so that an interrupt can fall into
//! any exit of its own as well as any that a neighbour causes.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_guest::gic::{DEFAULT_PRIORITY, Trigger};
use bartizan_guest::psci::power_off;
use bartizan_guest::timer::Timer;
use bartizan_guest::{channels, console, exception, println};

use crate::gic::{self, gic};
use crate::random::Random;
use crate::shell::Words;

global_asm!(include_str!("latency.S"));

static TICKS: AtomicU64 = AtomicU64::new(0);
static DOORBELLS: AtomicU64 = AtomicU64::new(0);

pub fn run(mut words: Words) {
    match words.word() {
        "busy" => busy(),
        "alone" => {
            start();
            let count = words.number() as u64;
            while TICKS.load(Relaxed) < count {}
            power_off()
        }
        "count-doorbells" => count_doorbells(words.number() as u64),
        "ring" => {
            let channel = channels::all().next().expect("it has a channel").open();
            loop {
                channel.ring().expect("it may ring");
            }
        }
        unknown => panic!("there is no latency command {unknown:?}"),
    }
}

fn listen() {
    gic().init_distributor();
    gic().init_core();
    for end in channels::all() {
        gic().set_trigger(end.doorbell(), Trigger::Edge);
        gic::enable(end.doorbell(), DEFAULT_PRIORITY);
    }
    exception::set_interrupt_handler(interrupt);
}

fn start() {
    listen();
    gic::enable(Timer::Virtual.intid(), DEFAULT_PRIORITY - 0x10);
    // SAFETY: these vectors lead to the usual ones.
    unsafe {
        asm!("adrp {0}, marked_vectors", "add {0}, {0}, :lo12:marked_vectors", "msr vbar_el1, {0}", "isb", out(reg) _)
    };
    arm(0);
    exception::unmask();
}

fn arm(ticks: u64) {
    let due = Timer::Virtual.now() + 1500 + Random::new(ticks as usize).below(3000) as u64;
    Timer::Virtual.fire_at(due);
    // QEMU runs its cores in turns that end at the next timer's deadline. This one is never taken. It
    // keeps the turns short until the handler has run, as on a board no core stands still for long.
    Timer::Physical.fire_at(due + 2500);
}

fn interrupt() {
    let Some(interrupt) = gic().acknowledge() else {
        return;
    };
    if interrupt.intid() == Timer::Virtual.intid() {
        arm(TICKS.fetch_add(1, Relaxed) + 1);
    } else {
        DOORBELLS.fetch_add(1, Relaxed);
    }
    gic().end(interrupt);
}

fn busy() -> ! {
    let mut ends: heapless::Vec<_, 4> = channels::all().map(|end| end.open()).collect();
    let mut random = Random::new(1);
    let mut bytes = [0; 16];
    // Linux's first boot would take up most of the interrupts, with none of its floods.
    listen();
    exception::sleep_until(|| ends.iter().any(|end| end.waiting() != 0));
    start();
    loop {
        match random.below(16) {
            0 => _ = bartizan_client::feed_watchdog(),
            1 => console::print(format_args!("{}", random.pick(&[".", ".", ".", "\n"]))),
            2 => _ = console::read(),
            3 => crate::paging::touch(&mut random),
            _ => {
                for end in &mut ends {
                    let length = end.read(&mut bytes);
                    end.write(&bytes[..length]);
                }
            }
        }
    }
}

/// Prints how many doorbells came in so many counts, from the first on.
fn count_doorbells(counts: u64) {
    listen();
    exception::sleep_until(|| DOORBELLS.load(Relaxed) != 0);
    let end = Timer::Virtual.now() + counts;
    exception::sleep_until(|| Timer::Virtual.now() >= end);
    println!("doorbells {}", DOORBELLS.load(Relaxed));
}
