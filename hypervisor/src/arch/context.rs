//! Everything of a virtual core that lives in a physical core's registers, but for the GIC's.
//!
//! Loading a context overwrites every register that a guest can read, so nothing of the core's last
//! guest shows. Features with any other state are [hidden](crate::platform::features).

use aarch64_cpu::asm::barrier::{SY, isb};
use aarch64_cpu::registers::*;
use bartizan_abi::call::ControlRegisters;
use bartizan_abi::supervision;
use bartizan_domain_scaler::Start;
use tock_registers::register_bitfields;

use super::debug::DebugRegisters;
use super::exit::Registers;
use super::pmu::Pmu;
use super::tlb;
use crate::ids::VcpuId;
use crate::platform::features::{IdRegisters, PAN, RAS};
use crate::platform::syndrome::{Encoding, Syndrome};
use crate::platform::{self, Exit};
use crate::vgic::ListRegisters;

register_bitfields![u64,
    pub(super) Pstate [
        M OFFSET(0) NUMBITS(5) [EL0t = 0b00000, EL1t = 0b00100, EL1h = 0b00101],
        DAIF OFFSET(6) NUMBITS(4) [],
        SSBS OFFSET(12) NUMBITS(1) [],
        PAN OFFSET(22) NUMBITS(1) [],
        DIT OFFSET(24) NUMBITS(1) [],
        NZCV OFFSET(28) NUMBITS(4) [],
    ],
    Sctlr [
        SPAN OFFSET(23) NUMBITS(1) [],
        DSSBS OFFSET(44) NUMBITS(1) [],
    ]
];

/// SCTLR_EL1 with only the bits set that Armv8.0 reserves as one: MMU and caches off.
pub(super) const SCTLR_RESET: u64 = 0x30D0_0800;
pub(super) const EL1_MASKED: u64 = Pstate::M::EL1h.value | Pstate::DAIF::SET.value;
const MPIDR_RES1: u64 = 1 << 31;
/// The offset and the size of the vector for a synchronous exception at EL1h.
const KERNEL_VECTOR: (u64, u64) = (0x200, 0x80);

/// Declares the system registers that a guest owns, in the order in which they are loaded. They come
/// in pairs, each of which takes one access to memory.
macro_rules! system_registers {
    ($($first:ident $second:ident,)*) => {
        #[derive(Default)]
        #[repr(C)]
        struct SystemRegisters {
            $($first: u64, $second: u64,)*
        }

        impl SystemRegisters {
            fn save(&mut self) {
                $((self.$first, self.$second) = (mrs!(stringify!($first)), mrs!(stringify!($second)));)*
            }

            fn load(&self) {
                $(let Self { $first, $second, .. } = *self;
                msr!(stringify!($first); $first);
                msr!(stringify!($second); $second);)*
            }
        }
    };
}

