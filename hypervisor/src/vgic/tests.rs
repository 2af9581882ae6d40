use proptest::prelude::*;

use super::Change::{self, *};
use super::{Entry, Intid, Register, v3};
use crate::testing::gic::{DEVICE, FakeDomain, Physical};
use crate::testing::vcpu;

/// Ten SPIs, the hardware one among them, each more urgent than the one before.
const SPIS: core::ops::Range<u8> = 34..44;
/// The device's byte of GICD_ITARGETSR.
const TARGET: usize = 0x800 + DEVICE as usize;

fn priority(intid: u8) -> u8 {
    (SPIS.end - intid) * 16
}

fn change(domain: &mut FakeDomain, on: usize, change: Change, intid: u8) {
    domain.access(on, change as usize + 4, 4, Some(Intid(intid).bit()));
}

fn domain() -> FakeDomain {
    let mut domain = FakeDomain::new();
    for intid in SPIS {
        domain.access(
            0,
            0x400 + usize::from(intid),
            1,
            Some(priority(intid).into()),
        );
        change(&mut domain, 0, Enable, intid);
    }
    domain
}

#[test]
fn nesting_deeper_than_the_list_registers_loses_nothing() {
    let domain = &mut domain();
    for intid in SPIS.skip(1) {
        change(domain, 0, Pend, intid);
        assert_eq!(domain.acknowledge(0).unwrap().intid, Intid(intid));
    }
    change(domain, 0, Pend, SPIS.start);
    change(domain, 0, Pend, DEVICE);
    while domain.end(0).is_some() {}
    for intid in [DEVICE, SPIS.start] {
        assert_eq!(domain.acknowledge(0).unwrap().intid, Intid(intid));
        domain.end(0);
    }
    assert_eq!(domain.gic.shared.borrow()[1].active, 0);
}

#[test]
fn no_core_can_take_a_hardware_interrupt_while_it_is_being_cleared() {
    let domain = &mut domain();
    change(domain, 0, Pend, DEVICE);
    domain.gic.was_signalled.set(false);
    change(domain, 1, Unpend, DEVICE);
    assert!(!domain.gic.was_signalled.get());
    assert_eq!(domain.gic.shared.borrow()[1].active, 0);
    assert!(domain.acknowledge(0).is_none());
}

#[test]
fn a_hardware_interrupt_that_is_activated_on_its_way_comes_after_its_end() {
    for on in 0..2 {
        let domain = &mut domain();
        let intid = Intid(DEVICE);
        domain.overtake(&[
            (TARGET, 1, 1 << on),
            (Activate as usize + 4, 4, intid.bit()),
        ]);
        assert!(domain.acknowledge(on).is_none());
        domain.nested[on].push(Entry {
            intid,
            ..Entry::default()
        });
        domain.end(on);
        let next = domain.acknowledge(on);
        assert_eq!(next.map(|entry| entry.intid), Some(intid));
        assert_eq!(domain.gic.shared.borrow()[1].active, intid.bit());
    }
}

#[test]
fn a_hardware_interrupt_that_is_disabled_on_its_way_comes_once_enabled() {
    let domain = &mut domain();
    let intid = Intid(DEVICE);
    domain.overtake(&[(Disable as usize + 4, 4, intid.bit())]);
    assert!(domain.acknowledge(0).is_none());
    change(domain, 1, Enable, DEVICE);
    assert_eq!(domain.acknowledge(0).map(|entry| entry.intid), Some(intid));
}

#[test]
fn a_hardware_interrupt_that_is_rerouted_on_its_way_comes_once() {
    let domain = &mut domain();
    domain.overtake(&[(TARGET, 1, 0b10)]);
    assert!(domain.acknowledge(0).is_none());
    for expected in [Some(Intid(DEVICE)), None] {
        assert_eq!(domain.acknowledge(1).map(|entry| entry.intid), expected);
        domain.end(1);
    }
}

#[test]
fn a_hardware_interrupt_that_is_rerouted_while_active_goes_on_at_its_new_core() {
    let domain = &mut domain();
    let intid = Some(Intid(DEVICE));
    domain.raise();
    domain.acknowledge(0);
    domain.access(0, TARGET, 1, Some(0b10));
    domain.trap(1);
    assert_eq!(domain.end(0), intid);
    for round in 0..2 {
        let was_quick = domain.raise();
        domain.trap(1);
        assert_eq!(domain.acknowledge(1).map(|entry| entry.intid), intid);
        assert_eq!(was_quick, round != 0);
        domain.end(1);
        domain.trap(1);
    }
}

