//! Each owner hears of its own pins' events.

use super::*;

/// Linux's handler: returns its events, and acknowledges them.
fn handle(rig: &mut Rig) -> u32 {
    let events = rig.read(&linux(), GPEDS);
    assert_eq!(rig.polled_lines().contains(&145), events != 0);
    rig.write(&linux(), GPEDS, events);
    events
}

/// What that finds after each of the next three samples.
fn next_events(rig: &mut Rig) -> [u32; 3] {
    [(); 3].map(|()| {
        rig.take_interrupts();
        rig.sample();
        handle(rig)
    })
}

#[test]
fn a_pulse_between_two_samples_reaches_its_polled_owner_once() {
    for detector in [GPREN, GPFEN, GPAREN, GPAFEN] {
        let mut rig = Rig::new();
        rig.write(&linux(), detector, 1 << 23);
        for _ in 0..3 {
            rig.pulse(23);
            assert_eq!(rig.take_interrupts(), (1, false));
            assert_eq!(next_events(&mut rig), [1 << 23, 0, 0]);
        }
        rig.write(&linux(), detector, 0);
        rig.pulse(23);
        assert_eq!(rig.take_interrupts(), (0, false));
        assert_eq!(next_events(&mut rig), [0; 3]);
    }
}

#[test]
fn the_holder_gets_each_kind_of_event_with_no_sample() {
    for (detector, level) in [
        (GPREN, true),
        (GPAREN, true),
        (GPHEN, true),
        (GPFEN, false),
        (GPAFEN, false),
        (GPLEN, false),
    ] {
        let mut rig = Rig::new();
        rig.chip.gpio.apply(16, !level);
        rig.write(&rtos(), detector, 1 << 16);
        assert_eq!(rig.read(&rtos(), detector), 1 << 16);
        assert_eq!(rig.take_interrupts(), (0, false));
        rig.chip.gpio.apply(16, level);
        assert_eq!(rig.take_interrupts(), (0, true));
        assert_eq!(next_events(&mut rig), [0; 3]);
        assert_eq!(rig.read(&rtos(), GPEDS), 1 << 16);
    }
}

#[test]
fn a_polled_level_stays_pending_and_never_raises_the_line() {
    let mut rig = Rig::new();
    rig.write(&linux(), GPLEN, 1 << 24);
    assert!(!rig.chip.gpio.interrupts());
    assert_eq!(next_events(&mut rig), [1 << 24; 3]);
    rig.chip.gpio.apply(24, true);
    assert_eq!(handle(&mut rig), 0);
}

#[test]
fn a_holder_that_takes_no_interrupts_does_not_silence_a_polled_pin() {
    let mut rig = Rig::new();
    rig.write(&rtos(), GPLEN, 1 << 22);
    rig.write(&linux(), GPREN, 1 << 23);
    rig.pulse(23);
    let events = [(); 3].map(|()| {
        rig.sample();
        handle(&mut rig)
    });
    assert_eq!(events, [0, 1 << 23, 0]);
}

#[test]
fn a_storm_on_one_polled_pin_does_not_hide_a_pulse_on_another() {
    let mut rig = Rig::new();
    rig.write(&linux(), GPREN, 0b11 << 23);
    for pin in [23, 23, 23, 23, 24, 23] {
        rig.pulse(pin);
        rig.take_interrupts();
    }
    assert_eq!(next_events(&mut rig), [0b11 << 23, 0, 0]);
}

#[test]
fn once_all_polled_pins_are_disarmed_a_change_that_lasts_is_still_seen() {
    let mut rig = Rig::new();
    rig.write(&linux(), GPREN, 0b111 << 23);
    for pin in [23, 24, 25] {
        rig.chip.gpio.apply(pin, true);
        assert_eq!(rig.take_interrupts(), (u32::from(pin != 25), false));
    }
    assert_eq!(next_events(&mut rig), [0b111 << 23, 0, 0]);
}

#[test]
fn an_edge_is_neither_lost_nor_doubled_when_a_sample_and_the_holders_core_race() {
    for (point, is_sample_outside) in (0..12).flat_map(|point| [(point, false), (point, true)]) {
        let mut rig = Rig::new();
        rig.write(&linux(), GPREN, 1 << 23);
        rig.pulse(23);
        let Rig { filter, chip } = &mut rig;
        if is_sample_outside {
            let screen = |chip: &mut Chip| _ = filter.screen(chip);
            Racing::run(chip, point, screen, |chip| filter.sample(chip, true));
        } else {
            let sample = |chip: &mut Chip| filter.sample(chip, true);
            Racing::run(chip, point, sample, |chip| _ = filter.screen(chip));
        }
        let first = handle(&mut rig);
        let later: u32 = next_events(&mut rig).iter().sum();
        assert_eq!(first + later, 1 << 23, "at {point}");
        rig.pulse(23);
        assert_eq!(next_events(&mut rig), [1 << 23, 0, 0], "at {point}");
    }
}

#[test]
fn a_pin_that_is_enabled_while_the_holders_core_disarms_another_is_armed() {
    for point in 0..8 {
        let mut rig = Rig::new();
        rig.write(&linux(), GPREN, 1 << 23);
        rig.pulse(23);
        let Rig { filter, chip } = &mut rig;
        let enable = |chip: &mut Chip| _ = access(filter, chip, &linux(), GPREN, Some(0b11 << 23));
        Racing::run(chip, point, enable, |chip| _ = filter.screen(chip));
        rig.pulse(24);
        assert_eq!(next_events(&mut rig), [0b11 << 23, 0, 0], "at {point}");
    }
}

#[test]
fn the_next_boot_has_none_of_the_last_ones_events() {
    let mut rig = Rig::new();
    rig.write(&linux(), GPREN, 0b11 << 23);
    rig.write(&rtos(), GPHEN, 1 << 18);
    rig.pulse(23);
    rig.take_interrupts();
    rig.sample();
    rig.pulse(24);
    rig.take_interrupts();
    for owner in [linux(), rtos()] {
        rig.filter.reset(&mut rig.chip, &owner);
    }
    assert_eq!((rig.chip.gpio.detectors, rig.chip.gpio.events), ([0; 6], 0));
    rig.write(&linux(), GPREN, 0b11 << 23);
    assert_eq!(next_events(&mut rig), [0; 3]);
}
