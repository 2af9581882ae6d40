//! A guest's HVC and SMC: PSCI, and the calls of `bartizan_abi::call`.

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::call::{self, Error, MAILBOX_MESSAGE_MAX};
use bartizan_abi::image::Span;
use bartizan_abi::policy;

use super::Board;
use super::domain::Domain;
use super::runner::{Flow, Leave, Runner};
use super::signals::Signal;
use super::traffic::Buffer;
use crate::access::Action;
use crate::devices::ports::Port;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::locate;
use crate::psci::{self, Effect};
use crate::syndrome::{Syndrome, class};

impl<B: Board> Runner<'_, B> {
    #[inline(never)]
    pub fn call(&mut self, syndrome: Syndrome) -> Flow {
        if syndrome.class() == class::SMC {
            self.registers.skip(syndrome);
        }
        let function = self.registers.get(0) as u32;
        let arguments @ [first, second, third] = [1, 2, 3].map(|index| self.registers.get(index));
        let result = match function {
            _ if syndrome.immediate() != 0 => Err(Error::NotSupported),
            call::GET_UID => Ok(self.return_words(&call::UID)),
            call::GET_REVISION => Ok(self.return_words(&call::REVISION)),
            call::MAILBOX_RECEIVE => self.receive(&mut self.buffer(), GuestAddr(first), second),
            call::MAILBOX_SEND => self.send_message(&mut self.buffer(), GuestAddr(first), second),
            call::WATCH_GENERATION => self.generation(),
            call::TAKE_ALARM => self.take_alarm(),
            call::CHANNEL_RING => self.ring(first as usize).map(|()| 0).ok_or(Error::Denied),
            call::CONTROL => self.control_call(&mut self.buffer(), GuestAddr(first), second, third),
            call::SLEEP if self.domain.config.is_scheduled() => {
                self.finish_call(Ok(0));
                return self.sleep(first);
            }
            call::SLEEP => Err(Error::Denied),
            call::WATCH_REGISTERS => self.watch_registers(first, GuestAddr(second), third),
            call::MAY_LOAD_PAYLOAD => self
                .may(Action::LoadPayload)
                .map(|_| 0)
                .ok_or(Error::Denied),
            policy::TAKE_AUDIT => self.take_audit(GuestAddr(first)),
            call::ENFORCE => self.enforce(Span::new(first, second), third),
            policy::LOAD => {
                let result = self.load_policy(GuestAddr(first), second, third);
                self.finish_call(result);
                return self.core.carry_on();
            }
            _ => Ok(self.psci(function, arguments)? as u64),
        };
        self.finish_call(result);
        Ok(())
    }

    fn finish_call(&mut self, result: Result<u64, Error>) {
        self.registers
            .set(0, result.unwrap_or_else(|error| error as i64 as u64));
    }

    fn psci(&mut self, function: u32, arguments: [u64; 3]) -> Flow<i64> {
        let domain = self.domain;
        let effect = psci::call(
            &mut self.core.kernel.scaler.lock(),
            domain.id,
            &domain.config.ram,
            function,
            arguments,
        );
        match effect {
            Effect::Return(result) => return Ok(result),
            Effect::Started(wake) => self.core.kernel.wake(B::GIC, wake),
            Effect::Standby => self.standby(),
            Effect::TurnOff => return Err(Leave::Off),
            Effect::Halt(halt) => {
                domain.halt(self.core.kernel, B::GIC, halt);
                return Err(Leave::Evicted);
            }
        }
        Ok(psci::SUCCESS)
    }

    fn return_words(&mut self, words: &[u32]) -> u64 {
        for (index, &word) in words.iter().enumerate() {
            self.registers.set(index, word.into());
        }
        self.registers.get(0)
    }

    pub fn watched(&self, action: Action) -> Result<&'static Domain, Error> {
        let id = DomainId::new(self.domain.config.watch as usize);
        id.and_then(|id| self.core.kernel.reach(B::GIC, self.domain, action, id))
            .ok_or(Error::Denied)
    }

    /// The relaying domain, and the number of its port to this monitor.
    fn mailbox(&self) -> Result<(&'static Domain, usize), Error> {
        let id = DomainId::new(self.domain.config.relay as usize);
        let peer = id.and_then(|id| {
            self.core
                .kernel
                .reach(B::GIC, self.domain, Action::Message, id)
        });
        let peer = peer.ok_or(Error::Denied)?;
        Ok((
            peer,
            peer.port(Port::Monitor(self.domain.id))
                .ok_or(Error::Again)?,
        ))
    }

    fn receive(&mut self, buffer: &mut Buffer, to: GuestAddr, size: u64) -> Result<u64, Error> {
        let ((peer, port), own) = (self.mailbox()?, self.domain.ram());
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

    fn send_message(
        &mut self,
        buffer: &mut Buffer,
        from: GuestAddr,
        size: u64,
    ) -> Result<u64, Error> {
        let (peer, port) = self.mailbox()?;
        let message = buffer.0.get_mut(..size as usize).ok_or(Error::Invalid)?;
        self.domain.ram().read(from, message)?;
        peer.ports.lock().send(&peer.ram(), port, message)?;
        peer.signal(B::GIC, Signal::PortsInterrupt);
        Ok(size)
    }

    fn control_call(
        &mut self,
        buffer: &mut Buffer,
        at: GuestAddr,
        length: u64,
        room: u64,
    ) -> Result<u64, Error> {
        let own = self.domain.ram();
        // Checked first, so that a bad buffer changes nothing.
        locate(own.banks, at, room)?;
        own.read(
            at,
            buffer.0.get_mut(..length as usize).ok_or(Error::Invalid)?,
        )?;
        let length = self.control(buffer, length as usize).min(room as usize);
        own.write(at, &buffer.0[..length])?;
        Ok(length as u64)
    }

    fn generation(&self) -> Result<u64, Error> {
        let watched = self.watched(Action::ReadStatus)?;
        // Whatever the monitor read before the call comes before this.
        fence(Ordering::SeqCst);
        Ok(self.core.kernel.scaler.lock().generation(watched.id))
    }

    fn take_alarm(&mut self) -> Result<u64, Error> {
        self.watched(Action::ReadStatus)?;
        let alarm = self.domain.alarms.lock().pop_front();
        let alarm = alarm.ok_or(Error::Again)?;
        self.registers.set(1, alarm.address.0);
        self.registers.set(2, alarm.pc);
        Ok(alarm.source as u64)
    }
}
