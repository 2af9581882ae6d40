use bartizan_abi::control::operation::{DOWNLOAD, INSTALL, LEND, RECLAIM, RESTART, STATUS, SWITCH};
use bartizan_abi::control::{self, Refusal, Request, Status, operation, reset, state};
use bartizan_abi::image::Load;
use bartizan_abi::machine::RAM;
use proptest::prelude::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::*;
use crate::fake::platform::{Event, FakeContext, syndrome, take_events};
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig, id, request};
use crate::testing::core;

/// A second sandbox, in the systems that have one.
const TWIN: usize = 4;

const CPU_SUSPEND: u32 = 0x8400_0001;
const CPU_OFF: u32 = 0x8400_0002;
const CPU_ON: u32 = 0xC400_0003;
const SYSTEM_RESET: u32 = 0x8400_0009;

fn ask(rig: &Rig, operation: u16, domain: usize, core: u32) -> Result<(), Refusal> {
    rig.request(BASE, request(operation, domain, core), &[])
        .map(drop)
}

fn status(rig: &Rig, domain: usize) -> Status {
    let data = rig.request(BASE, request(STATUS, domain, 0), &[]);
    Status::read_from_bytes(&data.unwrap()).unwrap()
}

#[test]
fn only_an_smc_is_skipped_and_only_immediate_zero_is_a_call() {
    let rig = Rig::new();
    for (class, immediate, pc, x0) in [
        (class::HVC, 0, 0, Error::Denied as u64),
        (class::SMC, 0, 4, Error::Denied as u64),
        (class::SMC, 1, 4, Error::NotSupported as u64),
    ] {
        let mut context = FakeContext::default();
        context.set(0, call::SLEEP.into());
        handle(
            rig.hv,
            rig.domain(BASE),
            &mut context,
            syndrome(class, immediate),
        );
        assert_eq!((context.pc(), context.get(0)), (pc, x0));
    }
}

#[test]
fn psci_wakes_the_core_that_it_turns_on_and_leaves_the_rest_to_the_run_loop() {
    let mut rig = Rig::new();
    assert_eq!(rig.call(BASE, CPU_ON, &[1, RAM + 8, 42]), Ok(0));
    assert_eq!(take_events(), [Event::Kick(1)]);
    let start = rig.begin(1).start.unwrap();
    assert_eq!((start.entry, start.argument), (RAM + 8, 42));

    let next = |function| rig.hypercall(BASE, function, &[]).0;
    assert_eq!(next(CPU_SUSPEND), Next::Standby);
    assert_eq!(next(CPU_OFF), Next::TurnOff);
    assert_eq!(next(SYSTEM_RESET), Next::Halt(Halt::Restart));
}

#[test]
fn a_monitors_calls_are_denied_to_any_other_domain() {
    let rig = Rig::new();
    for function in [
        call::MAILBOX_RECEIVE,
        call::MAILBOX_SEND,
        call::WATCH_GENERATION,
        call::TAKE_ALARM,
        call::SLEEP,
        call::WATCH_REGISTERS,
        call::MAY_LOAD_PAYLOAD,
        call::ENFORCE,
        call::WATCH_CONSOLE,
        call::RELEASE,
        measure::READ_STATE,
        measure::READ_LIST,
        measure::ADMIT_PAYLOAD,
        measure::RETIRE,
        measure::LIST_ANEW,
        policy::TAKE_AUDIT,
    ] {
        for domain in [BASE, SANDBOX, PAGED] {
            let result = rig.call(domain, function, &[BUFFER, 8, 0]);
            assert_eq!(result, Err(Error::Denied), "{function:#x}");
        }
    }
}

#[test]
fn a_core_goes_to_a_sandbox_on_to_another_and_back() {
    let rig = Rig::with(&[], |domains| add_twin(domains, SANDBOX));
    for (operation, named, owner) in [
        (LEND, SANDBOX, SANDBOX),
        (SWITCH, TWIN, TWIN),
        (RECLAIM, TWIN, BASE),
    ] {
        assert_eq!(ask(&rig, operation, named, 1), Ok(()));
        assert_eq!(rig.hv.scaler.lock().owner(core(1)), Some(id(owner)));
        assert_eq!(take_events(), [Event::Kick(1)]);
        assert_eq!(status(&rig, owner).cores & 0b10, 0b10);
    }
}

