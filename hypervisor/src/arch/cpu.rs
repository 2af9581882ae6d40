//! The calling core's EL2 controls: traps, stage 2, TLBs, time and firmware calls.

use core::arch::asm;

use aarch64_cpu::asm::barrier::{ISH, SY, dsb, isb};
use aarch64_cpu::registers::*;
use bartizan_abi::image::PAGE;
use tock_registers::register_bitfields;

use crate::features::{self, IdRegisters};
use crate::ids::{CoreId, DomainId, GuestAddr, PhysAddr};
use crate::psci;
use crate::syndrome::Syndrome;

register_bitfields![u64,
    Coprocessors [
        /// These include the traps of SVE and SME.
        RES1 OFFSET(0) NUMBITS(14) [Value = 0x33FF],
        TRAP_TRACE OFFSET(20) NUMBITS(1) [],
        TRAP_ACTIVITY_MONITORS OFFSET(30) NUMBITS(1) [],
    ],
    Pmcr [COUNTERS OFFSET(11) NUMBITS(5) []],
    Hpfar [PAGE OFFSET(4) NUMBITS(40) []],
    Par [
        FAILED OFFSET(0) NUMBITS(1) [],
        PAGE OFFSET(12) NUMBITS(36) [],
    ]
];

/// The shape of [`Tables`](crate::tables::Tables), as VTCR_EL2 and an SMMU both take it.
pub const STAGE2_SHAPE: u64 = VTCR_EL2::T0SZ.val(64 - 39).value
    | VTCR_EL2::SL0.val(1).value
    | VTCR_EL2::IRGN0::NormalWBRAWA.value
    | VTCR_EL2::ORGN0::NormalWBRAWA.value
    | VTCR_EL2::SH0::Inner.value
    | VTCR_EL2::PS::PA_40B_1TB.value;

/// The calling core.
pub fn id() -> Option<CoreId> {
    CoreId::new(MPIDR_EL1.read(MPIDR_EL1::Aff0) as usize)
}

/// Whether the firmware entered at EL2.
pub fn is_at_el2() -> bool {
    CurrentEL.matches_all(CurrentEL::EL::EL2)
}

/// Sets every EL2 control that is the same for all guests, since none has a known reset value.
pub fn configure(real: &IdRegisters) {
    let has = |field| u64::from(real.field(field) != 0);
    HCR_EL2.write(
        HCR_EL2::RW::SET
            + HCR_EL2::VM::SET
            // Interrupts and bus errors come to EL2, whatever a guest masks.
            + HCR_EL2::IMO::SET
            + HCR_EL2::FMO::SET
            + HCR_EL2::AMO::SET
            // A guest's tables may not lie in a device.
            + HCR_EL2::PTW::SET
            // What a guest does to its own core's TLB and caches follows it to another core.
            + HCR_EL2::FB::SET
            + HCR_EL2::BSU.val(1)
            // What could reach the firmware, shared caches or the core's hidden controls.
            + HCR_EL2::TSC::SET
            + HCR_EL2::TSW::SET
            + HCR_EL2::SWIO::SET
            + HCR_EL2::TACR::SET
            + HCR_EL2::TIDCP::SET
            // Hidden features.
            + HCR_EL2::TID3.val(real.for_guests().is_some().into())
            + HCR_EL2::TLOR.val(has(features::ORDERING_REGIONS))
            + HCR_EL2::TERR.val(has(features::RAS)),
    );
    let activity = Coprocessors::TRAP_ACTIVITY_MONITORS.val(has(features::ACTIVITY_MONITORS));
    CPTR_EL2.set((Coprocessors::RES1::Value + Coprocessors::TRAP_TRACE::SET + activity).value);
    msr!("hstr_el2"; 0);
    if has(features::EXTENDED_HCR) != 0 {
        msr!("s3_4_c1_c2_2"; 0); // HCRX_EL2
    }
    if has(features::FINE_GRAINED_TRAPS) != 0 {
        // Zero traps the registers of newer features, and no others.
        HFGRTR_EL2.set(0);
        HFGWTR_EL2.set(0);
        HFGITR_EL2.set(0);
        HDFGRTR_EL2.set(0);
        HDFGWTR_EL2.set(0);
    }

    let mut debug = MDCR_EL2::TDA::SET + MDCR_EL2::TDOSA::SET + MDCR_EL2::TDRA::SET;
    if (1..0xF).contains(&real.field(features::PMU)) {
        debug += MDCR_EL2::TPM::SET + MDCR_EL2::HPMN.val(Pmcr::COUNTERS.read(mrs!("pmcr_el0")));
        msr!("pmcr_el0"; 0);
        msr!("pmuserenr_el0"; 0);
    }
    MDCR_EL2.write(debug);
    OSLAR_EL1.set(0);

    CNTHCTL_EL2.write(CNTHCTL_EL2::EL1PCEN::SET + CNTHCTL_EL2::EL1PCTEN::SET);
    CNTVOFF_EL2.set(0);
    CNTV_CTL_EL0.set(0);
    CNTP_CTL_EL0.set(0);
    set_alarm(NEVER);
    msr!("vpidr_el2"; MIDR_EL1.get());
    VTCR_EL2.set(STAGE2_SHAPE | VTCR_EL2::RES1::SET.value);
    VTTBR_EL2.set(0);
    isb(SY);
}

