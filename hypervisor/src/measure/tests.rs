use bartizan_abi::call::{self, AlarmSource};
use bartizan_abi::control::Request;
use bartizan_abi::measure::{EXTEND, Entry, READ_LIST, READ_STATE, State};

use super::*;
use crate::fake::system::*;
use crate::fake::{BUFFER, Driver, Rig, request};
use crate::vdev::ports::Port;

#[test]
fn the_monitor_reads_what_the_base_has_listed_and_no_other_domain_can_list() {
    let rig = Rig::new();
    let extend: Request = request(EXTEND, 0, 0);
    let body = [&[9; 32][..], b"/bin/sh"].concat();
    assert_eq!(rig.request(SANDBOX, extend, &body), Err(Refusal::Denied));
    assert_eq!(rig.request(BASE, extend, &body), Ok(vec![]));

    rig.call(EYES, READ_STATE, &[BUFFER]).unwrap();
    let state: State = rig.domain(EYES).ram().get(GuestAddr(BUFFER)).unwrap();
    assert_eq!(state.entries, 2);
    assert_eq!(
        rig.call(EYES, READ_LIST, &[BUFFER, u64::MAX, 0]),
        Ok(state.bytes)
    );
    let list = rig.read(EYES, BUFFER, state.bytes);
    let mut rest = &list[..];
    let last = core::iter::from_fn(|| Entry::take(&mut rest))
        .last()
        .unwrap();
    assert_eq!((last.digest, last.name), ([9; 32], &b"/bin/sh"[..]));
}

#[test]
fn a_measurer_that_has_gone_is_reported_until_the_next_boot() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Measurer);
    let findings = |is_open| {
        port.set_open(is_open);
        measurer::follow(rig.caller(BASE), &rig.hv.scaler);
        rig.alarms()
    };
    let after_a_release = || {
        rig.call(EYES, call::RELEASE, &[0]).unwrap();
        rig.alarms()
    };
    let lost = [(AlarmSource::Measurer, 1)];
    assert_eq!(findings(true), []);
    assert_eq!(findings(false), lost);
    assert_eq!(findings(true), []);
    assert_eq!(after_a_release(), lost);
    rig.domain(BASE).reset_devices();
    assert_eq!(after_a_release(), []);
}
