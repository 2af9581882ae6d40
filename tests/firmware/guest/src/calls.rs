//! Checks of Bartizan's own calls, from an ordinary domain and from a monitor.

use bartizan_abi::call::*;
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_guest::machine;

use crate::check::{Checks, Outcome, checks, same, wait_until};
use crate::gic::gic;
use crate::psci::call_for_all;

pub const CHECKS: Checks = checks![
    the_hypervisor_names_itself,
    unassigned_calls_are_not_supported,
    a_monitors_calls_are_denied,
];

pub const MONITOR_CHECKS: Checks = checks![
    the_hypervisor_names_itself,
    the_generation_is_odd_while_the_watched_domain_runs,
    buffers_outside_the_callers_ram_are_invalid,
    an_idle_mailbox_asks_to_try_again,
];

/// Makes one of Bartizan's calls.
pub fn call(function: u32, x1: u64, x2: u64) -> Result<u64, Error> {
    Error::check(call_for_all(function, [x1, x2, 0])[0])
}

/// Makes a call that takes a buffer.
pub fn call_with(function: u32, buffer: &mut [u8]) -> Result<u64, Error> {
    call(function, buffer.as_mut_ptr() as u64, buffer.len() as u64)
}

fn the_hypervisor_names_itself() -> Outcome {
    same(call_for_all(GET_UID, [0; 3]).map(|word| word as u32), UID)?;
    let [major, minor, ..] = call_for_all(GET_REVISION, [0; 3]);
    same([major as u32, minor as u32], REVISION)
}

fn unassigned_calls_are_not_supported() -> Outcome {
    for function in [0xC600_0000, 0xC600_7FFF, 0x8600_0001, 0xC600_FF01] {
        let result = call_for_all(function, [0; 3])[0] as i64;
        same((function, result), (function, Error::NotSupported as i64))?;
    }
    Ok(())
}

fn a_monitors_calls_are_denied() -> Outcome {
    let mut buffer = [0x5A; 64];
    for function in [MAILBOX_RECEIVE, MAILBOX_SEND, WATCH_GENERATION, TAKE_ALARM] {
        let result = call_with(function, &mut buffer);
        same((function, result), (function, Err(Error::Denied)))?;
    }
    same(buffer, [0x5A; 64])
}

fn the_generation_is_odd_while_the_watched_domain_runs() -> Outcome {
    let is_odd = || call(WATCH_GENERATION, 0, 0).is_ok_and(|generation| generation % 2 == 1);
    wait_until("the watched domain to start", is_odd)
}

fn buffers_outside_the_callers_ram_are_invalid() -> Outcome {
    let ram = &machine().ram[0];
    let start = ram.start as u64;
    let end = ram.end as u64;
    let buffers = [
        (0, 8),
        (start - 4, 8),
        (end - 4, 8),
        (gic().distributor.address() as u64, 8),
        (WATCH_WINDOW + start, 8),
        (u64::MAX - 3, 8),
        (start, u64::MAX),
    ];
    for (address, length) in buffers {
        for function in [MAILBOX_SEND, MAILBOX_RECEIVE] {
            let result = call(function, address, length);
            same((address, result), (address, Err(Error::Invalid)))?;
        }
    }
    let too_long = MAILBOX_MESSAGE_MAX as u64 + 1;
    same(call(MAILBOX_SEND, start, too_long), Err(Error::Invalid))
}

fn an_idle_mailbox_asks_to_try_again() -> Outcome {
    let mut buffer = [0; 64];
    same(call_with(MAILBOX_RECEIVE, &mut buffer), Err(Error::Again))?;
    same(call_with(MAILBOX_SEND, &mut buffer), Err(Error::Again))?;
    same(call(TAKE_ALARM, 0, 0), Err(Error::Again))
}
