//! Which commands may reach the card, and with what arguments.
//!
//! The filter cannot know what state the card is in, nor whether it takes a command for the
//! application command of the same number. So nothing here depends on earlier commands: each one
//! that passes is harmless in every state and in both of its meanings. That rules out ACMD42, which
//! as CMD42 can lock or wipe the card.

use bartizan_devices::sd::card::index::*;
use bartizan_devices::sd::card::{OCR_CCS, OCR_FULL_POWER, OCR_VOLTAGES, RCA};
use bartizan_devices::sd::registers::block;
use bartizan_devices::sd::registers::command::{self, *};

use super::disk::{Disk, SECTOR};
use super::rule;
use crate::Refusal;

/// What is written to the controller to issue one command.
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub block: u32,
    pub argument: u32,
    pub command: u32,
}

impl Request {
    /// No memory card answers this, so the guest's driver gets a time-out, and its interrupt.
    pub const UNANSWERED: Self = Self::plain(IO_SEND_OP_COND, R3, 0);

    const fn plain(index: u32, response: u32, argument: u32) -> Self {
        Self {
            block: 0,
            argument,
            command: index << INDEX_SHIFT | response,
        }
    }

    pub fn has(&self, flag: u32) -> bool {
        self.command & flag != 0
    }

    pub fn block_size(&self) -> u32 {
        self.block & block::SIZE
    }

    pub fn block_count(&self) -> u32 {
        self.block >> block::COUNT_SHIFT
    }
}

/// What to issue in place of the guest's request, which is `asked`. It is made afresh, so no bit
/// of the guest's gets through unless it is named here. `rca` is the card that the guest selected.
pub fn translate(disk: &Disk, asked: Request, rca: u32) -> Result<Request, Refusal> {
    let request = if asked.has(DATA) {
        with_data(disk, asked, rca)?
    } else {
        without_data(disk, asked)?
    };
    // To mount a root for writing is a mistake and no attack, so that only fails.
    let changes = matches!(
        command::index(request.command),
        WRITE_BLOCK | WRITE_MULTIPLE_BLOCK | ERASE_WR_BLK_START | ERASE_WR_BLK_END
    );
    if changes && asked.argument < disk.read_only {
        return Ok(Request::UNANSWERED);
    }
    Ok(request)
}

fn without_data(disk: &Disk, asked: Request) -> Result<Request, Refusal> {
    const ONE_BIT: u32 = 0;
    const FOUR_BITS: u32 = 2;
    /// The next one erases the whole card, whatever range was set.
    const DISCARD: u32 = 1;
    const VOLTAGE_AND_PATTERN: u32 = 0xFFF;

    let index = command::index(asked.command);
    let argument = asked.argument;
    let may_be_busy = R1 | asked.command & BUSY;
    let (response, argument) = match index {
        GO_IDLE_STATE => (NO_RESPONSE, 0),
        ALL_SEND_CID => (R2, 0),
        SEND_RELATIVE_ADDR => (R1, 0),
        SET_BUS_WIDTH if matches!(argument, ONE_BIT | FOUR_BITS) => (R1, argument),
        SELECT_CARD if argument & RCA == 0 => (NO_RESPONSE, 0),
        SELECT_CARD => (may_be_busy, argument & RCA),
        SEND_IF_COND => (R1, argument & VOLTAGE_AND_PATTERN),
        SEND_CSD | SEND_CID => (R2, argument & RCA),
        STOP_TRANSMISSION => (may_be_busy, 0),
        SEND_STATUS | APP_CMD => (R1, argument & RCA),
        SET_BLOCKLEN if argument == SECTOR => (R1, argument),
        SET_BLOCK_COUNT if argument <= u16::MAX.into() => (R1, argument),
        ERASE_WR_BLK_START | ERASE_WR_BLK_END => {
            (R1, disk.address(argument, 1).ok_or(rule::SECTORS)?)
        }
        ERASE if disk.can_erase && argument <= DISCARD => (may_be_busy, argument),
        SD_SEND_OP_COND => (R3, argument & (OCR_CCS | OCR_FULL_POWER | OCR_VOLTAGES)),
        // With these, a healthy driver looks for other kinds of card.
        MMC_SEND_OP_COND | IO_SEND_OP_COND | IO_RW_DIRECT => return Ok(Request::UNANSWERED),
        _ => return Err(rule::COMMAND),
    };
    Ok(Request::plain(index, response, argument))
}

fn with_data(disk: &Disk, asked: Request, rca: u32) -> Result<Request, Refusal> {
    const IO_SPACE: u32 = 1 << 31;

    let index = command::index(asked.command);
    let is_multiple = matches!(index, READ_MULTIPLE_BLOCK | WRITE_MULTIPLE_BLOCK);
    let count = if is_multiple { asked.block_count() } else { 1 };
    let size = asked.block_size();
    let sectors = || disk.address(asked.argument, count).ok_or(rule::SECTORS);
    let (direction, argument) = match index {
        READ_SINGLE_BLOCK | READ_MULTIPLE_BLOCK => (READ, sectors()?),
        WRITE_BLOCK | WRITE_MULTIPLE_BLOCK => (0, sectors()?),
        SWITCH_FUNC if only_switches_speed(asked.argument) => (READ, asked.argument),
        SD_STATUS | SEND_NUM_WR_BLOCKS | SEND_SCR => (READ, 0),
        READ_EXTR_SINGLE if asked.argument & IO_SPACE == 0 => (READ, asked.argument),
        // A card's maker decides what its extension registers do, and Linux gives up on a card that
        // has them if it cannot write them. So the write seems to succeed: the end of a busy signal
        // raises the same interrupt as the end of a transfer. The card's cache then stays off.
        WRITE_EXTR_SINGLE => return Ok(Request::plain(SEND_STATUS, R1 | BUSY, rca)),
        _ => return Err(rule::COMMAND),
    };
    if count == 0 || !(1..=SECTOR).contains(&size) {
        return Err(rule::BLOCKS);
    }

    let mut mode = direction | BLOCK_COUNT | asked.command & DMA;
    if is_multiple {
        mode |= MULTIPLE;
        // Auto CMD23 takes its argument from the SDMA address register. Auto CMD12 does the same job.
        if asked.has(AUTO_CMD12 | AUTO_CMD23) {
            mode |= AUTO_CMD12;
        }
    }
    Ok(Request {
        block: count << block::COUNT_SHIFT | block::BOUNDARY | size,
        ..Request::plain(index, R1 | DATA | mode, argument)
    })
}

/// Whether an argument of SWITCH_FUNC only asks, or chooses between Default and High Speed. Its
/// other groups of functions include a vendor's own command set.
fn only_switches_speed(argument: u32) -> bool {
    const SWITCH: u32 = 1 << 31;
    const HIGH_SPEED: u32 = 1;
    const KEEP_THE_REST: u32 = 0x00FF_FFF0;
    argument & SWITCH == 0 || argument & !HIGH_SPEED == SWITCH | KEEP_THE_REST
}