pub(super) fn vmid(domain: DomainId) -> u64 {
    domain.index() as u64 + 1
}

/// Makes the tables at `root` the stage 2 of whatever runs on this core.
pub fn use_stage2(domain: DomainId, root: PhysAddr) {
    VTTBR_EL2.set(VTTBR_EL2::VMID.val(vmid(domain)).value | root.0);
    isb(SY);
}

/// Drops every core's cached translations of one of `domain`'s addresses.
pub fn forget_mapping(domain: DomainId, address: u64) {
    dsb(ISH);
    // SAFETY: dropping guests' TLB entries changes no translation.
    unsafe {
        if VTTBR_EL2.read(VTTBR_EL2::VMID) == vmid(domain) {
            // Entries that combine both stages cannot be found by their stage-2 address.
            let page = address / PAGE;
            asm!("tlbi ipas2e1is, {}", "dsb ish", "tlbi vmalle1is", in(reg) page, options(nostack));
        } else {
            asm!("tlbi alle1is", options(nostack));
        }
    }
    complete_writes();
}

/// Drops every core's cached translations for every domain.
pub fn forget_all_mappings() {
    dsb(ISH);
    // SAFETY: dropping guests' TLB entries changes no translation.
    unsafe { asm!("tlbi alle1is", options(nostack)) };
    complete_writes();
}

/// The same for this core alone, which has the domain's stage 2. That is enough for a domain with one
/// core, and keeps its paging from slowing the others.
pub fn forget_mapping_locally(address: u64) {
    dsb(ISH);
    // SAFETY: as above.
    unsafe {
        asm!("tlbi ipas2e1, {}", "dsb nsh", "tlbi vmalle1", "dsb nsh", "isb",
            in(reg) address / PAGE, options(nostack));
    }
}

/// Drops this core's cached instructions.
pub fn forget_instructions_locally() {
    // SAFETY: the cache holds nothing that memory does not.
    unsafe { asm!("ic iallu", "dsb nsh", "isb", options(nostack)) };
}

/// Drops this core's cached translations and instructions for its current domain.
pub fn forget_guest_locally() {
    // SAFETY: neither cache holds anything that memory does not.
    unsafe {
        asm!(
            "isb",
            "tlbi vmalls12e1",
            "ic iallu",
            "dsb nsh",
            "isb",
            options(nostack)
        )
    };
}

/// Waits until table walkers, devices and other cores can see this core's writes.
pub fn complete_writes() {
    dsb(SY);
    isb(SY);
}

