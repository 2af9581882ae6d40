//! A guest's HVC and SMC: [`psci`], and the calls of [`bartizan_abi::call`].
//!
//! Any domain may make any call with any arguments. This module only finds the handler, which checks
//! both. No call waits here: what needs the core itself is returned as the [`Next`] step.

mod board;
pub mod control;
pub mod psci;
mod scaling;
#[cfg(test)]
mod tests;

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::board::BOARD;
use bartizan_abi::call::{self, Error};
use bartizan_abi::image::Span;
use bartizan_abi::{measure, policy, supervision};
use bartizan_domain_scaler::{Halt, State};

use self::psci::Effect;
use crate::access::may;
use crate::domain::Domain;
use crate::ids::{GuestAddr, VcpuId};
use crate::ipc::{channel, mailbox};
use crate::memory::locate;
use crate::platform::syndrome::{Syndrome, class};
use crate::platform::{Clock, Platform, Registers};
use crate::policy::{LoadRequest, audit};
use crate::state::Hypervisor;
use crate::{introspect, lifecycle};

/// What a call leaves for the caller's core to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Return to the guest.
    Resume,
    /// Wait for an interrupt, and then return.
    Standby,
    /// Turn the virtual core off.
    TurnOff,
    /// Halt the domain.
    Halt(Halt),
    /// Treat it as a fault at this address.
    Fail(GuestAddr),
    /// Let this scheduled monitor sleep until the counter reaches this.
    Sleep(u64),
    /// Load a policy, and [return](set_result) how that went.
    LoadPolicy(LoadRequest),
}

/// The quick path for calls: answers a query of PSCI's or SMCCC's in `x0` to `x3`, and leaves any other
/// call alone. `state` is as for [`psci::query`]. With `no_bypass`, the core is immune to Spectre v4.
#[inline(always)]
pub fn try_answer(
    x: &mut [u64; 4],
    no_bypass: bool,
    state: impl FnOnce(VcpuId) -> Option<State>,
) -> bool {
    let function = x[0] as u32;
    match (psci::query(function, [x[1], x[2]], state), function) {
        (_, psci::SMCCC_ARCH_FEATURES) if no_bypass && x[1] as u32 == psci::WORKAROUND_2 => {
            x[0] = psci::NOT_REQUIRED as u64
        }
        (Some(answer), _) => x[0] = answer as u64,
        (None, call::GET_UID) => *x = call::UID.map(u64::from),
        (None, call::GET_REVISION) => x[..2].copy_from_slice(&call::REVISION.map(u64::from)),
        _ => return false,
    }
    true
}

