//! The hypervisor for the Raspberry Pi 4, entered from the firmware's stock stub.

#![no_std]
#![no_main]

mod masters;
mod pins;
mod rng;
mod survey;
mod watchdog;

use bartizan_hypervisor::arch::mmio::Device;
use bartizan_hypervisor::arch::{boot, cpu};
use bartizan_hypervisor::devices;
use bartizan_hypervisor::drivers::{GicV2, Serial};
use bartizan_hypervisor::firmware::Firmware;
use bartizan_hypervisor::ids::CoreId;
use bartizan_hypervisor::kernel::Board;
use bartizan_hypervisor::vgic::Intid;
use dtoolkit::fdt::Fdt;

// The map in "low peripheral" mode, which is the only one that the stock stub supports.
devices! {
    // RAM: a word for each core, which the stub polls with its caches off.
    SPIN_TABLE: 0xD8, 0x20;
    PCIE: 0xFD50_0000, 0x9310;
    GENET: 0xFD58_0000, 0x1_0000;
    MAILBOX: 0xFE00_B880, 0x40;
    POWER: 0xFE10_0000, 0x114;
    RNG: 0xFE10_4000, 0x28;
    GPIO: 0xFE20_0000, 0xF4;
    UART: 0xFE20_1000, 0x200;
    EMMC2: 0xFE34_0000, 0x100;
    DWC2: 0xFE98_0000, 0x1000;
    GICD: 0xFF84_1000, 0x1000;
    GICC: 0xFF84_2000, 0x2000;
    GICH: 0xFF84_4000, 0x1000;
}

struct RaspberryPi4;

impl Board for RaspberryPi4 {
    type Gic = GicV2;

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
    const DEVICES: &[Device] = &[SPIN_TABLE, PCIE, GENET, MAILBOX, POWER, EMMC2, DWC2];

    fn connect_console() {
        pins::connect_console();
    }

    fn probe(tree: Fdt, firmware: &mut Firmware) {
        survey::probe(tree, firmware);
    }

    fn start_core(core: CoreId) -> bool {
        // EL2 maps the table as a device, so the write needs no cleaning from any cache.
        SPIN_TABLE.write_sized(8 * core.index(), boot::entry_point().0);
        cpu::complete_writes();
        aarch64_cpu::asm::sev();
        true
    }

    fn stop_bus_masters(masters: u32, pause: impl FnMut()) {
        masters::stop(masters, pause);
    }

    fn feed_watchdog() {
        watchdog::feed();
    }

    fn power_off() {
        watchdog::halt();
    }

    fn abort() {
        watchdog::reset();
    }
}

/// Calls `pause` until `done` holds. False if that takes more than `patience` milliseconds.
fn wait(patience: u64, mut pause: impl FnMut(), mut done: impl FnMut() -> bool) -> bool {
    let deadline = cpu::now() + patience;
    loop {
        let late = cpu::now() > deadline;
        match done() {
            false if !late => pause(),
            done => return done,
        }
    }
}

bartizan_hypervisor::entry!(RaspberryPi4);
