//! What Linux's accesses to the Pi's Ethernet controller cost, counted as in [`bench`](crate::bench).

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::println;

use crate::bench::{sample, time_distributor_read, time_word_store};
use crate::random::Random;

const INTRL2_1: usize = 0x240;
const RDMA: usize = 0x2000;
const TDMA: usize = 0x4000;
const RINGS: usize = 0xC00;
const ENGINE_INDEX: usize = 0x08;
const DRIVER_INDEX: usize = 0x0C;
/// What `time_distributor_read` adds to its address.
const ISENABLER: usize = bartizan_guest::gic::register::gicd::ISENABLER;

/// Prints `genet NAME LEAST MEDIAN MOST` for each row, given where the controller is. A single
/// access is of the register with the highest median.
pub fn bench(genet: usize) {
    let write = |offset, value| time_word_store(genet + offset, value);
    let read = |offset| time_distributor_read(genet + offset - ISENABLER);
    let random = &mut Random::new(1);
    // No engine runs, so any of the guest's own memory will do.
    let own = bench as *const () as u32;

    let mut frame = |engine: usize| {
        let descriptor = engine + 12 * random.below(256);
        let ring = engine + RINGS + 0x40 * random.below(17);
        let address = write(descriptor + 4, own + random.below(0x1_0000) as u32);
        let high = write(descriptor + 8, 0);
        let length = match engine {
            TDMA => write(descriptor, (random.below(1600) as u32) << 16 | 0x7FC0),
            _ => 0,
        };
        let index = write(ring + DRIVER_INDEX, random.below(0x1_0000) as u32);
        [address, high, length, index]
    };
    let received = sample(|| frame(RDMA).iter().sum());
    let sent = sample(|| frame(TDMA).iter().sum());
    // The handler reads the status and the mask, clears the one and sets the other. The poll clears
    // the status again, reads the ring's index and clears the mask.
    let poll = || {
        let reads = [INTRL2_1, INTRL2_1 + 0x0C, RDMA + RINGS + ENGINE_INDEX].map(read);
        let writes = [0x08, 0x10, 0x08, 0x14].map(|register| write(INTRL2_1 + register, 1 << 16));
        (reads, writes)
    };
    let polled = sample(|| {
        let (reads, writes) = poll();
        reads.iter().chain(&writes).sum()
    });
    let dearest = |one: [u64; 3], other: [u64; 3]| if one[1] < other[1] { other } else { one };
    let [mut any_read, mut any_write] = [[0; 3]; 2];
    for access in 0..4 {
        any_read = dearest(any_read, sample(|| poll().0[access % 3]));
        any_write = dearest(any_write, sample(|| poll().1[access]));
        for engine in [RDMA, TDMA] {
            any_write = dearest(any_write, sample(|| frame(engine)[access]));
        }
    }

    println!("counter frequency {}", CNTFRQ_EL0.get());
    for (name, [least, median, most]) in [
        ("write", any_write),
        ("read", any_read),
        ("receive", received),
        ("send", sent),
        ("poll", polled),
    ] {
        println!("genet {name} {least} {median} {most}");
    }
}
