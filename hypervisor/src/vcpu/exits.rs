//! Sorting a guest's traps by their syndromes, and carrying out what each handler decides.
//!
//! An instruction is skipped only once it has had its whole effect, so one whose virtual core is
//! evicted in the middle runs again from its start. The paths that have a target in instructions are
//! inlined into the run loop, and all others are kept out of it.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::flag;
use bartizan_abi::measure::name;
use bartizan_secure_pager::Page;

use super::abort::{self, Abort};
use super::mmio::{self, Place};
use super::system_registers::{self, Emulation, ICC_SGI1R_EL1};
use super::{Vcpu, filtered, hints, ports, shared, uart, watchdog};
use crate::domain::{Domain, End};
use crate::hypercall::{self, Next};
use crate::ids::GuestAddr;
use crate::ipc::doorbell;
use crate::measure::measurer;
use crate::memory::PhysicalMemory;
use crate::pager::{self, Failure};
use crate::platform::gic::Controller;
use crate::platform::syndrome::{Syndrome, Transfer, class};
use crate::platform::{
    Context, Filters, LoadedGuest, Platform, Processor, Registers, SharedDevices,
};
use crate::policy::{self, LoadRequest};
use crate::sched::{Flow, Leave};
use crate::vgic::{Gic, Intid, ListRegisters, Sgi, Version, v2, v3};

