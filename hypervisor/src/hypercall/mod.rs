//! A guest's HVC and SMC: PSCI, and the calls of `bartizan_abi::call`.

use bartizan_abi::call::{self, Error};
use bartizan_abi::control::reset;
use bartizan_abi::image::Span;
use bartizan_abi::{measure, policy};

use super::Board;
use super::runner::{Flow, Leave, Runner};
use super::traffic::Buffer;
use crate::access::may;
use crate::ids::GuestAddr;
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
            call::MAY_LOAD_PAYLOAD => self.may(may::LoadPayload).map(|_| 0).ok_or(Error::Denied),
            call::WATCH_CONSOLE => self.watch_console(GuestAddr(first), second),
            call::RELEASE => self.release(first),
            measure::READ_STATE => self.read_state(GuestAddr(first)),
            measure::READ_LIST => self.read_list(GuestAddr(first), second, third),
            measure::ADMIT_PAYLOAD => self.admit_payload(GuestAddr(first)),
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
        let effect = (self.core.kernel.scaler.lock()).psci(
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
                self.halt(halt, reset::REQUESTED);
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
}
