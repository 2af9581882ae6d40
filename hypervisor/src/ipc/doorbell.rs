//! Telling a domain's monitors that something has happened to it. An alarm is always queued; the
//! doorbell rings only if the policy lets the domain notify that monitor.

use core::fmt;

use crate::access::may;
use crate::domain::Alarm;
use crate::ids::DomainId;
use crate::platform::Platform;
use crate::policy::Caller;

/// Rings one monitor.
#[inline(never)]
pub fn notify_monitor<P: Platform>(caller: Caller<P>, monitor: DomainId) {
    if let Some(permit) = caller.check(may::NotifyMonitor, monitor) {
        caller.policy.domains.notify_monitor(permit);
    }
}

/// Rings the monitors that watch `caller`.
pub fn notify_monitors<P: Platform>(caller: Caller<P>) {
    for &monitor in &caller.domain.monitors {
        notify_monitor(caller, monitor);
    }
}

/// Gives `alarm` to the monitors that watch `caller`.
pub fn raise_alarm<P: Platform>(caller: Caller<P>, alarm: Alarm) {
    let watching = caller.domain.monitors.iter();
    for monitor in watching.filter_map(|&id| caller.policy.domains.get(id)) {
        monitor.queue_alarm(alarm);
    }
    notify_monitors(caller);
}

/// Prints `line` about `caller`, and then raises `alarm`.
pub fn report<P: Platform>(caller: Caller<P>, alarm: Alarm, line: fmt::Arguments) {
    caller.domain.log(line);
    raise_alarm(caller, alarm);
}
