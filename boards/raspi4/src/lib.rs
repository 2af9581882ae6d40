//! The Raspberry Pi 4.

#![no_std]
#![cfg(target_os = "none")]

pub mod card;
mod cortex_a72;
pub mod filters;
mod masters;
mod pins;
mod rng;
pub mod shared;
mod survey;
mod watchdog;

use bartizan_hypervisor::arch::Cpu;
use bartizan_hypervisor::arch::mmio::{IoWindow, MmioDevice};
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::Firmware;
use bartizan_hypervisor::drivers::{GicV2, Serial};
use bartizan_hypervisor::ids::CoreId;
use bartizan_hypervisor::platform::{Clock, Processor};
use bartizan_hypervisor::vgic::Intid;
use dtoolkit::fdt::Fdt;

#[expect(unsafe_code, reason = "the memory map is the board's promise")]
// SAFETY: in "low peripheral" mode, which is the only one that the stock stub supports, the last
// 64 MiB below 4 GiB have no RAM.
const IO: IoWindow = unsafe { IoWindow::new(0xFC00_0000, 0x1_0000_0000) };
#[expect(unsafe_code, reason = "the memory map is the board's promise")]
// SAFETY: the first page is the stub's. EL2 maps it as a device, which fails for a system that
// has RAM there, and that system does not start.
const STUB: IoWindow = unsafe { IoWindow::new(0, 0x1000) };

/// RAM: a word for each core, which the stub polls with its caches off.
const SPIN_TABLE: MmioDevice = STUB.device(0xD8, 0x20);
const PCIE: MmioDevice = IO.device(0xFD50_0000, 0x9310);
const GENET: MmioDevice = IO.device(0xFD58_0000, 0x1_0000);
const MAILBOX: MmioDevice = IO.device(0xFE00_B880, 0x40);
const POWER: MmioDevice = IO.device(0xFE10_0000, 0x114);
const RNG: MmioDevice = IO.device(0xFE10_4000, 0x28);
const GPIO: MmioDevice = IO.device(0xFE20_0000, 0xF4);
const UART: MmioDevice = IO.device(0xFE20_1000, 0x200);
const SPI0: MmioDevice = IO.device(0xFE20_4000, 0x1000);
const I2C0: MmioDevice = IO.device(0xFE20_5000, 0x1000);
const I2C1: MmioDevice = IO.device(0xFE80_4000, 0x1000);
/// From the pins to I2C1. Only the pages of the devices above are mapped.
const PERIPHERALS: MmioDevice = IO.device(0xFE20_0000, 0x60_5000);
/// The SD card's controller.
pub const EMMC2: MmioDevice = IO.device(0xFE34_0000, 0x100);
const DWC2: MmioDevice = IO.device(0xFE98_0000, 0x1000);
const GICD: MmioDevice = IO.device(0xFF84_1000, 0x1000);
const GICC: MmioDevice = IO.device(0xFF84_2000, 0x2000);
const GICH: MmioDevice = IO.device(0xFF84_4000, 0x1000);

/// The board.
pub struct RaspberryPi4;

impl Board for RaspberryPi4 {
    type Gic = GicV2;
    type Filters = filters::Filtered;
    type Shared = shared::Devices<shared::Bcm2711>;

    const NAME: &str = "raspi4";
    const GIC: &GicV2 = &GicV2 {
        distributor: GICD,
        cpu: GICC,
        control: GICH,
        virtual_cpu: 0xFF84_6000,
    };
    const SERIAL: Serial = Serial {
        registers: UART,
        intid: Intid(153),
        clock: 48_000_000,
    };
    const DEVICES: &[MmioDevice] = &[
        SPIN_TABLE, PCIE, GENET, MAILBOX, POWER, GPIO, SPI0, I2C0, I2C1, EMMC2, DWC2,
    ];
    const ORDERS_LOADS_AFTER_STORES: bool = true;

    fn connect_console() {
        pins::connect_console();
    }

    fn probe(tree: Fdt, firmware: &mut Firmware) {
        cortex_a72::apply_workarounds();
        survey::probe(tree, firmware);
        card::probe(tree, firmware);
        shared::probe();
    }

    fn start_core(core: CoreId) -> bool {
        // EL2 maps the table as a device, so the write needs no cleaning from any cache.
        SPIN_TABLE.write_sized(8 * core.index(), cortex_a72::entry_point().0);
        // A core that wakes has to find the address there.
        Cpu::complete_writes();
        aarch64_cpu::asm::sev();
        true
    }

    fn stop_bus_masters(masters: u32, pause: impl FnMut()) {
        masters::stop(masters, pause);
    }

    fn clear_branch_history() {
        cortex_a72::clear_branch_history();
    }

    fn feed_watchdog() {
        watchdog::feed();
    }

    fn power_off() {
        watchdog::halt();
    }

    fn reset() {
        watchdog::reset();
    }

    fn abort() {
        watchdog::reset();
    }
}

/// Calls `pause` until `done` holds. False if that takes more than `timeout` milliseconds.
fn wait(timeout: u64, mut pause: impl FnMut(), mut done: impl FnMut() -> bool) -> bool {
    let deadline = Cpu::now() + timeout;
    loop {
        let late = Cpu::now() > deadline;
        if done() {
            return true;
        }
        if late {
            return false;
        }
        pause();
    }
}