#[test]
fn a_request_that_is_refused_or_rehearsed_changes_nothing() {
    let rig = Rig::new();
    let before = (**rig.hv.scaler.lock()).clone();
    let lend = |domain, core| request(LEND, domain, core);
    let good = lend(SANDBOX, 1);
    for (caller, request, refusal) in [
        (BASE, Request { version: 2, ..good }, Refusal::Unsupported),
        (BASE, request(0x7FFF, SANDBOX, 1), Refusal::Unsupported),
        (
            BASE,
            Request {
                argument: 2,
                ..good
            },
            Refusal::Malformed,
        ),
        (BASE, lend(9, 1), Refusal::NoSuchDomain),
        (BASE, lend(PAGED, 1), Refusal::NotASandbox),
        (BASE, lend(SANDBOX, 0), Refusal::LastCore),
        (BASE, lend(SANDBOX, 2), Refusal::NotLendable),
        (BASE, lend(SANDBOX, 99), Refusal::NotLendable),
        (BASE, request(SWITCH, SANDBOX, 1), Refusal::NotLent),
        (BASE, request(RECLAIM, SANDBOX, 1), Refusal::NotLent),
        (
            BASE,
            request(operation::PAGING, SANDBOX, 0),
            Refusal::NotPaged,
        ),
        (EYES, good, Refusal::Denied),
        (EYES, lend(PAGED, 1), Refusal::Denied),
    ] {
        assert_eq!(
            rig.request(caller, request, &[]),
            Err(refusal),
            "{request:?}"
        );
    }
    let argument = control::REHEARSE;
    assert_eq!(
        rig.request(BASE, Request { argument, ..good }, &[]),
        Ok(vec![])
    );
    assert_eq!(**rig.hv.scaler.lock(), before);
}

/// The base has cores 2, 0 and 1, in that order, and has lent core 0 to [`TWIN`], which can use only
/// one. Its monitor is scheduled.
fn with_a_core_lent() -> Rig {
    let rig = Rig::with(&["eyes_t sandbox_t"], |domains| {
        domains[BASE].cores.zero();
        for core in [2, 0, 1] {
            domains[BASE].cores.push(core).unwrap();
        }
        domains[EYES].cores.zero();
        add_twin(domains, SANDBOX);
        domains[TWIN].max_cores = 1;
    });
    ask(&rig, LEND, TWIN, 0).unwrap();
    rig
}

/// Has `caller` make a request that must come to `expected`, and must not change the scaler.
#[track_caller]
fn changes_nothing(rig: &Rig, caller: usize, request: Request, expected: Result<(), Refusal>) {
    let before = (**rig.hv.scaler.lock()).clone();
    assert_eq!(
        rig.request(caller, request, &[]).map(drop),
        expected,
        "{request:?}"
    );
    assert_eq!(**rig.hv.scaler.lock(), before);
}

#[track_caller]
fn base_cannot(rig: &Rig, operation: u16, domain: usize, core: u32, reason: Refusal) {
    changes_nothing(rig, BASE, request(operation, domain, core), Err(reason));
}

#[test]
fn an_impossible_transition_is_refused_for_its_own_reason() {
    let rig = &with_a_core_lent();
    let [first, lent, free] = [2, 0, 1];
    base_cannot(rig, LEND, SANDBOX, first, Refusal::LastCore);
    base_cannot(rig, LEND, SANDBOX, lent, Refusal::AlreadyLent);
    base_cannot(rig, LEND, TWIN, free, Refusal::EnoughCores);
    base_cannot(rig, SWITCH, SANDBOX, free, Refusal::NotLent);
    base_cannot(rig, SWITCH, TWIN, lent, Refusal::AlreadyLent);
    base_cannot(rig, RECLAIM, TWIN, free, Refusal::NotLent);
    base_cannot(rig, RECLAIM, SANDBOX, lent, Refusal::NotLent);
    ask(rig, LEND, SANDBOX, free).unwrap();
    base_cannot(rig, SWITCH, TWIN, free, Refusal::EnoughCores);
}

#[test]
fn a_core_that_is_on_cannot_be_lent_but_that_can_be_rehearsed() {
    let rig = &with_a_core_lent();
    assert_eq!(rig.call(BASE, CPU_ON, &[2, RAM, 0]), Ok(0));
    base_cannot(rig, LEND, SANDBOX, 1, Refusal::CoreIsOn);
    for (core, expected) in [
        (1, Ok(())),
        (0, Err(Refusal::AlreadyLent)),
        (2, Err(Refusal::LastCore)),
    ] {
        let rehearsal = Request {
            argument: control::REHEARSE,
            ..request(LEND, SANDBOX, core)
        };
        changes_nothing(rig, BASE, rehearsal, expected);
    }
}

#[test]
fn no_number_is_cut_down_to_one_that_exists() {
    let rig = &with_a_core_lent();
    for operation in [STATUS, LEND, SWITCH, RECLAIM, RESTART, DOWNLOAD] {
        for domain in [15, 16, 256 + SANDBOX, 1 << 31] {
            base_cannot(rig, operation, domain, 1, Refusal::NoSuchDomain);
        }
    }
    for core in [7, 8, 32 + 1, 256 + 1, u32::MAX] {
        base_cannot(rig, LEND, SANDBOX, core, Refusal::NotLendable);
    }
    for operation in [0, operation::CORES_CHANGED, u16::MAX] {
        base_cannot(rig, operation, TWIN, 1, Refusal::Unsupported);
    }
}