system_registers! {
    sp_el0 sp_el1, elr_el1 spsr_el1, esr_el1 far_el1, afsr0_el1 afsr1_el1, par_el1 tpidr_el0,
    tpidrro_el0 tpidr_el1, contextidr_el1 vbar_el1, cpacr_el1 csselr_el1,
    mair_el1 amair_el1, ttbr0_el1 ttbr1_el1, tcr_el1 sctlr_el1,
    cntv_cval_el0 cntv_ctl_el0, cntp_cval_el0 cntp_ctl_el0,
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
pub(super) struct FpSimd {
    v: [u128; 32],
    fpcr: u64,
    fpsr: u64,
}

core::arch::global_asm!(include_str!("fpsimd.S"));

unsafe extern "C" {
    pub(super) safe fn save_fpsimd(into: &mut FpSimd);
    pub(super) safe fn load_fpsimd(from: &FpSimd);
}

/// A virtual core's registers. It can be loaded on any physical core.
#[derive(Default)]
#[repr(C)]
pub struct Context {
    /// These are saved at every exit, and the rest only by `save`.
    pub(super) registers: Registers,
    system: SystemRegisters,
    /// The one that has no pair.
    cntkctl_el1: u64,
    pmu: Pmu,
    /// These are always up to date.
    debug: DebugRegisters,
    fpsimd: FpSimd,
}

/// The control registers of the virtual core that is loaded.
#[cold]
pub(super) fn loaded_controls() -> ControlRegisters {
    let mut system = SystemRegisters::default();
    system.save();
    system.controls()
}

impl platform::Registers for Context {
    #[inline(always)]
    fn get(&self, index: usize) -> u64 {
        self.registers.get(index)
    }

    #[inline(always)]
    fn set(&mut self, index: usize, value: u64) {
        self.registers.set(index, value);
    }

    fn pc(&self) -> u64 {
        self.registers.pc
    }

    fn set_pc(&mut self, pc: u64) {
        self.registers.pc = pc;
    }

    #[inline(always)]
    fn skip(&mut self, syndrome: Syndrome) {
        self.registers.skip(syndrome);
    }
}

impl platform::Context for Context {
    fn reset(&mut self, start: Start) {
        *self = Self::default();
        self.system.sctlr_el1 = SCTLR_RESET;
        self.registers.pstate = EL1_MASKED;
        self.registers.pc = start.entry;
        self.registers.set(0, start.argument);
    }

    fn load(&self, vcpu: VcpuId, real: &IdRegisters) {
        VMPIDR_EL2.set(MPIDR_RES1 | vcpu.index() as u64);
        msr!("cntkctl_el1"; self.cntkctl_el1);
        self.system.load();
        self.debug.load(real);
        if self.pmu.used != 0 {
            self.pmu.load();
        }
        load_fpsimd(&self.fpsimd);
        if real.field(RAS) != 0 {
            msr!("s3_4_c12_c1_1"; 0); // VDISR_EL2, which a guest can write as DISR_EL1
        }
        // Drops what another of the domain's cores left here, and whatever a speculative AT cached
        // from the half-loaded registers (Cortex-A72 erratum 1319367).
        tlb::invalidate_guest_locally();
    }

    fn save(&mut self) {
        self.system.save();
        self.cntkctl_el1 = mrs!("cntkctl_el1");
        save_fpsimd(&mut self.fpsimd);
        if self.pmu.used != 0 {
            self.pmu.save();
        }
        CNTV_CTL_EL0.set(0);
        CNTP_CTL_EL0.set(0);
        // The timers' lines have to fall before the caller clears their interrupts.
        isb(SY);
    }

    fn controls(&self) -> ControlRegisters {
        self.system.controls()
    }

    fn snapshot(&self) -> supervision::Registers {
        let Self {
            registers, system, ..
        } = self;
        let has_own_stack = Pstate::M::EL1h.matches_all(registers.pstate);
        let sp = if has_own_stack {
            system.sp_el1
        } else {
            system.sp_el0
        };
        let special = [
            sp,
            registers.pc,
            registers.pstate,
            system.esr_el1,
            system.elr_el1,
            system.far_el1,
        ];
        core::array::from_fn(|index| {
            index
                .checked_sub(31)
                .map_or(registers.get(index), |at| special[at])
        })
    }

    #[inline(always)]
    fn run(&mut self, lists: &ListRegisters) -> Exit {
        self.registers.run(lists)
    }

    fn is_privileged(&self) -> bool {
        let pstate = self.registers.pstate;
        Pstate::M::EL1h.matches_all(pstate) || Pstate::M::EL1t.matches_all(pstate)
    }

    fn raise(&mut self, syndrome: Syndrome, real: &IdRegisters) {
        use Pstate::M::Value as Mode;
        let Registers { pc, pstate, .. } = &mut self.registers;
        let vector = match Pstate::M.read_as_enum(*pstate) {
            Some(Mode::EL1t) => 0x000,
            Some(Mode::EL1h) => KERNEL_VECTOR.0,
            Some(Mode::EL0t) => 0x400,
            // It was in AArch32.
            None => 0x600,
        };
        ESR_EL1.set(syndrome.0);
        if syndrome != Syndrome::UNDEFINED {
            FAR_EL1.set(FAR_EL2.get());
        }
        ELR_EL1.set(*pc);
        SPSR_EL1.set(*pstate);

        let sctlr = SCTLR_EL1.get();
        let kept = Pstate::NZCV::SET + Pstate::DIT::SET + Pstate::PAN::SET;
        let pan = real.field(PAN) != 0 && !Sctlr::SPAN.is_set(sctlr);
        let set = Pstate::PAN.val(pan.into()) + Pstate::SSBS.val(Sctlr::DSSBS.read(sctlr));
        *pstate = *pstate & kept.value | set.value | EL1_MASKED;
        *pc = VBAR_EL1.get() & !0x7FF | vector;
    }

    fn is_at_vector(&self) -> bool {
        let vector = VBAR_EL1.get() & !0x7FF | KERNEL_VECTOR.0;
        self.registers.pc.wrapping_sub(vector) < KERNEL_VECTOR.1
    }

    fn use_pmu(&mut self) -> bool {
        let is_first = core::mem::replace(&mut self.pmu.used, 1) == 0;
        is_first.then(|| self.pmu.load()).is_some()
    }

    fn read_debug(&mut self, encoding: Encoding) -> u64 {
        self.debug.read(encoding)
    }

    fn write_debug(&mut self, encoding: Encoding, value: u64, real: &IdRegisters) {
        self.debug.write(encoding, value, real);
    }
}
