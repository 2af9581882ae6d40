//! Checks each core's vector base, translation base and MMU controls.
//!
//! Linux rewrites some of them on every system call, so they are sampled and never trapped. A
//! sample is of one instant, and a running core never passes through a wrong value: one bad sample
//! is a finding.

use bartizan_payload::{ControlRegisters, Finding, PAGE, Source, Watched};

use crate::linux::{Linux, SCTLR_M, USER_TABLE_DISTANCE};
use crate::verdicts::{GracePeriod, Verdicts};

/// SCTLR_EL1's M, C, I, WXN and EE. Linux changes others as it switches tasks.
const CONTROLS: u64 = SCTLR_M | 1 << 2 | 1 << 12 | 1 << 19 | 1 << 25;
/// TCR_EL1's fields for high addresses, from T1SZ to TG1, with HPD1 and DS.
const SHAPE: u64 = 0xFFFF << 16 | 1 << 42 | 1 << 59;
/// TTBR1_EL1 without its ASID and CnP.
const TABLE: u64 = (1 << 48) - 2;
const VECTORS_SIZE: u64 = 2048;

pub fn check<W: Watched>(linux: &Linux<W>, verdicts: &mut Verdicts<W>) {
    for core in 0..linux.watched.cores() {
        let Some(sample) = linux.watched.registers(core) else {
            continue;
        };
        // A core comes out of reset like this, and sets its vector base last.
        if sample.sctlr & SCTLR_M == 0 || sample.vbar == 0 {
            let source = Source::CORE_REGISTER;
            let ControlRegisters { sctlr, vbar, .. } = sample;
            let detail = format_args!(
                "core {core} runs outside the kernel: SCTLR_EL1 {sctlr:#x}, VBAR_EL1 {vbar:#x}"
            );
            verdicts.suspect(
                GracePeriod::Long,
                Finding { source, address: 0 },
                core as u64,
                detail,
            );
            continue;
        }
        for (name, expected, found) in expectations(linux, sample) {
            if expected != found {
                let detail =
                    format_args!("{name} of core {core}: expected {expected:#x}, found {found:#x}");
                verdicts.find(Source::CORE_REGISTER, found, detail);
            }
        }
    }
}

/// Each register's name, the legal value that is nearest to the sample, and the sample.
fn expectations<W: Watched>(
    linux: &Linux<W>,
    sample: ControlRegisters,
) -> [(&'static str, u64, u64); 5] {
    let usual = linux.placement.registers;
    let trampoline = linux.placement.trampoline;
    let [plain, hardened] = linux
        .header
        .vectors
        .map(|offset| linux.address(offset.into()));
    let is_among = |first: u64, count: u64| {
        let distance = sample.vbar.wrapping_sub(first);
        distance.is_multiple_of(VECTORS_SIZE) && distance / VECTORS_SIZE < count
    };
    let in_trampoline = (trampoline.size / VECTORS_SIZE).min(4);
    let vbar = if is_among(hardened, 3) || is_among(trampoline.start, in_trampoline) {
        sample.vbar
    } else {
        plain
    };
    let ttbr1 = match usual.ttbr1.wrapping_sub(sample.ttbr1 & TABLE) {
        PAGE => sample.ttbr1,
        USER_TABLE_DISTANCE if trampoline.size != 0 => sample.ttbr1,
        _ => sample.ttbr1 & !TABLE | usual.ttbr1,
    };
    [
        ("VBAR_EL1", vbar, sample.vbar),
        ("TTBR1_EL1", ttbr1, sample.ttbr1),
        (
            "TCR_EL1",
            sample.tcr & !SHAPE | usual.tcr & SHAPE,
            sample.tcr,
        ),
        (
            "SCTLR_EL1",
            sample.sctlr & !CONTROLS | usual.sctlr & CONTROLS,
            sample.sctlr,
        ),
        ("MAIR_EL1", usual.mair, sample.mair),
    ]
}