#[test]
fn an_sgi_arrives_once_from_each_sender() {
    let domain = &mut domain();
    domain.access(0, Enable as usize, 4, Some(1 << 5));
    for sender in [0, 1, 0, 1] {
        domain.send(sender, 0x1_0005);
    }
    for sender in [Some(vcpu(0)), Some(vcpu(1)), None] {
        assert_eq!(domain.acknowledge(0).map(|entry| entry.sender), sender);
        domain.end(0);
    }
}

#[test]
fn a_redistributor_belongs_to_its_own_core() {
    let enable = Register::Bits(vcpu(1), 0, Enable);
    assert_eq!(v3::redistributor(2, 0x3_0100, 4), enable);
    assert_eq!(v3::redistributor(2, 0x3_0104, 4), Register::RESERVED);
    assert_eq!(v3::distributor(0x100, 4), Register::RESERVED);
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Change(Change, u8),
    Retarget(u8, usize),
    Raise,
    Trap,
    Acknowledge,
    End,
}

fn step() -> impl Strategy<Value = Step> {
    let change = prop::sample::select(vec![
        Pend, Pend, Pend, Pend, Unpend, Enable, Enable, Disable,
    ]);
    prop_oneof![
        6 => (change, SPIS).prop_map(|(change, intid)| Step::Change(change, intid)),
        1 => (SPIS, 0..2usize).prop_map(|(intid, core)| Step::Retarget(intid, core)),
        1 => (0..2usize).prop_map(|core| Step::Retarget(DEVICE, core)),
        2 => Just(Step::Raise),
        1 => Just(Step::Trap),
        4 => Just(Step::Acknowledge),
        2 => Just(Step::End),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    /// The model has no list registers: just a bit of each kind for each interrupt.
    #[test]
    fn a_guest_sees_what_a_real_distributor_would_show(
        steps in prop::collection::vec((0..2usize, step()), 0..150),
    ) {
        let domain = &mut domain();
        let mut enabled = u32::MAX;
        let mut pending = 0;
        let mut active = 0;
        let mut targets = [0; 64];
        for (on, step) in steps {
            match step {
                Step::Change(kind, intid) => {
                    change(domain, on, kind, intid);
                    let word = if matches!(kind, Pend | Unpend) { &mut pending } else { &mut enabled };
                    *word &= !Intid(intid).bit();
                    *word |= if matches!(kind, Pend | Enable) { Intid(intid).bit() } else { 0 };
                }
                Step::Retarget(intid, core) => {
                    domain.access(on, 0x800 + usize::from(intid), 1, Some(1 << core));
                    targets[usize::from(intid)] = core;
                }
                // While the last one waits in a list register, the hardware would hold a second.
                Step::Raise if pending & Intid(DEVICE).bit() != 0 => {}
                Step::Raise => {
                    domain.raise();
                    pending |= Intid(DEVICE).bit();
                }
                Step::Trap => domain.trap(on),
                Step::Acknowledge => {
                    let running = domain.nested[on].last().map_or(u8::MAX, |entry| entry.priority);
                    let expected = Intid::each(1, pending & enabled & !active)
                        .filter(|intid| targets[intid.index()] == on && priority(intid.0) < running)
                        .last();
                    prop_assert_eq!(domain.acknowledge(on).map(|entry| entry.intid), expected);
                    let bit = expected.map_or(0, Intid::bit);
                    pending &= !bit;
                    active |= bit;
                }
                Step::End => active &= !domain.end(on).map_or(0, Intid::bit),
            }
        }
        prop_assert_eq!(domain.access(0, Pend as usize + 4, 4, None), pending);
        prop_assert_eq!(domain.access(1, Activate as usize + 4, 4, None), active);
    }

    #[test]
    fn no_access_touches_or_shows_a_neighbours_interrupt(
        accesses in prop::collection::vec(
            (0..2usize, 0..0x20usize, 0..0x30usize, 0..4usize, any::<Option<u32>>()),
            0..300,
        ),
    ) {
        let domain = &mut domain();
        let own = Intid(DEVICE).bit();
        let mixed = Physical { enabled: 0x0F0F_0E0F, pending: 0x3333_3233, active: 0x5555_5455 };
        domain.gic.shared.borrow_mut()[1..].fill(mixed);
        prop_assert_eq!(domain.access(0, Pend as usize + 4, 4, None), 0);
        for (on, block, offset, size, written) in accesses {
            domain.access(on, block * 0x80 + (offset >> size << size), 1 << size, written);
            domain.acknowledge(on);
            domain.end(1 - on);
        }
        for Physical { enabled, pending, active } in &domain.gic.shared.borrow()[1..] {
            let rest = Physical { enabled: enabled & !own, pending: pending & !own, active: active & !own };
            prop_assert_eq!(rest, mixed);
        }
    }
}
