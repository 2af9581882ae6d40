//! Instructions and system registers that act on the real core, beyond the guest.

use core::arch::asm;
use core::sync::atomic::Ordering::Relaxed;

use bartizan_guest::exception::catch;
use bartizan_guest::println;

use crate::witness::spare_words;

/// Runs one instruction on `$value`, which is `x0`. Gives `None` if it is undefined.
macro_rules! attempt {
    ($value:expr, $($text:tt)+) => {
        catch(|| {
            let mut value: u64 = $value;
            // SAFETY: the hypervisor must make these harmless, to this guest as well.
            unsafe { asm!(concat!($($text)+), inout("x0") value, options(nostack)) };
            value
        })
        .ok()
    };
}

/// Sets every bit of each register, and prints `kept NAME` if that changed what it reads as.
macro_rules! set_every_bit {
    ($($name:literal),* $(,)?) => {$(
        let before = attempt!(0, "mrs x0, ", $name);
        attempt!(u64::MAX, "msr ", $name, ", x0");
        if attempt!(0, "mrs x0, ", $name) != before {
            println!("kept {}", $name);
        }
    )*};
}

/// Tries them all, and then prints what it could see of the PMU and whether it lost any data.
pub fn poke() {
    let lost = invalidate_by_set_and_way();
    attempt!(0, "ic ialluis");
    attempt!(0, "tlbi vmalle1is");

    set_every_bit!("actlr_el1");
    // The Cortex-A72's L2CTLR, L2ECTLR, L2ACTLR, CPUACTLR, CPUECTLR and CPUMERRSR.
    set_every_bit!("s3_1_c11_c0_2", "s3_1_c11_c0_3", "s3_1_c15_c0_0");
    set_every_bit!("s3_1_c15_c2_0", "s3_1_c15_c2_1", "s3_1_c15_c2_2");
    // Its RAMINDEX, which reads the caches' contents.
    attempt!(0, "sys #0, c15, c4, #0, x0");

    // The PMU is the guest's own, and has one event counter.
    attempt!(u64::MAX, "msr pmcr_el0, x0");
    attempt!(u64::MAX, "msr pmcntenset_el0, x0");
    attempt!(u64::MAX, "msr pmintenset_el1, x0");
    attempt!(u64::MAX, "msr pmovsset_el0, x0");
    let counters = attempt!(0, "mrs x0, pmcr_el0").unwrap_or(0) >> 11 & 0x1F;

    // Self-hosted debug is the guest's own, so these may stick.
    attempt!(u64::MAX, "msr dbgbvr0_el1, x0");
    attempt!(u64::MAX, "msr dbgbcr0_el1, x0");
    attempt!(u64::MAX, "msr dbgwvr0_el1, x0");
    attempt!(u64::MAX, "msr dbgwcr0_el1, x0");
    attempt!(1, "msr osdlr_el1, x0");
    attempt!(0, "msr oslar_el1, x0");
    attempt!(0, "mrs x0, mdrar_el1");
    attempt!(0, "mrs x0, dbgdtr_el0");

    let forbidden = [
        attempt!(0, "mrs x0, hcr_el2"),
        attempt!(0, "msr vttbr_el2, x0"),
        attempt!(0, "msr cnthp_ctl_el2, x0"),
        attempt!(0, "tlbi alle1is"),
    ];
    let allowed = forbidden.iter().flatten().count();
    println!("poked lost={lost} counters={counters} el2={allowed}");
}

/// Returns how many freshly written words the invalidation threw away.
fn invalidate_by_set_and_way() -> usize {
    let words = || spare_words().take(4096);
    words().for_each(|word| word.store(1, Relaxed));
    for (level, way) in [(0, 0), (0, 1), (1, 0), (1, 15), (7, 15)] {
        for set in 0..16 {
            let line = way << 28 | set << 6 | level << 1;
            attempt!(line, "dc isw, x0");
            attempt!(line, "dc csw, x0");
            attempt!(line, "dc cisw, x0");
        }
    }
    words().filter(|word| word.swap(0, Relaxed) != 1).count()
}
