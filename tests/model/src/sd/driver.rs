//! What Linux's drivers do to the controller, in their order.

use super::card::RCA;
use super::rig::Rig;

pub const R1: u32 = 0x1A << 16;
pub const R1B: u32 = 0x1B << 16;
pub const R2: u32 = 0x09 << 16;
pub const R3: u32 = 0x02 << 16;
pub const WITH_DATA: u32 = R1 | 1 << 21 | 1 << 1;
pub const DMA: u32 = 1 << 0;
pub const AUTO_CMD12: u32 = 1 << 2;
pub const READ: u32 = 1 << 4;
pub const MULTIPLE: u32 = 1 << 5;
/// Blocks of 512 bytes, and SDMA's largest boundary.
pub const SECTOR_BLOCKS: u32 = 0x7200;
pub const BOUNDARY: u32 = 512 << 10;

impl Rig {
    /// Changes part of a register.
    pub fn modify(&mut self, offset: usize, mask: u32, value: u32) {
        let old = self.read(offset);
        self.write(offset, old & !mask | value);
    }

    pub fn reset(&mut self, parts: u32) {
        self.modify(0x2C, 0xFF << 24, parts << 24);
        self.wait(16);
    }

    pub fn set_divider(&mut self, divider: u32) {
        self.modify(0x2C, 0xFFFF, 0);
        let bits = (divider & 0xFF) << 8 | divider >> 8 << 6 | 1;
        self.modify(0x2C, 0xFFFF, bits);
        self.modify(0x2C, 0xFFFF, bits | 4);
    }

    /// Issues a command, and returns its response's first word unless it fails.
    pub fn command(&mut self, index: u32, flags: u32, argument: u32) -> Option<u32> {
        self.write(0x30, u32::MAX);
        self.write(0x08, argument);
        self.write(0x0C, index << 24 | flags);
        self.wait(130);
        if self.read(0x30) & 0x1_0001 != 1 {
            self.reset(2);
            self.reset(4);
            return None;
        }
        Some(self.read(0x10))
    }

    /// Brings the card up at 50 MHz, and returns its size in sectors.
    pub fn start_card(&mut self) -> Option<u32> {
        self.reset(1);
        self.write(0x34, 0x00FF_003B);
        self.modify(0x28, 0xFF00, 0x0F00);
        self.set_divider(125);
        self.command(52, R1, 0xC00);
        self.command(0, 0, 0);
        self.command(8, R1, 0x1AA);
        self.command(5, R3, 0);
        let mut ocr = 0;
        while ocr >> 31 == 0 {
            self.command(55, R1, 0)?;
            ocr = self.command(41, R3, 0x4030_0000)?;
        }
        self.command(2, R2, 0)?;
        self.command(3, R1, 0)?;
        self.command(9, R2, RCA)?;
        let units = (self.read(0x14) >> 8 & 0x3F_FFFF) + 1;
        let is_sdhc = ocr >> 30 == 3 && self.read(0x1C) >> 22 == 1;
        self.command(7, R1, RCA)?;
        self.command(55, R1, RCA)?;
        self.command(6, R1, 2)?;
        self.modify(0x28, 0xFF, 0b110);
        self.modify(0x3C, 0x7 << 16, 0);
        self.set_divider(1);
        is_sdhc.then_some(units * 1024)
    }

    /// Starts a transfer of whole sectors.
    #[cfg(test)]
    pub fn begin(&mut self, mode: u32, sector: u32, count: u32, address: u32) -> Option<u32> {
        let index = if mode & READ != 0 { 17 } else { 24 } + u32::from(count > 1);
        let multiple = if count > 1 { MULTIPLE | AUTO_CMD12 } else { 0 };
        self.write(0x00, address);
        self.write(0x04, count << 16 | SECTOR_BLOCKS);
        self.command(index, WITH_DATA | mode | multiple, sector)
    }

    /// Answers the interrupts of a transfer from `address` until it ends. `port` moves one block.
    #[cfg(test)]
    pub fn finish(&mut self, mut address: u32, mut port: impl FnMut(&mut Self)) -> Option<()> {
        for _ in 0..2000 {
            let status = self.read(0x30);
            self.write(0x30, status);
            if status >> 16 != 0 {
                return None;
            }
            if status & 0x30 != 0 {
                port(self);
            }
            if status & 8 != 0 {
                address = (address & !(BOUNDARY - 1)).wrapping_add(BOUNDARY);
                self.write(0x00, address);
            }
            if status & 2 != 0 {
                return Some(());
            }
            self.wait(256);
        }
        None
    }
}
