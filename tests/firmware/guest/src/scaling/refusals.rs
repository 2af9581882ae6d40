//! Requests that are refused, each for its own reason and with nothing changed.

use bartizan_abi::control::Refusal::{self, *};
use bartizan_abi::control::state::FRESH;
use bartizan_abi::control::{CALLER, REHEARSE, Request, VERSION, operation::*};
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_client::control::{Error, request};

use super::remote::{Job, Remote};
use super::transitions::tally;
use super::{control, physical, poll_until};
use crate::check::{Checks, Outcome, checks, same};
use crate::helper::Helper;

pub const CHECKS: Checks = checks![
    an_impossible_transition_changes_nothing,
    a_senseless_request_changes_nothing,
    no_other_domains_core_can_be_taken,
    a_rehearsal_changes_nothing,
    only_the_base_manages_sandboxes,
];

/// What the base can see of every domain, but for the time.
fn everything() -> [Option<(u32, u32, u64)>; MAX_DOMAINS] {
    core::array::from_fn(|domain| {
        let status = control().status(domain as u32).ok()?;
        Some((status.state, status.cores, status.boots))
    })
}

#[track_caller]
fn answers(request: Request, data: &[u8], expected: Result<(), Refusal>) -> Outcome {
    poll_until("every domain with a core to boot", || {
        let mut domains = everything().into_iter().flatten();
        domains.all(|(state, cores, _)| state != FRESH || cores == 0)
    })?;
    let before = everything();
    let answer = control().request(&request, data).map(drop);
    same(answer, expected.map_err(Error::Refused))?;
    same(everything(), before)
}

#[track_caller]
pub fn refused(request: Request, data: &[u8], reason: Refusal) -> Outcome {
    answers(request, data, Err(reason))
}

#[track_caller]
fn cannot(operation: u16, domain: u32, core: u32, reason: Refusal) -> Outcome {
    refused(request(operation, domain, core, 0), &[], reason)
}

/// `a`, asleep on the base's core 1, and `b`, with no core.
fn pair() -> Outcome<[Remote; 2]> {
    let mut a = Remote::on("a", 1)?;
    a.run(tally, 0)?;
    Ok([a, Remote::fresh("b")])
}

fn an_impossible_transition_changes_nothing() -> Outcome {
    let [mut a, mut b] = pair()?;
    let [first, lent, free] = [0, 1, 2].map(physical);
    cannot(LEND, b.index, first, LastCore)?;
    cannot(LEND, b.index, lent, AlreadyLent)?;
    cannot(LEND, a.index, free, EnoughCores)?;
    cannot(SWITCH, b.index, free, NotLent)?;
    cannot(SWITCH, a.index, lent, AlreadyLent)?;
    cannot(RECLAIM, a.index, free, NotLent)?;
    cannot(RECLAIM, b.index, lent, NotLent)?;
    let helper = Helper::start(2);
    cannot(LEND, b.index, free, CoreIsOn)?;
    drop(helper);

    b.lend(2)?;
    b.run(tally, 0)?;
    cannot(SWITCH, b.index, lent, EnoughCores)?;
    same(a.run(tally, 0)?, 2)
}

fn a_senseless_request_changes_nothing() -> Outcome {
    let [a, b] = pair()?;
    let free = physical(2);
    for operation in [STATUS, LEND, SWITCH, RECLAIM, RESTART, DOWNLOAD] {
        for domain in [15, 16, 256 + b.index, 1 << 31] {
            cannot(operation, domain, free, NoSuchDomain)?;
        }
    }
    for core in [7, 8, 32 + free, 256 + free, u32::MAX] {
        cannot(LEND, b.index, core, NotLendable)?;
    }
    for operation in [0, CORES_CHANGED, u16::MAX] {
        cannot(operation, a.index, free, Unsupported)?;
    }
    refused(request(LEND, b.index, free, 2), &[], Malformed)?;
    let mut later = request(LEND, b.index, free, 0);
    later.version = VERSION + 1;
    refused(later, &[], Unsupported)
}

fn no_other_domains_core_can_be_taken() -> Outcome {
    let [a, b] = pair()?;
    for name in ["rtos", "monitor"] {
        let domain = control().find(name).expect("the system has it");
        let core = control().status(domain).expect("it is there").own_cores[0].into();
        cannot(LEND, b.index, core, NotLendable)?;
        cannot(SWITCH, b.index, core, NotLent)?;
        cannot(RECLAIM, a.index, core, NotLendable)?;
        for domain in [domain, CALLER] {
            cannot(RECLAIM, domain, core, NotASandbox)?;
            cannot(LEND, domain, physical(2), NotASandbox)?;
            cannot(SWITCH, domain, physical(1), NotASandbox)?;
            cannot(RESTART, domain, 0, NotASandbox)?;
            cannot(DOWNLOAD, domain, 0, NotASandbox)?;
        }
    }
    Remote::find("rtos").run(tally, 0).map(drop)
}

fn a_rehearsal_changes_nothing() -> Outcome {
    let [_a, b] = pair()?;
    let _helper = Helper::start(2);
    let rehearse = |core| request(LEND, b.index, physical(core), REHEARSE);
    answers(rehearse(2), &[], Ok(()))?;
    refused(rehearse(1), &[], AlreadyLent)?;
    refused(rehearse(0), &[], LastCore)
}

fn only_the_base_manages_sandboxes() -> Outcome {
    let meddle: Job = |other| {
        let own = control().status(CALLER).expect("it can see itself").domain;
        for operation in [STATUS, LEND, SWITCH, RECLAIM, RESTART, DOWNLOAD, INSTALL] {
            for (domain, core) in [other as u32, own]
                .into_iter()
                .flat_map(|domain| (0..4).map(move |core| (domain, core)))
            {
                let answer = control()
                    .request(&request(operation, domain, core, 0), &[])
                    .map(drop);
                match (operation, domain == own) {
                    (STATUS, true) => same(answer, Ok(())),
                    _ => same(
                        (operation, answer),
                        (operation, Err(Error::Refused(Denied))),
                    ),
                }?;
            }
        }
        Ok(0)
    };
    let [mut a, b] = pair()?;
    let before = everything();
    a.run(meddle, b.index.into())?;
    Remote::find("rtos").run(meddle, a.index.into())?;
    same(everything(), before)
}
