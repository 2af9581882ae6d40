//! Running a paged domain's [worker](bartizan_abi::pager::worker) in its guest's place.
//!
//! Only the registers that the worker uses change hands. The guest's timers, its stage-1 tables and
//! the virtual CPU interface stay loaded, and the worker runs with the guest's interrupt masks. So
//! the GIC interrupts the worker exactly when it would have interrupted the guest.

use aarch64_cpu::asm::barrier::{SY, isb};
use aarch64_cpu::registers::*;
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_abi::pager::worker::{ENTRY, INTERRUPTED, PROGRAM, READY};

use super::context::Context;
use super::context::{EL1_MASKED, FpSimd, Pstate, SCTLR_RESET};
use super::context::{load_fpsimd, save_fpsimd};
use super::exit::Registers;
use super::{Cpu, tlb};
use crate::ids::{DomainId, PhysAddr};
use crate::platform::syndrome::class;
use crate::platform::{self, Exit, Processor, WorkerExit};
use crate::vgic::ListRegisters;

/// No domain and no worker has this.
const SPARE_VMID: u64 = 0xFF;
const INTERRUPT_MASKS: u64 = SPSR_EL2::I::SET.value | SPSR_EL2::F::SET.value;

#[repr(align(4096))]
struct Table([u64; 512]);
static EMPTY: Table = Table([0; _]);

/// The registers of whichever of the two is not running.
#[derive(Default)]
struct Waiting {
    /// They are in each of these by turns, which saves a copy.
    fpsimd: [FpSimd; 2],
    turn: bool,
    system: [u64; 8],
}

/// A worker that is not running.
#[derive(Default)]
pub struct Worker {
    registers: Registers,
    waiting: Waiting,
}

impl platform::Worker<Context> for Worker {
    fn new(domain: DomainId, root: PhysAddr, arguments: [u64; 5]) -> Self {
        let mut worker = Self::default();
        worker.registers.pc = ENTRY;
        worker.set_arguments(&arguments);
        let vmid = tlb::vmid(domain) + MAX_DOMAINS as u64;
        // In the order of `exchange`. With DC, its memory is cacheable though it has no stage 1.
        worker.waiting.system = [
            VTTBR_EL2::VMID.val(vmid).value | root.0,
            HCR_EL2.get() | HCR_EL2::DC::SET.value,
            SCTLR_RESET | SCTLR_EL1::C::SET.value | SCTLR_EL1::I::SET.value,
            PROGRAM.start,
            CPACR_EL1::FPEN::TrapNothing.value,
            0,
            0,
            0,
        ];
        worker.waiting.exchange();
        // Under its own VMID, to drop what the last worker left.
        tlb::invalidate_guest_locally();
        worker.waiting.exchange();
        worker
    }

    fn set_arguments(&mut self, values: &[u64]) {
        for (index, &value) in values.iter().enumerate() {
            self.registers.set(index, value);
        }
    }

    fn run(&mut self, guest: Option<&Context>, lists: &ListRegisters) -> WorkerExit {
        // An interrupt that came while the job was chosen need not wait for two exchanges. Nothing
        // masks it from EL2, so it is gone by the guest's next fault.
        if guest.is_some() && Cpu::is_interrupted() {
            return WorkerExit::Preempted;
        }
        // Its vectors lie below its entry point. There, a second interrupt would overwrite the only
        // record of where the first one found it.
        let guest = guest.filter(|_| self.registers.pc >= ENTRY);
        let unmasked = guest.map_or(0, |guest| !guest.registers.pstate & INTERRUPT_MASKS);
        let flags = self.registers.pstate & Pstate::NZCV::SET.value;
        self.registers.pstate = flags | EL1_MASKED & !unmasked;

        self.waiting.exchange();
        let exit = match self.registers.run(lists) {
            Exit::Trap(call) if call.class() == class::HVC => match call.immediate() {
                READY => WorkerExit::Ready(self.registers.get(0)),
                INTERRUPTED => {
                    // It goes on from where it was, as if it had never seen the interrupt.
                    self.registers.pc = ELR_EL1.get();
                    self.registers.pstate = SPSR_EL1.get() & Pstate::NZCV::SET.value;
                    WorkerExit::Preempted
                }
                _ => WorkerExit::Failed,
            },
            Exit::Interrupt(acknowledged) => WorkerExit::Interrupt(acknowledged),
            Exit::Trap(_) => WorkerExit::Failed,
        };
        self.waiting.exchange();
        exit
    }
}

impl Waiting {
    /// Changes places with what is loaded.
    #[inline(never)]
    fn exchange(&mut self) {
        self.turn = !self.turn;
        save_fpsimd(&mut self.fpsimd[usize::from(self.turn)]);
        load_fpsimd(&self.fpsimd[usize::from(!self.turn)]);

        // A speculative AT may cache translations from half-exchanged registers (Cortex-A72 erratum
        // 1319367), so for that time stage 2 is empty. The exit has already waited for table walks.
        let [stage2, rest @ ..] = &mut self.system;
        let arriving = core::mem::replace(stage2, VTTBR_EL2.get());
        VTTBR_EL2.set(VTTBR_EL2::VMID.val(SPARE_VMID).value | EMPTY.0.as_ptr() as u64);
        // The empty stage 2 is in force before the first register changes.
        isb(SY);
        macro_rules! exchange {
            ($($name:ident)*) => {
                let [$($name),*] = rest;
                $(msr!(stringify!($name); core::mem::replace($name, mrs!(stringify!($name))));)*
            };
        }
        exchange!(hcr_el2 sctlr_el1 vbar_el1 cpacr_el1 sp_el1 elr_el1 spsr_el1);
        // All of them have changed before the other stage 2 comes into force.
        isb(SY);
        VTTBR_EL2.set(arriving);
        // A TLBI that follows acts on the current VMID, which has to be the new one.
        isb(SY);
    }
}
