//! What a guest did that it may not: the report, and the end of that domain's boot.

use core::fmt;
use core::sync::atomic::Ordering;

use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::reset;
use bartizan_abi::image::{flag, role};
use bartizan_domain_scaler::Halt;

use super::domain::Alarm;
use super::runner::{Flow, Leave, Runner};
use super::{Board, spaces};
use crate::arch::cpu;
use crate::hints;
use crate::ids::GuestAddr;
use crate::syndrome::{Syndrome, class};
use crate::tables::Attributes;
use crate::vgic::Gic;

impl<B: Board> Runner<'_, B> {
    /// Handles an abort that cannot be emulated.
    #[cold]
    pub fn abort(&mut self, syndrome: Syndrome) -> Flow {
        let Some(address) = cpu::abort_address(syndrome) else {
            // Another of its cores changed its tables. It will take its own fault, if any.
            return Ok(());
        };
        if let Some(page) = self.domain.pageable(address)
            && syndrome.is_stage2_fault()
        {
            return self.page_fault(syndrome, page);
        }
        let is_data = syndrome.class() == class::DATA_ABORT && !syndrome.is_table_walk();
        // The lock waits out a change that had the mapping broken for a moment.
        let mapped = self.domain.stage2.lock().lookup(address.0);
        let why = match mapped.map(|(_, attributes)| attributes) {
            _ if !syndrome.is_stage2_fault() => "that the bus refused",
            Some(Attributes::GUEST_RAM) => return Ok(()),
            Some(Attributes::GUEST_CODE) if !syndrome.needs_write() => return Ok(()),
            Some(Attributes::GUEST_CODE) if is_data => return self.write_code(syndrome, address),
            Some(Attributes::GUEST_DATA) if syndrome.class() == class::DATA_ABORT => return Ok(()),
            Some(Attributes::GUEST_READ_ONLY) if syndrome.is_read() => return Ok(()),
            Some(Attributes::GUEST_DEVICE) if is_data && syndrome.has_page() => return Ok(()),
            Some(_) => "without permission",
            None if self.place(address).is_some() => "that cannot be emulated",
            None if spaces::is_shared(self.core.kernel, self.domain, address) => {
                "that the policy denies"
            }
            None => "outside the domain",
        };
        let leave = self.fault(format_args!("{syndrome} {why}"), address);
        let (domain, is_stray) = (
            self.domain,
            mapped.is_none() && self.place(address).is_none(),
        );
        if is_stray && let Some(hint) = hints::for_stray(domain.config, B::Gic::VERSION, address) {
            let line = format_args!("hint for {}: {hint}", domain.config.name());
            domain.remark(self.core.kernel, B::GIC, line);
        }
        Err(leave)
    }

    /// Tells the console and the domain's monitors what its current instruction tried.
    pub fn accuse(&self, source: AlarmSource, address: GuestAddr, report: fmt::Arguments) {
        let (kernel, pc) = (self.core.kernel, self.registers.pc);
        self.domain.remark(kernel, B::GIC, report);
        let alarm = Alarm {
            source,
            address,
            pc,
        };
        self.domain.raise_alarm(kernel, B::GIC, alarm);
    }

    /// Handles an SError, which comes with no address.
    #[cold]
    pub fn system_error(&mut self) -> Leave {
        self.fault(format_args!("bus error"), GuestAddr(0))
    }

    /// Has all of this domain's cores leave. A monitor stays stopped, since a restart would lose its
    /// verdict.
    pub fn halt(&self, halt: Halt, cause: u8) {
        let (domain, kernel) = (self.domain, self.core.kernel);
        domain.last_reset.store(cause, Ordering::Relaxed);
        let halt = match halt {
            Halt::Restart if domain.config.role == role::MONITOR => Halt::Stop,
            _ => halt,
        };
        let wake = kernel.scaler.lock().halt(self.core.id, halt);
        kernel.wake(B::GIC, wake);
        domain.ring_monitors(kernel, B::GIC);
    }

    /// Reports a fault, and stops or restarts the domain.
    pub fn fault(&mut self, cause: fmt::Arguments, address: GuestAddr) -> Leave {
        let domain = self.domain;
        let (name, core, pc) = (domain.config.name(), self.vcpu.index(), self.registers.pc);
        let at = address.0;
        let report =
            format_args!("fault in {name} on core {core}: {cause}, address {at:#x}, pc {pc:#x}");
        self.accuse(AlarmSource::Fault, address, report);
        let restarts = domain.config.flags & flag::RESTART_ON_FAULT != 0;
        self.halt(
            if restarts { Halt::Restart } else { Halt::Stop },
            reset::FAULT,
        );
        Leave::Evicted
    }
}
