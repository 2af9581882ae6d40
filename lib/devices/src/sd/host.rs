//! The least of a driver: polled, through the data port, and with every wait bounded.

use super::card::index::*;
use super::card::{
    CURRENT_STATE, OCR_CCS, OCR_READY, OCR_VOLTAGES, RCA, TRANSFER_STATE, WRITE_ERRORS,
};
use super::registers::command::{
    AUTO_CMD12, BLOCK_COUNT, DATA, INDEX_SHIFT, MULTIPLE, NO_RESPONSE, R1, R2, R3, READ,
};
use super::registers::*;
use crate::Registers;

const SECTOR: usize = 512;
const MILLISECOND: u32 = 1_000_000;
/// The divider for 200 kHz. Linux goes no lower, since the controller can then hang.
const SLOW: u32 = 250 << 8;
/// The divider for 25 MHz, which every card takes once it has an address.
pub(super) const DEFAULT_SPEED: u32 = 2 << 8;

/// What a card has said of itself.
#[derive(Clone, Copy)]
pub struct Card {
    /// Its address on the bus, as an argument holds it.
    pub rca: u32,
    /// Its Card-Specific Data.
    pub csd: u128,
    /// Whether commands address it in sectors, and not in bytes.
    pub counts_sectors: bool,
}

/// A controller. After a method has failed, the card may be in the middle of a transfer.
pub struct Host<'a, R>(pub &'a mut R);

