//! Failures, restarts and signed updates of a domain that has cores of its own.

use bartizan_abi::call::{self, Error};
use bartizan_abi::control::{Refusal, Request, operation, reset, state};
use bartizan_abi::image::{PAGE, Supervision, flag};
use bartizan_abi::machine::{RAM, UART};
use bartizan_abi::policy::Outcome;
use bartizan_abi::program::Manifest;
use bartizan_abi::supervision::{Failure, TAKE_FAILURE};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig, id, request};
use crate::ids::{CoreId, GuestAddr};
use crate::platform::Registers;
use crate::policy::LoadRequest;

const NEW: &[u8] = b"a newer program.";
const SETTINGS: Supervision = Supervision {
    watchdog_ms: 0,
    boot_ms: 0,
    max_restarts: 2,
    delay_ms: 100,
    max_delay_ms: 150,
    stable_ms: 1000,
};

/// With the sandbox made an RTOS that has the fourth core, in place of the paged domain.
fn with_rtos(denied: &[&str], version: u64, flags: u32) -> Rig {
    Rig::with(denied, |domains| {
        domains.pop();
        let rtos = &mut domains[SANDBOX];
        rtos.cores.push(3).unwrap();
        rtos.flags |= flags;
        rtos.supervision = SETTINGS;
        rtos.downloads.version = version;
        rtos.downloads.layout = [9; _];
    })
}

fn manifest() -> Manifest {
    let mut manifest = Manifest::new_zeroed();
    manifest.layout = [9; _];
    manifest.digest = Sha256::digest(NEW).into();
    manifest.entry = RAM;
    manifest.segments[0] = [RAM, 0, NEW.len() as u64];
    manifest
}

fn update(rig: &Rig, caller: usize, version: u64, manifest: Manifest) -> Result<(), Refusal> {
    let request = Request {
        argument: version,
        ..request(operation::UPDATE, SANDBOX, 0)
    };
    rig.request(caller, request, manifest.as_bytes()).map(drop)
}

fn download(rig: &Rig, bytes: &[u8]) -> Result<(), Refusal> {
    rig.request(BASE, request(operation::DOWNLOAD, SANDBOX, 0), bytes)
        .map(drop)
}

#[test]
fn only_a_monitor_installs_and_only_the_newer_program_that_was_signed_for_this_layout() {
    let mut rig = with_rtos(&[], 3, flag::RESTARTABLE);
    download(&rig, NEW).unwrap();
    let other = Manifest {
        layout: [8; _],
        ..manifest()
    };
    let mut beyond = manifest();
    beyond.segments[1] = [RAM + MEMORY, 0, 4];
    assert_eq!(update(&rig, BASE, 4, manifest()), Err(Refusal::Denied));
    assert_eq!(update(&rig, EYES, 3, manifest()), Err(Refusal::NotNewer));
    assert_eq!(update(&rig, EYES, 4, other), Err(Refusal::OtherLayout));
    assert_eq!(update(&rig, EYES, 4, beyond), Err(Refusal::TooLarge));
    let install = Request {
        argument: RAM,
        ..request(operation::INSTALL, SANDBOX, 0)
    };
    let unsigned = rig.request(BASE, install, manifest().segments[0].as_bytes());
    assert_eq!(unsigned, Err(Refusal::NotStopped));
    download(&rig, b"another program.").unwrap();
    assert_eq!(update(&rig, EYES, 4, manifest()), Err(Refusal::Altered));
    assert_eq!(rig.state(SANDBOX), state::RUNNING);

    download(&rig, NEW).unwrap();
    update(&rig, EYES, 4, manifest()).unwrap();
    // What Linux sends afterwards does not reach the program that was accepted.
    download(&rig, b"another program.").unwrap();
    rig.turn(3);
    assert_eq!(rig.read(SANDBOX, RAM, NEW.len() as u64), NEW);
    assert_eq!(
        rig.call(SANDBOX, call::RESET_CAUSE, &[]),
        Ok(reset::UPDATE.into())
    );
    download(&rig, NEW).unwrap();
    assert_eq!(update(&rig, EYES, 4, manifest()), Err(Refusal::NotNewer));
}

#[test]
fn an_update_or_a_restart_takes_both_the_system_files_word_and_the_policys() {
    let restart = |rig: &Rig| {
        rig.request(BASE, request(operation::RESTART, SANDBOX, 0), &[])
            .map(drop)
    };
    let rig = with_rtos(&[], 0, 0);
    assert_eq!(download(&rig, NEW), Err(Refusal::NotASandbox));
    assert_eq!(restart(&rig), Err(Refusal::NotASandbox));
    assert_eq!(update(&rig, EYES, 4, manifest()), Err(Refusal::Denied));
    assert_eq!(restart(&with_rtos(&[], 0, flag::RESTARTABLE)), Ok(()));
    for rule in [
        "eyes_t sandbox_t:domain load",
        "eyes_t sandbox_t:domain restart",
    ] {
        let rig = with_rtos(&[rule], 3, 0);
        download(&rig, NEW).unwrap();
        assert_eq!(update(&rig, EYES, 4, manifest()), Err(Refusal::Denied));
    }
}

