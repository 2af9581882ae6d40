//! The PL031 real-time clock, as a real level-triggered SPI that can be raised at will.

use bartizan_guest::machine;
use bartizan_guest::mmio::Registers;

const DR: usize = 0x00;
const MR: usize = 0x04;
const IMSC: usize = 0x10;
const MIS: usize = 0x18;
const ICR: usize = 0x1C;

#[derive(Clone, Copy)]
pub struct Clock {
    registers: Registers,
    pub intid: u32,
}

impl Clock {
    /// The clock, silenced, if this domain owns it.
    pub fn find() -> Option<Self> {
        let (registers, intid) = machine().device("arm,pl031")?;
        let clock = Self { registers, intid };
        clock.silence();
        registers.write(IMSC, 1);
        Some(clock)
    }

    /// Sets the alarm for the present second, which rings at once unless that has just ended.
    pub fn ring(self) {
        while !self.is_ringing() {
            self.registers.write(MR, self.registers.read(DR));
        }
    }

    /// Rings with its interrupt masked. Returns the address at which a 1 unmasks it.
    pub fn ring_masked(self) -> usize {
        self.registers.write(IMSC, 1);
        self.ring();
        self.registers.write(IMSC, 0);
        self.registers.at(IMSC).address()
    }

    pub fn is_ringing(self) -> bool {
        self.registers.read(MIS) != 0
    }

    pub fn silence(self) {
        self.registers.write(ICR, 1);
    }
}
