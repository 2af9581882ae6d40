//! A driver that never lets its mailbox rest, beside the monitor that works the other end.

use bartizan_harness::Result;

use crate::rig::{MAILBOX, Rig};

for_each_gic![endless_ringing_starves_neither_the_monitor_nor_the_console];

fn endless_ringing_starves_neither_the_monitor_nor_the_console(gic: u32) -> Result<()> {
    // The subject's second core is the one that serves the console.
    let mut rig = Rig::with_neighbours(gic, "")?;
    let said = rig.run_quietly(&format!("echo-by-mailbox {MAILBOX:#x}"))?;
    assert!(said.contains("echoed"), "{said}");
    assert!(rig.neighbours_are_well()?["messages"] > 0);

    rig.send(&format!("ring-for-ever {MAILBOX:#x}"))?;
    rig.reply_up_to("ringing")?;
    (0..5).try_for_each(|_| rig.neighbours_are_well().map(drop))
}
