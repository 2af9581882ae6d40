//! The board's real PL011, at 115200 baud with eight data bits.

use core::fmt;

use crate::arch::mmio::MmioDevice;
use crate::platform::SerialPort;
use crate::platform::pl011::*;
use crate::vgic::Intid;

const BAUD: u32 = 115_200;
const CR_UARTEN: u32 = 1 << 0;
const LCR_H_FEN: u32 = 1 << 4;
const LCR_H_WLEN_8: u32 = 0b11 << 5;
/// Framing, parity and break errors, in DR.
const DR_ERRORS: u32 = 0b111 << 8;

/// Where a board's console is.
#[derive(Clone, Copy)]
pub struct Serial {
    /// Its registers.
    pub registers: MmioDevice,
    /// Its interrupt.
    pub intid: Intid,
    /// Its reference clock, in hertz.
    pub clock: u32,
}

impl Serial {
    /// Sets the line up, whatever the firmware left.
    pub fn reset(&self) {
        let sixty_fourths = (4 * self.clock + BAUD / 2) / BAUD;
        self.registers.write(CR, 0);
        self.registers.write(IMSC, 0);
        self.registers.write(IBRD, sixty_fourths / 64);
        self.registers.write(FBRD, sixty_fourths % 64);
        self.registers.write(LCR_H, LCR_H_FEN | LCR_H_WLEN_8);
        self.registers.write(CR, CR_UARTEN | CR_TXE | CR_RXE);
    }

    /// Sends text. This works at any address, with the MMU on or off.
    pub fn print(&self, text: &str) {
        text.bytes().for_each(|byte| self.send(byte));
    }

    /// Waits until the last bit has left.
    pub fn drain(&self) {
        while self.registers.read(FR) & FR_BUSY != 0 {}
    }
}

impl SerialPort for Serial {
    fn intid(&self) -> Intid {
        self.intid
    }

    fn try_send(&self, byte: u8) -> bool {
        let room = self.registers.read(FR) & FR_TXFF == 0;
        if room {
            self.registers.write(DR, byte.into());
        }
        room
    }

    fn receive(&self) -> Option<u8> {
        let waiting = self.registers.read(FR) & FR_RXFE == 0;
        let data = waiting.then(|| self.registers.read(DR))?;
        Some(if data & DR_ERRORS == 0 { data as u8 } else { 0 })
    }

    fn listen(&self, listen: bool) {
        self.registers
            .write(IMSC, if listen { INT_RX | INT_RT } else { 0 });
    }
}

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.print(text);
        Ok(())
    }
}
