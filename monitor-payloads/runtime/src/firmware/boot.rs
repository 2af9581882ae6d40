//! From the entry point to [`main`](crate::main): checks what `pack` provided and turns on the MMU.

#![allow(unsafe_code)]

use core::arch::global_asm;

use aarch64_cpu::registers::{
    CNTKCTL_EL1, CPACR_EL1, ELR_EL1, ESR_EL1, FAR_EL1, MAIR_EL1, Readable, SCTLR_EL1, TCR_EL1,
    TTBR0_EL1, Writeable,
};
use bartizan_abi::image::ADDRESS_LIMIT;
use bartizan_abi::monitor::{CONFIG, Config, PAYLOAD, PayloadHeader, RUNTIME};
use bartizan_monitor_runtime::PolicyBuffer;
use bartizan_monitor_runtime::layout::{self, Sections};
use bartizan_monitor_runtime::tables::{MEMORY_ATTRIBUTES, Tables};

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
    let tables = &raw mut TABLES;
    // SAFETY: this function runs once, on the only core, and nothing else names `TABLES`.
    let tables = unsafe { &mut *tables };
    // SAFETY: these references end with this function, before `mapped` makes its own.
    let (config, header) = unsafe { packed() };
    layout::map(tables, &sections, config, header).unwrap_or_else(|why| crate::refuse(&why));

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
    const RESERVED: u64 = 0x30D0_0800;
    let control = SCTLR_EL1::M::SET
        + SCTLR_EL1::C::SET
        + SCTLR_EL1::I::SET
        + SCTLR_EL1::SA::SET
        + SCTLR_EL1::SA0::SET
        + SCTLR_EL1::WXN::SET
        + SCTLR_EL1::UCI::SET
        + SCTLR_EL1::UCT::SET;
    control.value | RESERVED
}

extern "C" fn mapped() -> ! {
    // SAFETY: this function runs once, after `prepare` has returned.
    let (config, header) = unsafe { packed() };
    let policy = &raw mut POLICY;
    // SAFETY: likewise, and nothing else names `POLICY`.
    crate::main(config, header, unsafe { &mut *policy })
}

/// What `pack` put beside the runtime.
///
/// # Safety
///
/// No reference from an earlier call may be live.
unsafe fn packed() -> (&'static mut Config, &'static PayloadHeader) {
    // SAFETY: each lies at the start of a page of RAM that holds nothing of the runtime's, any
    // bytes are valid for either, and the payload's header is read-only to the payload.
    unsafe {
        (
            &mut *(CONFIG.start as *mut Config),
            &*(PAYLOAD.start as *const PayloadHeader),
        )
    }
}

extern "C" fn crashed() -> ! {
    let (syndrome, address, pc) = (ESR_EL1.get(), FAR_EL1.get(), ELR_EL1.get());
    panic!("exception: syndrome {syndrome:#x}, address {address:#x}, pc {pc:#x}")
}
