//! Where a domain finds the devices that the hypervisor emulates: its GIC, its console, its
//! mailbox and its watchdog. They are where QEMU's `virt` has them, unless the board moves the base's.

use bartizan_abi::image::{Emulated, PAGE, Span};
use bartizan_abi::machine;

use crate::board::EmulatedAddresses;
use crate::model::{Domain, Hardware, Role, relayed_by};

/// Where a domain finds its mailbox, the virtio console: the first virtio-mmio slot of QEMU's
/// `virt`.
const MAILBOX: u64 = 0x0A00_0000;
const MAILBOX_INTID: u32 = 48;

/// Where the domain at `index` finds its emulated devices.
pub(crate) fn addresses(hardware: &Hardware, domains: &[Domain], index: usize) -> Emulated {
    let small_virt = EmulatedAddresses {
        gic_distributor: machine::GIC_DISTRIBUTOR,
        gic_cpu: match hardware.gic {
            2 => machine::GIC_CPU,
            _ => machine::GIC_REDISTRIBUTORS,
        },
        uart: machine::UART,
        uart_intid: machine::UART_INTID,
        spare_uart_intid: None,
        mailbox: MAILBOX,
        watchdog: machine::WATCHDOG,
        mailbox_intid: MAILBOX_INTID,
    };
    let chosen = match (&hardware.board.base, domains[index].role) {
        (Some(moved), Role::Base) => moved,
        _ => &small_virt,
    };
    let domain = &domains[index];
    let relays = !relayed_by(domains, index).is_empty();
    let has_ports =
        relays || domain.role == Role::Base || domain.is_linux() && domain.paging.is_none();
    let mut asked = domain.device_request.devices.iter().flatten();
    let is_taken = asked.any(|device| device.interrupts.contains(&chosen.uart_intid));
    let spare_uart_intid = chosen.spare_uart_intid.filter(|_| is_taken);
    Emulated {
        gic_distributor: chosen.gic_distributor,
        gic_cpu: chosen.gic_cpu,
        uart: chosen.uart,
        mailbox: if has_ports { chosen.mailbox } else { 0 },
        watchdog: if domain.care.supervision.watchdog_ms != 0 {
            chosen.watchdog
        } else {
            0
        },
        uart_intid: spare_uart_intid.unwrap_or(chosen.uart_intid),
        mailbox_intid: if has_ports { chosen.mailbox_intid } else { 0 },
    }
}

/// The distributor, and the CPU interface or redistributors.
pub(crate) fn gic_registers(gic: u32, emulated: &Emulated, domain: &Domain) -> [Span; 2] {
    let cores = u64::from(domain.virtual_cores());
    let (distributor, cpu) = match gic {
        2 => (PAGE, 2 * PAGE),
        _ => (16 * PAGE, cores * machine::GIC_REDISTRIBUTOR_STRIDE),
    };
    [
        Span::new(emulated.gic_distributor, distributor),
        Span::new(emulated.gic_cpu, cpu),
    ]
}
