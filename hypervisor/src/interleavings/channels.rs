//! Channels and doorbells: no byte is lost, changed or read too soon, and nobody sleeps through a ring.
//!
//! The sandbox works its end with the guests' own library, and looks at it again only when its doorbell
//! rings. The hypervisor works the base's, behind a port.

#[path = "../../../guests/client/src/channel.rs"]
#[allow(dead_code, reason = "the searches use only part of the library")]
mod library;

use core::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::cell::Cell;
use std::rc::Rc;

use bartizan_abi::channel::{READ, WRITTEN};
use bartizan_abi::machine::GIC_DISTRIBUTOR;
use bartizan_virtio::mmio::register::QUEUE_NOTIFY;

use self::library::Channel;
use super::*;
use crate::fake::platform::store;
use crate::fake::{Driver, id};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;
use crate::platform::gic::EL2_TIMER;
use crate::vdev::ports::Port;
use crate::vgic::Gic;

/// The library's call. It is the last thing that a read or a write does, so the guest traps after that.
mod call {
    pub use bartizan_abi::call::*;

    thread_local!(pub static HAS_RUNG: super::Cell<bool> = const { super::Cell::new(false) });

    pub fn ring(_: u32) -> Result<(), Error> {
        HAS_RUNG.set(true);
        Ok(())
    }
}

/// Where each stream starts, so that the ring and the counters wrap after one byte.
const START: u32 = u32::MAX;

/// What the two ends do. Each writes and reads one byte at a time.
#[derive(Clone, Copy, Debug, Default)]
struct Traffic {
    /// How many bytes the sandbox sends, and how many the base does.
    bytes: [usize; 2],
    /// Both rings start full, so that each byte has to wait for room.
    is_full: bool,
    /// Each round of signals takes so long that the next is held back.
    is_throttled: bool,
    /// The base first moves the sandbox to another core.
    moves: bool,
}

fn byte(position: usize) -> u8 {
    (position % 251) as u8 + 1
}

/// How far one end has got.
#[derive(Default)]
struct Progress {
    sent: usize,
    received: Vec<u8>,
}

/// Acknowledges and ends the doorbell, if that is listed.
fn take_doorbell() -> bool {
    let slot = (0..4).find(|&slot| Fake.read_list(slot).intid.0 == CHANNEL_INTID as u8);
    slot.inspect(|&slot| Fake.write_list(slot, 0)).is_some()
}

fn sandbox(hv: Hv, traffic: Traffic, backlog: usize, own: Rc<RefCell<Progress>>) -> Guest {
    let address = host_addresses(hv.image.system.channels[0].memory).start;
    // SAFETY: the sandbox's half comes first in the fake's RAM, which outlives the search.
    let mut channel = unsafe { Channel::open(address, 0) }.unwrap();
    let enable = GIC_DISTRIBUTOR + 0x100 + u64::from(CHANNEL_INTID / 32 * 4);
    let targets = GIC_DISTRIBUTOR + 0x800 + u64::from(CHANNEL_INTID / 4 * 4);
    let preparations = [
        trap(store(GIC_DISTRIBUTOR, 1)),
        trap(store(targets, 0x0101_0101)),
        trap(store(enable, 1 << (CHANNEL_INTID % 32))),
        act(move |_| {
            (0..2).for_each(|end| thread::treat_as_data(host_addresses(ring_of(hv, end))))
        }),
        line_up(),
    ];
    let mut is_awake = true;
    let work = move |_: &FakeContext| {
        let own = &mut *own.borrow_mut();
        is_awake |= take_doorbell();
        if is_awake && own.sent < traffic.bytes[0] {
            own.sent += channel.write(&[byte(backlog + own.sent)]);
        }
        let mut has_rung = call::HAS_RUNG.take();
        if is_awake && !has_rung && own.received.len() < traffic.bytes[1] {
            let mut buffer = [0];
            let length = channel.read(&mut buffer);
            own.received.extend(&buffer[..length]);
            has_rung = call::HAS_RUNG.take();
        }
        is_awake = has_rung;
        has_rung.then(|| hvc(call::CHANNEL_RING, &[0]))
    };
    after(preparations, Box::new(work))
}

