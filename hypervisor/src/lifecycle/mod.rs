//! The end of one boot of a domain, and the start of the next.
//!
//! A halt has two halves. Any core begins it, here, by telling the scaler; that has every core of the
//! domain leave. The last one out then [finishes](finish_halt) it. So nothing of a domain is reset
//! while one of its cores still runs, and its neighbours notice neither half.

mod reset;
#[cfg(test)]
mod tests;

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call::Error;
use bartizan_abi::control;
use bartizan_abi::image::role;
use bartizan_domain_scaler::Halt;

pub use self::reset::finish_halt;
use crate::access::may;
use crate::ids::CoreId;
use crate::ipc::doorbell;
use crate::measure::measurer;
use crate::platform::Platform;
use crate::policy::Caller;

/// Has all the cores of `caller` leave, which is running on `core`. `cause` is one of
/// [`control::reset`]. A monitor stays stopped, since a restart would lose its verdict.
pub fn begin_halt<P: Platform>(caller: Caller<P>, core: CoreId, halt: Halt, cause: u8) {
    caller.domain.last_reset.store(cause, Relaxed);
    let halt = match halt {
        Halt::Restart if caller.domain.config.role == role::MONITOR => Halt::Stop,
        _ => halt,
    };
    let wake = caller.domain.scaler.lock().halt(core, halt);
    caller.domain.scaler.wake(wake);
    doorbell::notify_monitors(caller);
}

/// [`RELEASE`](bartizan_abi::call::RELEASE).
#[inline(never)]
pub fn release<P: Platform>(monitor: Caller<P>, restart: u64) -> Result<u64, Error> {
    let policy = monitor.policy;
    let watched = monitor.object(&monitor.on_watched(may::ReadStatus)?);
    match restart {
        // Only a new boot brings a measurer back.
        0 => measurer::report_if_lost(policy.caller(watched)),
        1 => {
            let permit = monitor.on_relay(may::Restart)?;
            let relay = monitor.object(&permit);
            relay.last_reset.store(control::reset::RELEASE, Relaxed);
            let wake = relay.scaler.lock().reboot(&permit);
            relay.scaler.wake(wake);
            doorbell::notify_monitors(policy.caller(relay));
        }
        _ => return Err(Error::Invalid),
    }
    if let Some(permit) = monitor.may(may::ReadAudit) {
        policy.audit.rearm(policy.domains, permit);
    }
    Ok(0)
}
