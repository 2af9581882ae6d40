//! The end of one boot of a domain, and the start of the next.
//!
//! A halt has two halves. Any core [begins](crate::domain::Domain::begin_halt) it, which has every core of the
//! domain leave. The last one out then [finishes](finish_halt) it. So nothing of a domain is reset
//! while one of its cores still runs, and its neighbours notice neither half.

mod failure;
mod reset;
#[cfg(test)]
mod tests;

use bartizan_abi::call::Error;
use bartizan_abi::control;

pub use self::failure::take_failure;
pub use self::reset::finish_halt;
use crate::access::may;
use crate::ipc::doorbell;
use crate::measure::measurer;
use crate::platform::Platform;
use crate::policy::Caller;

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
            let mut scaler = relay.scaler.lock();
            relay.note_restart(control::reset::RELEASE);
            let wake = scaler.reboot(&permit);
            drop(scaler);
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
