//! A polled driver for an SD Host Controller of version 3, with an SDHC card on four lines at 25 MHz.

use core::fmt;
use core::time::Duration;

use bartizan_guest::mmio::Registers;

use crate::hardware::Ram;
use crate::wait::{delay, within};

pub const SECTOR_WORDS: usize = 64;

const SDMA_ADDRESS: usize = 0x00;
const BLOCK: usize = 0x04;
const ARGUMENT: usize = 0x08;
const COMMAND: usize = 0x0C;
const RESPONSE: usize = 0x10;
const DATA_PORT: usize = 0x20;
const HOST_CONTROL: usize = 0x28;
const CLOCK: usize = 0x2C;
const STATUS: usize = 0x30;
const STATUS_ENABLE: usize = 0x34;
const CAPABILITIES: usize = 0x40;

/// In `BLOCK`: sectors of 512 bytes, and SDMA that pauses only at multiples of 512 KiB.
const SECTOR_BLOCKS: u32 = 0x7000 | 512;
const SDMA_BOUNDARY: usize = 512 << 10;

// In `COMMAND`, below the command's number.
const DMA: u32 = 1 << 0;
const READ: u32 = 1 << 4;
/// Several blocks, counted, and then a stop command.
const MULTIPLE: u32 = 1 << 5 | 1 << 2 | 1 << 1;
const DATA: u32 = 1 << 21;
const R1: u32 = 0x1A << 16;
const R2: u32 = 0x09 << 16;
const R3: u32 = 0x02 << 16;

// In `CLOCK`.
const INTERNAL_CLOCK: u32 = 1 << 0;
const STABLE: u32 = 1 << 1;
const CARD_CLOCK: u32 = 1 << 2;
const LONGEST_TIMEOUT: u32 = 0xE << 16;
const RESET_ALL: u32 = 1 << 24;
const RESET_COMMAND: u32 = 1 << 25;
const RESET_DATA: u32 = 1 << 26;

// In `STATUS`.
const COMMAND_COMPLETE: u32 = 1 << 0;
const TRANSFER_COMPLETE: u32 = 1 << 1;
const DMA_PAUSED: u32 = 1 << 3;
const WRITE_READY: u32 = 1 << 4;
const READ_READY: u32 = 1 << 5;
const NO_ANSWER: u32 = 1 << 16;
const ERRORS: u32 = 0x7F << 16;

// The card's commands. The last two follow `APP_CMD`.
const GO_IDLE_STATE: u32 = 0;
const ALL_SEND_CID: u32 = 2;
const SEND_RELATIVE_ADDR: u32 = 3;
const SELECT_CARD: u32 = 7;
const SEND_IF_COND: u32 = 8;
const SEND_CSD: u32 = 9;
const READ_SINGLE_BLOCK: u32 = 17;
const READ_MULTIPLE_BLOCK: u32 = 18;
const WRITE_MULTIPLE_BLOCK: u32 = 25;
const APP_CMD: u32 = 55;
const SET_BUS_WIDTH: u32 = 6;
const SD_SEND_OP_COND: u32 = 41;

const TIMEOUT: Duration = Duration::from_secs(10);

/// How data move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Pio,
    Sdma,
}

/// The controller's state when something went wrong.
#[derive(Clone, Copy)]
pub struct Fault {
    command: u32,
    status: u32,
    clock: u32,
}

impl Fault {
    fn is_silence(self) -> bool {
        self.status & NO_ANSWER != 0
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            command,
            status,
            clock,
        } = self;
        write!(
            f,
            "CMD{} left status {status:#x} and clock control {clock:#x}",
            command >> 24
        )
    }
}

/// A card that is ready for transfers.
pub struct Card {
    host: Registers,
    pub sectors: u32,
}

impl Card {
    /// `None` if no card answers.
    pub fn open(host: Registers) -> Result<Option<Self>, Fault> {
        const POWER_AT_3V3: u32 = 0xF << 8;
        const FOUR_LINES: u32 = 1 << 1;
        const OCR_OFFER: u32 = 0x40FF_8000;
        const OCR_READY: u32 = 1 << 31;

        let mut card = Self { host, sectors: 0 };
        card.reset(RESET_ALL)?;
        card.set(HOST_CONTROL, host.read(HOST_CONTROL) | POWER_AT_3V3);
        card.set_clock(250)?;
        let events = COMMAND_COMPLETE | TRANSFER_COMPLETE | DMA_PAUSED | WRITE_READY | READ_READY;
        card.set(STATUS_ENABLE, events | ERRORS);

        // Neither a missing card nor one of version 1 answers the second, so the third decides.
        for (index, flags, argument) in [
            (GO_IDLE_STATE, 0, 0),
            (SEND_IF_COND, R1, 0x1AA),
            (APP_CMD, R1, 0),
        ] {
            match card.command(index, flags, argument) {
                Err(fault) if !fault.is_silence() => return Err(fault),
                Err(_) if index == APP_CMD => return Ok(None),
                _ => delay(Duration::from_millis(1)),
            }
        }
        let mut tries = 0..200;
        while card.command(SD_SEND_OP_COND, R3, OCR_OFFER)? & OCR_READY == 0 {
            tries.next().ok_or_else(|| card.fault())?;
            delay(Duration::from_millis(10));
            card.command(APP_CMD, R1, 0)?;
        }

        card.command(ALL_SEND_CID, R2, 0)?;
        let address = card.command(SEND_RELATIVE_ADDR, R1, 0)? & 0xFFFF_0000;
        card.command(SEND_CSD, R2, address)?;
        // C_SIZE, in units of 512 KiB.
        card.sectors = ((host.read(RESPONSE + 4) >> 8 & 0x3F_FFFF) + 1).saturating_mul(1024);
        card.command(SELECT_CARD, R1, address)?;
        card.command(APP_CMD, R1, address)?;
        card.command(SET_BUS_WIDTH, R1, 2)?;
        card.set(HOST_CONTROL, host.read(HOST_CONTROL) | FOUR_LINES);
        card.set_clock(2)?;
        Ok(Some(card))
    }

