//! The commands and registers of a card.

#![expect(missing_docs, reason = "they are the specification's names")]

/// The names that the SD Physical Layer specification gives to commands.
pub mod index {
    pub const GO_IDLE_STATE: u32 = 0;
    pub const MMC_SEND_OP_COND: u32 = 1;
    pub const ALL_SEND_CID: u32 = 2;
    pub const SEND_RELATIVE_ADDR: u32 = 3;
    pub const IO_SEND_OP_COND: u32 = 5;
    pub const SWITCH_FUNC: u32 = 6;
    pub const SELECT_CARD: u32 = 7;
    pub const SEND_IF_COND: u32 = 8;
    pub const SEND_CSD: u32 = 9;
    pub const SEND_CID: u32 = 10;
    pub const STOP_TRANSMISSION: u32 = 12;
    pub const SEND_STATUS: u32 = 13;
    pub const SET_BLOCKLEN: u32 = 16;
    pub const READ_SINGLE_BLOCK: u32 = 17;
    pub const READ_MULTIPLE_BLOCK: u32 = 18;
    pub const SET_BLOCK_COUNT: u32 = 23;
    pub const WRITE_BLOCK: u32 = 24;
    pub const WRITE_MULTIPLE_BLOCK: u32 = 25;
    pub const ERASE_WR_BLK_START: u32 = 32;
    pub const ERASE_WR_BLK_END: u32 = 33;
    pub const ERASE: u32 = 38;
    pub const READ_EXTR_SINGLE: u32 = 48;
    pub const WRITE_EXTR_SINGLE: u32 = 49;
    pub const IO_RW_DIRECT: u32 = 52;
    pub const APP_CMD: u32 = 55;

    // These follow APP_CMD.
    pub const SET_BUS_WIDTH: u32 = 6;
    pub const SD_STATUS: u32 = 13;
    pub const SEND_NUM_WR_BLOCKS: u32 = 22;
    pub const SD_SEND_OP_COND: u32 = 41;
    pub const SEND_SCR: u32 = 51;
}

pub const OCR_READY: u32 = 1 << 31;
/// The card is addressed in sectors; or from the host, that it may be.
pub const OCR_CCS: u32 = 1 << 30;
pub const OCR_FULL_POWER: u32 = 1 << 28;
pub const OCR_VOLTAGES: u32 = 0x00FF_8000;
/// The card's address on the bus, in an argument.
pub const RCA: u32 = 0xFFFF_0000;

/// The field of the Card Status that is the card's state.
pub const CURRENT_STATE: u32 = 0xF << 9;
/// The state in which a selected card waits for a command.
pub const TRANSFER_STATE: u32 = 4 << 9;
/// The bits of the Card Status that tell of a write that has failed.
pub const WRITE_ERRORS: u32 = 0xE438_0000;
