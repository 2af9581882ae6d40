use bartizan_abi::call::{self, AlarmSource};
use bartizan_abi::control::Request;
use bartizan_abi::hooks::{IS_LISTED, NO, PATH_ROOM, Question, UNANSWERED, YES};
use bartizan_abi::image::PAGE;
use bartizan_abi::measure::{EXTEND, Entry, JUDGE, READ_LIST, READ_STATE, State};

use zerocopy::IntoBytes;

use super::*;
use crate::domain::Measurer;
use crate::fake::system::*;
use crate::fake::{BUFFER, Driver, Rig, request};
use crate::memory::tables::Attributes;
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

const TRAPPED: u64 = BUFFER + 2 * PAGE;

fn trap(rig: &Rig, domain: usize, page: u64) -> Result<(), Refusal> {
    measurer::trap_page(rig.caller(domain), GuestAddr(page))
}

fn is_writable(rig: &Rig) -> bool {
    let mapped = rig.domain(BASE).stage2.lock().lookup(TRAPPED);
    mapped.unwrap().1 == Attributes::GUEST_RAM
}

#[test]
fn a_hook_is_answered_wherever_its_question_lies() {
    let rig = Rig::new();
    let ram = rig.domain(BASE).ram();
    let ask = |at: u64, answer, argument, path: &[u8]| {
        let question = Question {
            answer,
            argument,
            digest: [at as u8; _],
        };
        let bytes = [question.as_bytes(), path].concat();
        ram.write(GuestAddr(at), &bytes).unwrap();
        rig.hv.measurements.answer(rig.caller(BASE), at)?;
        ram.get::<u64>(GuestAddr(at)).ok()
    };
    // The end of a page falls after the question, in its digest, and in its path.
    for at in [BUFFER, BUFFER + PAGE - 24, BUFFER + PAGE - 56] {
        assert_eq!(ask(at, UNANSWERED, IS_LISTED, b""), Some(NO));
        assert_eq!(ask(at, UNANSWERED, JUDGE, b"no path\0"), Some(NO));
        assert_eq!(ask(at, UNANSWERED, JUDGE, b"/usr/bin/true\0"), Some(YES));
        assert_eq!(ask(at, UNANSWERED, IS_LISTED, b""), Some(YES));
    }
    assert_eq!(ask(BUFFER, YES, IS_LISTED, b""), None);
    assert_eq!(ask(BUFFER + 4, UNANSWERED, IS_LISTED, b""), None);
    assert_eq!(ask(BUFFER, UNANSWERED, JUDGE, &[b'/'; PATH_ROOM]), None);
    assert_eq!(rig.hv.measurements.answer(rig.caller(BASE), !7), None);
}

#[test]
fn only_the_measuring_domain_traps_a_page_and_only_one_of_its_own() {
    let rig = Rig::new();
    assert_eq!(trap(&rig, SANDBOX, TRAPPED), Err(Refusal::NotMeasured));
    for page in [0, TRAPPED + 8, !0 - PAGE + 1] {
        assert_eq!(trap(&rig, BASE, page), Err(Refusal::Malformed));
    }
    assert_eq!(trap(&rig, BASE, TRAPPED), Ok(()));
    assert!(!is_writable(&rig));
    assert_eq!(trap(&rig, BASE, BUFFER), Err(Refusal::Malformed));
}

#[test]
fn a_measurer_that_has_not_started_is_missed_when_a_mailbox_opens() {
    let rig = Rig::new();
    Driver::open(rig.domain(BASE), Port::Monitor(rig.domain(EYES).id));
    measurer::follow(rig.caller(BASE));
    assert_eq!(rig.alarms(), [(AlarmSource::Measurer, 1)]);
    assert_eq!(trap(&rig, BASE, TRAPPED), Err(Refusal::Malformed));
}

#[test]
fn a_measurer_that_has_gone_is_reported_until_the_next_boot() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Measurer);
    trap(&rig, BASE, TRAPPED).unwrap();
    let findings = |is_open| {
        port.set_open(is_open);
        measurer::follow(rig.caller(BASE));
        rig.alarms()
    };
    let after_a_release = || {
        rig.call(EYES, call::RELEASE, &[0]).unwrap();
        rig.alarms()
    };
    let lost = [(AlarmSource::Measurer, 1)];
    assert_eq!(findings(true), []);
    assert_eq!(findings(false), lost);
    assert!(is_writable(&rig));
    assert_eq!(findings(true), []);
    assert_eq!(after_a_release(), lost);
    measurer::end(rig.domain(BASE), Measurer::Awaited);
    assert_eq!(after_a_release(), []);
}
