//! Running one virtual core on this physical core, until it turns off or is evicted.

use bartizan_domain_scaler::{Outcome, Start};

use super::Board;
use super::core_loop::Core;
use super::domain::{Domain, SavedCore};
use crate::arch::context::Context;
use crate::arch::cpu;
use crate::arch::debug::DebugRegisters;
use crate::arch::exit::{Exit, HANDLED, Registers, take_system_error};
use crate::drivers::{Controller, Interface};
use crate::ids::VcpuId;
use crate::syndrome::{Syndrome, class};
use crate::vgic::Lists;

/// Why a virtual core gives up its physical core.
#[derive(Clone, Copy)]
pub enum Leave {
    /// It turned itself off.
    Off,
    /// Its domain is halting, or its time on this core is up. An instruction that trapped has had no
    /// effect unless it has also been skipped.
    Evicted,
}

/// What handling an exit comes to: the guest goes on unless it has to leave.
pub type Flow<T = ()> = Result<T, Leave>;

pub struct Runner<'a, B> {
    pub core: &'a mut Core<B>,
    pub domain: &'static Domain,
    pub vcpu: VcpuId,
    pub registers: &'a mut Registers,
    pub debug: &'a mut DebugRegisters,
    pub lists: &'a mut Lists,
    pub flushed: &'a mut usize,
}

/// Forwards an interrupt straight to the running guest if it can, and otherwise returns it.
#[inline(always)]
pub fn quick_interrupt<B: Board>(lists: &Lists) -> u32 {
    let acknowledged = B::GIC.acknowledge();
    if !lists.try_forward(B::GIC, acknowledged) {
        return acknowledged;
    }
    B::GIC.drop_priority(acknowledged);
    HANDLED
}

impl<B: Board> Runner<'_, B> {
    /// Runs `vcpu` from `start`, or else from where it was saved.
    #[inline(never)]
    pub fn run(
        core: &mut Core<B>,
        domain: &'static Domain,
        vcpu: VcpuId,
        start: Option<Start>,
    ) -> Outcome {
        let mut saved = domain.saved[vcpu.index()].lock();
        if let Some(start) = start {
            Self::turn_on(&mut saved, vcpu, start);
        }
        let SavedCore {
            context,
            interface,
            lists,
            flushed,
        } = saved.as_mut().expect("it was turned on");
        domain.signals.listen(B::GIC, core.id, true);
        domain.vgic.lock().attach(B::GIC, vcpu, core.id);
        B::GIC.load(interface);
        cpu::use_stage2(domain.id, domain.stage2_root);
        context.load(vcpu, &core.kernel.real_features);

        let Context {
            registers, debug, ..
        } = context;
        let mut runner = Runner {
            core,
            domain,
            vcpu,
            registers,
            debug,
            lists,
            flushed,
        };
        let Err(mut leave) = runner.stay();
        if take_system_error() {
            leave = runner.system_error();
        }

        context.save();
        domain.vgic.lock().detach(B::GIC, lists);
        *interface = B::GIC.save();
        core.end_rest(domain);
        domain.signals.listen(B::GIC, core.id, false);
        match leave {
            Leave::Off => Outcome::Off,
            Leave::Evicted => Outcome::Evicted,
        }
    }

    /// In place, since copying a core costs as much as the rest of turning it on. Its lists were
    /// emptied when it left, and the distributor knows which of their templates are stale.
    #[inline(never)]
    fn turn_on(saved: &mut Option<SavedCore>, vcpu: VcpuId, start: Start) {
        let saved = saved.get_or_insert_with(|| SavedCore {
            context: Context::default(),
            interface: Interface::default(),
            lists: Lists::new(B::GIC, vcpu),
            flushed: 0,
        });
        saved.context.reset(start);
        (saved.interface, saved.flushed) = Default::default();
    }

    #[inline(always)]
    fn stay(&mut self) -> Flow<core::convert::Infallible> {
        loop {
            if !self.lists.is_filled() {
                self.fill()?;
            }
            match self.registers.run(self.lists) {
                Exit::Trap(syndrome) => self.trap(syndrome)?,
                Exit::Interrupt(acknowledged) => self.interrupted(acknowledged)?,
                Exit::SystemError => return Err(self.system_error()),
            }
        }
    }

    #[inline(always)]
    fn trap(&mut self, syndrome: Syndrome) -> Flow {
        if let Some(transfer) = syndrome.transfer() {
            return self.emulate(syndrome, transfer, cpu::unmapped_address());
        }
        match syndrome.class() {
            class::SYSTEM_REGISTER => self.system_register(syndrome),
            class::HVC | class::SMC => self.call(syndrome),
            class::DATA_ABORT | class::INSTRUCTION_ABORT => self.abort(syndrome),
            // The rest are instructions of features that guests are not shown.
            _ => self.undefined(),
        }
    }

    pub fn undefined(&mut self) -> Flow {
        self.registers
            .raise_undefined(&self.core.kernel.real_features);
        Ok(())
    }

    #[inline(never)]
    pub fn interrupted(&mut self, acknowledged: u32) -> Flow {
        self.fold();
        self.core.interrupt(acknowledged);
        self.core.carry_on()?;
        self.take_signals();
        Ok(())
    }

    /// One turn of any wait or long work on the guest's behalf.
    #[inline(never)]
    pub fn pause(&mut self) -> Flow {
        cpu::relax();
        self.interrupted(B::GIC.acknowledge())
    }

    pub fn fold(&mut self) {
        self.domain.vgic.lock().fold(B::GIC, self.lists);
    }

    #[inline(always)]
    fn fill(&mut self) -> Flow {
        loop {
            self.domain.vgic.lock().fill(B::GIC, self.lists);
            if self.lists.is_filled() {
                return Ok(());
            }
            self.pause()?;
        }
    }

    /// Sleeps unless the guest has an interrupt to take. A new one will be a physical one.
    pub fn standby(&mut self) {
        if self.lists.is_filled() && !self.lists.any_pending(B::GIC) {
            cpu::sleep();
        }
    }
}
