//! The GPIO controller.

#![expect(missing_docs, reason = "the registers have the data sheet's names")]

pub const GPFSEL: usize = 0x00;
pub const GPSET: usize = 0x1C;
pub const GPCLR: usize = 0x28;
pub const GPLEV: usize = 0x34;
pub const GPEDS: usize = 0x40;
pub const GPREN: usize = 0x4C;
pub const GPFEN: usize = 0x58;
pub const GPHEN: usize = 0x64;
pub const GPLEN: usize = 0x70;
pub const GPAREN: usize = 0x7C;
pub const GPAFEN: usize = 0x88;
pub const GPIO_PUP_PDN_CNTRL: usize = 0xE4;

/// What a register that can only be written reads as: "gpio".
const FILLER: u32 = 0x6770_696F;

/// Each `u64` has a bit for each pin.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpio {
    pub functions: [u32; 6],
    pub pulls: [u32; 4],
    /// The level that each pin drives if it is an output.
    pub latch: u64,
    /// The level that the circuit gives each pin that is not.
    pub outside: u64,
    /// Wires, each from one pin to another.
    pub jumpers: &'static [(usize, usize)],
    pub levels: u64,
    pub events: u64,
    /// From `GPREN` to `GPAFEN`.
    pub detectors: [u64; 6],
}

impl Gpio {
    pub const NEW: Self = Self {
        functions: [0; _],
        pulls: [0; _],
        latch: 0,
        outside: 0,
        jumpers: &[],
        levels: 0,
        events: 0,
        detectors: [0; _],
    };

    pub fn function(&self, pin: usize) -> u32 {
        self.functions[pin / 10] >> (pin % 10 * 3) & 0b111
    }

    pub fn pull(&self, pin: usize) -> u32 {
        self.pulls[pin / 16] >> (pin % 16 * 2) & 0b11
    }

    /// Whether the first bank's line is high.
    pub fn interrupts(&self) -> bool {
        !self.events.is_multiple_of(1 << 28)
    }

    /// Has the circuit drive a pin.
    pub fn apply(&mut self, pin: usize, is_high: bool) {
        self.outside = self.outside & !(1 << pin) | u64::from(is_high) << pin;
        self.settle();
    }

    /// Carries out a store, or else a load. `None` if there is no such register.
    pub fn access(&mut self, offset: usize, stored: Option<u32>) -> Option<u32> {
        let plain = |word: &mut u32| core::mem::replace(word, stored.unwrap_or(*word));
        let loaded = match offset {
            GPFSEL..0x18 => plain(&mut self.functions[offset / 4]),
            GPIO_PUP_PDN_CNTRL..0xF4 => plain(&mut self.pulls[(offset - GPIO_PUP_PDN_CNTRL) / 4]),
            GPSET..0x90 if (offset - GPSET) % 12 < 8 => self.access_bits(offset, stored),
            _ => return None,
        };
        self.settle();
        Some(loaded)
    }

    fn access_bits(&mut self, offset: usize, stored: Option<u32>) -> u32 {
        let half = (offset - GPSET) % 12;
        let shift = half * 8;
        let bits = u64::from(stored.unwrap_or(0)) << shift;
        let all = match offset - half {
            GPSET => {
                self.latch |= bits;
                return FILLER;
            }
            GPCLR => {
                self.latch &= !bits;
                return FILLER;
            }
            GPLEV => self.levels,
            GPEDS => {
                self.events &= !bits;
                self.events
            }
            first => {
                let detector = &mut self.detectors[(first - GPREN) / 12];
                if stored.is_some() {
                    *detector = *detector & !(u64::from(u32::MAX) << shift) | bits;
                }
                *detector
            }
        };
        (all >> shift) as u32
    }

    fn settle(&mut self) {
        let outputs = (0..58).filter(|&pin| self.function(pin) == 1);
        let outputs = outputs.fold(0, |all, pin| all | 1 << pin);
        let mut levels = self.latch & outputs | self.outside & !outputs;
        for &(from, to) in self.jumpers {
            levels |= (levels >> from & 1) << to & !outputs;
        }
        let [rising, falling, high, low, async_rising, async_falling] = self.detectors;
        let changed = levels ^ core::mem::replace(&mut self.levels, levels);
        self.events |= levels & (high | changed & (rising | async_rising))
            | !levels & (low | changed & (falling | async_falling));
    }
}
