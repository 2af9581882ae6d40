//! Everything of a virtual core that lives in a physical core's registers, but for the GIC's.

use aarch64_cpu::asm::barrier::{SY, isb};
use aarch64_cpu::registers::*;
use bartizan_abi::call::ControlRegisters;
use bartizan_domain_scaler::Start;
use tock_registers::register_bitfields;

use super::cpu;
use super::debug::DebugRegisters;
use super::exit::Registers;
use crate::features::{IdRegisters, PAN, RAS};
use crate::ids::VcpuId;

register_bitfields![u64,
    pub(super) Pstate [
        MODE OFFSET(0) NUMBITS(5) [El0 = 0b00000, El1WithSp0 = 0b00100, El1 = 0b00101],
        MASKS OFFSET(6) NUMBITS(4) [],
        SSBS OFFSET(12) NUMBITS(1) [],
        PAN OFFSET(22) NUMBITS(1) [],
        DIT OFFSET(24) NUMBITS(1) [],
        FLAGS OFFSET(28) NUMBITS(4) [],
    ],
    Control [
        KEEP_PAN OFFSET(23) NUMBITS(1) [],
        DEFAULT_SSBS OFFSET(44) NUMBITS(1) [],
    ]
];

/// SCTLR_EL1 with only the bits set that Armv8.0 reserves as one: MMU and caches off.
pub(super) const SCTLR_RESET: u64 = 0x30D0_0800;
pub(super) const EL1_MASKED: u64 = Pstate::MODE::El1.value | Pstate::MASKS::SET.value;
const MPIDR_RES1: u64 = 1 << 31;
/// The syndrome of a 32-bit instruction that is undefined.
const UNDEFINED: u64 = 1 << 25;

/// Declares the system registers that a guest owns, in the order in which they are loaded.
macro_rules! system_registers {
    ($($name:ident)*) => {
        #[derive(Default)]
        struct SystemRegisters {
            $($name: u64,)*
        }

        impl SystemRegisters {
            fn save(&mut self) {
                $(self.$name = mrs!(stringify!($name));)*
            }

            fn load(&self) {
                $(msr!(stringify!($name); self.$name);)*
            }
        }
    };
}

system_registers! {
    sp_el0 sp_el1 elr_el1 spsr_el1 esr_el1 far_el1 afsr0_el1 afsr1_el1 par_el1
    tpidr_el0 tpidrro_el0 tpidr_el1 contextidr_el1 vbar_el1 cpacr_el1 csselr_el1
    mair_el1 amair_el1 ttbr0_el1 ttbr1_el1 tcr_el1 sctlr_el1
    cntkctl_el1 cntv_cval_el0 cntv_ctl_el0 cntp_cval_el0 cntp_ctl_el0
}

impl SystemRegisters {
    fn controls(&self) -> ControlRegisters {
        ControlRegisters {
            sctlr: self.sctlr_el1,
            tcr: self.tcr_el1,
            ttbr0: self.ttbr0_el1,
            ttbr1: self.ttbr1_el1,
            mair: self.mair_el1,
            vbar: self.vbar_el1,
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct VectorRegisters {
    v: [u128; 32],
    control: u64,
    status: u64,
}

core::arch::global_asm!(include_str!("fpsimd.S"));

unsafe extern "C" {
    pub(super) safe fn save_vector_registers(into: &mut VectorRegisters);
    pub(super) safe fn load_vector_registers(from: &VectorRegisters);
}

/// A virtual core's registers. It can be loaded on any physical core.
#[derive(Default)]
pub struct Context {
    /// These are saved at every exit, and the rest only by [`Self::save`].
    pub registers: Registers,
    /// These are always up to date.
    pub debug: DebugRegisters,
    system: SystemRegisters,
    vector: VectorRegisters,
}

impl Context {
    /// Makes it a core fresh out of reset, at EL1 with its MMU off and its interrupts masked.
    pub fn reset(&mut self, start: Start) {
        *self = Self::default();
        self.system.sctlr_el1 = SCTLR_RESET;
        self.registers.pstate = EL1_MASKED;
        self.registers.pc = start.entry;
        self.registers.set(0, start.argument);
    }

    /// Loads it on this core, which has the `real` ID registers and the domain's stage 2.
    pub fn load(&self, vcpu: VcpuId, real: &IdRegisters) {
        VMPIDR_EL2.set(MPIDR_RES1 | vcpu.index() as u64);
        self.system.load();
        self.debug.load(real);
        load_vector_registers(&self.vector);
        if real.field(RAS) != 0 {
            msr!("s3_4_c12_c1_1"; 0); // VDISR_EL2, which a guest can write as DISR_EL1
        }
        // Drops what another of the domain's cores left here, and whatever a speculative AT cached
        // from the half-loaded registers (Cortex-A72 erratum 1319367).
        cpu::forget_guest_locally();
    }

    /// Its control registers, as they were saved.
    pub fn controls(&self) -> ControlRegisters {
        self.system.controls()
    }

    /// The control registers of the virtual core that is loaded.
    #[cold]
    pub fn loaded_controls() -> ControlRegisters {
        let mut system = SystemRegisters::default();
        system.save();
        system.controls()
    }

    /// Saves it from this core, and stops its timers there.
    pub fn save(&mut self) {
        self.system.save();
        save_vector_registers(&mut self.vector);
        CNTV_CTL_EL0.set(0);
        CNTP_CTL_EL0.set(0);
        isb(SY);
    }
}

impl Registers {
    /// Whether the guest was running its kernel.
    pub fn is_privileged(&self) -> bool {
        use Pstate::MODE::{El1, El1WithSp0};
        El1.matches_all(self.pstate) || El1WithSp0.matches_all(self.pstate)
    }

    /// Makes the loaded guest take the exception for an undefined instruction.
    pub fn raise_undefined(&mut self, real: &IdRegisters) {
        use Pstate::MODE::Value as Mode;
        let vector = match Pstate::MODE.read_as_enum(self.pstate) {
            Some(Mode::El1WithSp0) => 0x000,
            Some(Mode::El1) => 0x200,
            Some(Mode::El0) => 0x400,
            None => 0x600,
        };
        ESR_EL1.set(UNDEFINED);
        ELR_EL1.set(self.pc);
        SPSR_EL1.set(self.pstate);

        let control = SCTLR_EL1.get();
        let kept = Pstate::FLAGS::SET + Pstate::DIT::SET + Pstate::PAN::SET;
        let pan = real.field(PAN) != 0 && !Control::KEEP_PAN.is_set(control);
        let set =
            Pstate::PAN.val(pan.into()) + Pstate::SSBS.val(Control::DEFAULT_SSBS.read(control));
        self.pstate = self.pstate & kept.value | set.value | EL1_MASKED;
        self.pc = VBAR_EL1.get() & !0x7FF | vector;
    }
}