/// The address of a stage-2 translation fault.
#[inline(always)]
pub fn unmapped_address() -> GuestAddr {
    GuestAddr((Hpfar::PAGE.read(mrs!("hpfar_el2")) * PAGE) | (FAR_EL2.get() % PAGE))
}

/// The address of any abort. `None` if the guest's own tables no longer lead there.
pub fn abort_address(syndrome: Syndrome) -> Option<GuestAddr> {
    if syndrome.is_table_walk() && syndrome.has_page() {
        return Some(GuestAddr(unmapped_address().0 / PAGE * PAGE));
    }
    if syndrome.has_page() {
        return Some(unmapped_address());
    }
    translate(FAR_EL2.get())
}

/// Where the running guest's own tables lead its virtual `address`.
pub fn translate(address: u64) -> Option<GuestAddr> {
    let guests_par = mrs!("par_el1");
    // SAFETY: AT only writes PAR_EL1, which is put back. From EL2, it reports faults there too.
    unsafe { asm!("at s1e1r, {}", "isb", in(reg) address, options(nostack)) };
    let par = mrs!("par_el1");
    msr!("par_el1"; guests_par);
    (!Par::FAILED.is_set(par)).then_some(GuestAddr(Par::PAGE.read(par) * PAGE + address % PAGE))
}

/// The counter.
pub fn ticks() -> u64 {
    isb(SY);
    CNTPCT_EL0.get()
}

/// The counter's ticks in a second.
pub fn frequency() -> u64 {
    CNTFRQ_EL0.get()
}

/// Milliseconds since the counter started.
pub fn now() -> u64 {
    ticks() / ticks_per_millisecond()
}

/// The counter's ticks in a millisecond.
pub fn ticks_per_millisecond() -> u64 {
    (frequency() / 1000).max(1)
}

/// The counter's ticks in so many microseconds, which are few.
pub fn ticks_in(microseconds: u64) -> u64 {
    frequency().wrapping_mul(microseconds) / 1_000_000
}

/// A time that the counter does not reach.
pub const NEVER: u64 = u64::MAX;

/// Has this core's EL2 timer interrupt from `deadline` on, in [`ticks`].
pub fn set_alarm(deadline: u64) {
    msr!("cnthp_cval_el2"; deadline);
    CNTHP_CTL_EL2.write(CNTHP_CTL_EL2::ENABLE.val((deadline != NEVER).into()));
    isb(SY);
}

/// Sleeps until an interrupt is pending. EL2 keeps interrupts masked, and asks the GIC for them.
pub fn sleep() {
    dsb(SY);
    aarch64_cpu::asm::wfi();
}

/// Marks one turn of a short wait for another core.
pub fn relax() {
    // SAFETY: a hint.
    unsafe { asm!("yield", options(nomem, nostack)) };
}

/// Has an emulator put this core's thread to sleep until every other running core has had a turn,
/// as it must for any broadcast TLB maintenance.
pub fn let_others_run() {
    // SAFETY: dropping a TLB entry changes no translation.
    unsafe { asm!("tlbi vale2is, xzr", "dsb ish", options(nostack)) };
}

/// Asks the firmware to start a core at the hypervisor's entry point. True if it did.
pub fn firmware_start_core(core: CoreId) -> bool {
    let entry = super::boot::entry_point();
    firmware_call(psci::CPU_ON | psci::WIDE, core.index() as u64, entry.0) == psci::SUCCESS
}

/// Asks the firmware to turn the board off.
pub fn firmware_power_off() {
    firmware_call(psci::SYSTEM_OFF, 0, 0);
}

fn firmware_call(function: u32, first: u64, second: u64) -> i64 {
    let result;
    // SAFETY: the firmware keeps the calling convention, and neither function touches our memory.
    unsafe {
        asm!("smc #0", inout("x0") i64::from(function) => result, in("x1") first, in("x2") second,
            in("x3") 0, clobber_abi("C"), options(nostack));
    }
    result
}
