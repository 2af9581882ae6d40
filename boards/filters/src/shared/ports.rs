//! The serial ports and buses. None can move data by itself, so its owner has all of its registers,
//! other than the interrupt enables of one that is polled.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::{Refusal, Registers};

const UART_LCR_H: usize = 0x2C;
const UART_CR: usize = 0x30;
const UART_IMSC: usize = 0x38;
const UART_RIS: usize = 0x3C;
const UART_MIS: usize = 0x40;
const UART_ICR: usize = 0x44;
const UART_DMACR: usize = 0x48;
const I2C_C: usize = 0x00;
const I2C_S: usize = 0x04;
const SPI_CS: usize = 0x00;
/// Empties the FIFOs, in `I2C_C` and in `SPI_CS`.
const CLEAR: u32 = 0b11 << 4;

/// A kind of controller.
pub struct Kind {
    /// A bit for each word that is a register.
    registers: u32,
    /// The register that enables interrupts, and its bits that do.
    control: usize,
    enables: u32,
    /// The register that shows their causes, and how those line up with the enables.
    status: usize,
    causes: fn(u32) -> u32,
    /// The register that shows the causes which are enabled, if there is one.
    masked_status: Option<usize>,
    /// The stores that stop it, and leave its outputs idle.
    reset: &'static [(usize, u32)],
}

/// The test registers are left out, since they can force the interrupt line.
const UART: Kind = Kind {
    registers: 0b111_1111_1111_0100_0011,
    control: UART_IMSC,
    enables: u32::MAX,
    status: UART_RIS,
    causes: |status| status,
    masked_status: Some(UART_MIS),
    reset: &[
        (UART_IMSC, 0),
        (UART_DMACR, 0),
        // TXE and RXE, without UARTEN, as at power-on.
        (UART_CR, 0b11 << 8),
        (UART_LCR_H, 0),
        (UART_ICR, 0x7FF),
    ],
};

const I2C: Kind = Kind {
    registers: 0xFF,
    control: I2C_C,
    // INTD, INTT and INTR, for DONE, TXW and RXR.
    enables: 0b111 << 8,
    status: I2C_S,
    causes: |status| status << 7,
    masked_status: None,
    // The second acknowledges CLKT, ERR and DONE.
    reset: &[(I2C_C, CLEAR), (I2C_S, 0b11 << 8 | 1 << 1)],
};

const SPI: Kind = Kind {
    registers: 0x3F,
    control: SPI_CS,
    // INTD and INTR, for DONE and RXR.
    enables: 0b11 << 9,
    status: SPI_CS,
    causes: |status| (status >> 16 & 1) << 9 | (status >> 19 & 1) << 10,
    masked_status: None,
    reset: &[(SPI_CS, CLEAR)],
};

/// One controller.
pub struct Port {
    /// Where its registers start, from [`BASE`](super::BASE).
    pub start: usize,
    kind: &'static Kind,
}

const fn port(start: usize, kind: &'static Kind) -> Port {
    Port { start, kind }
}

/// UART2 to UART5; I2C0, I2C1 and I2C3 to I2C6; SPI0, SPI3, SPI4 and SPI6.
pub const PORTS: [Port; 14] = [
    port(0x1400, &UART),
    port(0x1600, &UART),
    port(0x1800, &UART),
    port(0x1A00, &UART),
    port(0x5000, &I2C),
    port(0x60_4000, &I2C),
    port(0x5600, &I2C),
    port(0x5800, &I2C),
    port(0x5A00, &I2C),
    port(0x5C00, &I2C),
    port(0x4000, &SPI),
    port(0x4600, &SPI),
    port(0x4800, &SPI),
    port(0x4C00, &SPI),
];

/// The interrupts that each polled port's owner has enabled.
pub struct Ports([AtomicU32; PORTS.len()]);

impl Ports {
    pub const fn new() -> Self {
        Self([const { AtomicU32::new(0) }; _])
    }

    /// Carries out a store of `stored`, or else a load.
    #[inline(always)]
    pub fn access(
        &self,
        chip: &mut impl Registers,
        index: usize,
        is_polled: bool,
        offset: usize,
        stored: Option<u32>,
    ) -> Result<u32, Refusal> {
        let Port { start, kind } = PORTS[index];
        if kind.registers.unbounded_shr(offset as u32 / 4) & 1 == 0 {
            return Err(Refusal("no driver uses that register"));
        }
        let is_kept = is_polled && offset == kind.control;
        let Some(mut value) = stored else {
            if is_polled && Some(offset) == kind.masked_status {
                return Ok(self.pending(chip, index));
            }
            let kept = if is_kept {
                self.0[index].load(Relaxed)
            } else {
                0
            };
            return Ok(chip.read(start + offset) | kept);
        };
        if is_kept {
            self.0[index].store(value & kind.enables, Relaxed);
            value &= !kind.enables;
        }
        chip.write(start + offset, value);
        Ok(0)
    }

    /// The enables of a polled port whose causes are present.
    pub fn pending(&self, chip: &mut impl Registers, index: usize) -> u32 {
        let Port { start, kind } = PORTS[index];
        match self.0[index].load(Relaxed) {
            0 => 0,
            enabled => enabled & (kind.causes)(chip.read(start + kind.status)),
        }
    }

    pub fn reset(&self, chip: &mut impl Registers, index: usize) {
        let Port { start, kind } = PORTS[index];
        self.0[index].store(0, Relaxed);
        for &(offset, value) in kind.reset {
            chip.write(start + offset, value);
        }
    }
}
