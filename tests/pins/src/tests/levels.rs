//! Functions, pulls and safe levels.

use super::*;
use crate::port::{I2C_C, SPI_CS, UART_CR};

/// The RTOS has turned its pins round, and started its ports.
fn running() -> Rig {
    let mut rig = Rig::new();
    rig.write(&rtos(), GPSET, 1 << 17 | 1 << 16);
    rig.write(&rtos(), GPCLR, 1 << 18);
    rig.write(&rtos(), GPFSEL, 0);
    rig.write(&rtos(), GPFSEL + 4, 0b000_001_001 << 18);
    rig.write(&rtos(), GPIO_PUP_PDN_CNTRL + 4, 0);
    for (port, offset, value) in [(0, UART_CR, 0x301), (4, I2C_C, 0x8780), (10, SPI_CS, 0x680)] {
        rig.write(&rtos(), PORTS[port].0 + offset, value);
    }
    assert_eq!(rig.chip.gpio.levels >> 16 & 0b111, 0b011);
    rig
}

#[test]
fn a_reset_restores_the_safe_levels_and_stops_the_ports() {
    let mut rig = running();
    rig.filter.reset(&mut rig.chip, &rtos());
    let gpio = &rig.chip.gpio;
    assert_eq!(gpio.levels >> 16 & 0b111, 0b100);
    assert_eq!(gpio.latch >> 16 & 0b111, 0b100);
    assert_eq!([4, 16, 17, 18].map(|pin| gpio.function(pin)), [3, 0, 1, 1]);
    assert_eq!([16, 17, 22].map(|pin| gpio.pull(pin)), [1, 2, 1]);
    let controls = [(0, UART_CR), (4, I2C_C), (10, SPI_CS)];
    let controls = controls.map(|(port, offset)| rig.chip.ports[port].words[offset / 4]);
    assert_eq!(controls, [0x300, 0x30, 0x30]);
}

#[test]
fn a_pin_does_not_drive_the_wrong_level_on_its_way_to_the_safe_one() {
    for point in 0..20 {
        let Rig { filter, mut chip } = running();
        let check = |chip: &mut Chip| {
            let gpio = &chip.gpio;
            assert!(
                gpio.function(18) == 0 || gpio.levels & 1 << 18 != 0,
                "at {point}"
            );
        };
        Racing::run(&mut chip, point, check, |chip| filter.reset(chip, &rtos()));
    }
}

#[test]
fn a_neighbours_stores_cannot_keep_a_reset_waiting() {
    let Rig { filter, mut chip } = running();
    let set = |chip: &mut Chip| access(&filter, chip, &linux(), GPFSEL + 8, Some(1 << 9));
    let yields = |chip: &mut Chip| assert_eq!(set(chip), Ok(None));
    Racing::run(&mut chip, 0, yields, |chip| filter.reset(chip, &rtos()));
    assert!(matches!(set(&mut chip), Ok(Some(_))));
}

#[test]
fn once_the_run_ends_no_owner_can_undo_a_safe_level() {
    let Rig { filter, mut chip } = running();
    filter.freeze(&mut chip, &rtos());
    let outcome = access(&filter, &mut chip, &rtos(), GPSET, Some(1 << 17));
    assert_eq!(outcome, Ok(None));
    assert_eq!(chip.gpio.levels >> 16 & 0b111, 0b100);
}

#[test]
fn two_owners_that_change_one_register_at_once_neither_wait_nor_lose_a_change() {
    for point in 0..4 {
        let Rig { filter, mut chip } = Rig::new();
        let set = |chip: &mut Chip| access(&filter, chip, &rtos(), GPFSEL + 8, Some(1 << 6));
        let mut outcome = Ok(None);
        Racing::run(
            &mut chip,
            point,
            |chip| outcome = set(chip),
            |chip| _ = access(&filter, chip, &linux(), GPFSEL + 8, Some(1 << 9)),
        );
        if outcome == Ok(None) {
            assert_eq!(set(&mut chip), Ok(Some(0)));
        }
        assert_eq!(
            [22, 23].map(|pin| chip.gpio.function(pin)),
            [1, 1],
            "at {point}"
        );
    }
}

#[test]
fn what_drivers_do_to_whole_registers_is_not_refused() {
    let mut rig = Rig::new();
    for owner in [rtos(), linux()] {
        // Linux clears every detector, and others every event, of both banks.
        for bank in [0, 4] {
            for detector in [GPREN, GPFEN, GPHEN, GPLEN, GPAREN, GPAFEN] {
                rig.write(&owner, detector + bank, 0);
            }
            rig.write(&owner, GPEDS + bank, u32::MAX);
            // Zephyr sets a pin by reading `GPSET`, and writes zeros to the other bank's.
            for register in [GPSET, GPCLR] {
                let found = rig.read(&owner, register + bank);
                rig.write(&owner, register + bank, found);
            }
        }
        let words = |first: usize, count: usize| (0..count).map(move |word| first + 4 * word);
        for register in words(GPFSEL, 6).chain(words(GPIO_PUP_PDN_CNTRL, 4)) {
            let found = rig.read(&owner, register);
            rig.write(&owner, register, found);
        }
    }
    assert_eq!(rig.chip, Rig::new().chip);
}

#[test]
fn an_attempt_on_anothers_pin_is_refused_and_not_only_ignored() {
    let Rig { filter, mut chip } = Rig::new();
    for (offset, value) in [
        (GPSET, 1 << 17),
        (GPCLR, 1 << 14),
        (GPSET + 4, 1 << 10),
        (GPFSEL + 4, 1 << 21),
        (GPFSEL + 16, 1),
        (GPIO_PUP_PDN_CNTRL, 1 << 30),
        (GPREN, 1 << 22),
    ] {
        let outcome = access(&filter, &mut chip, &linux(), offset, Some(value));
        assert_eq!(
            outcome,
            Err(Refusal("the pin is not the domain's")),
            "{offset:#x}"
        );
    }
}
