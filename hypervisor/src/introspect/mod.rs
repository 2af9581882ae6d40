//! A monitor's calls about the domain that it watches.

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::call::Error;
use bartizan_abi::control::reset;

use super::runner::Runner;
use super::{Board, audit};
use crate::access::{Action, Permit, may};
use crate::ids::{DomainId, GuestAddr};

impl<B: Board> Runner<'_, B> {
    /// Checks an action of this monitor on the domain that it watches.
    pub fn watched<A: Copy + Into<Action>>(&self, action: A) -> Result<Permit<A>, Error> {
        let id = DomainId::new(self.domain.config.watch as usize);
        id.and_then(|id| self.may_do(action, id))
            .ok_or(Error::Denied)
    }

    /// [`WATCH_GENERATION`](bartizan_abi::call::WATCH_GENERATION).
    pub fn generation(&self) -> Result<u64, Error> {
        let watched = self.watched(may::ReadStatus)?;
        // Whatever the monitor read before the call comes before this.
        fence(Ordering::SeqCst);
        Ok(self.core.kernel.scaler.lock().generation(watched.object()))
    }

    /// [`TAKE_ALARM`](bartizan_abi::call::TAKE_ALARM).
    pub fn take_alarm(&mut self) -> Result<u64, Error> {
        let alarm = self.domain.take_alarm(self.watched(may::ReadStatus)?);
        let alarm = alarm.ok_or(Error::Again)?;
        self.registers.set(1, alarm.address.0);
        self.registers.set(2, alarm.pc);
        Ok(alarm.source as u64)
    }

    /// [`WATCH_CONSOLE`](bartizan_abi::call::WATCH_CONSOLE).
    #[inline(never)]
    pub fn watch_console(&mut self, to: GuestAddr, size: u64) -> Result<u64, Error> {
        let (permit, buffer) = (self.watched(may::UseConsole)?, &mut self.buffer().0);
        let room = buffer.len().min(size as usize);
        let uart = self.core.kernel.object(&permit).uart.lock();
        let (length, written) = (uart.recent(&permit, &mut buffer[..room]), uart.written);
        drop(uart);
        self.domain.ram().write(to, &buffer[..length])?;
        self.registers.set(1, written);
        Ok(length as u64)
    }

    /// [`RELEASE`](bartizan_abi::call::RELEASE).
    #[inline(never)]
    pub fn release(&self, restart: u64) -> Result<u64, Error> {
        let kernel = self.core.kernel;
        let watched = kernel.object(&self.watched(may::ReadStatus)?);
        match restart {
            0 => watched.report_lost_measurer(kernel, B::GIC),
            1 => {
                let relay = DomainId::new(self.domain.config.relay as usize);
                let permit = relay.and_then(|relay| self.may_do(may::Restart, relay));
                let permit = permit.ok_or(Error::Denied)?;
                let relay = kernel.object(&permit);
                relay.last_reset.store(reset::RELEASE, Ordering::Relaxed);
                let wake = kernel.scaler.lock().reboot(&permit);
                kernel.wake(B::GIC, wake);
                relay.ring_monitors(kernel, B::GIC);
            }
            _ => return Err(Error::Invalid),
        }
        if let Some(permit) = self.may(may::ReadAudit) {
            audit::rearm(kernel, permit);
        }
        Ok(0)
    }
}
