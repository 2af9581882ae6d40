//! Noticing when the program that measures a domain's others has gone, after which the log would be
//! silently incomplete. Once it is lost, it stays so until the domain boots again.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call::AlarmSource;

use crate::domain::{Alarm, SharedScaler, measurer};
use crate::ids::GuestAddr;
use crate::ipc::doorbell;
use crate::platform::Platform;
use crate::policy::Caller;
use crate::vdev::ports::Port;

/// Notices the measurer's port being opened or closed. A suspend does neither.
pub fn follow<P: Platform>(caller: Caller<P>, scaler: &SharedScaler<P>) {
    let domain = caller.domain;
    let Some(port) = domain.port(Port::Measurer) else {
        return;
    };
    // Locked, so that two cores see the changes in order.
    let ports = domain.ports.lock();
    match (domain.measurer.load(Relaxed), ports.is_held(port)) {
        (measurer::AWAITED, true) => domain.measurer.store(measurer::PRESENT, Relaxed),
        (measurer::PRESENT, false) => {
            domain.measurer.store(measurer::LOST, Relaxed);
            drop(ports);
            report_if_lost(caller, scaler);
        }
        _ => {}
    }
}

/// Tells the domain's monitors if its measurer has been lost in this boot.
pub fn report_if_lost<P: Platform>(caller: Caller<P>, scaler: &SharedScaler<P>) {
    if caller.domain.measurer.load(Relaxed) == measurer::LOST {
        let generation = scaler.lock().generation(caller.domain.id);
        let alarm = Alarm {
            source: AlarmSource::Measurer,
            address: GuestAddr(generation),
            pc: 0,
        };
        doorbell::raise_alarm(caller, alarm);
    }
}