    pub fn has_sdma(&self) -> bool {
        self.host.read(CAPABILITIES) & 1 << 22 != 0
    }

    /// Fills `buffer` from `sector` on.
    pub fn read(&self, sector: u32, buffer: Ram, method: Method) -> Result<(), Fault> {
        self.transfer(READ_MULTIPLE_BLOCK, sector, buffer, method)
    }

    /// Writes `buffer` from `sector` on.
    pub fn write(&self, sector: u32, buffer: Ram, method: Method) -> Result<(), Fault> {
        self.transfer(WRITE_MULTIPLE_BLOCK, sector, buffer, method)
    }

    /// Whether a read of `sector` gets no answer. With an `address`, it is by SDMA to there.
    pub fn ignores_read(&self, sector: u32, address: Option<usize>) -> bool {
        let dma = address.map_or(0, |address| {
            self.host.write(SDMA_ADDRESS, address as u32);
            DMA
        });
        self.host.write(BLOCK, 1 << 16 | SECTOR_BLOCKS);
        let answer = self.command(READ_SINGLE_BLOCK, R1 | DATA | READ | dma, sector);
        self.reset(RESET_DATA).is_ok() && answer.is_err_and(Fault::is_silence)
    }

    fn transfer(&self, index: u32, sector: u32, buffer: Ram, method: Method) -> Result<(), Fault> {
        let is_read = index == READ_MULTIPLE_BLOCK;
        let flags = R1 | DATA | MULTIPLE | if is_read { READ } else { 0 };
        let count = buffer.words().len() / SECTOR_WORDS;
        self.host.write(BLOCK, (count as u32) << 16 | SECTOR_BLOCKS);
        if method == Method::Sdma {
            let start = buffer.address(0);
            buffer.flush();
            self.host.write(SDMA_ADDRESS, start as u32);
            self.command(index, flags | DMA, sector)?;
            if self.wait_for(TRANSFER_COMPLETE | DMA_PAUSED)? == DMA_PAUSED {
                self.host.write(
                    SDMA_ADDRESS,
                    (start + 1).next_multiple_of(SDMA_BOUNDARY) as u32,
                );
                self.wait_for(TRANSFER_COMPLETE)?;
            }
            buffer.flush();
            return Ok(());
        }

        self.command(index, flags, sector)?;
        for word in buffer.words() {
            if word % SECTOR_WORDS == 0 {
                self.wait_for(if is_read { READ_READY } else { WRITE_READY })?;
            }
            if is_read {
                let [low, high] = [(); 2].map(|()| u64::from(self.host.read(DATA_PORT)));
                buffer.write(word, high << 32 | low);
            } else {
                self.host.write(DATA_PORT, buffer.read(word) as u32);
                self.host.write(DATA_PORT, (buffer.read(word) >> 32) as u32);
            }
        }
        self.wait_for(TRANSFER_COMPLETE).map(drop)
    }

    /// Returns the first word of the response.
    fn command(&self, index: u32, flags: u32, argument: u32) -> Result<u32, Fault> {
        self.set(STATUS, u32::MAX);
        self.host.write(ARGUMENT, argument);
        self.host.write(COMMAND, index << 24 | flags);
        if let Err(fault) = self.wait_for(COMMAND_COMPLETE) {
            self.reset(RESET_COMMAND)?;
            return Err(fault);
        }
        Ok(self.host.read(RESPONSE))
    }

    /// Waits for any of `events`, and returns and clears those that came.
    fn wait_for(&self, events: u32) -> Result<u32, Fault> {
        within(TIMEOUT, || self.host.read(STATUS) & (events | ERRORS) != 0);
        let status = self.host.read(STATUS);
        if status & ERRORS != 0 || status & events == 0 {
            return Err(self.fault());
        }
        self.set(STATUS, status & events);
        Ok(status & events)
    }

    /// The card's clock is the controller's 100 MHz over twice `divider`.
    fn set_clock(&self, divider: u8) -> Result<(), Fault> {
        let stopped = u32::from(divider) << 8 | LONGEST_TIMEOUT | INTERNAL_CLOCK;
        self.set(CLOCK, self.host.read(CLOCK) & !CARD_CLOCK);
        self.set(CLOCK, stopped);
        self.await_clock(STABLE, STABLE)?;
        self.set(CLOCK, stopped | CARD_CLOCK);
        // A card needs a millisecond of power, and then 74 cycles.
        delay(Duration::from_millis(2));
        Ok(())
    }

    fn reset(&self, part: u32) -> Result<(), Fault> {
        self.set(CLOCK, self.host.read(CLOCK) | part);
        self.await_clock(part, 0)
    }

    fn await_clock(&self, mask: u32, value: u32) -> Result<(), Fault> {
        let has_come = within(TIMEOUT, || self.host.read(CLOCK) & mask == value);
        has_come.then_some(()).ok_or_else(|| self.fault())
    }

    /// The Pi's controller can lose a write that comes within a few of the card's cycles of another.
    fn set(&self, register: usize, value: u32) {
        self.host.write(register, value);
        delay(Duration::from_micros(20));
    }

    fn fault(&self) -> Fault {
        let [command, status, clock] = [COMMAND, STATUS, CLOCK].map(|at| self.host.read(at));
        Fault {
            command,
            status,
            clock,
        }
    }
}
