//! The neighbour that must not notice anything.
//!
//! It fills its RAM with a canary and sleeps between timer ticks. If it owns the PL031 it keeps
//! that real interrupt firing too, and as a monitor it echoes its mailbox. Every few ticks it
//! prints `witness` and its counts as `NAME=NUMBER`.

#![allow(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use bartizan_abi::call::{MAILBOX_MESSAGE_MAX, MAILBOX_RECEIVE, MAILBOX_SEND, TAKE_ALARM};
use bartizan_abi::machine::DOORBELL_INTID;
use bartizan_guest::gic::{DEFAULT_PRIORITY, State};
use bartizan_guest::timer::Timer;
use bartizan_guest::{machine, println};

use crate::calls::{call, call_with};
use crate::clock::Clock;
use crate::gic::{self, gic};

const CANARY: u64 = u64::from_le_bytes(*b"canary!\n");
const TICK: Duration = Duration::from_millis(5);
const TICKS_PER_REPORT: u64 = 4;
/// Kept disabled and pending: they arrive if anyone enables them.
const HELD_BACK: Range<u32> = 56..64;

/// Every word of the RAM that the guest does not otherwise use.
pub fn spare_words() -> impl Iterator<Item = &'static AtomicU64> {
    machine().spare_ram().flat_map(|run| {
        // SAFETY: the run is page-aligned, mapped RAM that is only ever reached through atomics.
        unsafe { core::slice::from_raw_parts(run.start as *const AtomicU64, run.len() / 8) }
    })
}

#[derive(Default)]
struct Counts {
    ticks: u64,
    /// Interrupts from the PL031.
    chimes: u64,
    /// Interrupts that the witness did not ask for.
    strays: u64,
    messages: u64,
    /// Messages that held a canary, which can only have come from someone else's RAM.
    leaks: u64,
    alarms: u64,
}

pub fn watch() -> ! {
    gic::start_afresh();
    spare_words().for_each(|word| word.store(CANARY, Relaxed));
    let enabled = 0..HELD_BACK.start;
    enabled.for_each(|intid| gic::enable(intid, DEFAULT_PRIORITY));
    HELD_BACK.for_each(gic::pend);
    let settings = gic_settings();
    let clock = Clock::find();

    let mut counts = Counts::default();
    Timer::Virtual.fire_after(TICK);
    loop {
        let report_at = counts.ticks + TICKS_PER_REPORT;
        while counts.ticks < report_at {
            counts.take_interrupt(clock);
        }
        let damage = spare_words()
            .filter(|it| it.load(Relaxed) != CANARY)
            .count();
        let meddled = u8::from(gic_settings() != settings);
        let Counts {
            ticks,
            chimes,
            strays,
            messages,
            leaks,
            alarms,
        } = counts;
        println!(
            "witness ticks={ticks} chimes={chimes} messages={messages} alarms={alarms} \
             strays={strays} damage={damage} meddled={meddled} leaks={leaks}"
        );
    }
}

fn gic_settings() -> [(bool, u8, bool); 64] {
    core::array::from_fn(|intid| {
        let intid = intid as u32;
        let is_held = HELD_BACK.contains(&intid) && gic().is(State::Pending, intid);
        (
            gic().is(State::Enabled, intid),
            gic().priority(intid),
            is_held,
        )
    })
}

impl Counts {
    fn take_interrupt(&mut self, clock: Option<Clock>) {
        let Some(interrupt) = gic().acknowledge() else {
            return aarch64_cpu::asm::wfi();
        };
        match (interrupt.intid(), clock) {
            (intid, _) if intid == Timer::Virtual.intid() => {
                self.ticks += 1;
                Timer::Virtual.fire_after(TICK);
                clock.inspect(|clock| clock.ring());
            }
            (intid, Some(clock)) if intid == clock.intid && clock.is_ringing() => {
                self.chimes += 1;
                clock.silence();
            }
            (DOORBELL_INTID, _) if self.answer_doorbell() => {}
            _ => self.strays += 1,
        }
        gic().end(interrupt);
    }

    /// Returns whether this domain is a monitor, and so has a doorbell at all.
    fn answer_doorbell(&mut self) -> bool {
        use bartizan_abi::call::Error::{Denied, Invalid};
        let mut buffer = [0; MAILBOX_MESSAGE_MAX];
        while call(TAKE_ALARM, 0, 0).is_ok() {
            self.alarms += 1;
        }
        loop {
            let message = match call_with(MAILBOX_RECEIVE, &mut buffer) {
                Ok(length) => &mut buffer[..length as usize],
                Err(Invalid) => continue,
                Err(error) => return error != Denied,
            };
            self.messages += 1;
            self.leaks += u64::from(message.windows(8).any(|it| it == CANARY.to_le_bytes()));
            // With no room for it, the echo is dropped.
            let _ = call_with(MAILBOX_SEND, message);
        }
    }
}
