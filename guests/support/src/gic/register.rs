//! The GIC's memory-mapped registers and their bits, under Arm's names.

#![allow(missing_docs)]

/// The distributor. A redistributor's second frame has the per-interrupt ones at the same offsets.
pub mod gicd {
    pub const CTLR: usize = 0x000;
    pub const TYPER: usize = 0x004;
    pub const IGROUPR: usize = 0x080;
    pub const ISENABLER: usize = 0x100;
    pub const ICENABLER: usize = 0x180;
    pub const ISPENDR: usize = 0x200;
    pub const ICPENDR: usize = 0x280;
    pub const ISACTIVER: usize = 0x300;
    pub const ICACTIVER: usize = 0x380;
    pub const IPRIORITYR: usize = 0x400;
    pub const ITARGETSR: usize = 0x800;
    pub const ICFGR: usize = 0xC00;
    pub const SGIR: usize = 0xF00;
    pub const CPENDSGIR: usize = 0xF10;
    pub const SPENDSGIR: usize = 0xF20;
    pub const IROUTER: usize = 0x6000;

    pub const CTLR_ENABLE: u32 = 1 << 0;
    pub const CTLR_ENABLE_GROUP1: u32 = 1 << 1;
    pub const CTLR_ARE: u32 = 1 << 4;
    pub const CTLR_RWP: u32 = 1 << 31;
    pub const TYPER_LINES: u32 = 0x1F;
    pub const ICFGR_EDGE: u32 = 0b10;
    pub const SGIR_TARGETS_SHIFT: u32 = 16;
    pub const SGIR_TO_OTHERS: u32 = 1 << 24;
    pub const SGIR_TO_SELF: u32 = 2 << 24;
}

/// The GICv2 CPU interface.
pub mod gicc {
    pub const CTLR: usize = 0x00;
    pub const PMR: usize = 0x04;
    pub const BPR: usize = 0x08;
    pub const IAR: usize = 0x0C;
    pub const EOIR: usize = 0x10;
    pub const RPR: usize = 0x14;
    pub const HPPIR: usize = 0x18;
    pub const APR: usize = 0xD0;
    pub const DIR: usize = 0x1000;

    pub const CTLR_ENABLE: u32 = 1 << 0;
    pub const CTLR_EOI_MODE: u32 = 1 << 9;
    pub const IAR_INTID: u32 = 0x3FF;
    pub const IAR_SOURCE_SHIFT: u32 = 10;
}

/// A GICv3 redistributor.
pub mod gicr {
    pub const CTLR: usize = 0x00;
    pub const TYPER: usize = 0x08;
    pub const WAKER: usize = 0x14;
    pub const SGI_FRAME: usize = 0x1_0000;
    pub const STRIDE: usize = 0x2_0000;

    pub const CTLR_RWP: u32 = 1 << 3;
    pub const TYPER_LAST: u64 = 1 << 4;
    pub const TYPER_AFFINITY_SHIFT: u32 = 32;
    pub const WAKER_CHILDREN_ASLEEP: u32 = 1 << 2;
}
