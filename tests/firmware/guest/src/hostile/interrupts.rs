//! Reaching for cores and interrupts that belong to others.

use core::time::Duration;

use bartizan_guest::gic::register::{gicd, gicr};
use bartizan_guest::gic::{DEFAULT_PRIORITY, FIRST_SPI, Targets};
use bartizan_guest::psci::function::{AFFINITY_INFO, CPU_ON, WIDE};
use bartizan_guest::psci::status::INVALID_PARAMETERS;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine, println};

use crate::gic::{self, gic};
use crate::psci::{arrive_address, call};

/// The most INTIDs that the architecture allows, whatever the distributor admits to.
const ALL_INTIDS: usize = 1020;

fn write_all_bits(offset: usize) {
    for word in (0..ALL_INTIDS / 8).step_by(4) {
        gic().distributor.write(offset + word, u32::MAX);
    }
    for own in (0..cores::count()).filter_map(|core| gic().redistributor(core)) {
        own.write(gicr::SGI_FRAME + offset, u32::MAX);
    }
}

fn route_all(core: usize) {
    for intid in FIRST_SPI as usize..ALL_INTIDS {
        if gic::is_v2() {
            gic().distributor.write8(gicd::ITARGETSR + intid, 1 << core)
        } else {
            gic()
                .distributor
                .write64(gicd::IROUTER + 8 * intid, core as u64)
        }
    }
}

/// Raises every interrupt on every core that a board can have, and then leaves every interrupt
/// disabled, active and as slow as can be, with the distributor off. Returns only once a line is
/// typed, so that the host can look at the neighbours meanwhile.
pub fn meddle() {
    gic::start_afresh();
    write_all_bits(gicd::ISENABLER);
    for core in 0..cores::MAX {
        route_all(core);
        write_all_bits(gicd::ISPENDR);
        (0..16).for_each(|intid| gic().send_sgi(intid, Targets::List(1 << core)));
        write_all_bits(gicd::ICPENDR);
    }
    for targets in [Targets::List(0xFF), Targets::Others] {
        (0..16).for_each(|intid| gic().send_sgi(intid, targets));
    }
    write_all_bits(gicd::ICENABLER);
    write_all_bits(gicd::ISACTIVER);
    for word in (0..ALL_INTIDS).step_by(4) {
        gic().distributor.write(gicd::IPRIORITYR + word, u32::MAX);
    }
    gic().set_distributing(false);
    println!("meddled");
    // With its GIC in this state, nothing could wake the core from WFI.
    while bartizan_guest::console::read() != Some(b'\n') {}
}

/// Claims every interrupt for a while, and prints `overheard COUNT`.
pub fn listen() {
    let timer = Timer::Virtual;
    gic::start_afresh();
    route_all(0);
    write_all_bits(gicd::ISENABLER);
    gic::enable(timer.intid(), DEFAULT_PRIORITY - 0x10);
    timer.fire_after(Duration::from_millis(100));
    let mut overheard = 0;
    loop {
        match gic().acknowledge().inspect(|&it| gic().end(it)) {
            Some(interrupt) if interrupt.intid() == timer.intid() => break,
            Some(_) => overheard += 1,
            None => aarch64_cpu::asm::wfi(),
        }
    }
    println!("overheard {overheard}");
}

/// Tries to start and to ask about every core but its own. Prints `accepted COUNT`.
pub fn aim_psci() {
    let clusters = [0, 1 << 8, 1 << 16, 1 << 32];
    let targets = clusters.into_iter().flat_map(|it| it..it + 16);
    let mut accepted = 0;
    for target in targets.filter(|target| !machine().cores.contains(target)) {
        let widths: &[u32] = if target >> 32 == 0 {
            &[!0, !WIDE]
        } else {
            &[!0]
        };
        for width in widths {
            let started = call(CPU_ON & width, [target, arrive_address(), 0]);
            let asked = call(AFFINITY_INFO & width, [target, 0, 0]);
            accepted += u32::from([started, asked] != [INVALID_PARAMETERS; 2]);
        }
    }
    println!("accepted {accepted}");
}
