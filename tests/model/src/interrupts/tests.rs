//! Longer runs than a search can reach, with one core at a time.

use bartizan_hypervisor::testing::vcpu;
use bartizan_hypervisor::vgic::Change::{self, *};
use bartizan_hypervisor::vgic::{Intid, Register, v2, v3};
use proptest::prelude::*;

use crate::gic::{self, Physical};
use crate::machine::{self, Machine, Trap, Unlocked};

const DEVICE: u8 = gic::DEVICE.0;
/// Ten SPIs, the hardware one among them, each more urgent than the one before.
const SPIS: core::ops::Range<u8> = 34..44;

fn priority(intid: u8) -> u8 {
    (SPIS.end - intid) * 16
}

fn change(domain: &mut Machine, on: usize, change: Change, intid: u8) {
    domain.access(on, change as usize + 4, 4, Some(Intid(intid).bit()));
}

fn domain() -> Machine {
    let mut domain = Machine::new(4);
    domain.access(0, 0xC08, 4, Some(u32::MAX));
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
    assert_eq!(domain.outside.hardware.borrow().shared[1].active, 0);
}

#[test]
fn a_physical_interrupt_needs_no_lock_however_many_less_urgent_ones_wait() {
    let domain = &mut domain();
    (SPIS.start..DEVICE).for_each(|intid| change(domain, 0, Pend, intid));
    let device = gic::DEVICE;
    for step in [
        Unlocked::Toggle(device),
        Unlocked::Take(device),
        Unlocked::Forward,
    ] {
        domain.take(0, machine::Step::Unlocked(step), &[]);
    }
    assert!(domain.is_in_guest(0));
    assert_eq!(domain.acknowledge(0).unwrap().intid, device);
}

#[test]
fn an_sgi_arrives_once_from_each_sender() {
    let domain = &mut domain();
    domain.access(0, Enable as usize, 4, Some(1 << 5));
    for sender in [0, 1, 0, 1] {
        domain.run(sender, machine::Step::Trap(Trap::Send(0x1_0005)));
    }
    for sender in [Some(vcpu(0)), Some(vcpu(1)), None] {
        assert_eq!(domain.acknowledge(0).map(|entry| entry.sender), sender);
        domain.end(0);
    }
}

#[test]
fn a_redistributor_belongs_to_its_own_core() {
    let enable = v2::distributor(vcpu(1), 2, Enable as usize, 4);
    assert_eq!(v3::redistributor(2, 0x3_0100, 4), enable);
    assert_eq!(v3::redistributor(2, 0x3_0104, 4), Register::constant(0));
    assert_eq!(v3::distributor(0x100, 4), Register::constant(0));
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Change(Change, u8),
    Retarget(u8, usize),
    Raise,
    Leave,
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
        1 => Just(Step::Leave),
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
                    let toggle = machine::Step::Unlocked(Unlocked::Toggle(gic::DEVICE));
                    (0..2).for_each(|_| domain.run(on, toggle));
                    pending |= Intid(DEVICE).bit();
                }
                Step::Leave => {
                    domain.run(on, machine::Step::Leave);
                    domain.run(on, machine::Step::Enter(on));
                }
                Step::Acknowledge => {
                    let running = domain.outside.cpus.borrow()[on].nested.last().map_or(u8::MAX, |entry| entry.priority);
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
        let mixed = Physical { enabled: 0x0F0F_0E0F, pending: 0x3333_3233, active: 0x5555_5455, ..Physical::default() };
        domain.outside.hardware.borrow_mut().shared[2..].fill(mixed);
        let device = domain.outside.hardware.borrow().shared[1];
        domain.outside.hardware.borrow_mut().shared[1] = Physical { enabled: mixed.enabled | device.enabled, ..mixed };
        prop_assert_eq!(domain.access(0, Pend as usize + 4, 4, None), 0);
        for (on, block, offset, size, written) in accesses {
            domain.access(on, block * 0x80 + (offset >> size << size), 1 << size, written);
            domain.acknowledge(on);
            domain.end(1 - on);
        }
        for Physical { enabled, pending, active, .. } in &domain.outside.hardware.borrow().shared[1..] {
            let rest = Physical { enabled: enabled & !own, pending: pending & !own, active: active & !own, ..mixed };
            prop_assert_eq!(rest, mixed);
        }
    }
}
