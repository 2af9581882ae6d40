//! Driving any device by hand: its registers, and its interrupt.

use bartizan_guest::gic::{DEFAULT_PRIORITY, State, Trigger};
use bartizan_guest::mmio::Registers;
use bartizan_guest::println;

use crate::gic::{self, gic};

#[expect(unsafe_code, reason = "the host chooses the device")]
fn register(address: usize) -> Registers {
    // SAFETY: the host names no address within the guest's image.
    unsafe { Registers::new(address) }
}

pub fn store(address: usize, value: usize) {
    register(address).write(0, value as u32);
}

/// Prints `ADDRESS holds VALUE;`.
pub fn load(address: usize) {
    println!("{address:#x} holds {:#x};", register(address).read(0));
}

/// Sleeps until a level-triggered interrupt comes, prints `interrupt INTID;` and disables it.
pub fn await_interrupt(intid: u32) {
    gic::start_afresh();
    gic().set_trigger(intid, Trigger::Level);
    gic::enable(intid, DEFAULT_PRIORITY);
    let interrupt = loop {
        match gic().acknowledge() {
            Some(interrupt) => break interrupt,
            None => aarch64_cpu::asm::wfi(),
        }
    };
    gic().clear(State::Enabled, intid);
    gic().end(interrupt);
    println!("interrupt {};", interrupt.intid());
}