fn notify(queue: usize) -> Step {
    store(MAILBOX + QUEUE_NOTIFY as u64, queue as u32)
}

/// It has one buffer at a time in each queue.
fn base(port: Driver, traffic: Traffic, backlog: usize, own: Rc<RefCell<Progress>>) -> Guest {
    let [input, output] = [port.input(), port.input() + 1];
    let mut is_writing = false;
    let mut is_reading = false;
    Box::new(move |_| {
        let own = &mut *own.borrow_mut();
        if is_writing && port.is_used(output) {
            is_writing = false;
            own.sent += 1;
        }
        if is_reading && port.is_used(input) {
            is_reading = false;
            own.received.extend(port.read());
        }
        if !is_writing && own.sent < traffic.bytes[1] {
            is_writing = true;
            port.write(&[byte(backlog + own.sent)]);
            return Some(notify(output));
        }
        if !is_reading && own.received.len() < traffic.bytes[0] {
            is_reading = true;
            port.make_room_for(1);
            return Some(notify(input));
        }
        None
    })
}

fn stream(traffic: Traffic, bug: Option<(Bug, &'static str)>) {
    let cores = 2 + usize::from(traffic.moves);
    let mut rig = boot(cores as u8, None, &[], |system| {
        let mut channel = system.channels[0];
        channel.ends.reverse();
        system.channels = zerocopy::FromZeros::new_zeroed();
        system.channels.push(channel).unwrap();
    });
    lend(&mut rig, 1);
    let hv = rig.hv;
    let port = Driver::open(rig.domain(BASE), Port::Channel(0));
    let capacity = ring_of(hv, 0).size as usize;
    let backlog = if traffic.is_full { capacity } else { 0 };
    let place = |end, position: usize| {
        PhysAddr(ring_of(hv, end).start + ((START as usize + position) % capacity) as u64)
    };
    let memory = &hv.channels[0];
    for end in 0..2 {
        let half = hv.image.system.channels[0].half(end).start;
        let written = START.wrapping_add(backlog as u32);
        memory.write(PhysAddr(half + WRITTEN as u64), written.as_bytes());
        memory.write(PhysAddr(half + READ as u64), START.as_bytes());
        (0..backlog).for_each(|position| memory.write(place(end, position), &[byte(position)]));
    }

    let race = Race {
        cores,
        timeouts: if traffic.is_throttled { 100 } else { 0 },
        tick: if traffic.is_throttled { 500 } else { 0 },
        bug,
    };
    let runs = race.search(&rig, || {
        let ends = [shared(), shared()];
        let moves = [
            (operation::RECLAIM, SANDBOX, 1),
            (operation::LEND, SANDBOX, 2),
        ];
        let moves = moves.into_iter().filter(|_| traffic.moves);
        let first = std::iter::once(line_up()).chain(moves.map(|it| order(hv, it)));
        let base = after(first, base(port, traffic, backlog, ends[1].clone()));
        let sandbox = sandbox(hv, traffic, backlog, ends[0].clone());
        let check = move || {
            for (end, count) in traffic.bytes.into_iter().enumerate() {
                assert_eq!(ends[end].borrow().sent, count, "a writer waits for ever");
                let received = &ends[1 - end].borrow().received;
                assert_eq!(received.len(), count, "a reader waits for ever");
                assert_eq!(*received, Vec::from_iter((0..count).map(byte)));
                for position in backlog..backlog + count {
                    let mut found = [0];
                    memory.read(place(end, position), &mut found);
                    assert_eq!(found, [byte(position)]);
                }
            }
        };
        (vec![((BASE, 0), base), ((SANDBOX, 0), sandbox)], check)
    });
    println!("{traffic:?}: {runs} runs");
}

/// With rings that start empty, and with full ones.
fn streams(traffic: Traffic) {
    for is_full in [false, true] {
        stream(Traffic { is_full, ..traffic }, None);
    }
}

fn of(bytes: [usize; 2]) -> Traffic {
    Traffic {
        bytes,
        ..Traffic::default()
    }
}

fn throttled(bytes: [usize; 2]) -> Traffic {
    Traffic {
        is_throttled: true,
        ..of(bytes)
    }
}

fn moving(bytes: [usize; 2]) -> Traffic {
    Traffic {
        moves: true,
        ..of(bytes)
    }
}

#[test]
fn a_stream_arrives_whole() {
    [of([1, 0]), of([0, 1])].into_iter().for_each(streams);
}

#[test]
#[ignore = "a soak"]
fn a_stream_arrives_whole_at_depth() {
    [of([2, 0]), of([0, 2]), of([1, 1])]
        .into_iter()
        .for_each(streams);
}

#[test]
fn a_ring_that_is_held_back_is_not_lost() {
    stream(throttled([0, 1]), None);
}

#[test]
#[ignore = "a soak"]
fn a_ring_that_is_held_back_is_not_lost_at_depth() {
    [throttled([1, 0]), throttled([0, 1])]
        .into_iter()
        .for_each(streams);
}

#[test]
#[ignore = "a soak"]
fn a_ring_follows_its_domain_to_another_core_at_depth() {
    stream(moving([0, 1]), None);
}

#[test]
#[should_panic = "a data race"]
fn the_search_notices_a_missing_fence_in_the_hypervisor() {
    stream(of([0, 1]), Some((Bug::Unordered, "ipc/ring.rs")));
}

#[test]
#[should_panic = "a data race"]
fn the_search_notices_a_missing_fence_in_the_library() {
    stream(of([0, 1]), Some((Bug::Unordered, "client/src/channel.rs")));
}

#[test]
#[should_panic = "a signal is never taken"]
fn the_search_notices_a_signal_that_is_not_raised_at_once() {
    stream(of([2, 0]), Some((Bug::Torn, "domain/signals.rs")));
}

/// The base has news for a scheduled monitor so many times, while that reads the news and goes to sleep.
fn wake_a_monitor(cores: usize, rings: u8, timeouts: usize, bug: Option<(Bug, &'static str)>) {
    let mut rig = boot(cores as u8, Some(EYES), &[], |_| {});
    rig.core(cores).start();
    rig.core(cores).interrupt(EL2_TIMER.0.into());
    let port = Driver::open(rig.domain(BASE), Port::Monitor(id(TWIN)));
    let news = &*Box::leak(Box::new(AtomicU8::new(0)));
    let race = Race {
        cores,
        timeouts,
        bug,
        ..Race::default()
    };
    let runs = race.search(&rig, || {
        news.store(0, SeqCst);
        let tell = |count| {
            [
                act(move |_| news.store(count, SeqCst)),
                trap(notify(port.input())),
            ]
        };
        let base = script(std::iter::once(line_up()).chain((1..=rings).flat_map(tell)));
        let seen = shared();
        let own = seen.clone();
        let monitor = Box::new(move |_: &FakeContext| {
            let latest = news.load(SeqCst);
            own.replace(latest);
            Some(hvc(call::SLEEP, &[NEVER]))
        });
        let check = move || {
            // After a slice that has taken time, the next may be put off.
            let is_due = timeouts > 0 && (0..cores).any(has_timer);
            assert!(seen.take() == rings || is_due, "it sleeps through a ring");
        };
        (
            vec![((BASE, 0), base), ((TWIN, 0), monitor as Guest)],
            check,
        )
    });
    println!("{runs} runs");
}

#[test]
fn a_scheduled_monitor_never_sleeps_through_its_doorbell() {
    wake_a_monitor(2, 2, 0, None);
}

#[test]
#[ignore = "a soak"]
fn a_scheduled_monitor_never_sleeps_through_its_doorbell_at_depth() {
    wake_a_monitor(2, 1, 1, None);
}
