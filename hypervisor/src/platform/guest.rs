//! Running code below EL2: a guest's virtual core, or a pager's worker in its place.
//!
//! No method here lets its caller choose the exception level that such code runs at.

use bartizan_abi::call::ControlRegisters;
use bartizan_abi::supervision;
use bartizan_domain_scaler::Start;

use super::features::IdRegisters;
use super::syndrome::{Encoding, Syndrome};
use crate::ids::{DomainId, GuestAddr, PhysAddr, VcpuId};
use crate::vgic::ListRegisters;

/// Why a guest stopped running.
#[derive(Clone, Copy, Debug)]
pub enum Exit {
    /// It did something that traps, or the bus reported an error.
    Trap(Syndrome),
    /// This interrupt was acknowledged, and the quick handler left it.
    Interrupt(u32),
}

/// A guest's general registers, as an exit left them.
pub trait Registers {
    /// Reads a register as an instruction's operand would. 31 is the zero register.
    fn get(&self, index: usize) -> u64;
    /// Writes a register as an instruction's operand would.
    fn set(&mut self, index: usize, value: u64);
    /// Where the guest resumes.
    fn pc(&self) -> u64;
    /// Changes that.
    fn set_pc(&mut self, pc: u64);
    /// Steps over the instruction that trapped.
    fn skip(&mut self, syndrome: Syndrome);
}

/// All of a virtual core's registers, but for the GIC's. It can be loaded on any physical core.
/// `real` are that core's ID registers.
pub trait Context: Registers + Default {
    /// Makes it a core fresh out of reset, at EL1 with its MMU off and its interrupts masked.
    fn reset(&mut self, start: Start);
    /// Loads it on this core, which already uses the domain's stage 2.
    fn load(&self, vcpu: VcpuId, real: &IdRegisters);
    /// Saves it from this core, and stops its timers there.
    fn save(&mut self);
    /// Its control registers, as they were saved.
    fn controls(&self) -> ControlRegisters;
    /// The registers that a report of its failure has, as they were saved.
    fn snapshot(&self) -> supervision::Registers;

    /// Runs it, once it is loaded, until an exit that no quick handler takes. The quick handler for
    /// interrupts gets `lists`.
    fn run(&mut self, lists: &ListRegisters) -> Exit;
    /// Whether it was running its kernel.
    fn is_privileged(&self) -> bool;
    /// Makes it take a synchronous exception. An abort has the address of the one that trapped.
    fn raise(&mut self, syndrome: Syndrome, real: &IdRegisters);
    /// Whether it is in the vector that its kernel's own synchronous exceptions lead to.
    fn is_at_vector(&self) -> bool;
    /// Lets it have the performance monitors from now on. False if it has them already.
    fn use_pmu(&mut self) -> bool;
    /// Reads a debug register. Those that are not kept read as zero.
    fn read_debug(&mut self, encoding: Encoding) -> u64;
    /// Writes a debug register.
    fn write_debug(&mut self, encoding: Encoding, value: u64, real: &IdRegisters);
}

/// What the calling core's registers say about the guest that is loaded on it.
pub trait LoadedGuest {
    /// The address of the stage-2 translation fault that it has just taken.
    fn unmapped_address() -> GuestAddr;
    /// The address of any abort. `None` if the guest's own tables no longer lead there.
    fn abort_address(syndrome: Syndrome) -> Option<GuestAddr>;
    /// Where its own tables lead its virtual `address`.
    fn translate(address: u64) -> Option<GuestAddr>;
    /// Its control registers.
    fn loaded_controls() -> ControlRegisters;
    /// Waits for this core's accesses, and consumes any SError that is pending, which its next guest
    /// would take otherwise.
    fn take_system_error() -> Option<Syndrome>;
}

/// Why a worker has stopped.
#[derive(Clone, Copy, Debug)]
pub enum WorkerExit {
    /// It has nothing to do, and says this of its last job.
    Ready(u64),
    /// The guest has an interrupt to take.
    Preempted,
    /// This interrupt was acknowledged, and the quick handler left it.
    Interrupt(u32),
    /// It cannot go on.
    Failed,
}

/// A paged domain's [worker](bartizan_abi::pager::worker), which runs in place of a guest whose
/// context is a `C`.
pub trait Worker<C>: Default {
    /// A worker at its entry point, under the stage 2 at `root`, with `arguments` in its first
    /// registers. It runs on this core.
    fn new(domain: DomainId, root: PhysAddr, arguments: [u64; 5]) -> Self;
    /// Sets its first registers.
    fn set_arguments(&mut self, values: &[u64]);
    /// Runs it for a while. With no `guest` loaded, nothing preempts it.
    fn run(&mut self, guest: Option<&C>, lists: &ListRegisters) -> WorkerExit;
}
