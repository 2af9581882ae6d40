//! A guest's access to its emulated UART, and what follows from that: output for the console, news
//! for an attached base, and a change of the interrupt line.
//!
//! The base is made to wait for the real console, since nothing of its output may be lost. Other
//! domains lose output rather than time.

use crate::domain::{Domain, Domains, Signal};
use crate::platform::{Platform, pl011};
use crate::vdev::uart::Uart;
use crate::vgic::ListRegisters;

/// Reads a register, or writes it and returns zero. `None` if nothing has happened, because a real-time
/// domain would have had to wait for another core.
#[inline(always)]
pub fn access<P: Platform>(
    domains: &Domains<P>,
    domain: &Domain<P>,
    lists: &mut ListRegisters,
    offset: usize,
    written: Option<u32>,
) -> Option<u32> {
    let mut uart = domain.lock_promptly(&domain.uart)?;
    let level = uart.interrupt();
    let mut value = 0;
    match written {
        None => value = uart.read(offset),
        Some(byte) if offset == pl011::DR => transmit(domain, &mut uart, byte as u8)?,
        Some(setting) => uart.write(offset, setting),
    }
    if offset == pl011::DR
        && let Some((reader, port)) = uart.reader.take()
    {
        domains.get(reader)?.signal(Signal::Port(port));
    }
    if uart.interrupt() != level {
        domain.drive_line(lists, domain.config.emulated.uart_intid, !level);
    }
    Some(value)
}

#[inline(always)]
fn transmit<P: Platform>(domain: &Domain<P>, uart: &mut Uart, byte: u8) -> Option<()> {
    let mut queue = domain.lock_promptly(&domain.storage.tx_queue)?;
    uart.transmit(byte);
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
    Some(())
}

/// Brings the UART up to date with input that has come, or output that has left.
pub fn update<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters) {
    let Some(mut uart) = domain.lock_promptly(&domain.uart) else {
        return domain.signal(Signal::Uart);
    };
    uart.set_room(!domain.is_base() || domain.has_output_room());
    domain.drive_line(lists, domain.config.emulated.uart_intid, uart.interrupt());
}
