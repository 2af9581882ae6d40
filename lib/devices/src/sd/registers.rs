//! The registers of the SD Host Controller standard, version 3, as whole words.

#![expect(missing_docs, reason = "they are the standard's names")]

pub const SDMA_ADDRESS: usize = 0x00;
pub const BLOCK: usize = 0x04;
pub const ARGUMENT: usize = 0x08;
/// Transfer Mode, and above it Command.
pub const COMMAND: usize = 0x0C;
pub const RESPONSE: usize = 0x10;
pub const RESPONSE_END: usize = 0x20;
pub const DATA_PORT: usize = 0x20;
pub const PRESENT_STATE: usize = 0x24;
/// Host Control 1, and the controls of power, block gaps and wake-up.
pub const HOST_CONTROL: usize = 0x28;
/// The controls of the clock and the time-out, and Software Reset.
pub const CLOCK: usize = 0x2C;
pub const STATUS: usize = 0x30;
pub const STATUS_ENABLE: usize = 0x34;
pub const SIGNAL_ENABLE: usize = 0x38;
/// Auto CMD Error Status, and above it Host Control 2.
pub const HOST_CONTROL_2: usize = 0x3C;
pub const CAPABILITIES: usize = 0x40;
pub const MAXIMUM_CURRENT: usize = 0x48;
pub const VERSION: usize = 0xFC;

pub mod block {
    pub const SIZE: u32 = 0xFFF;
    /// With all of these bits set, SDMA pauses at each multiple of [`BOUNDARY_BYTES`].
    pub const BOUNDARY: u32 = 0b111 << 12;
    pub const BOUNDARY_BYTES: u32 = 512 << 10;
    pub const COUNT_SHIFT: u32 = 16;
}

pub mod command {
    pub const DMA: u32 = 1 << 0;
    pub const BLOCK_COUNT: u32 = 1 << 1;
    pub const AUTO_CMD12: u32 = 1 << 2;
    pub const AUTO_CMD23: u32 = 1 << 3;
    pub const READ: u32 = 1 << 4;
    pub const MULTIPLE: u32 = 1 << 5;
    const LONG: u32 = 0b01 << 16;
    const SHORT: u32 = 0b10 << 16;
    /// Makes a short response one that is followed by a busy signal.
    pub const BUSY: u32 = 0b01 << 16;
    const CHECK_CRC: u32 = 1 << 19;
    const CHECK_INDEX: u32 = 1 << 20;
    pub const DATA: u32 = 1 << 21;
    pub const INDEX_SHIFT: u32 = 24;

    pub const NO_RESPONSE: u32 = 0;
    /// R6 and R7 have the same form.
    pub const R1: u32 = SHORT | CHECK_CRC | CHECK_INDEX;
    pub const R2: u32 = LONG | CHECK_CRC;
    pub const R3: u32 = SHORT;

    pub fn index(word: u32) -> u32 {
        word >> INDEX_SHIFT & 0x3F
    }
}

pub mod present {
    pub const COMMAND_INHIBIT: u32 = 1 << 0;
    pub const DATA_INHIBIT: u32 = 1 << 1;
    pub const BUFFER_READ_ENABLE: u32 = 1 << 11;
}

pub mod host {
    pub const LED: u32 = 1 << 0;
    pub const FOUR_BITS: u32 = 1 << 1;
    pub const HIGH_SPEED: u32 = 1 << 2;
    pub const POWER_ON: u32 = 1 << 8;
    /// With all of these bits set, 3.3 V.
    pub const VOLTAGE: u32 = 0b111 << 9;
    pub const WAKE_UP: u32 = 0b111 << 24;
}

pub mod host_2 {
    /// Read-only.
    pub const AUTO_CMD_ERRORS: u32 = 0xFFFF;
    /// Some versions of Linux set it for High Speed. At 3.3 V it means nothing.
    pub const SDR25: u32 = 1 << 16;
}

pub mod clock {
    pub const INTERNAL: u32 = 1 << 0;
    pub const STABLE: u32 = 1 << 1;
    pub const CARD: u32 = 1 << 2;
    pub const DIVIDER: u32 = 0x3FF << 6;
    pub const TIMEOUT: u32 = 0xF << 16;
    pub const LONGEST_TIMEOUT: u32 = 0xE << 16;
    pub const RESET_ALL: u32 = 1 << 24;
    pub const RESET_COMMAND: u32 = 1 << 25;
    pub const RESET_DATA: u32 = 1 << 26;
    pub const RESETS: u32 = RESET_ALL | RESET_COMMAND | RESET_DATA;

    /// The cycles of the card's clock in which a write takes effect. The controller can lose a second
    /// write to the same register before then, and would go on with the first one's value.
    pub const WRITE_CYCLES: u32 = 4;
    /// The cycles for a command, the longest wait for its response, and the longest response.
    pub const COMMAND_CYCLES: u32 = 256;

    /// The card's clock is EMMC2's 100 MHz over twice this, or undivided if this is 0.
    pub fn divider(word: u32) -> u32 {
        word >> 8 & 0xFF | (word >> 6 & 0b11) << 8
    }

    /// The nanoseconds that so many cycles of the card's clock take.
    pub fn nanoseconds(word: u32, cycles: u32) -> u32 {
        cycles * 20 * divider(word)
    }
}

pub mod status {
    pub const COMMAND_COMPLETE: u32 = 1 << 0;
    pub const TRANSFER_COMPLETE: u32 = 1 << 1;
    /// SDMA has paused at a boundary.
    pub const DMA: u32 = 1 << 3;
    pub const BUFFER_WRITE_READY: u32 = 1 << 4;
    pub const BUFFER_READ_READY: u32 = 1 << 5;
    pub const ERRORS: u32 = 0x7F << 16;
}

pub mod capability {
    pub const CLOCKS: u32 = 0xFFFF;
    pub const BLOCK_LENGTH: u32 = 0b11 << 16;
    pub const HIGH_SPEED: u32 = 1 << 21;
    pub const SDMA: u32 = 1 << 22;
    pub const VOLTAGES: u32 = 0b111 << 24;
}
