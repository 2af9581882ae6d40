//! A boot that crashes is reported with its own words, and is no finding.

use bartizan_abi::crash::Crashes;
use bartizan_abi::detail::Detail;
use bartizan_abi::mailbox::BaselineOutcome;
use bartizan_abi::wire::Report;

use crate::rig::{JOB, Rig};

const PANIC: &str = "Kernel panic - not syncing: VFS: Unable to mount root fs";

#[test]
fn the_boots_that_failed_are_told_of_once_a_later_one_connects() {
    let mut rig = Rig::booted();
    for words in [
        "no panic".to_owned(),
        format!("[ 1.2] {PANIC}\r\nCall trace:\r\n"),
    ] {
        rig.platform.console += &words;
        rig.platform.generation += 2;
        rig.run_for(JOB);
    }
    let logged = [
        "boot 1 failed: it ended before it asked for a reference".to_owned(),
        format!("boot 2 failed: {PANIC}"),
    ];
    assert_eq!(rig.platform.log, logged);

    rig.connect();
    let count = 2;
    let cause = Detail::new(PANIC);
    assert_eq!(rig.next_report(), Report::Crashes(Crashes { count, cause }));
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    assert_eq!(rig.heartbeat().finding, None);

    // The panic is still among the console's last lines, but is not this boot's.
    rig.platform.console += "reboot: Restarting system\r\n";
    rig.reboot();
    rig.challenge(1);
    assert!(matches!(rig.next_report(), Report::Reply(..)));
}
