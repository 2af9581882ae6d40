//! Calls under the SMC Calling Convention, and PSCI's functions and results.

#![allow(unsafe_code)]

use core::arch::asm;

use crate::machine;

/// Function identifiers, in their 64-bit form where there is one.
#[allow(missing_docs)]
pub mod function {
    /// Clearing this bit gives a function's 32-bit form.
    pub const WIDE: u32 = 1 << 30;

    pub const SMCCC_VERSION: u32 = 0x8000_0000;
    pub const SMCCC_ARCH_FEATURES: u32 = 0x8000_0001;
    pub const VERSION: u32 = 0x8400_0000;
    pub const CPU_SUSPEND: u32 = 0xC400_0001;
    pub const CPU_OFF: u32 = 0x8400_0002;
    pub const CPU_ON: u32 = 0xC400_0003;
    pub const AFFINITY_INFO: u32 = 0xC400_0004;
    pub const MIGRATE_INFO_TYPE: u32 = 0x8400_0006;
    pub const SYSTEM_OFF: u32 = 0x8400_0008;
    pub const SYSTEM_RESET: u32 = 0x8400_0009;
    pub const FEATURES: u32 = 0x8400_000A;
    pub const SYSTEM_RESET2: u32 = 0xC400_0012;
}

/// What the functions return.
#[allow(missing_docs)]
pub mod status {
    pub const SUCCESS: i32 = 0;
    pub const NOT_SUPPORTED: i32 = -1;
    pub const INVALID_PARAMETERS: i32 = -2;
    pub const ALREADY_ON: i32 = -4;
    pub const ON_PENDING: i32 = -5;
    pub const INVALID_ADDRESS: i32 = -9;

    /// From `AFFINITY_INFO`.
    pub const CORE_ON: i32 = 0;
    /// From `AFFINITY_INFO`.
    pub const CORE_OFF: i32 = 1;
}

/// The instruction that makes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduit {
    /// `HVC #0`.
    Hvc,
    /// `SMC #0`.
    Smc,
}

impl Conduit {
    /// Makes a call, and returns `x0` to `x3`.
    ///
    /// # Safety
    ///
    /// Whatever the function does with an address among `arguments` must be sound.
    pub unsafe fn call(self, function: u32, arguments: [u64; 3]) -> [u64; 4] {
        let mut x0 = u64::from(function);
        let [mut x1, mut x2, mut x3] = arguments;
        macro_rules! call {
            ($instruction:literal) => {
                // SAFETY: the convention overwrites no more than a C function does, and the
                // caller answers for the arguments.
                unsafe {
                    asm!(
                        $instruction,
                        inout("x0") x0, inout("x1") x1, inout("x2") x2, inout("x3") x3,
                        clobber_abi("C"), options(nostack),
                    )
                }
            };
        }
        match self {
            Self::Hvc => call!("hvc #0"),
            Self::Smc => call!("smc #0"),
        }
        [x0, x1, x2, x3]
    }
}

/// Calls a function that takes no address, by the machine's conduit.
fn call(function: u32, argument: u64) -> i32 {
    let conduit = machine::known().map_or(Conduit::Hvc, |machine| machine.conduit);
    // SAFETY: no caller in this module passes an address.
    unsafe { conduit.call(function, [argument, 0, 0])[0] as i32 }
}

/// Whether the core with this affinity is off.
pub fn is_off(affinity: u64) -> bool {
    call(function::AFFINITY_INFO, affinity) == status::CORE_OFF
}

/// Turns this core off.
pub fn core_off() -> ! {
    panic!("CPU_OFF returned {}", call(function::CPU_OFF, 0));
}

/// Restarts the machine.
pub fn reset() -> ! {
    panic!("SYSTEM_RESET returned {}", call(function::SYSTEM_RESET, 0));
}

/// Turns the machine off.
pub fn power_off() -> ! {
    call(function::SYSTEM_OFF, 0);
    loop {
        aarch64_cpu::asm::wfi();
    }
}
