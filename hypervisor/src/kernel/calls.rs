//! A guest's HVC and SMC: PSCI, and the calls of `bartizan_abi::call`.

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::call::{self, Error, MAILBOX_MESSAGE_MAX};

use super::Board;
use super::domain::{Domain, Signal};
use super::runner::{Flow, Leave, Runner};
use crate::access::Action;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::locate;
use crate::psci::{self, Effect};
use crate::syndrome::{Syndrome, class};

/// Aligned, so that it is copied a word at a time.
#[repr(align(8))]
struct Message([u8; MAILBOX_MESSAGE_MAX]);

impl<B: Board> Runner<'_, B> {
    #[inline(never)]
    pub fn call(&mut self, syndrome: Syndrome) -> Flow {
        if syndrome.class() == class::SMC {
            self.registers.skip(syndrome);
        }
        let function = self.registers.get(0) as u32;
        let arguments @ [first, second, _] = [1, 2, 3].map(|index| self.registers.get(index));
        let result = match function {
            _ if syndrome.immediate() != 0 => Err(Error::NotSupported),
            call::GET_UID => Ok(self.return_words(&call::UID)),
            call::GET_REVISION => Ok(self.return_words(&call::REVISION)),
            call::MAILBOX_RECEIVE => self.receive(GuestAddr(first), second),
            call::MAILBOX_SEND => self.send_message(GuestAddr(first), second),
            call::WATCH_GENERATION => self.generation(),
            call::TAKE_ALARM => self.take_alarm(),
            _ => Ok(self.psci(function, arguments)? as u64),
        };
        self.registers
            .set(0, result.unwrap_or_else(|error| error as i64 as u64));
        Ok(())
    }

    fn psci(&mut self, function: u32, arguments: [u64; 3]) -> Flow<i64> {
        let domain = self.domain;
        let effect = psci::call(
            &mut domain.power.lock(),
            &domain.config.ram,
            function,
            arguments,
        );
        match effect {
            Effect::Return(result) => return Ok(result),
            Effect::Started(vcpu) => self.wake(vcpu),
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

    fn watched(&self, action: Action) -> Result<&'static Domain, Error> {
        let id = DomainId::new(self.domain.config.watch as usize);
        id.and_then(|id| self.core.kernel.reach(self.domain, action, id))
            .ok_or(Error::Denied)
    }

    #[inline(never)]
    fn receive(&mut self, to: GuestAddr, size: u64) -> Result<u64, Error> {
        let (peer, own) = (self.watched(Action::Message)?, self.domain.ram());
        // Checked first, so that a bad buffer loses no message.
        locate(own.banks, to, size).map_err(|_| Error::Invalid)?;
        let message = &mut Message([0; _]).0[..MAILBOX_MESSAGE_MAX.min(size as usize)];
        let length = peer.mailbox.lock().receive(&peer.ram(), message);
        if length != Err(Error::Again) {
            peer.signal(B::GIC, Signal::Mailbox);
        }
        own.write(to, &message[..length?])
            .map_err(|_| Error::Invalid)?;
        Ok(length? as u64)
    }

    #[inline(never)]
    fn send_message(&mut self, from: GuestAddr, size: u64) -> Result<u64, Error> {
        let peer = self.watched(Action::Message)?;
        let mut message = Message([0; _]);
        let message = message.0.get_mut(..size as usize).ok_or(Error::Invalid)?;
        self.domain
            .ram()
            .read(from, message)
            .map_err(|_| Error::Invalid)?;
        peer.mailbox.lock().send(&peer.ram(), message)?;
        peer.signal(B::GIC, Signal::Mailbox);
        Ok(size)
    }

    fn generation(&self) -> Result<u64, Error> {
        let watched = self.watched(Action::ReadStatus)?;
        // Whatever the monitor read before the call comes before this.
        fence(Ordering::SeqCst);
        Ok(watched.generation.load(Ordering::SeqCst))
    }

    fn take_alarm(&mut self) -> Result<u64, Error> {
        let alarm = self.watched(Action::ReadStatus)?.alarms.lock().pop_front();
        let (source, address) = alarm.ok_or(Error::Again)?;
        self.registers.set(1, address.0);
        Ok(source as u64)
    }
}
