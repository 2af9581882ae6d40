//! A monitor's view of the domain that it watches: its boots, its alarms, its console, its cores'
//! registers ([`samples`]) and the protection of its kernel's code ([`enforcement`]).
//!
//! Each call passes the access check, so any other caller is denied. The watched domain's memory is
//! not read through calls: the monitor has it [mapped](crate::policy::mappings).

pub mod enforcement;
pub mod patching;
pub mod samples;
#[cfg(test)]
mod tests;

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::call::Error;

use crate::access::may;
use crate::domain::Alarm;
use crate::ids::GuestAddr;
use crate::platform::Platform;
use crate::policy::Caller;

/// [`WATCH_GENERATION`](bartizan_abi::call::WATCH_GENERATION).
pub fn generation<P: Platform>(monitor: Caller<P>) -> Result<u64, Error> {
    let watched = monitor.on_watched(may::ReadStatus)?;
    // The monitor vouches for what it read before this call by the generation that it gets, so those
    // reads must not come later.
    fence(Ordering::SeqCst);
    Ok(monitor.object(&watched).generation())
}

/// [`TAKE_ALARM`](bartizan_abi::call::TAKE_ALARM).
pub fn take_alarm<P: Platform>(monitor: Caller<P>) -> Result<Alarm, Error> {
    let permit = monitor.on_watched(may::ReadStatus)?;
    monitor.domain.take_alarm(permit).ok_or(Error::Again)
}

/// What [`read_console`] found.
pub struct ConsoleTail {
    /// How many bytes it copied.
    pub copied: u64,
    /// How many the watched domain has written in all its boots.
    pub written: u64,
}

/// [`WATCH_CONSOLE`](bartizan_abi::call::WATCH_CONSOLE).
#[inline(never)]
pub fn read_console<P: Platform>(
    monitor: Caller<P>,
    to: GuestAddr,
    size: u64,
) -> Result<ConsoleTail, Error> {
    let permit = monitor.on_watched(may::UseConsole)?;
    let buffer = &mut monitor.domain.storage.buffer.lock().0;
    let room = buffer.len().min(size as usize);
    let uart = monitor.object(&permit).uart.lock();
    let length = uart.recent(&permit, &mut buffer[..room]);
    let written = uart.written;
    drop(uart);
    monitor.domain.ram().write(to, &buffer[..length])?;
    Ok(ConsoleTail {
        copied: length as u64,
        written,
    })
}
