//! A guest's access to its emulated UART, and what follows from that: output for the console, news
//! for an attached base, and a change of the interrupt line.
//!
//! The base is made to wait for the real console, since nothing of its output may be lost. Other
//! domains lose output rather than time.

use crate::domain::Domain;
use crate::ipc::console;
use crate::platform::{Platform, pl011};
use crate::policy::Caller;
use crate::vdev::uart::Uart;
use crate::vgic::ListRegisters;

/// Reads a register, or writes it and returns zero.
#[inline(never)]
pub fn access<P: Platform>(
    caller: Caller<P>,
    lists: &mut ListRegisters,
    offset: usize,
    written: Option<u32>,
) -> u32 {
    let domain = caller.domain;
    let mut uart = domain.uart.lock();
    let level = uart.interrupt();
    let value = if written.is_none() {
        uart.read(offset)
    } else {
        0
    };
    if let Some(byte) = written.and_then(|value| uart.write(offset, value)) {
        transmit(domain, &mut uart, byte);
    }
    if uart.attached && offset == pl011::DR {
        console::notify_readers(caller);
    }
    if uart.interrupt() != level {
        domain.drive_line(lists, domain.config.emulated.uart_intid, !level);
    }
    value
}

fn transmit<P: Platform>(domain: &Domain<P>, uart: &mut Uart, byte: u8) {
    let mut queue = domain.storage.tx_queue.lock();
    if domain.is_base() {
        queue.put(byte);
        uart.set_room(queue.has_room());
    } else {
        queue.put_tagged(byte);
    }
    // Only output that exists paces the service core, so a dropped byte must not wake it.
    let queued = !queue.is_empty();
    drop(queue);
    if queued {
        domain.service.wake_console();
    }
}

/// Brings the UART up to date with input that has come, or output that has left.
pub fn update<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters) {
    let mut uart = domain.uart.lock();
    uart.set_room(!domain.is_base() || domain.has_output_room());
    domain.drive_line(lists, domain.config.emulated.uart_intid, uart.interrupt());
}
