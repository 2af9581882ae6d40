//! Telling a domain's monitors that something has happened to it. An alarm is always queued; the
//! doorbell rings only if the policy lets the domain notify that monitor.

use bartizan_abi::call::AlarmSource;

use crate::access::may;
use crate::ids::{DomainId, GuestAddr};
use crate::platform::Platform;
use crate::policy::Caller;

/// Rings one monitor.
#[inline(never)]
pub fn notify_monitor<P: Platform>(caller: Caller<P>, monitor: DomainId) {
    if let Some(permit) = caller.may_do(may::NotifyMonitor, monitor) {
        caller.policy.domains.notify_monitor(permit);
    }
}

/// Rings the monitors that watch `caller`.
pub fn notify_monitors<P: Platform>(caller: Caller<P>) {
    for &monitor in &caller.domain.monitors {
        notify_monitor(caller, monitor);
    }
}

/// Gives an [`Alarm`](crate::domain::Alarm) to the monitors that watch `caller`.
pub fn raise_alarm<P: Platform>(caller: Caller<P>, source: AlarmSource, at: GuestAddr, pc: u64) {
    let watching = caller.domain.monitors.iter();
    for monitor in watching.filter_map(|&id| caller.policy.domains.get(id)) {
        monitor.queue_alarm(source, at, pc);
    }
    notify_monitors(caller);
}
