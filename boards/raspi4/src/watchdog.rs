//! The power manager's watchdog, which is also the only way to reset or halt the board.

use core::sync::atomic::{AtomicBool, Ordering};

use bartizan_hypervisor::arch::Cpu;
use bartizan_hypervisor::platform::Clock;
use tock_registers::register_bitfields;

use crate::POWER;

const RESET_CONTROL: usize = 0x1C;
const RESET_STATUS: usize = 0x20;
const COUNT: usize = 0x24;

register_bitfields![u32,
    // A write without this is ignored.
    Any [PASSWORD OFFSET(24) NUMBITS(8) [Value = 0x5A]],
    Control [ON_EXPIRY OFFSET(4) NUMBITS(2) [FullReset = 0b10]]
];

/// Its ticks in a second.
pub const HERTZ: u64 = 65536;
/// What Linux writes to the control register to disarm it.
const STOP: u32 = 0x102;
/// The longest count: 16 seconds.
const LONGEST: u32 = 0xF_FFFF;
const AT_ONCE: u32 = 10;
/// The boot loader reads a partition's number from the even bits of the status. 63 means "halt".
const HALT: u32 = 0x555;

/// QEMU keeps the count but does not run it, and resets as soon as the watchdog is armed.
static ARMABLE: AtomicBool = AtomicBool::new(false);

/// Lets [`feed`] arm the watchdog.
pub fn allow_arming() {
    ARMABLE.store(true, Ordering::Relaxed);
}

/// Puts off the reset.
pub fn feed() {
    write(COUNT, LONGEST);
    if ARMABLE.load(Ordering::Relaxed) {
        arm();
    }
}

/// Arms it for ten milliseconds, and returns how fast it counted, in hertz. Not for QEMU.
pub fn measure() -> u64 {
    const MILLISECONDS: u64 = 10;
    write(COUNT, LONGEST);
    arm();
    let count_after = |milliseconds| {
        let end = Cpu::ticks() + milliseconds * Cpu::ticks_per_millisecond();
        while Cpu::ticks() < end {}
        POWER.read(COUNT) & LONGEST
    };
    // It runs on a slow clock, so the writes get time to take effect.
    let first = count_after(1);
    let ticks = first.saturating_sub(count_after(MILLISECONDS));
    write(RESET_CONTROL, STOP);
    u64::from(ticks) * 1000 / MILLISECONDS
}

/// Resets the board, within a millisecond.
pub fn reset() {
    write(COUNT, AT_ONCE);
    arm();
}

/// Resets the board into a boot loader that boots nothing.
pub fn halt() {
    write(RESET_STATUS, POWER.read(RESET_STATUS) | HALT);
    reset();
}

fn arm() {
    let control = Control::ON_EXPIRY::FullReset.modify(POWER.read(RESET_CONTROL));
    write(RESET_CONTROL, control);
}

fn write(register: usize, value: u32) {
    POWER.write(register, Any::PASSWORD::Value.modify(value));
}