impl<P: Platform> Vcpu<'_, P> {
    #[inline(always)]
    pub(super) fn trap(&mut self, syndrome: Syndrome) -> Flow {
        // Nearly every access is of a whole word, and that case is compiled on its own.
        if let Some((syndrome, word)) = syndrome.word_transfer() {
            return self.mmio(syndrome, word, P::Cpu::unmapped_address());
        }
        if P::Gic::VERSION == Version::V3 && syndrome.writes(ICC_SGI1R_EL1) {
            self.send_sgi(v3::sgi(
                self.id,
                self.context.get(syndrome.operand()),
                false,
            ));
            self.context.skip(syndrome);
            return Ok(());
        }
        if let Some(transfer) = syndrome.transfer() {
            return self.rare_mmio(syndrome, transfer, P::Cpu::unmapped_address());
        }
        match syndrome.class() {
            class::SYSTEM_REGISTER => self.system_register(syndrome),
            class::HVC | class::SMC => self.hypercall(syndrome),
            class::DATA_ABORT | class::INSTRUCTION_ABORT => self.abort(syndrome),
            class::SYSTEM_ERROR => Err(self.system_error(syndrome)),
            // The rest are instructions of features that guests are not shown.
            _ => self.undefined(),
        }
    }

    fn undefined(&mut self) -> Flow {
        self.context
            .raise(Syndrome::UNDEFINED, &self.core.hv.real_features);
        Ok(())
    }

    // Loads and stores on emulated devices.

    #[inline(never)]
    fn rare_mmio(&mut self, syndrome: Syndrome, transfer: Transfer, address: GuestAddr) -> Flow {
        self.mmio(syndrome, transfer, address)
    }

    #[inline(always)]
    fn mmio(&mut self, syndrome: Syndrome, transfer: Transfer, address: GuestAddr) -> Flow {
        if P::Filters::ANY
            && filtered::try_access(self.core, self.domain, self.context, transfer, address)
        {
            self.context.skip(syndrome);
            return Ok(());
        }
        let aligned = address.0 as usize & (transfer.size() - 1) == 0;
        match mmio::place(self.domain, address).filter(|_| aligned) {
            // Compiled on its own, so that it does not ask again which device it is.
            Some(Place::Distributor(at)) => self.access(syndrome, transfer, Place::Distributor(at)),
            // The base's console has some of these in its page.
            _ if let Some(found) = P::Shared::find(address) => {
                self.shared_device(syndrome, transfer, address, found)
            }
            Some(Place::Uart(offset)) => self.uart(syndrome, transfer, offset),
            Some(place) => self.access(syndrome, transfer, place),
            None => self.abort(syndrome),
        }
    }

    #[inline(always)]
    fn shared_device(
        &mut self,
        syndrome: Syndrome,
        transfer: Transfer,
        address: GuestAddr,
        found: (u32, usize),
    ) -> Flow {
        if !policy::filtered::has(self.domain, found.0) {
            return self.abort(syndrome);
        }
        let caller = self.caller();
        if shared::access(caller, self.context, self.lists, transfer, address, found) {
            self.context.skip(syndrome);
        }
        Ok(())
    }

    #[inline(always)]
    fn access(&mut self, syndrome: Syndrome, transfer: Transfer, place: Place) -> Flow {
        let size = transfer.size();
        if transfer.is_write() {
            // No device has a register that takes more than 32 bits.
            let value = transfer.stored(self.context.get(transfer.operand())) as u32;
            self.write_device(place, size, value)?;
        } else {
            let value = self.read_device(place, size)?;
            self.context.set(transfer.operand(), transfer.loaded(value));
        }
        self.context.skip(syndrome);
        Ok(())
    }

    /// If it has to wait, the guest makes the access again, and takes its interrupts in between.
    #[inline(never)]
    fn uart(&mut self, syndrome: Syndrome, transfer: Transfer, offset: usize) -> Flow {
        let operand = transfer.operand();
        let written = transfer
            .is_write()
            .then(|| transfer.stored(self.context.get(operand)) as u32);
        let Some(value) = uart::access(
            self.core.hv.domains,
            self.domain,
            self.lists,
            offset,
            written,
        ) else {
            P::Cpu::relax();
            return Ok(());
        };
        if written.is_none() {
            self.context.set(operand, transfer.loaded(value.into()));
        }
        self.context.skip(syndrome);
        Ok(())
    }

    #[inline(always)]
    fn read_device(&mut self, place: Place, size: usize) -> Flow<u64> {
        match place {
            Place::Watchdog(offset) => Ok(watchdog::access(self.domain, offset, None).into()),
            Place::Ports(offset) => Ok(self.domain.ports.lock().read(offset).into()),
            _ => self.with_vgic(
                #[inline(always)]
                move |domain, lists| {
                    let register = mmio::register(domain, lists.vcpu(), place, size);
                    domain.vgic.lock().read(P::GIC, lists, register)
                },
            ),
        }
    }

    #[inline(always)]
    fn write_device(&mut self, place: Place, size: usize, value: u32) -> Flow {
        match place {
            Place::Distributor(v2::SGIR) if P::Gic::VERSION == Version::V2 && size == 4 => {
                self.send_sgi(v2::sgi(self.id, value))
            }
            Place::Deactivation(0) => self.deactivate(P::Gic::number(value))?,
            Place::Watchdog(offset) => _ = watchdog::access(self.domain, offset, Some(value)),
            Place::Ports(offset) => {
                ports::write(self.core.hv, self.domain, self.lists, offset, value)
            }
            _ => self.with_vgic(
                #[inline(always)]
                move |domain, lists| {
                    let register = mmio::register(domain, lists.vcpu(), place, size);
                    domain.vgic.lock().write(P::GIC, lists, register, value)
                },
            )?,
        }
        Ok(())
    }

    // The interrupt controller.

    /// Makes an access to the distributor, which has no result while it waits for another core.
    #[inline(always)]
    fn with_vgic<T>(
        &mut self,
        access: impl Fn(&Domain<P>, &mut ListRegisters) -> Option<T>,
    ) -> Flow<T> {
        match access(self.domain, self.lists) {
            Some(result) => Ok(result),
            None => self.retry(access),
        }
    }

    #[cold]
    #[inline(never)]
    fn retry<T>(
        &mut self,
        access: impl Fn(&Domain<P>, &mut ListRegisters) -> Option<T>,
    ) -> Flow<T> {
        loop {
            self.pause()?;
            if let Some(result) = access(self.domain, self.lists) {
                return Ok(result);
            }
        }
    }

    #[inline(always)]
    fn send_sgi(&mut self, sgi: Sgi) {
        self.domain.vgic.lock().send(P::GIC, self.lists, sgi);
    }

    /// A write to GICV_DIR or ICC_DIR_EL1.
    #[inline(never)]
    fn deactivate(&mut self, number: u32) -> Flow {
        let Some(intid) = Intid::new(number).filter(|_| P::GIC.guest_has_eoimode1()) else {
            return Ok(());
        };
        self.with_vgic(|domain, lists| domain.vgic.lock().deactivate(P::GIC, lists, intid))
    }

    // System registers.

    #[inline(never)]
    fn system_register(&mut self, syndrome: Syndrome) -> Flow {
        if !self.context.is_privileged() {
            return self.undefined();
        }
        let hv = self.core.hv;
        let operand = self.context.get(syndrome.operand());
        let mut value = 0;
        match system_registers::decode(syndrome, P::Gic::VERSION, hv.shown_features.as_ref()) {
            Emulation::Undefined => return self.undefined(),
            Emulation::Constant(constant) => value = constant,
            Emulation::ReadDebug(register) => value = self.context.read_debug(register),
            Emulation::WriteDebug(register) => {
                self.context
                    .write_debug(register, operand, &hv.real_features)
            }
            // Until its first use the PMU is all zeros, and Linux writes one at each core's start.
            Emulation::Pmu if !syndrome.reads_register() && operand == 0 => {}
            // The instruction runs again, and no longer traps.
            Emulation::Pmu if self.context.use_pmu() => return Ok(()),
            // It names a counter beyond those that PMCR_EL0 shows.
            Emulation::Pmu => return self.undefined(),
            Emulation::Deactivate => self.deactivate(operand as u32)?,
            Emulation::Group0Sgi => self.send_sgi(v3::sgi(self.id, operand, true)),
            Emulation::SetWay => self.flush_by_set_and_way(operand)?,
        }
        if syndrome.reads_register() {
            self.context.set(syndrome.operand(), value);
        }
        self.context.skip(syndrome);
        Ok(())
    }

    /// Sets and ways hold other domains' lines too. A guest can only mean to flush everything, and
    /// any loop that does so names the first set and way of the first level exactly once.
    fn flush_by_set_and_way(&mut self, operand: u64) -> Flow {
        if operand as u32 == 0 {
            for chunk in system_registers::cached_chunks(self.domain.config).skip(*self.flushed) {
                self.domain.memory.flush(chunk);
                *self.flushed += 1;
                self.pause()?;
            }
            *self.flushed = 0;
        }
        Ok(())
    }

    // Hypercalls.

    #[inline(never)]
    fn hypercall(&mut self, syndrome: Syndrome) -> Flow {
        match hypercall::handle(self.core.hv, self.domain, self.context, syndrome) {
            Next::Resume => {}
            Next::Standby => self.standby(),
            Next::TurnOff => return Err(Leave::Off),
            Next::Halt(halt) => return Err(self.halt(End::Requested(halt))),
            Next::Fail(address) => return Err(self.fault(format_args!("its own report"), address)),
            Next::Sleep(until) => self.core.sleep_monitor(self.domain, until)?,
            Next::LoadPolicy(request) => self.load_policy(request)?,
        }
        Ok(())
    }

    #[cold]
    fn halt(&self, end: End) -> Leave {
        self.domain.begin_halt(self.domain.scaler.lock(), end);
        doorbell::notify_monitors(self.caller());
        Leave::Evicted
    }

    /// An eviction waits until the load is over.
    #[cold]
    #[inline(never)]
    fn load_policy(&mut self, request: LoadRequest) -> Flow {
        let measurements = &self.core.hv.measurements;
        let measure = |digest| measurements.record(digest, [name::POLICY_UPDATE, ""]);
        let result = policy::load(self.caller(), request, measure, || {
            self.pause().unwrap_or(())
        });
        hypercall::set_result(self.context, result);
        self.core.carry_on()
    }

    // Aborts that cannot be emulated.

    #[cold]
    fn abort(&mut self, syndrome: Syndrome) -> Flow {
        let Some(address) = P::Cpu::abort_address(syndrome) else {
            // Another of its cores changed its tables. It will take its own fault, if any.
            return Ok(());
        };
        match abort::classify(self.caller(), syndrome, address) {
            Abort::Retry => Ok(()),
            Abort::PageFault(page) => self.page_fault(syndrome, page),
            Abort::CodeWrite => {
                let enforcement = self.core.hv.enforcement;
                enforcement.emulate_write(self.caller(), self.context, syndrome, address);
                Ok(())
            }
            Abort::Hook => {
                let hv = self.core.hv;
                let stored = syndrome.refused_store();
                let question = stored.map(|store| self.context.get(store.operand()));
                match question.and_then(|at| hv.measurements.answer(self.caller(), at)) {
                    Some(()) => self.context.skip(syndrome),
                    // Linux has found another use for the page, and makes its store again.
                    None => measurer::lose(self.caller()),
                }
                Ok(())
            }
            Abort::Fatal { why, is_stray } => {
                let config = self.domain.config;
                let aborts = is_stray && config.flags & flag::STRAYS_ABORT != 0;
                // One whose handler is itself astray could never tell anybody.
                if aborts && !self.context.is_at_vector() {
                    let abort = syndrome.as_external_abort(self.context.is_privileged());
                    self.context.raise(abort, &self.core.hv.real_features);
                    return Ok(());
                }
                let leave = self.fault(format_args!("{syndrome} {why}"), address);
                if is_stray && let Some(hint) = hints::for_stray(config, P::Gic::VERSION, address) {
                    self.domain
                        .log(format_args!("hint for {}: {hint}", config.name()));
                }
                Err(leave)
            }
        }
    }

    fn page_fault(&mut self, syndrome: Syndrome, page: Page) -> Flow {
        let hv = self.core.hv;
        let failure = match hv
            .pagers
            .fault(self.domain, self.context, self.lists, syndrome, page)
        {
            Ok(None) => return Ok(()),
            Ok(Some(acknowledged)) => return self.interrupted(acknowledged),
            Err(failure) => failure,
        };
        let address = match failure {
            Failure::Worker => pager::address_of(page),
            Failure::Tampered(address) => {
                hv.domains.alarm_every_monitor(AlarmSource::Pager, address);
                address
            }
        };
        Err(self.fault(format_args!("{}", failure.cause()), address))
    }

    /// Handles an SError, which comes with no address.
    #[cold]
    pub(super) fn system_error(&self, Syndrome(esr): Syndrome) -> Leave {
        self.fault(format_args!("bus error, syndrome {esr:#x}"), GuestAddr(0))
    }

    /// Tells the console and the domain's monitors about a fault, and stops or restarts the domain.
    #[cold]
    fn fault(&self, cause: fmt::Arguments, address: GuestAddr) -> Leave {
        let config = self.domain.config;
        let pc = self.context.pc();
        self.domain.log(format_args!(
            "fault in {} on core {}: {cause}, address {:#x}, pc {pc:#x}",
            config.name(),
            self.id.index(),
            address.0,
        ));
        doorbell::raise_alarm(self.caller(), AlarmSource::Fault, address, pc);
        (self.domain.supervisor.fault_address).store(address.0, Relaxed);
        self.halt(End::Fault(self.id))
    }
}
