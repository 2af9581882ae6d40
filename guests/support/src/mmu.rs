//! A one-to-one map of the whole address space in 1 GiB blocks.
//!
//! A block that holds some of the guest's RAM is normal memory; every other is device memory.
//! Nothing is left out, so a stray access is for the hypervisor to catch.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{SCTLR_EL1, TCR_EL1};

const BLOCK_SIZE: usize = 1 << 30;

/// Attribute 0 is Device-nGnRE and attribute 1 is write-back.
pub(crate) const MAIR: u64 = 0xFF04;
pub(crate) const TCR: u64 = TCR_EL1::T0SZ.val(64 - 39).value
    | TCR_EL1::IRGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable.value
    | TCR_EL1::ORGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable.value
    | TCR_EL1::SH0::Inner.value
    | TCR_EL1::EPD1::DisableTTBR1Walks.value
    | TCR_EL1::TG1::KiB_4.value
    | TCR_EL1::IPS::Bits_40.value;
const SCTLR_RES1: u64 = 0x30D0_0800;
pub(crate) const SCTLR: u64 = SCTLR_RES1
    | SCTLR_EL1::M::Enable.value
    | SCTLR_EL1::C::Cacheable.value
    | SCTLR_EL1::I::Cacheable.value;

const BLOCK: u64 = 1;
const WRITE_BACK: u64 = 1 << 2;
const SH_INNER: u64 = 3 << 8;
const AF: u64 = 1 << 10;
const PXN_UXN: u64 = 3 << 53;

#[repr(align(4096))]
pub(crate) struct Table([AtomicU64; 512]);

pub(crate) static TABLE: Table = Table([const { AtomicU64::new(0) }; 512]);

/// Maps the blocks that are not mapped yet. Plain loads and stores work with the MMU off.
fn fill(blocks: Range<usize>, attributes: u64) {
    for block in blocks {
        let entry = &TABLE.0[block];
        if entry.load(Relaxed) == 0 {
            let address = (block * BLOCK_SIZE) as u64;
            entry.store(address | BLOCK | AF | attributes, Relaxed);
        }
    }
    // The table walker has to see the entries before any later instruction uses them. They were
    // invalid until now, so no TLB holds them.
    barrier::dsb(barrier::ISHST);
    barrier::isb(barrier::SY);
}

pub(crate) fn map_ram(ram: Range<usize>) {
    let blocks = ram.start / BLOCK_SIZE..ram.end.div_ceil(BLOCK_SIZE);
    fill(blocks, WRITE_BACK | SH_INNER);
}

/// Maps `ram` a second time, as a device, and returns its address there. Accesses there go past the
/// caches, and have to be aligned. No other core may be running.
#[allow(unsafe_code)]
pub fn map_uncached(ram: Range<usize>) -> usize {
    /// Nothing is ever in the last quarter of the address space.
    const ALIAS: usize = 384;
    for block in ram.start / BLOCK_SIZE..ram.end.div_ceil(BLOCK_SIZE) {
        let entry = &TABLE.0[ALIAS + block];
        // The old entry has to be gone from the TLB before the new one can be cached.
        entry.store(0, Relaxed);
        // SAFETY: no Rust object is reached through that entry.
        unsafe { core::arch::asm!("dsb ishst", "tlbi vmalle1is", "dsb ish", options(nostack)) };
        entry.store((block * BLOCK_SIZE) as u64 | BLOCK | AF | PXN_UXN, Relaxed);
    }
    barrier::dsb(barrier::ISHST);
    barrier::isb(barrier::SY);
    ALIAS * BLOCK_SIZE + ram.start
}

pub(crate) fn map_rest_as_devices() {
    fill(0..TABLE.0.len(), PXN_UXN);
}
