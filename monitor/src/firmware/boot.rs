//! From the entry point to [`main`](crate::main): checks what `pack` provided and turns on the MMU.

#![allow(unsafe_code)]

use core::arch::global_asm;

use aarch64_cpu::registers::{
    CNTKCTL_EL1, CPACR_EL1, ELR_EL1, ESR_EL1, FAR_EL1, MAIR_EL1, Readable, SCTLR_EL1, TCR_EL1,
    TTBR0_EL1, Writeable,
};
use bartizan_abi::image::ADDRESS_LIMIT;
use bartizan_abi::monitor::{CONFIG, Config, RUNTIME, STAGING};
use bartizan_monitor_runtime::layout::{self, Sections};
use bartizan_monitor_runtime::tables::{MEMORY_ATTRIBUTES, Tables};
use bartizan_monitor_runtime::{PolicyBuffer, Staging};
use bartizan_update::Buffer;

global_asm!(
    include_str!("boot.S"),
    start = const RUNTIME.start,
    end = const RUNTIME.end(),
    prepare = sym prepare,
    mapped = sym mapped,
    crashed = sym crashed,
);

unsafe extern "C" {
    static runtime_rodata: u8;
    static runtime_data: u8;
    static runtime_guard: u8;
    static runtime_stack_top: u8;
}

static mut TABLES: Tables = Tables::empty();
static mut POLICY: PolicyBuffer = [0; _];

/// Sets up every translation register but `SCTLR_EL1`, and returns the value for that.
extern "C" fn prepare() -> u64 {
    let sections = Sections {
        rodata: &raw const runtime_rodata as u64,
        data: &raw const runtime_data as u64,
        guard: &raw const runtime_guard as u64,
        stack_top: &raw const runtime_stack_top as u64,
    };
    // SAFETY: these references end with this function, before `mapped` makes its own.
    let StaticMemory { config, tables, .. } = unsafe { StaticMemory::claim() };
    layout::map(tables, &sections, config).unwrap_or_else(|why| crate::refuse(&why));

    MAIR_EL1.set(MEMORY_ATTRIBUTES);
    TTBR0_EL1.set(tables.root());
    TCR_EL1.write(
        TCR_EL1::T0SZ.val((u64::BITS - ADDRESS_LIMIT.ilog2()).into())
            + TCR_EL1::TG0::KiB_4
            + TCR_EL1::SH0::Inner
            + TCR_EL1::IRGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable
            + TCR_EL1::ORGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable
            + TCR_EL1::TG1::KiB_4
            + TCR_EL1::EPD1::DisableTTBR1Walks
            + TCR_EL1::IPS::Bits_40,
    );
    // The payload gets no FP/SIMD, and cannot reach the timer that ends its slice.
    CPACR_EL1.set(0);
    CNTKCTL_EL1.set(0);

    // Bits that are reserved as one in Armv8.0, and keep its behaviour on later cores.
    const RES1: u64 = 0x30D0_0800;
    let control = SCTLR_EL1::M::SET
        + SCTLR_EL1::C::SET
        + SCTLR_EL1::I::SET
        + SCTLR_EL1::SA::SET
        + SCTLR_EL1::SA0::SET
        + SCTLR_EL1::WXN::SET
        + SCTLR_EL1::UCI::SET
        + SCTLR_EL1::UCT::SET;
    control.value | RES1
}

extern "C" fn mapped() -> ! {
    // SAFETY: this function runs once, after `prepare` has returned.
    let mut memory = unsafe { StaticMemory::claim() };
    let buffer = memory.config.release().map(|release| release.buffer);
    // SAFETY: `layout::map` has mapped these pages for the runtime alone, and would have refused them
    // if they overlapped any others. Any bytes are valid for them.
    memory.chunk = buffer.map(|address| unsafe { &mut *(address as *mut Buffer) });
    crate::main(memory)
}

/// What the runtime has that is too large for its stack, or that `pack` put beside it.
pub struct StaticMemory {
    pub config: &'static mut Config,
    pub staging: &'static mut Staging,
    pub policy: &'static mut PolicyBuffer,
    pub tables: &'static mut Tables,
    /// Only a release has one.
    pub chunk: Option<&'static mut Buffer>,
}

impl StaticMemory {
    /// # Safety
    ///
    /// No reference from an earlier call may be live.
    unsafe fn claim() -> Self {
        let policy = &raw mut POLICY;
        let tables = &raw mut TABLES;
        // SAFETY: nothing else names the statics. The other two lie in pages of RAM that hold
        // nothing else and that the payload cannot reach, and any bytes are valid for them.
        unsafe {
            Self {
                config: &mut *(CONFIG.start as *mut Config),
                staging: &mut *(STAGING.start as *mut Staging),
                policy: &mut *policy,
                tables: &mut *tables,
                chunk: None,
            }
        }
    }
}

extern "C" fn crashed() -> ! {
    let syndrome = ESR_EL1.get();
    let address = FAR_EL1.get();
    let pc = ELR_EL1.get();
    panic!("exception: syndrome {syndrome:#x}, address {address:#x}, pc {pc:#x}")
}