impl<R: Registers> Host<'_, R> {
    /// Resets the controller and the card, and leaves the card selected, on one data line at 200 kHz.
    pub fn start(&mut self) -> Result<Card, &'static str> {
        let started = self
            .reset(clock::RESET_ALL)
            .and_then(|()| self.configure(0, SLOW));
        started.ok_or("the controller does not start")?;
        // A card needs a millisecond of power, and then 74 cycles.
        self.0.wait(2 * MILLISECOND);
        let ocr = self.wake_card().ok_or("no SD card answers")?;
        let (rca, csd) = self.select_card().ok_or("the card cannot be read")?;
        Ok(Card {
            rca,
            csd,
            counts_sectors: ocr & OCR_CCS != 0,
        })
    }

    /// Powers the bus with these bits of Host Control, sets its clock, and turns interrupts off.
    pub(super) fn configure(&mut self, bus: u32, divider: u32) -> Option<()> {
        self.set(SIGNAL_ENABLE, 0);
        let power = self.0.read(HOST_CONTROL) & host::POWER_ON;
        self.set(HOST_CONTROL, bus | host::VOLTAGE | power);
        self.set(HOST_CONTROL, bus | host::VOLTAGE | host::POWER_ON);
        self.set_clock(divider | clock::LONGEST_TIMEOUT | clock::INTERNAL | clock::CARD)?;
        let ends = status::COMMAND_COMPLETE | status::TRANSFER_COMPLETE;
        let buffers = status::BUFFER_READ_READY | status::BUFFER_WRITE_READY;
        self.set(STATUS_ENABLE, ends | buffers | status::ERRORS);
        self.let_command_end();
        Some(())
    }

    /// Waits until the card cannot take the next command for the rest of one that was cut short.
    pub(super) fn let_command_end(&mut self) {
        let word = self.0.read(CLOCK);
        self.0.wait(clock::nanoseconds(word, clock::COMMAND_CYCLES));
    }

    /// The card's clock is stopped while its divider changes, so that it has no short cycle.
    pub(super) fn set_clock(&mut self, word: u32) -> Option<()> {
        let old = self.0.read(CLOCK);
        self.set(CLOCK, old & !(clock::CARD | clock::RESETS));
        self.set(CLOCK, word & !clock::CARD);
        if word & clock::INTERNAL != 0 {
            self.poll(CLOCK, |word| word & clock::STABLE != 0)?;
        }
        self.set(CLOCK, word);
        Some(())
    }

    /// Returns the card's Operation Conditions Register.
    fn wake_card(&mut self) -> Option<u32> {
        /// 3.3 V, and a pattern for the card to echo.
        const CONDITION: u32 = 0x1AA;
        self.command(GO_IDLE_STATE, NO_RESPONSE, 0)?;
        self.0.wait(MILLISECOND);
        // A card of version 1 does not know this command.
        let is_version_2 = self.command(SEND_IF_COND, R1, CONDITION).is_some();
        let offer = OCR_VOLTAGES | if is_version_2 { OCR_CCS } else { 0 };
        // The standard gives a card one second, and Linux two.
        for _ in 0..200 {
            self.command(APP_CMD, R1, 0)?;
            let ocr = self.command(SD_SEND_OP_COND, R3, offer)?;
            if ocr & OCR_READY != 0 {
                return Some(ocr);
            }
            (0..10).for_each(|_| self.0.wait(MILLISECOND));
        }
        None
    }

    /// Returns the card's address and its CSD.
    fn select_card(&mut self) -> Option<(u32, u128)> {
        self.command(ALL_SEND_CID, R2, 0)?;
        let rca = self.command(SEND_RELATIVE_ADDR, R1, 0)? & RCA;
        self.command(SEND_CSD, R2, rca)?;
        let word = |number: usize| u128::from(self.0.read(RESPONSE + 4 * number)) << (32 * number);
        let response: u128 = (0..4).map(word).sum();
        self.command(SELECT_CARD, R1, rca)?;
        Some((rca, response << 8))
    }

    /// The Card Status of the card with that address.
    pub(super) fn status(&mut self, rca: u32) -> Option<u32> {
        self.command(SEND_STATUS, R1, rca)
    }

    /// Fills `into`, which is whole sectors, from the card's `address` on.
    pub fn read(&mut self, address: u32, into: &mut [u8]) -> Option<()> {
        self.begin(READ_SINGLE_BLOCK, READ, address, into.len())?;
        for sector in into.chunks_exact_mut(SECTOR) {
            self.await_status(status::BUFFER_READ_READY)?;
            for word in sector.as_chunks_mut().0 {
                *word = self.0.read(DATA_PORT).to_le_bytes();
            }
        }
        // A wrong checksum shows here at the latest.
        self.await_status(status::TRANSFER_COMPLETE)
    }

    /// Writes whole sectors, and returns once the card says that it has programmed them.
    pub(super) fn write(&mut self, rca: u32, address: u32, bytes: &[u8]) -> Option<()> {
        self.begin(WRITE_BLOCK, 0, address, bytes.len())?;
        for sector in bytes.chunks_exact(SECTOR) {
            self.await_status(status::BUFFER_WRITE_READY)?;
            for &word in sector.as_chunks().0 {
                self.0.write(DATA_PORT, u32::from_le_bytes(word));
            }
        }
        self.await_status(status::TRANSFER_COMPLETE)?;
        for _ in 0..1000 {
            let status = self.status(rca).filter(|it| it & WRITE_ERRORS == 0)?;
            if status & CURRENT_STATE == TRANSFER_STATE {
                return Some(());
            }
            self.0.wait(MILLISECOND);
        }
        None
    }

    /// Starts a transfer by the command `single`, or by the next one, which is for several blocks.
    fn begin(&mut self, single: u32, direction: u32, address: u32, length: usize) -> Option<u32> {
        let count = (length / SECTOR) as u32;
        self.set(BLOCK, count << block::COUNT_SHIFT | SECTOR as u32);
        let flags = R1 | DATA | direction;
        match count {
            1 => self.command(single, flags, address),
            _ => self.command(
                single + 1,
                flags | MULTIPLE | BLOCK_COUNT | AUTO_CMD12,
                address,
            ),
        }
    }

    /// Returns the first word of the response.
    fn command(&mut self, index: u32, flags: u32, argument: u32) -> Option<u32> {
        self.set(STATUS, u32::MAX);
        self.set(ARGUMENT, argument);
        self.set(COMMAND, index << INDEX_SHIFT | flags);
        if self.await_status(status::COMMAND_COMPLETE).is_none() {
            self.reset(clock::RESET_COMMAND)?;
            return None;
        }
        Some(self.0.read(RESPONSE))
    }

    /// Waits for `event`, and clears it.
    fn await_status(&mut self, event: u32) -> Option<()> {
        let word = self.poll(STATUS, |word| word & (event | status::ERRORS) != 0)?;
        self.0.write(STATUS, event);
        (word & status::ERRORS == 0).then_some(())
    }

    /// Resets one of the controller's parts, by its bit in the clock's register.
    pub fn reset(&mut self, part: u32) -> Option<()> {
        let word = self.0.read(CLOCK);
        self.set(CLOCK, word | part);
        self.poll(CLOCK, |word| word & part == 0).map(drop)
    }

    /// Reads a register until it is `done`, for a second. A card may be busy for half of that.
    fn poll(&mut self, offset: usize, done: impl Fn(u32) -> bool) -> Option<u32> {
        for _ in 0..100_000 {
            let word = self.0.read(offset);
            if done(word) {
                return Some(word);
            }
            self.0.wait(MILLISECOND / 100);
        }
        None
    }

    /// Writes a register, and waits until that has taken effect at the slowest clock.
    pub(super) fn set(&mut self, offset: usize, value: u32) {
        self.0.write(offset, value);
        self.0.wait(clock::nanoseconds(SLOW, clock::WRITE_CYCLES));
    }
}
