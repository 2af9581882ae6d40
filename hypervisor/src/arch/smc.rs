//! PSCI calls to the firmware at EL3, for a board that has one.

use core::arch::asm;

use super::boot;
use crate::ids::CoreId;

/// In its 64-bit form.
const CPU_ON: u32 = 0xC400_0003;
const SYSTEM_OFF: u32 = 0x8400_0008;
const SYSTEM_RESET: u32 = 0x8400_0009;
const SUCCESS: i64 = 0;

/// Asks the firmware to start a core at the hypervisor's entry point. True if it did.
pub fn start_core(core: CoreId) -> bool {
    call(CPU_ON, core.index() as u64, boot::entry_point().0) == SUCCESS
}

/// Asks the firmware to turn the board off.
pub fn power_off() {
    call(SYSTEM_OFF, 0, 0);
}

/// Asks the firmware to reset the board.
pub fn reset() {
    call(SYSTEM_RESET, 0, 0);
}

fn call(function: u32, first: u64, second: u64) -> i64 {
    let result;
    // SAFETY: the firmware keeps the calling convention, and none of its functions touches our memory.
    unsafe {
        asm!("smc #0", inout("x0") i64::from(function) => result, in("x1") first, in("x2") second,
            in("x3") 0, clobber_abi("C"), options(nostack));
    }
    result
}