#[test]
fn a_boot_that_lasts_ends_the_row_of_failures() {
    let mut rig = with_rtos(&[], 0, 0);
    for (lasted_ms, row) in [(1, 1), (1000, 1), (999, 2)] {
        hardware(|hardware| hardware.ticks += lasted_ms * 1000);
        rig.run(3, [load(0)]);
        hardware(|hardware| hardware.ticks += 150_000);
        rig.turn(3);
        let (_, context) = rig.hypercall(SANDBOX, call::RESET_CAUSE, &[]);
        assert_eq!([context.get(0), context.get(1)], [reset::FAULT.into(), row]);
    }
    rig.run(3, [load(0)]);
    rig.turn(3);
    assert_eq!(rig.state(SANDBOX), state::FAULTED);
    assert_eq!(
        [0, 1, 2, u32::MAX].map(|earlier| SETTINGS.delay(earlier)),
        [0, 100, 150, 150]
    );
}

#[test]
fn a_failure_is_taken_once_by_a_monitor_and_has_only_what_the_policy_shows_it() {
    for (denied, shown) in [
        (&[][..], Some(&b"!"[..])),
        (&["eyes_t sandbox_t:console"], Some(&[0])),
        (&["eyes_t sandbox_t:domain status"], None),
    ] {
        let mut rig = with_rtos(denied, 0, 0);
        rig.run(3, [store(UART, b'!'.into()), load(0)]);
        rig.turn(3);
        assert_eq!(rig.call(BASE, TAKE_FAILURE, &[BUFFER]), Err(Error::Denied));
        let beyond = rig.call(EYES, TAKE_FAILURE, &[BUFFER, SANDBOX as u64 + 1]);
        assert_eq!(beyond, Err(Error::Again));
        let taken = rig.call(EYES, TAKE_FAILURE, &[BUFFER]).ok().map(|_| {
            Failure::read_from_prefix(&rig.read(EYES, BUFFER, PAGE))
                .unwrap()
                .0
        });
        assert_eq!(taken.as_ref().map(|it| &it.console[..1]), shown);
        let has_registers = taken.is_some_and(|it| it.registers != [0; _]);
        assert_eq!(has_registers, denied.is_empty());
        assert_eq!(rig.call(EYES, TAKE_FAILURE, &[BUFFER]), Err(Error::Again));
        assert!(rig.audit_lines().is_empty());
    }
}

#[test]
fn a_real_time_domain_never_waits_for_a_lock_that_a_neighbour_holds() {
    for holds_uart in [false, true] {
        let mut rig = with_rtos(&[], 0, flag::REAL_TIME);
        let rtos = rig.domain(SANDBOX);
        let uart = holds_uart.then(|| rtos.uart.lock());
        let queue = (!holds_uart).then(|| rtos.storage.tx_queue.lock());
        let after = rig.run(3, [store(UART, b'!'.into())]);
        drop((uart, queue));
        assert_eq!(after[0].pc(), RAM, "the store is to be made again");
        assert_eq!(
            (rtos.uart.lock().written, rig.console()),
            (0, String::new())
        );
    }
}

#[test]
fn a_real_time_domain_rings_on_a_decision_that_each_policy_makes_ahead() {
    let rig = with_rtos(&[], 0, flag::REAL_TIME);
    let ring = || rig.call(SANDBOX, call::CHANNEL_RING, &[0]);
    let permit = || {
        rig.domain(SANDBOX)
            .standing
            .permit(id(SANDBOX), 0, id(BASE))
    };
    assert!(permit().is_some() && ring() == Ok(0));
    let table = policy(&["sandbox_t link_t:channel ring"]);
    rig.write(EYES, BUFFER, &table);
    let request = LoadRequest {
        table: GuestAddr(BUFFER),
        length: table.len() as u64,
        version: 9,
    };
    // No core is asked to answer before the old decision has gone.
    let answer = || {
        if rig.hv.policy.stale.any() {
            assert!(permit().is_none());
            CoreId::all(CORES).for_each(|core| _ = rig.hv.policy.stale.take(core));
        }
    };
    assert_eq!(
        crate::policy::load(rig.caller(EYES), request, drop, answer),
        Ok(Outcome::LOADED.0.into())
    );
    assert_eq!(ring(), Err(Error::Denied));
    assert!(rig.audit_lines()[0].contains("ring"));
}
