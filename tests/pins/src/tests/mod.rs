//! The filter, with an RTOS that holds every line and a Linux that is polled.

mod hostile;
mod interrupts;
mod levels;

use bartizan_abi::image::Wiring;
use bartizan_filters::shared::{self, Access, BASE, PINS, Shared};
use bartizan_filters::{Refusal, Registers};

use crate::gpio::*;
use crate::{Chip, PORTS};

const ALT0: u8 = 0b100;
const ALT4: u8 = 0b011;

fn device_at(offset: usize) -> u32 {
    shared::find(BASE + offset as u64).unwrap().0
}

/// An owner of some inputs, of one output that is safe low and the next one safe high, of two pins of
/// a device, and of every other port from the `first`.
fn owner(inputs: &[usize], low: usize, muxed: (usize, u8), first: usize) -> Wiring {
    let mut wiring = Wiring {
        high: 2 << low,
        devices: 1 << PINS,
        ..Wiring::default()
    };
    let inputs = inputs.iter().map(|&pin| (pin, Wiring::INPUT));
    let outputs = [low, low + 1].map(|pin| (pin, Wiring::OUTPUT));
    for (pin, function) in inputs.chain(outputs).chain([muxed, (muxed.0 + 1, muxed.1)]) {
        wiring.pins |= 1 << pin;
        wiring.functions[pin] = function;
        wiring.pulls[pin] = pin as u8 % 3;
    }
    for (start, _) in PORTS.iter().skip(first).step_by(2) {
        wiring.devices |= 1 << device_at(*start);
    }
    wiring
}

fn rtos() -> Wiring {
    owner(&[9, 16, 22], 17, (4, ALT4), 0)
}

fn linux() -> Wiring {
    let wiring = owner(&[6, 10, 19, 23, 24, 25], 20, (2, ALT0), 1);
    Wiring {
        polled: wiring.devices,
        ..wiring
    }
}

/// Makes a word's access through the filter.
fn access(
    filter: &Shared,
    chip: &mut impl Registers,
    owner: &Wiring,
    offset: usize,
    stored: Option<u32>,
) -> Result<Option<u32>, Refusal> {
    let (device, offset) = shared::find(BASE + offset as u64).unwrap();
    let access = Access {
        device,
        offset,
        size: 4,
        stored,
    };
    filter.access(chip, owner, access)
}

struct Rig {
    filter: Shared,
    chip: Chip,
}

impl Rig {
    /// Both domains are about to boot, and the console and Ethernet have their pins.
    fn new() -> Self {
        let mut rig = Self {
            filter: Shared::new(),
            chip: Chip::NEW,
        };
        rig.chip.gpio.functions = [0, 0b100_100 << 12, 0b010_010 << 24, !0 >> 2, !0 >> 2, 0];
        rig.chip.gpio.pulls = [0x5555_5555; 4];
        for owner in [rtos(), linux()] {
            rig.filter.reset(&mut rig.chip, &owner);
        }
        rig
    }

    #[track_caller]
    fn read(&mut self, owner: &Wiring, offset: usize) -> u32 {
        let outcome = access(&self.filter, &mut self.chip, owner, offset, None);
        outcome.unwrap().unwrap()
    }

    #[track_caller]
    fn write(&mut self, owner: &Wiring, offset: usize, value: u32) {
        let outcome = access(&self.filter, &mut self.chip, owner, offset, Some(value));
        assert_eq!(outcome, Ok(Some(0)), "{offset:#x}");
    }

    /// Does what the holder's core does while the pins' line is high. Returns how often the hypervisor
    /// was interrupted for nothing, and whether the holder then was.
    fn take_interrupts(&mut self) -> (u32, bool) {
        let mut wasted = 0;
        while self.chip.gpio.interrupts() {
            if self.filter.screen(&mut self.chip) {
                return (wasted, true);
            }
            wasted += 1;
            assert!(wasted < 100, "the line stays high");
        }
        (wasted, false)
    }

    fn sample(&mut self) {
        self.filter.sample(&mut self.chip, true);
    }

    /// The INTIDs of Linux's lines that are high.
    fn polled_lines(&mut self) -> Vec<u32> {
        let mut high = Vec::new();
        let note = |intid, is_high: bool| high.extend(is_high.then_some(intid));
        self.filter.lines(&mut self.chip, &linux(), u32::MAX, note);
        high
    }

    fn pulse(&mut self, pin: usize) {
        self.chip.gpio.apply(pin, true);
        self.chip.gpio.apply(pin, false);
    }
}

/// The chip, on which another core does something just before this one's access with that number.
struct Racing<'a, F> {
    chip: &'a mut Chip,
    countdown: usize,
    other: Option<F>,
}

impl<'a, F: FnOnce(&mut Chip)> Racing<'a, F> {
    /// Runs `work`, and `other` within it or else after it.
    fn run(chip: &'a mut Chip, countdown: usize, other: F, work: impl FnOnce(&mut Self)) {
        let mut racing = Self {
            chip,
            countdown,
            other: Some(other),
        };
        work(&mut racing);
        racing.countdown = 0;
        racing.turn();
    }

    fn turn(&mut self) -> &mut Chip {
        if let Some(other) = self.other.take_if(|_| self.countdown == 0) {
            other(self.chip);
        }
        self.countdown = self.countdown.saturating_sub(1);
        self.chip
    }
}

impl<F: FnOnce(&mut Chip)> Registers for Racing<'_, F> {
    fn read(&mut self, offset: usize) -> u32 {
        self.turn().read(offset)
    }

    fn write(&mut self, offset: usize, value: u32) {
        self.turn().write(offset, value);
    }

    fn wait(&mut self, _: u32) {
        self.turn();
    }
}
