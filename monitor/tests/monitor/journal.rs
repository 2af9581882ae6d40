//! Details and notices reach the console and the proxy, and cannot flood either.

use bartizan_abi::detail::Detail;
use bartizan_abi::wire::{Finding, Report};
use bartizan_monitor_runtime::Exit;

use crate::TAMPERED;
use crate::rig::Rig;

fn lines(rig: &Rig, start: &str) -> usize {
    let log = rig.platform.log.iter();
    log.filter(|line| line.starts_with(start)).count()
}

#[test]
fn the_first_findings_detail_stays_and_each_further_place_is_logged_once_up_to_a_limit() {
    let mut rig = Rig::watching();
    for (addresses, logged) in [(vec![1, 2, 1, 2], 2), (Vec::from_iter(0..99), 16)] {
        rig.platform
            .exits
            .extend(addresses.into_iter().map(|address| {
                Exit::Reported(
                    Finding {
                        address,
                        ..TAMPERED
                    },
                    Detail::new(address),
                )
            }));
        rig.run_until(|platform| platform.exits.is_empty());
        assert_eq!(lines(&rig, "finding: "), logged);
        assert_eq!(rig.heartbeat().detail.as_str(), "1");
    }
}

#[test]
fn notices_go_to_the_proxy_leave_the_verdict_clean_and_are_rate_limited() {
    let mut rig = Rig::watching();
    let notices = (0..99).map(|number| Exit::Noticed(Detail::new(number)));
    rig.platform.exits.extend(notices);
    assert_eq!(rig.next_report(), Report::Notice(Detail::new(0)));
    rig.run_until(|platform| platform.exits.is_empty());
    assert_eq!(lines(&rig, "notice: "), 16);
    assert_eq!(rig.heartbeat().finding, None);
}
