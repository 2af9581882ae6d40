//! A monitor's end of its mailbox, which is a port of the domain that relays for it.

use bartizan_abi::call::{Error, MAILBOX_MESSAGE_MAX};

use super::domain::Domain;
use super::runner::Runner;
use super::signals::Signal;
use super::traffic::Buffer;
use super::{Board, Kernel};
use crate::access::{Permit, may};
use crate::devices::ports::Port;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::locate;

/// The relaying domain, and the number of its port to the monitor.
struct Mailbox(&'static Domain, usize);

impl Mailbox {
    fn open(kernel: &Kernel, permit: Permit<may::Message>) -> Result<Self, Error> {
        let peer = kernel.object(&permit);
        let port = peer.port(Port::Monitor(permit.subject()));
        Ok(Self(peer, port.ok_or(Error::Again)?))
    }
}

impl<B: Board> Runner<'_, B> {
    fn mailbox(&self) -> Result<Mailbox, Error> {
        let relay = DomainId::new(self.domain.config.relay as usize);
        let permit = relay.and_then(|relay| self.may_do(may::Message, relay));
        Mailbox::open(self.core.kernel, permit.ok_or(Error::Denied)?)
    }

    /// [`MAILBOX_RECEIVE`](bartizan_abi::call::MAILBOX_RECEIVE).
    pub fn receive(&self, buffer: &mut Buffer, to: GuestAddr, size: u64) -> Result<u64, Error> {
        let (Mailbox(peer, port), own) = (self.mailbox()?, self.domain.ram());
        // Checked first, so that a bad buffer loses no message.
        locate(own.banks, to, size)?;
        let message = &mut buffer.0[..MAILBOX_MESSAGE_MAX.min(size as usize)];
        let length = peer.ports.lock().receive(&peer.ram(), port, message);
        if length != Err(Error::Again) {
            peer.signal(B::GIC, Signal::PortsInterrupt);
        }
        own.write(to, &message[..length?])?;
        Ok(length? as u64)
    }

    /// [`MAILBOX_SEND`](bartizan_abi::call::MAILBOX_SEND).
    pub fn send_message(
        &self,
        buffer: &mut Buffer,
        from: GuestAddr,
        size: u64,
    ) -> Result<u64, Error> {
        let Mailbox(peer, port) = self.mailbox()?;
        let message = buffer.0.get_mut(..size as usize).ok_or(Error::Invalid)?;
        self.domain.ram().read(from, message)?;
        peer.ports.lock().send(&peer.ram(), port, message)?;
        peer.signal(B::GIC, Signal::PortsInterrupt);
        Ok(size)
    }
}
