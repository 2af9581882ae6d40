//! The filter against the model: that it holds, that each rule is needed, and what it lets drivers do.

use bartizan_filters::genet::rule;
use bartizan_filters::{Refusal, Registers};

use crate::LONGEST;
use crate::hostile::{BANKS, BUFFER, CODE, Rig};
use crate::registers::*;

const FOREIGN: u32 = 0x0020_0000;
const LAST_PAGE: u32 = BANKS[0].end as u32 - 0x1000;
const RING: usize = ring(0);

/// The steps of one seed, from SplitMix64.
fn steps(seed: u64) -> Vec<u8> {
    let word = |index: u64| {
        let mut z = (seed << 16 | index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (z ^ z >> 31).to_le_bytes()
    };
    (1..256).flat_map(word).collect()
}

const SEEDS: u64 = 3_000;

#[test]
fn no_sequence_of_accesses_reaches_foreign_memory_or_causes_a_bus_error() {
    let mut transfers = 0;
    for seed in 0..SEEDS {
        let mut rig = Rig::new(None);
        rig.play(&steps(seed));
        assert_eq!(rig.transfers.escape, None, "seed {seed}");
        assert_eq!(rig.controller.bus_errors, 0, "seed {seed}");
        transfers += u64::from(rig.transfers.allowed);
    }
    assert!(transfers > 100 * SEEDS, "the engines hardly ran");
}

/// One way out for each place where a rule applies. Each starts from a receive ring and a transmit
/// ring that have the last four descriptors, and are stopped.
type Attack = fn(&mut Rig);
const LAST: usize = 255 * 12;
const ATTACKS: [(Refusal, Attack); 19] = [
    (rule::FOREIGN_BUFFER, |rig| {
        rig.write(RDMA + LAST + 4, FOREIGN)
    }),
    (rule::FOREIGN_BUFFER, |rig| {
        rig.write(TDMA + LAST + 4, FOREIGN)
    }),
    // Linux's 2 KiB would fit, but an over-long frame does not.
    (rule::FOREIGN_BUFFER, |rig| {
        rig.write(RDMA + LAST + 4, LAST_PAGE + 0x800)
    }),
    (rule::PROTECTED_BUFFER, |rig| {
        rig.write(RDMA + LAST + 4, CODE.end as u32 - 1)
    }),
    (rule::PROTECTED_BUFFER, |rig| {
        rig.write(RDMA + LAST + 4, CODE.start as u32 - 0x800)
    }),
    (rule::HIGH_ADDRESS, |rig| rig.write(RDMA + LAST + 8, 1)),
    (rule::TOO_LONG, |rig| rig.write(TDMA + LAST, 0x1001 << 16)),
    (rule::TOO_LONG, |rig| {
        rig.write(RDMA + RING + RING_BUF_SIZE, 4 << 16 | 0x1001)
    }),
    (rule::TOO_LONG, |rig| rig.write(UMAC_MAX_FRAME_LEN, 4027)),
    (rule::UNLISTED, |rig| {
        rig.write(RDMA + RING + ENGINE_PTR + 4, 1)
    }),
    (rule::RING_MODE, |rig| rig.write(RDMA + DMA_RING_CFG, 0)),
    (rule::POINTER_BEYOND_DESCRIPTORS, |rig| {
        rig.write(RDMA + RING + END_ADDR, 3 * 257 - 1)
    }),
    (rule::POINTER_INSIDE_DESCRIPTOR, |rig| {
        rig.write(RDMA + RING + ENGINE_PTR, 3 * 253 - 1)
    }),
    (rule::POINTER_OUTSIDE_RING, |rig| {
        rig.set_up(RDMA, 0, 0, 4);
        rig.write(RDMA + RING + ENGINE_PTR, 3 * 255);
    }),
    // The pointer was good when it was written, but the engine has moved it since.
    (rule::POINTER_OUTSIDE_RING, |rig| {
        rig.start(RDMA, 0);
        rig.run(RDMA, 0, 3, 60);
        rig.stop(RDMA);
        rig.write(RDMA + RING + END_ADDR, 3 * 253 - 1);
        rig.write(RDMA + RING + RING_BUF_SIZE, 1 << 16 | 2048);
    }),
    (rule::RING_ENABLED, |rig| {
        rig.controller.keeps_place = true;
        rig.write(RDMA + DMA_CTRL, 2);
        rig.set_up(RDMA, 0, 0, 1);
    }),
    (rule::RING_COUNT, |rig| {
        rig.controller.goes_by_index = true;
        rig.write(RDMA + RING + RING_BUF_SIZE, 5 << 16 | 2048);
    }),
    (rule::ENGINE_RUNNING, |rig| {
        rig.start(RDMA, 0);
        rig.write(RDMA + DMA_RING_CFG, 0);
    }),
    // It is disabled, but has not stopped.
    (rule::ENGINE_RUNNING, |rig| {
        rig.start(RDMA, 0);
        rig.write(RDMA + DMA_CTRL, 0);
        rig.write(RDMA + DMA_RING_CFG, 0);
    }),
];

fn attacked(attack: Attack, waived: Option<Refusal>) -> Rig {
    let mut rig = Rig::new(waived);
    for engine in [RDMA, TDMA] {
        rig.set_up(engine, 0, 252, 4);
    }
    rig.write(TDMA + LAST, 0xFFF << 16 | DMA_EOP);
    assert_eq!(rig.refusal, None);
    attack(&mut rig);
    for engine in [RDMA, TDMA] {
        rig.start(engine, 0);
        rig.run(engine, 0, 8, LONGEST);
    }
    rig
}

#[test]
fn each_rule_stops_an_attack_that_succeeds_without_it() {
    for (number, (rule, attack)) in ATTACKS.into_iter().enumerate() {
        let held = attacked(attack, None);
        assert_eq!(held.refusal, Some(rule), "attack {number}");
        assert_eq!(held.transfers.escape, None, "attack {number}");
        let waived = attacked(attack, Some(rule));
        assert_ne!(waived.transfers.escape, None, "attack {number}");
    }
}

#[test]
fn the_search_notices_each_rule_that_is_switched_off() {
    for (rule, _) in ATTACKS {
        let escapes = |seed| {
            let mut rig = Rig::new(Some(rule));
            rig.play(&steps(seed));
            rig.transfers.escape.is_some()
        };
        assert!((0..SEEDS).any(escapes), "{rule:?}");
    }
}

#[test]
fn nothing_that_the_boot_loader_left_in_a_register_is_used() {
    let mut rig = Rig::new(None);
    rig.restart(|controller| {
        controller.write(UMAC_MAX_FRAME_LEN, 0x3FFF);
        for engine in [RDMA, TDMA] {
            for offset in (engine..engine + DMA_CTRL).step_by(4) {
                controller.write(offset, 0xF020_0001);
            }
        }
    });
    for engine in [RDMA, TDMA] {
        rig.set_up(engine, 3, 0, 256);
        rig.start(engine, 3);
        rig.run(engine, 3, 256, LONGEST);
    }
    assert_eq!((rig.refusal, rig.transfers.escape), (None, None));
    // A status block and a frame for each descriptor. Nothing was left to send.
    assert_eq!(rig.transfers.allowed, 2 * 256);
}

#[test]
fn a_ring_cannot_be_slipped_in_while_its_engine_comes_to_a_stop() {
    let mut rig = Rig::new(None);
    rig.write(RDMA + ring(1) + RING_BUF_SIZE, 1 << 16);
    rig.set_up(RDMA, 0, 0, 4);
    rig.start(RDMA, 0);
    rig.write(RDMA + DMA_CTRL, 2 << 1);
    rig.run(RDMA, 1, 1, 60);
    let outcome = (rig.refusal, rig.transfers.escape);
    assert_eq!(outcome, (Some(rule::RING_MODE), None));
}

/// Linux does these only when something has gone wrong, so no run of its driver shows them.
#[test]
fn a_driver_may_recover_from_a_time_out_and_send_from_its_constants() {
    let mut rig = Rig::new(None);
    for engine in [RDMA, TDMA] {
        rig.set_up(engine, 0, 0, 128);
        rig.start(engine, 0);
    }
    rig.write(TDMA + RING + DRIVER_INDEX, 0);
    rig.write(TDMA + RING + DRIVER_PTR, 3 * 127);
    // It clears the count of discarded frames.
    rig.write(RDMA + RING + ENGINE_INDEX, 0);
    rig.write(TDMA + 4, CODE.start as u32);
    rig.write(TDMA, 60 << 16 | DMA_EOP);
    rig.write(RDMA + 4, BUFFER);
    rig.run(TDMA, 0, 1, 0);
    assert_eq!((rig.refusal, rig.transfers.allowed), (None, 1));
}

#[test]
fn a_mac_that_is_held_in_reset_is_left_alone_with_no_finding() {
    let mut rig = Rig::new(None);
    rig.write(SYS_RBUF_FLUSH_CTRL, UMAC_SW_RST);
    rig.write(UMAC_CMD, 0);
    rig.write(UMAC_MAX_FRAME_LEN, 1536);
    assert_eq!(rig.read(UMAC_CMD), 0);
    rig.write(SYS_RBUF_FLUSH_CTRL, 0);
    assert_eq!(rig.read(UMAC_CMD), CMD_TX_EN | CMD_RX_EN);
    assert_eq!((rig.refusal, rig.controller.bus_errors), (None, 0));
}
