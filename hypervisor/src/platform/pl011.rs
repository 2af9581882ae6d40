//! The PL011's registers, for the driver of the real one and for the emulated ones.

pub const DR: usize = 0x00;
pub const FR: usize = 0x18;
pub const ILPR: usize = 0x20;
pub const IBRD: usize = 0x24;
pub const FBRD: usize = 0x28;
pub const LCR_H: usize = 0x2C;
pub const CR: usize = 0x30;
pub const IFLS: usize = 0x34;
pub const IMSC: usize = 0x38;
pub const RIS: usize = 0x3C;
pub const MIS: usize = 0x40;
pub const ICR: usize = 0x44;
pub const DMACR: usize = 0x48;
pub const PERIPH_ID: usize = 0xFE0;

pub const FR_BUSY: u32 = 1 << 3;
pub const FR_RXFE: u32 = 1 << 4;
pub const FR_TXFF: u32 = 1 << 5;
pub const FR_TXFE: u32 = 1 << 7;

pub const CR_TXE: u32 = 1 << 8;
pub const CR_RXE: u32 = 1 << 9;

pub const INT_RX: u32 = 1 << 4;
pub const INT_TX: u32 = 1 << 5;
pub const INT_RT: u32 = 1 << 6;
pub const INT_ALL: u32 = 0x7FF;
