//! The pins' functions, levels and pulls.
//!
//! Each owner sees a controller in which every other pin is a low input with no pull. A store that
//! leaves those so is carried out for the owner's pins alone, and any other is refused.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use bartizan_abi::image::{MAX_PINS, Wiring};

use super::events::{DETECTORS, Events, GPEDS, GPLEV, GPREN, PAIR};
use super::{PINS, each};
use crate::{Refusal, Registers};

const GPFSEL: usize = 0x00;
const GPSET: usize = 0x1C;
const GPCLR: usize = 0x28;
const GPIO_PUP_PDN_CNTRL: usize = 0xE4;

const FOREIGN: Refusal = Refusal("the pin is not the domain's");

/// Registers that have a field of several bits for each pin.
#[derive(Clone, Copy, PartialEq)]
struct Fields {
    first: usize,
    width: usize,
}

const FUNCTIONS: Fields = Fields {
    first: GPFSEL,
    width: 3,
};
const PULLS: Fields = Fields {
    first: GPIO_PUP_PDN_CNTRL,
    width: 2,
};

impl Fields {
    /// Each pin of `owner` in the register at `offset`, and the position of its field.
    #[inline(always)]
    fn owned(self, owner: &Wiring, offset: usize) -> impl Iterator<Item = (usize, usize)> {
        let count = 32 / self.width;
        let first = (offset - self.first) / 4 * count;
        let owned = owner.pins.unbounded_shr(first as u32) % (1 << count);
        each(owned).map(move |index| ((first + index) % MAX_PINS, index * self.width))
    }

    /// The bits of those fields.
    #[inline(always)]
    fn mask(self, owner: &Wiring, offset: usize) -> u32 {
        let field = (1 << self.width) - 1;
        (self.owned(owner, offset)).fold(0, |mask, (_, shift)| mask | field << shift)
    }

    /// Gives each pin of `owner` its entry of `values`.
    fn set(self, chip: &mut impl Registers, owner: &Wiring, values: &[u8; MAX_PINS]) {
        for word in 0..MAX_PINS.div_ceil(32 / self.width) {
            let offset = self.first + 4 * word;
            let fields = self.owned(owner, offset);
            let value = fields.fold(0, |all, (pin, shift)| all | u32::from(values[pin]) << shift);
            merge(chip, offset, self.mask(owner, offset), value);
        }
    }
}

enum Register {
    Fields(Fields),
    /// `GPSET` or `GPCLR`.
    Drive,
    Level,
    Events,
    Detector(usize),
    /// It is for pins that no domain can have.
    Beyond,
}

impl Register {
    #[inline(always)]
    fn at(offset: usize) -> Result<Self, Refusal> {
        const LAST: usize = GPREN + DETECTORS * PAIR - 8;
        Ok(match offset {
            GPFSEL..0x18 => Self::Fields(FUNCTIONS),
            GPIO_PUP_PDN_CNTRL..0xF4 => Self::Fields(PULLS),
            GPSET | GPCLR => Self::Drive,
            GPLEV => Self::Level,
            GPEDS => Self::Events,
            GPREN..=LAST if (offset - GPREN).is_multiple_of(PAIR) => {
                Self::Detector((offset - GPREN) / PAIR)
            }
            GPSET..=LAST if (offset - GPSET) % PAIR == 4 => Self::Beyond,
            _ => return Err(Refusal("no driver uses that register")),
        })
    }
}

pub struct Pins {
    pub events: Events,
    /// A core is between its read and its write of a register that has several owners' fields.
    is_merging: AtomicBool,
    /// How many resets want that turn. Stores yield to them, or a neighbour could hold one off for ever.
    resets: AtomicU32,
    /// The run is over, and no owner may change a pin again.
    is_frozen: AtomicBool,
}

