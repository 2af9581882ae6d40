//! A model of the BCM2711's pins, PL011s, and I2C and SPI controllers, with their interrupt lines.
//!
//! It has what QEMU lacks, and checks nothing. It runs in the tests of `bartizan_filters::shared` here,
//! and behind that filter in `tests/firmware/raspi4-pins`.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod gpio;
pub mod port;
#[cfg(test)]
mod tests;

use bartizan_filters::Registers;

use self::gpio::Gpio;
use self::port::{Kind, Port};

/// Where each controller starts, from 0xFE20_0000, as the chip's device tree has it.
pub const PORTS: [(usize, Kind); 14] = [
    (0x1400, Kind::Uart),
    (0x1600, Kind::Uart),
    (0x1800, Kind::Uart),
    (0x1A00, Kind::Uart),
    (0x5000, Kind::I2c),
    (0x60_4000, Kind::I2c),
    (0x5600, Kind::I2c),
    (0x5800, Kind::I2c),
    (0x5A00, Kind::I2c),
    (0x5C00, Kind::I2c),
    (0x4000, Kind::Spi),
    (0x4600, Kind::Spi),
    (0x4800, Kind::Spi),
    (0x4C00, Kind::Spi),
];

/// The chip.
#[derive(Clone, Debug, PartialEq)]
pub struct Chip {
    /// Its pins.
    pub gpio: Gpio,
    /// The controllers of [`PORTS`].
    pub ports: [Port; PORTS.len()],
    /// How many accesses were to none of those, or to no register of theirs.
    pub strays: u32,
}

impl Chip {
    /// With every register zero.
    pub const NEW: Self = Self {
        gpio: Gpio::NEW,
        ports: [Port::NEW; _],
        strays: 0,
    };

    /// The INTID of each interrupt line, and whether it is high.
    pub fn lines(&self) -> [(u32, bool); 4] {
        let any = |kind| {
            let mut ports = PORTS.iter().zip(&self.ports);
            ports.any(|((_, its), port)| *its == kind && port.interrupts(kind))
        };
        [
            (145, self.gpio.interrupts()),
            (153, any(Kind::Uart)),
            (149, any(Kind::I2c)),
            (150, any(Kind::Spi)),
        ]
    }

    fn access(&mut self, offset: usize, stored: Option<u32>) -> u32 {
        let within = offset % 0x200;
        let port = PORTS.iter().position(|(start, _)| start + within == offset);
        let loaded = match port {
            Some(index) => self.ports[index].access(PORTS[index].1, within, stored),
            None => self.gpio.access(offset, stored),
        };
        self.strays += u32::from(loaded.is_none());
        loaded.unwrap_or(0)
    }
}

impl Registers for Chip {
    fn read(&mut self, offset: usize) -> u32 {
        self.access(offset, None)
    }

    fn write(&mut self, offset: usize, value: u32) {
        self.access(offset, Some(value));
    }

    fn wait(&mut self, _: u32) {}
}
