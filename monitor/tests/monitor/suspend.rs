//! A suspend loses datagrams, which neither end of the link may take for tampering.

use std::time::Duration;

use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use bartizan_abi::management::ManagementResponse;

use crate::rig::{CONNECTION, JOB, Rig};

fn resume(rig: &mut Rig) {
    rig.platform.has_resumed = true;
    rig.platform.mailbox_full = false;
}

fn expect(rig: &mut Rig, datagram: ToAgent) {
    assert_eq!(ToAgent::decode(&rig.next_datagram()), Some(datagram));
}

#[test]
fn a_frame_that_follows_a_lost_one_is_not_rejected() {
    let mut rig = Rig::watching();
    rig.challenge(1);
    rig.platform.inbox.clear();
    resume(&mut rig);
    rig.challenge(2);
    expect(&mut rig, ToAgent::Close(CONNECTION));
    expect(&mut rig, ToAgent::Close(CONNECTION));
    rig.connect();
    assert_eq!(rig.heartbeat().finding, None);
}

#[test]
fn no_frame_is_sent_after_one_that_may_be_lost() {
    let mut rig = Rig::watching();
    rig.platform.mailbox_full = true;
    rig.challenge(1);
    rig.run_for(JOB);
    resume(&mut rig);
    expect(&mut rig, ToAgent::Close(CONNECTION));
    rig.connect();
    assert!(rig.heartbeat().reference);
}

#[test]
fn a_shutdown_notice_waits_for_a_new_connection_but_not_for_ever() {
    for reconnects in [true, false] {
        let mut rig = Rig::watching();
        resume(&mut rig);
        rig.post(ToMonitor::ShuttingDown(5));
        expect(&mut rig, ToAgent::Close(CONNECTION));
        rig.run_for(Duration::from_secs(2));
        assert!(rig.platform.sent.is_empty());
        if reconnects {
            rig.connect();
            assert_eq!(
                ManagementResponse::decode(&rig.next_message()),
                Some(ManagementResponse::ShutdownNotice)
            );
        } else {
            expect(&mut rig, ToAgent::ShutdownStored(5, false));
        }
    }
}
