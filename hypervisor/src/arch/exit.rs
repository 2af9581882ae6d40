//! Running a guest until it exits. No exit touches the FP and SIMD registers: EL2 is built
//! without them.

use core::mem::offset_of;

use super::crash;
use crate::platform::Exit;
use crate::platform::syndrome::{Syndrome, class};
use crate::vgic::ListRegisters;

/// What a quick interrupt handler returns when there is nothing left to do.
pub const HANDLED: u32 = 1 << 31;

/// The syndrome of `HVC #0`.
const HVC_0: u64 = class::HVC << 26 | 1 << 25;
/// That of `SMC #0`.
const SMC_0: u64 = class::SMC << 26 | 1 << 25;
/// This tells an interrupt from a syndrome, whose top bits are reserved.
const INTERRUPT: u64 = 1 << 63;

/// PSTATE.SS: a single step has yet to execute its instruction.
const PSTATE_SS: u64 = 1 << 21;

/// A guest's general registers.
#[derive(Clone, Default)]
#[repr(C)]
pub struct Registers {
    /// The last one stands for the zero register.
    x: [u64; 32],
    /// Where it resumes.
    pub pc: u64,
    /// Never names EL2 as the level to return to.
    pub(super) pstate: u64,
}

core::arch::global_asm!(
    include_str!("exit.S"),
    PC = const offset_of!(Registers, pc),
    HVC_0 = const HVC_0,
    SMC_0 = const SMC_0,
    PSTATE_SS = const PSTATE_SS,
    INTERRUPT = const INTERRUPT,
    SPARED = const crash::SPARED,
    EL2_EXCEPTION = sym crash::el2_exception,
);

unsafe extern "C" {
    pub safe fn take_system_error() -> u64;
}

impl Registers {
    /// Reads a register as an instruction's operand would.
    #[inline(always)]
    pub fn get(&self, index: usize) -> u64 {
        self.x[index % 32]
    }

    /// Writes a register as an instruction's operand would.
    #[inline(always)]
    pub fn set(&mut self, index: usize, value: u64) {
        self.x[index % 32] = value;
        self.x[31] = 0;
    }

    /// Steps over the instruction that trapped.
    #[inline(always)]
    pub fn skip(&mut self, syndrome: Syndrome) {
        self.pc = self.pc.wrapping_add(syndrome.length());
        self.pstate &= !PSTATE_SS;
    }

    /// Runs the guest whose context is loaded. The board's quick
    /// interrupt handler gets `lists`.
    #[inline(always)]
    pub fn run(&mut self, lists: &ListRegisters) -> Exit {
        let exit: u64;
        // SAFETY: `pstate` returns below EL2, where stage 2 keeps the guest off EL2's memory. The
        // assembly overwrites only the registers named here, and uses both pointers only until it
        // returns.
        unsafe {
            core::arch::asm!(
                "bl run_guest",
                inout("x0") core::ptr::from_mut(self) => exit,
                in("x1") lists,
                out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _,
                out("x25") _, out("x26") _, out("x27") _, out("x28") _,
                clobber_abi("C"),
            )
        };
        match exit {
            INTERRUPT.. => Exit::Interrupt(exit as u32),
            _ => Exit::Trap(Syndrome(exit)),
        }
    }
}