/// Handles the call that `domain` has just trapped with, which [`try_answer`] has left.
#[inline(always)]
pub fn handle<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    registers: &mut impl Registers,
    syndrome: Syndrome,
) -> Next {
    // An HVC returns to the next instruction, but a trapped SMC to itself.
    if syndrome.class() == class::SMC {
        registers.skip(syndrome);
    }
    let caller = hv.policy.caller(domain);
    let function = registers.get(0) as u32;
    let x1 = registers.get(1);
    let x2 = registers.get(2);
    let x3 = registers.get(3);
    let result = match function {
        _ if syndrome.immediate() != 0 => Err(Error::NotSupported),

        call::MAILBOX_RECEIVE => mailbox::receive(caller, GuestAddr(x1), x2),
        call::MAILBOX_SEND => mailbox::send(caller, GuestAddr(x1), x2),
        call::CHANNEL_RING => channel::notify(caller, x1 as usize)
            .map(|()| 0)
            .ok_or(Error::Denied),
        call::CONTROL => control_call(hv, domain, GuestAddr(x1), x2, x3),

        call::FEED_WATCHDOG => {
            let period = domain
                .supervisor
                .feed(&domain.config.supervision, P::Cpu::now());
            period.ok_or(Error::NotSupported)
        }
        call::RESET_CAUSE => {
            registers.set(1, domain.supervisor.streak().into());
            Ok(domain.last_reset.load(Relaxed).into())
        }
        call::FAIL => {
            registers.set_pc(x2);
            return Next::Fail(GuestAddr(x1));
        }
        supervision::TAKE_FAILURE => lifecycle::take_failure(caller, GuestAddr(x1), x2),

        call::SLEEP if domain.config.is_scheduled() => {
            set_result(registers, Ok(0));
            return Next::Sleep(x1);
        }
        call::SLEEP => Err(Error::Denied),

        call::WATCH_GENERATION => introspect::generation(caller),
        call::TAKE_ALARM => introspect::take_alarm(caller).map(|alarm| {
            registers.set(1, alarm.address.0);
            registers.set(2, alarm.pc);
            alarm.source as u64
        }),
        call::WATCH_REGISTERS => hv.samples.read(caller, x1, GuestAddr(x2), x3),
        call::WATCH_CONSOLE => introspect::read_console(caller, GuestAddr(x1), x2).map(|tail| {
            registers.set(1, tail.written);
            tail.copied
        }),
        call::ENFORCE => hv
            .enforcement
            .enforce(caller, &hv.image, Span::new(x1, x2), x3),
        call::RELEASE => lifecycle::release(caller, x1),
        BOARD => board::call(hv, caller, x1),

        call::MAY_LOAD_PAYLOAD => caller.may(may::LoadPayload).map(|_| 0).ok_or(Error::Denied),
        measure::READ_STATE => hv.measurements.read_state(caller, GuestAddr(x1)),
        measure::READ_LIST => hv.measurements.read_list(caller, GuestAddr(x1), x2, x3),
        measure::ADMIT_PAYLOAD => hv.measurements.admit_payload(caller, GuestAddr(x1)),
        measure::RETIRE => hv.measurements.retire(caller, GuestAddr(x1)),
        measure::LIST_ANEW => hv.measurements.list_anew(caller, x1),

        policy::TAKE_AUDIT => audit::take(caller, GuestAddr(x1)),
        policy::LOAD => {
            return Next::LoadPolicy(LoadRequest {
                table: GuestAddr(x1),
                length: x2,
                version: x3,
            });
        }
        _ => return call_psci(domain, registers, function, [x1, x2, x3]),
    };
    set_result(registers, result);
    Next::Resume
}

/// Puts a call's result in `x0`.
pub fn set_result(registers: &mut impl Registers, result: Result<u64, Error>) {
    registers.set(0, result.unwrap_or_else(|error| error as i64 as u64));
}

#[inline(always)]
fn call_psci<P: Platform>(
    domain: &Domain<P>,
    registers: &mut impl Registers,
    function: u32,
    arguments: [u64; 3],
) -> Next {
    let scaler = domain.scaler;
    let ram = &domain.config.ram;
    let effect = psci::call(&mut scaler.lock(), domain.id, ram, function, arguments);
    let (result, next) = match effect {
        Effect::Return(result) => (result, Next::Resume),
        Effect::Started(wake) => {
            scaler.wake(wake);
            (psci::SUCCESS, Next::Resume)
        }
        Effect::Standby => (psci::SUCCESS, Next::Standby),
        Effect::TurnOff => return Next::TurnOff,
        Effect::Halt(halt) => return Next::Halt(halt),
    };
    registers.set(0, result as u64);
    next
}

/// [`CONTROL`](bartizan_abi::call::CONTROL).
#[inline(never)]
fn control_call<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    at: GuestAddr,
    length: u64,
    room: u64,
) -> Result<u64, Error> {
    let own = domain.ram();
    // Checked first, so that a bad buffer changes nothing.
    locate(own.banks, at, room)?;
    let buffer = &mut *domain.storage.buffer.lock();
    own.read(
        at,
        buffer.0.get_mut(..length as usize).ok_or(Error::Invalid)?,
    )?;
    let length = control::respond(hv, domain, buffer, length as usize).min(room as usize);
    own.write(at, &buffer.0[..length])?;
    Ok(length as u64)
}
