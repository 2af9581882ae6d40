//! The Cortex-A72's erratum 859971 and its Spectre workarounds, as Trusted Firmware-A has them.
//!
//! Spectre v2 is not among them: its workaround runs at EL3, where the stock stub leaves no code.

#![allow(unsafe_code)]

use bartizan_hypervisor::ids::PhysAddr;
use tock_registers::register_bitfields;

register_bitfields![u64,
    Cpuactlr [
        /// For erratum 859971, which revisions up to the Pi's r0p3 have.
        DISABLE_INSTRUCTION_PREFETCH OFFSET(32) NUMBITS(1) [],
        /// For Spectre v4.
        DISABLE_LOAD_PASS_STORE OFFSET(55) NUMBITS(1) [],
    ]
];

const WORKAROUNDS: u64 = Cpuactlr::DISABLE_INSTRUCTION_PREFETCH::SET.value
    | Cpuactlr::DISABLE_LOAD_PASS_STORE::SET.value;

core::arch::global_asm!(
    include_str!("cortex_a72.S"),
    WORKAROUNDS = const WORKAROUNDS,
    // The turns of a loop that overwrite this core's branch history.
    HISTORY = const 8,
);

// SAFETY: the assembly defines these. The functions touch no memory, and only registers that a
// function may overwrite.
unsafe extern "C" {
    /// The MMU has to be off, or the workarounds may come too late.
    pub safe fn apply_workarounds();
    pub safe fn clear_branch_history();
    static raspi4_other_core: u8;
}

/// Where the other cores start: they apply the workarounds, and go on to the hypervisor's entry point.
pub fn entry_point() -> PhysAddr {
    PhysAddr(&raw const raspi4_other_core as u64)
}

/// Whether this core has kept the workarounds. QEMU's register ignores writes.
pub fn has_workarounds() -> bool {
    let value: u64;
    // SAFETY: reading CPUACTLR_EL1 touches no memory.
    unsafe { core::arch::asm!("mrs {}, s3_1_c15_c2_0", out(reg) value, options(nomem, nostack)) };
    value & WORKAROUNDS == WORKAROUNDS
}
