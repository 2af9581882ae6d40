//! The controller's registers, under the names that Linux gives them.

#![allow(missing_docs)]

pub const SIZE: usize = 0x1_0000;

pub const SYS_REV_CTRL: usize = 0x000;
pub const SYS_RBUF_FLUSH_CTRL: usize = 0x008;
pub const UMAC_SW_RST: u32 = 1 << 1;

pub const INTRL2: [usize; 2] = [0x200, 0x240];
pub const CPU_STAT: usize = 0x00;
pub const CPU_SET: usize = 0x04;
pub const CPU_CLEAR: usize = 0x08;
pub const CPU_MASK_STATUS: usize = 0x0C;
pub const CPU_MASK_SET: usize = 0x10;
pub const CPU_MASK_CLEAR: usize = 0x14;
pub const IRQ_RXDMA_DONE: u32 = 1 << 13;
pub const IRQ_TXDMA_DONE: u32 = 1 << 16;
pub const IRQ_MDIO_DONE: u32 = 1 << 23;

pub const RBUF_CTRL: usize = 0x300;
pub const TBUF_CTRL: usize = 0x600;
/// In either: a status block comes before each frame.
pub const STATUS_64B_EN: u32 = 1 << 0;
pub const RBUF_ALIGN_2B: u32 = 1 << 1;

pub const UMAC: core::ops::Range<usize> = 0x800..0x1000;
pub const UMAC_CMD: usize = 0x808;
pub const CMD_TX_EN: u32 = 1 << 0;
pub const CMD_RX_EN: u32 = 1 << 1;
pub const CMD_LCL_LOOP_EN: u32 = 1 << 15;
pub const UMAC_MAX_FRAME_LEN: usize = 0x814;
pub const UMAC_MDIO_CMD: usize = 0xE14;

pub const HFB_CTRL: usize = 0xFC00;
/// Of the first 32 patterns.
pub const HFB_FLT_ENABLE: usize = 0xFC08;

/// An engine starts with its descriptors.
pub const RDMA: usize = 0x2000;
pub const TDMA: usize = 0x4000;
pub const DMA_SOP: u32 = 0x2000;
pub const DMA_EOP: u32 = 0x4000;
pub const DMA_TX_DO_CSUM: u32 = 0x0010;

/// The ring that takes what no pattern matches.
pub const DEFAULT_RING: usize = 16;

/// The offset of a ring's registers in its engine.
pub const fn ring(index: usize) -> usize {
    0xC00 + 0x40 * index
}

/// `TDMA_READ_PTR` and `RDMA_WRITE_PTR`.
pub const ENGINE_PTR: usize = 0x00;
/// `TDMA_CONS_INDEX` and `RDMA_PROD_INDEX`.
pub const ENGINE_INDEX: usize = 0x08;
/// `TDMA_PROD_INDEX` and `RDMA_CONS_INDEX`.
pub const DRIVER_INDEX: usize = 0x0C;
pub const RING_BUF_SIZE: usize = 0x10;
pub const START_ADDR: usize = 0x14;
pub const END_ADDR: usize = 0x1C;
/// `TDMA_WRITE_PTR` and `RDMA_READ_PTR`.
pub const DRIVER_PTR: usize = 0x2C;

pub const DMA_RING_CFG: usize = ring(17);
pub const DMA_CTRL: usize = DMA_RING_CFG + 0x04;
pub const DMA_STATUS: usize = DMA_RING_CFG + 0x08;
pub const DMA_INDEX2RING: usize = DMA_RING_CFG + 0x70;
pub const DMA_EN: u32 = 1;
