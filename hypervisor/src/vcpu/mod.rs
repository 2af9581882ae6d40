//! Running one virtual core on this physical core, until it turns off or is evicted.
//!
//! `Vcpu` is the run loop. It sorts each exit (`exits`), passes it to a handler, and does any waiting:
//! no handler waits, so every wait takes the core's interrupts and can be evicted. When it leaves,
//! nothing of the guest stays on the core for the next one to see.

mod abort;
mod exits;
mod filtered;
mod hints;
mod mmio;
mod ports;
mod real_time;
mod shared;
mod signals;
mod system_registers;
#[cfg(test)]
mod tests;
mod uart;
mod watchdog;

use core::convert::Infallible;

use bartizan_domain_scaler::{Outcome, Start};

use crate::domain::{Domain, VcpuState};
use crate::ids::VcpuId;
use crate::platform::gic::{Controller, InterfaceState};
use crate::platform::{Clock, Context, Exit, LoadedGuest, Platform, Processor, SharedDevices, Tlb};
use crate::policy::Caller;
use crate::sched::{Core, Flow, Leave};
use crate::vgic::{Intid, ListRegisters, TURN};

/// A virtual core that is loaded on this physical one.
struct Vcpu<'a, P: Platform> {
    core: &'a mut Core<P>,
    domain: &'static Domain<P>,
    id: VcpuId,
    context: &'a mut P::Context,
    lists: &'a mut ListRegisters,
    /// [`VcpuState::flushed`].
    flushed: &'a mut usize,
    /// The position of the last signal that a real-time domain took.
    last_signal: u32,
    /// How many turns in a row it has let pass.
    turns_passed: u32,
}

/// Loads virtual core `id` of `domain`, runs it from `start` or else from where it was saved, and
/// saves it again.
#[inline(never)]
pub fn enter<P: Platform>(
    core: &mut Core<P>,
    domain: &'static Domain<P>,
    id: VcpuId,
    start: &Option<Start>,
) -> Outcome {
    let mut state = domain.storage.vcpus[id.index()].lock();
    if let Some(start) = *start {
        turn_on(&mut state, id, start);
    }
    let state = state.as_mut().expect("it was turned on");
    domain.listen(core.id, true);
    domain.vgic.lock().attach(id, core.id);
    P::GIC.load(&state.interface);
    // Before the context, whose loading invalidates the TLB for the current VMID.
    P::Cpu::use_stage2(domain.id, domain.stage2_root);
    state.context.load(id, &core.hv.real_features);
    P::clear_branch_history();

    let mut vcpu = Vcpu {
        core,
        domain,
        id,
        context: &mut state.context,
        lists: &mut state.lists,
        flushed: &mut state.flushed,
        last_signal: 0,
        turns_passed: 0,
    };
    let Err(mut leave) = vcpu.run();
    if let Some(syndrome) = P::Cpu::take_system_error() {
        leave = vcpu.system_error(syndrome);
    }

    // Its timers stop before their interrupts are cleared, or they would raise them again.
    state.context.save();
    domain.vgic.lock().detach(P::GIC, &mut state.lists);
    state.interface = P::GIC.save();
    core.end_throttle(domain);
    domain.listen(core.id, false);
    match leave {
        Leave::Off => Outcome::Off,
        Leave::Evicted => Outcome::Evicted,
    }
}

/// In place, since copying the state costs as much as the rest of turning it on. Its list registers
/// were emptied when it left, and the distributor knows which of their templates are stale.
#[inline(never)]
fn turn_on<P: Platform>(state: &mut Option<VcpuState<P>>, id: VcpuId, start: Start) {
    let state = state.get_or_insert_with(|| VcpuState {
        context: P::Context::default(),
        interface: InterfaceState::default(),
        lists: ListRegisters::new(P::GIC, id),
        flushed: 0,
    });
    state.context.reset(start);
    state.interface = InterfaceState::default();
    state.flushed = 0;
}

/// The quick path for interrupts: forwards one straight to the running guest if that needs no lock,
/// and otherwise returns it, acknowledged.
#[inline(always)]
pub fn try_forward_interrupt<P: Platform>(lists: &ListRegisters) -> Result<(), u32> {
    let acknowledged = P::GIC.acknowledge();
    if P::Shared::SCREENED == Some(acknowledged) {
        return screen::<P>(lists, acknowledged);
    }
    try_forward(P::GIC, lists, acknowledged)
}

/// Likewise for the one that may be meant for another domain.
#[inline(never)]
fn screen<P: Platform>(lists: &ListRegisters, acknowledged: u32) -> Result<(), u32> {
    if P::Shared::screen() {
        return try_forward(P::GIC, lists, acknowledged);
    }
    P::GIC.drop_priority(acknowledged);
    P::GIC.deactivate(acknowledged);
    Ok(())
}

#[inline(always)]
fn try_forward(gic: &impl Controller, lists: &ListRegisters, acknowledged: u32) -> Result<(), u32> {
    if !lists.try_forward(gic, acknowledged) {
        return Err(acknowledged);
    }
    gic.drop_priority(acknowledged);
    Ok(())
}

impl<P: Platform> Vcpu<'_, P> {
    #[inline(always)]
    fn run(&mut self) -> Flow<Infallible> {
        loop {
            if !self.lists.is_filled() {
                self.fill()?;
            }
            match self.context.run(self.lists) {
                Exit::Trap(syndrome) => self.trap(syndrome)?,
                Exit::Interrupt(acknowledged) => self.interrupted(acknowledged)?,
            }
        }
    }

    /// Fills the list registers, as soon as no other core has recalled them.
    #[inline(always)]
    fn fill(&mut self) -> Flow {
        loop {
            self.domain.vgic.lock().fill(P::GIC, self.lists);
            if self.lists.is_filled() {
                return Ok(());
            }
            self.pause()?;
        }
    }

    /// Handles an interrupt that the quick path has left.
    #[inline(always)]
    fn interrupted(&mut self, acknowledged: u32) -> Flow {
        let intid = Intid::new(P::Gic::number(acknowledged));
        let Some(intid) = intid.filter(|&intid| self.lists.expect(intid)) else {
            return match intid {
                Some(TURN) => self.take_turn(acknowledged),
                _ => self.own_interrupt(acknowledged),
            };
        };
        P::GIC.drop_priority(acknowledged);
        if self.domain.vgic.lock().interrupt(P::GIC, self.lists, intid) {
            P::GIC.deactivate(acknowledged);
        }
        Ok(())
    }

    #[inline(never)]
    fn own_interrupt(&mut self, acknowledged: u32) -> Flow {
        self.core.interrupt(acknowledged);
        self.core.carry_on()?;
        // A real-time domain's wait for their turn, even on the core that times those.
        if self.domain.signals.are_waiting() && !self.domain.is_real_time() {
            let start = P::Cpu::ticks();
            for signal in self.domain.signals.take() {
                signals::handle(self.core.hv, self.domain, self.lists, signal);
            }
            self.core.charge_signals(self.domain, start);
        }
        Ok(())
    }

    /// One turn of any wait or long work on the guest's behalf.
    #[inline(never)]
    fn pause(&mut self) -> Flow {
        P::Cpu::relax();
        try_forward_interrupt::<P>(self.lists).or_else(|left| self.interrupted(left))
    }

    /// Sleeps unless the guest has an interrupt to take. A new one will be a physical one.
    fn standby(&self) {
        if self.lists.is_filled() && !self.lists.any_pending(P::GIC) {
            P::Cpu::sleep();
        }
    }

    fn caller(&self) -> Caller<'static, P> {
        self.core.hv.policy.caller(self.domain)
    }
}
