//! Reads the card's partition table, before any guest has touched the controller.
//!
//! One boot image serves cards of many layouts, so only the card can say where its disk is. This is
//! the least of a driver that can ask: one data line at 200 kHz, polled. Every wait is bounded.

use super::commands::{OCR_CCS, OCR_READY, OCR_VOLTAGES, index::*};
use super::disk::{Disk, SECTOR};
use super::registers::command::{DATA, INDEX_SHIFT, NO_RESPONSE, R1, R2, R3, READ};
use super::registers::*;
use crate::Registers;

const MILLISECOND: u32 = 1_000_000;
/// The divider for 200 kHz. Linux goes no lower, since the controller can then hang.
const SLOW: u32 = 250 << 8;
const UNREADABLE: &str = "the card cannot be read";

/// The disk on the card, or why there is none. It leaves the controller reset.
pub fn find_disk(device: &mut impl Registers) -> Result<Disk, &'static str> {
    let mut host = Host(device);
    let disk = host.find_disk();
    host.reset(clock::RESET_ALL).ok_or(UNREADABLE)?;
    disk
}

struct Host<'a, R>(&'a mut R);

impl<R: Registers> Host<'_, R> {
    fn find_disk(&mut self) -> Result<Disk, &'static str> {
        self.power_up().ok_or("the controller does not start")?;
        let ocr = self.wake_card().ok_or("no SD card answers")?;
        let csd = self.select_card().ok_or(UNREADABLE)?;
        let table = self.read_first_sector().ok_or(UNREADABLE)?;
        Disk::find(&table, csd, ocr & OCR_CCS != 0)
    }

    fn power_up(&mut self) -> Option<()> {
        self.reset(clock::RESET_ALL)?;
        self.write(HOST_CONTROL, host::VOLTAGE);
        self.write(HOST_CONTROL, host::VOLTAGE | host::POWER_ON);
        let running = SLOW | clock::LONGEST_TIMEOUT | clock::INTERNAL;
        self.write(CLOCK, running);
        self.poll(CLOCK, |word| word & clock::STABLE != 0)?;
        self.write(CLOCK, running | clock::CARD);
        let ends = status::COMMAND_COMPLETE | status::TRANSFER_COMPLETE;
        self.write(
            STATUS_ENABLE,
            ends | status::BUFFER_READ_READY | status::ERRORS,
        );
        // A card needs a millisecond of power, and then 74 cycles.
        self.0.wait(2 * MILLISECOND);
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

    /// Returns the card's CSD.
    fn select_card(&mut self) -> Option<u128> {
        self.command(ALL_SEND_CID, R2, 0)?;
        let rca = self.command(SEND_RELATIVE_ADDR, R1, 0)? & 0xFFFF_0000;
        self.command(SEND_CSD, R2, rca)?;
        let word = |number: usize| u128::from(self.0.read(RESPONSE + 4 * number)) << (32 * number);
        let response: u128 = (0..4).map(word).sum();
        self.command(SELECT_CARD, R1, rca)?;
        Some(response << 8)
    }

    fn read_first_sector(&mut self) -> Option<[u8; SECTOR as usize]> {
        self.write(BLOCK, 1 << block::COUNT_SHIFT | SECTOR);
        self.command(READ_SINGLE_BLOCK, R1 | DATA | READ, 0)?;
        self.await_status(status::BUFFER_READ_READY)?;
        let mut sector = [0; _];
        for word in sector.as_chunks_mut().0 {
            *word = self.0.read(DATA_PORT).to_le_bytes();
        }
        // A wrong checksum shows here at the latest.
        self.await_status(status::TRANSFER_COMPLETE)?;
        Some(sector)
    }

    /// Returns the first word of the response.
    fn command(&mut self, index: u32, flags: u32, argument: u32) -> Option<u32> {
        self.write(STATUS, u32::MAX);
        self.write(ARGUMENT, argument);
        self.write(COMMAND, index << INDEX_SHIFT | flags);
        if self.await_status(status::COMMAND_COMPLETE).is_none() {
            self.reset(clock::RESET_COMMAND)?;
            return None;
        }
        Some(self.0.read(RESPONSE))
    }

    fn await_status(&mut self, event: u32) -> Option<()> {
        let word = self.poll(STATUS, |word| word & (event | status::ERRORS) != 0)?;
        (word & status::ERRORS == 0).then_some(())
    }

    fn reset(&mut self, part: u32) -> Option<()> {
        let word = self.0.read(CLOCK);
        self.write(CLOCK, word | part);
        self.poll(CLOCK, |word| word & part == 0).map(drop)
    }

    /// Reads a register until it is `done`, for half a second.
    fn poll(&mut self, offset: usize, done: impl Fn(u32) -> bool) -> Option<u32> {
        for _ in 0..5000 {
            let word = self.0.read(offset);
            if done(word) {
                return Some(word);
            }
            self.0.wait(MILLISECOND / 10);
        }
        None
    }

    fn write(&mut self, offset: usize, value: u32) {
        self.0.write(offset, value);
        self.0.wait(clock::nanoseconds(SLOW, super::WRITE_CYCLES));
    }
}