#[test]
fn no_other_domains_core_can_be_taken() {
    let rig = &Rig::with(&[], |domains| add_twin(domains, SANDBOX));
    ask(rig, LEND, TWIN, 1).unwrap();
    for (owner, core) in [(EYES, 2), (PAGED, 3)] {
        base_cannot(rig, LEND, SANDBOX, core, Refusal::NotLendable);
        base_cannot(rig, SWITCH, SANDBOX, core, Refusal::NotLent);
        base_cannot(rig, RECLAIM, TWIN, core, Refusal::NotLendable);
        for domain in [owner, control::CALLER as usize] {
            for (operation, core) in [
                (RECLAIM, core),
                (LEND, 1),
                (SWITCH, 1),
                (RESTART, 0),
                (DOWNLOAD, 0),
            ] {
                base_cannot(rig, operation, domain, core, Refusal::NotASandbox);
            }
        }
    }
}

#[test]
fn only_the_base_manages_sandboxes() {
    let rig = &with_a_core_lent();
    for (caller, named) in [(TWIN, SANDBOX), (TWIN, TWIN), (EYES, TWIN), (EYES, EYES)] {
        for operation in [STATUS, LEND, SWITCH, RECLAIM, RESTART, DOWNLOAD, INSTALL] {
            let sees_itself = operation == STATUS && named == caller;
            let expected = sees_itself.then_some(()).ok_or(Refusal::Denied);
            for core in 0..CORES as u32 {
                changes_nothing(rig, caller, request(operation, named, core), expected);
            }
        }
    }
}

#[test]
fn lending_a_core_boots_no_sandbox_that_the_base_may_not_start() {
    let rig = Rig::denying(&["sandbox_t:domain start"]);
    assert_eq!(ask(&rig, LEND, SANDBOX, 1), Err(Refusal::Denied));
    assert!(rig.console().contains("denied  { start }"));
}

#[test]
fn a_request_with_no_room_for_its_reply_is_not_carried_out() {
    let rig = Rig::new();
    let lend = request(LEND, SANDBOX, 1);
    rig.write(BASE, BUFFER, lend.as_bytes());
    let length = size_of::<Request>() as u64;
    assert_eq!(
        rig.call(BASE, call::CONTROL, &[BUFFER, length, MEMORY]),
        Err(Error::Invalid)
    );
    assert_eq!(rig.hv.scaler.lock().owner(core(1)), Some(id(BASE)));
}

#[test]
fn an_installed_download_is_measured_and_is_what_boots() {
    let mut rig = Rig::new();
    let download = request(DOWNLOAD, SANDBOX, 0);
    let install = Request {
        argument: RAM + 0x100,
        ..request(INSTALL, SANDBOX, 0)
    };
    let segment = Load {
        guest: RAM + 0x100,
        file: Span::new(0, 8),
    };
    rig.request(BASE, download, b"new code").unwrap();
    ask(&rig, LEND, SANDBOX, 1).unwrap();
    assert_eq!(
        rig.request(BASE, install, segment.as_bytes()),
        Err(Refusal::NotStopped)
    );
    ask(&rig, RECLAIM, SANDBOX, 1).unwrap();
    rig.request(BASE, install, segment.as_bytes()).unwrap();
    let length = rig
        .call(EYES, measure::READ_LIST, &[BUFFER, 0x1000, 0])
        .unwrap();
    assert!(
        rig.read(EYES, BUFFER, length)
            .ends_with(b"sandbox/download")
    );

    ask(&rig, LEND, SANDBOX, 1).unwrap();
    rig.turn(1);
    assert_eq!(rig.read(SANDBOX, RAM, 8), [0; 8]);
    assert_eq!(rig.read(SANDBOX, RAM + 0x100, 8), b"new code");
    assert_eq!(rig.begin(1).start.unwrap().entry, RAM + 0x100);
    let status = status(&rig, SANDBOX);
    assert_eq!(
        (status.state, status.last_reset),
        (state::RUNNING, reset::BASE.into())
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(8))]

    /// The fake's RAM panics at any address outside its owner's.
    #[test]
    fn no_call_panics_or_changes_another_domains_ram(
        calls in prop::collection::vec((0..0x34u32, [argument(), argument(), argument()]), 300),
    ) {
        for caller in [BASE, EYES, SANDBOX, PAGED] {
            let rig = Rig::new();
            let others = || [BASE, EYES, SANDBOX].into_iter().filter(|&other| other != caller);
            let snapshot = || Vec::from_iter(others().map(|other| rig.read(other, RAM, MEMORY)));
            let before = snapshot();
            for (function, arguments) in &calls {
                rig.hypercall(caller, 0xC600_0000 + function, arguments);
            }
            prop_assert!(snapshot() == before);
        }
    }
}

fn argument() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..4u64,
        0..0x2000u64,
        RAM - 8..RAM + MEMORY + 8,
        any::<u64>()
    ]
}