impl Pins {
    pub const fn new() -> Self {
        Self {
            events: Events::new(),
            is_merging: AtomicBool::new(false),
            resets: AtomicU32::new(0),
            is_frozen: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub fn read(
        &self,
        chip: &mut impl Registers,
        owner: &Wiring,
        offset: usize,
    ) -> Result<u32, Refusal> {
        Ok(match Register::at(offset)? {
            Register::Fields(fields) => chip.read(offset) & fields.mask(owner, offset),
            Register::Level => chip.read(GPLEV) & owner.pins,
            Register::Events => self.events.pending(chip, owner),
            Register::Detector(detector) => self.events.enabled(owner, detector),
            // Zephyr reads `GPSET` and `GPCLR`, and stores what it finds there.
            Register::Drive | Register::Beyond => 0,
        })
    }

    /// False if the store has to be made again.
    #[inline(always)]
    pub fn write(
        &self,
        chip: &mut impl Registers,
        owner: &Wiring,
        offset: usize,
        value: u32,
    ) -> Result<bool, Refusal> {
        match Register::at(offset)? {
            _ if self.is_frozen.load(Relaxed) => return Ok(false),
            Register::Fields(fields) => {
                let mask = fields.mask(owner, offset);
                if value & !mask != 0 {
                    return Err(FOREIGN);
                }
                // Another function would join the pin to someone else's device, or to JTAG.
                let is_allowed = |(pin, shift): (usize, usize)| {
                    let function = (value >> shift & 0b111) as u8;
                    function <= Wiring::OUTPUT || function == owner.functions[pin]
                };
                if fields == FUNCTIONS && !fields.owned(owner, offset).all(is_allowed) {
                    return Err(Refusal("the function is not one of the domain's devices"));
                }
                return Ok(self.resets.load(Relaxed) == 0
                    && self.try_merging(chip, |chip| merge(chip, offset, mask, value)));
            }
            // Drivers start by acknowledging every event. Those that they cannot see are left.
            Register::Events => self.events.acknowledge(chip, owner, value),
            Register::Beyond if offset == GPEDS + 4 || value == 0 => {}
            Register::Beyond => return Err(FOREIGN),
            Register::Level => {}
            _ if value & !owner.pins != 0 => return Err(FOREIGN),
            Register::Drive => chip.write(offset, value),
            Register::Detector(detector) => self.events.enable(chip, owner, detector, value),
        }
        Ok(true)
    }

    pub fn reset(&self, chip: &mut impl Registers, owner: &Wiring) {
        self.resets.fetch_add(1, Relaxed);
        // The outputs' levels need no turn, and so come first.
        drive(chip, owner);
        while owner.pins != 0 && !self.try_merging(chip, |chip| configure(chip, owner)) {
            core::hint::spin_loop();
        }
        self.resets.fetch_sub(1, Relaxed);
        if owner.devices & 1 << PINS != 0 {
            self.events.reset(chip, owner);
        }
    }

    pub fn freeze(&self, chip: &mut impl Registers, owner: &Wiring) {
        self.is_frozen.store(true, Relaxed);
        // A store that has passed the flag gets time to land.
        chip.wait(10_000);
        drive(chip, owner);
        configure(chip, owner);
    }

    /// Does `work` unless another core is at such work.
    #[inline(always)]
    fn try_merging<R: Registers>(&self, chip: &mut R, work: impl FnOnce(&mut R)) -> bool {
        if self.is_merging.swap(true, Acquire) {
            return false;
        }
        work(chip);
        // The next core has to read what this one wrote.
        chip.wait(0);
        self.is_merging.store(false, Release);
        true
    }
}

/// The pins whose safe levels are driven.
fn outputs(owner: &Wiring) -> u32 {
    let is_output = |&pin: &usize| owner.functions[pin] == Wiring::OUTPUT;
    (each(owner.pins).filter(is_output)).fold(0, |all, pin| all | 1 << pin)
}

/// Sets the level that each pin has whenever it is an output. So one that becomes an output later does
/// not glitch.
fn drive(chip: &mut impl Registers, owner: &Wiring) {
    let outputs = outputs(owner);
    if outputs != 0 {
        chip.write(GPSET, outputs & owner.high);
        chip.write(GPCLR, outputs & !owner.high);
    }
}

/// The pulls come first, so that a pin which stops being driven does not float.
fn configure(chip: &mut impl Registers, owner: &Wiring) {
    PULLS.set(chip, owner, &owner.pulls);
    FUNCTIONS.set(chip, owner, &owner.functions);
    // As after power-on, the others would drive low if they became outputs.
    let others = owner.pins & !outputs(owner);
    if others != 0 {
        chip.write(GPCLR, others);
    }
}

#[inline(always)]
fn merge(chip: &mut impl Registers, offset: usize, mask: u32, value: u32) {
    if mask != 0 {
        let others = chip.read(offset) & !mask;
        chip.write(offset, others | value & mask);
    }
}
