use bartizan_abi::call::{self, AlarmSource, ControlRegisters};
use bartizan_abi::control::state;
use bartizan_abi::image::PAGE;
use bartizan_abi::machine::RAM;
use zerocopy::IntoBytes;

use super::*;
use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig};
use crate::memory::tables::Attributes;
use crate::platform::Registers;
use crate::platform::syndrome::class;

const PATCHABLE: u64 = CODE.start + SITE.offset as u64;

fn enforce(rig: &Rig, generation: u64) -> Result<u64, Error> {
    rig.call(EYES, call::ENFORCE, &[RAM, SETTINGS_SIZE, generation])
}

fn is_writable(rig: &Rig, address: u64) -> bool {
    let (_, attributes) = rig.domain(BASE).stage2.lock().lookup(address).unwrap();
    attributes == Attributes::GUEST_RAM
}

#[test]
fn exactly_the_code_is_protected_and_only_in_the_boot_that_the_monitor_names() {
    let mut rig = Rig::new();
    let writable = |rig: &Rig| {
        [CODE.start - PAGE, CODE.start, CODE.end() - PAGE, CODE.end()]
            .map(|at| is_writable(rig, at))
    };
    assert_eq!(enforce(&rig, 3), Err(Error::Again));
    assert_eq!(writable(&rig), [true; 4]);
    assert_eq!(enforce(&rig, 1), Ok(0));
    assert_eq!(writable(&rig), [true, false, false, true]);
    assert_eq!(take_events().last(), Some(&Event::InvalidateAll));
    assert_eq!(enforce(&rig, 1), Err(Error::Invalid));

    rig.call(EYES, call::RELEASE, &[1]).unwrap();
    assert_eq!(rig.call(EYES, call::WATCH_GENERATION, &[]), Ok(2));
    assert_eq!(enforce(&rig, 2), Err(Error::Again));
    rig.turn(0);
    assert_eq!(writable(&rig), [true; 4]);
    assert_eq!(enforce(&rig, 3), Ok(0));
}

#[test]
fn enforcement_takes_its_settings_from_the_boot_image_and_needs_consent() {
    let rig = Rig::new();
    rig.write(EYES, BUFFER, &rig.read(EYES, RAM, SETTINGS_SIZE));
    assert_eq!(
        rig.call(EYES, call::ENFORCE, &[BUFFER, SETTINGS_SIZE, 1]),
        Err(Error::Invalid)
    );
    rig.write(EYES, RAM, &[0; 64]);
    assert_eq!(enforce(&rig, 1), Ok(0));

    assert_eq!(
        enforce(&Rig::denying(&["memory protect"]), 1),
        Err(Error::Denied)
    );
}

#[test]
fn a_legitimate_patch_lands_and_any_other_write_is_blocked_and_reported() {
    let mut rig = Rig::new();
    enforce(&rig, 1).unwrap();
    let after = rig.run(
        0,
        [
            refused_store(PATCHABLE, SITE.rule),
            refused_store(PATCHABLE + 4, SITE.rule),
        ],
    );
    assert_eq!(after[1].pc(), RAM + 8);
    assert_eq!(rig.read(BASE, PATCHABLE, 8), [SITE.rule, 0].as_bytes());
    assert_eq!(rig.alarms(), [(AlarmSource::CodeWrite, PATCHABLE + 4)]);
    assert!(
        rig.console()
            .contains("blocked a write to the code of base: address 0x40030014, pc 0x40000004")
    );
    assert_eq!(rig.state(BASE), state::RUNNING);
}

#[test]
fn a_patch_by_a_post_indexed_store_moves_its_base_register() {
    const STR_W0_X1_4: u32 = 0xB800_4420;
    let mut rig = Rig::new();
    enforce(&rig, 1).unwrap();
    rig.write(BASE, RAM, STR_W0_X1_4.as_bytes());
    let undescribed = syndrome(class::DATA_ABORT, 1 << 6 | 0b1111);
    let after = rig.run(
        0,
        [Step::Trap(
            undescribed,
            vec![SITE.rule.into(), PATCHABLE],
            PATCHABLE,
        )],
    );
    assert_eq!(after[0].get(1), PATCHABLE + 4);
    assert_eq!(rig.read(BASE, PATCHABLE, 4), SITE.rule.as_bytes());
}

#[test]
fn a_domain_cannot_have_the_hypervisor_write_its_protected_code() {
    let rig = Rig::new();
    enforce(&rig, 1).unwrap();
    assert_eq!(
        rig.call(BASE, call::CONTROL, &[CODE.start, 0, 64]),
        Err(Error::Invalid)
    );
    assert_eq!(rig.read(BASE, CODE.start, 64), [0; 64]);
}

#[test]
fn a_running_core_is_kicked_once_for_a_sample_and_an_old_one_is_not_given_again() {
    let mut rig = Rig::new();
    let sample =
        |rig: &Rig, vcpu, since| rig.call(EYES, call::WATCH_REGISTERS, &[vcpu, BUFFER, since]);
    rig.begin(0);
    assert_eq!(sample(&rig, 1, 0), Ok(0));
    assert_eq!(sample(&rig, 2, 0), Err(Error::Invalid));
    assert_eq!([0; 2].map(|_| sample(&rig, 0, 0)), [Err(Error::Again); 2]);
    assert_eq!(take_events(), [Event::Kick(0)]);

    hardware(|hardware| hardware.ticks = 50);
    rig.take_interrupts(0);
    rig.core(2);
    assert_eq!(sample(&rig, 0, 50), Ok(1));
    let registers: ControlRegisters = rig.domain(EYES).ram().get(GuestAddr(BUFFER)).unwrap();
    assert_eq!(registers.vbar, 0x100);
    assert_eq!(sample(&rig, 0, 51), Err(Error::Again));
}

#[test]
fn the_monitor_reads_the_end_of_the_bases_console() {
    let rig = Rig::new();
    for byte in *b"kernel panic" {
        rig.domain(BASE).uart.lock().transmit(byte);
    }
    let (_, registers) = rig.hypercall(EYES, call::WATCH_CONSOLE, &[BUFFER, 5]);
    assert_eq!((registers.get(0), registers.get(1)), (5, 12));
    assert_eq!(rig.read(EYES, BUFFER, 6), b"panic\0");
}
