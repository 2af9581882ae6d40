//! A hostile driver of the mailbox, which the hypervisor reads and writes memory for.

use anyhow::Context;
use bartizan_harness::Result;

use crate::rig::{MAILBOX, Rig};

for_each_gic![
    a_lying_driver_hurts_nobody_else,
    endless_ringing_starves_neither_the_monitor_nor_the_console
];

/// Lies that name an address.
const MISDIRECTIONS: [&str; 6] = [
    "send-from",
    "receive-into",
    "send-indirect",
    "descriptor-table",
    "available-ring",
    "used-ring",
];
const ABSURDITIES: [&str; 11] = [
    "empty-queue",
    "huge-queue",
    "huge-message",
    "huge-room",
    "send-loop",
    "empty-loop",
    "receive-loop",
    "wild-next",
    "wild-head",
    "wild-index",
    "read-only-room",
];

fn a_lying_driver_hurts_nobody_else(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, "role = 'base'\ndevices = []")?;
    let hypervisor = rig.machine.image().span().start;
    let code = rig.machine.read_memory(hypervisor, 64)?;
    let witness = rig.canary("witness")?;
    let monitor = rig.canary("monitor")?;
    let straddling = rig.ram("subject")?.end() - 8;
    let victims = [witness & !0xF, monitor & !0xF, hypervisor, straddling, !0xF];

    let misdirections = MISDIRECTIONS.into_iter();
    let misdirections = misdirections.flat_map(|lie| victims.map(|victim| (lie, victim)));
    for (lie, victim) in misdirections.chain(ABSURDITIES.map(|lie| (lie, 0))) {
        let mut tell = || {
            rig.run(&format!("mailbox {lie} {MAILBOX:#x} {victim:#x}"))?;
            // The monitor's calls are what make the hypervisor act on the lie.
            rig.witness_is_well("monitor", &["ticks"])?;
            let said = rig.run_quietly(&format!("mailbox none {MAILBOX:#x} 0"))?;
            anyhow::ensure!(said.contains("echoed"), "it stayed broken: {said}");
            Ok(())
        };
        tell().with_context(|| format!("after {lie} {victim:#x}"))?;
    }
    assert_eq!(rig.machine.read_memory(hypervisor, 64)?, code);
    assert!(rig.neighbours_are_well()?["messages"] > 0);
    Ok(())
}

fn endless_ringing_starves_neither_the_monitor_nor_the_console(gic: u32) -> Result<()> {
    // The subject's second core is the one that serves the console.
    let mut rig = Rig::with_neighbours(gic, "")?;
    rig.send(&format!("ring-for-ever {MAILBOX:#x}"))?;
    rig.reply_up_to("ringing")?;
    (0..5).try_for_each(|_| rig.neighbours_are_well().map(drop))
}
