//! A monitor's end of its mailbox, which is a port of the domain that relays for it.
//!
//! The monitor's core does the copying both ways, so the relay can neither flood it nor stall it.

use bartizan_abi::call::{Error, MAILBOX_MESSAGE_MAX};

use crate::access::may;
use crate::domain::{Domain, Signal};
use crate::ids::GuestAddr;
use crate::memory::locate;
use crate::platform::Platform;
use crate::policy::Caller;
use crate::vdev::ports::Port;

/// The relaying domain, and the number of its port to this monitor.
fn open<P: Platform>(monitor: Caller<P>) -> Result<(&'static Domain<P>, usize), Error> {
    let permit = monitor.on_relay(may::Message)?;
    let relay = monitor.object(&permit);
    let port = relay.port(Port::Monitor(permit.subject()));
    Ok((relay, port.ok_or(Error::Again)?))
}

/// [`MAILBOX_RECEIVE`](bartizan_abi::call::MAILBOX_RECEIVE).
#[inline(never)]
pub fn receive<P: Platform>(monitor: Caller<P>, to: GuestAddr, size: u64) -> Result<u64, Error> {
    let (relay, port) = open(monitor)?;
    let own = monitor.domain.ram();
    // Checked first, so that a bad buffer loses no message.
    locate(own.banks, to, size)?;
    let buffer = &mut monitor.domain.storage.buffer.lock().0;
    let message = &mut buffer[..MAILBOX_MESSAGE_MAX.min(size as usize)];
    let length = relay.ports.lock().receive(&relay.ram(), port, message);
    if length != Err(Error::Again) {
        relay.signal(Signal::PortsInterrupt);
    }
    own.write(to, &message[..length?])?;
    Ok(length? as u64)
}

/// [`MAILBOX_SEND`](bartizan_abi::call::MAILBOX_SEND).
#[inline(never)]
pub fn send<P: Platform>(monitor: Caller<P>, from: GuestAddr, size: u64) -> Result<u64, Error> {
    let (relay, port) = open(monitor)?;
    let buffer = &mut monitor.domain.storage.buffer.lock().0;
    let message = buffer.get_mut(..size as usize).ok_or(Error::Invalid)?;
    monitor.domain.ram().read(from, message)?;
    relay.ports.lock().send(&relay.ram(), port, message)?;
    relay.signal(Signal::PortsInterrupt);
    Ok(size)
}
