//! Real DMA to any address, by QEMU's `edu` PCI device. A transfer takes it 100 ms.

use core::time::Duration;

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::mmio::Registers;
use bartizan_guest::println;
use bartizan_guest::timer::Timer;

use crate::gic;

const ECAM: usize = 0x3F00_0000;
const SLOT_STRIDE: usize = 1 << 15;
const WINDOW: usize = 0x1000_0000;

mod pci {
    pub const ID: usize = 0x00;
    pub const COMMAND: usize = 0x04;
    pub const BAR0: usize = 0x10;
    pub const COMMAND_MEMORY: u16 = 1 << 1;
    pub const COMMAND_BUS_MASTER: u16 = 1 << 2;
}

mod edu {
    pub const ID: u32 = 0x11E8_1234;
    pub const SOURCE: usize = 0x80;
    pub const DESTINATION: usize = 0x88;
    pub const COUNT: usize = 0x90;
    pub const COMMAND: usize = 0x98;
    pub const COMMAND_RUN: u64 = 1 << 0;
    pub const COMMAND_TO_RAM: u64 = 1 << 1;
    /// Where the device's own buffer is, to its DMA engine.
    pub const BUFFER: u64 = 0x4_0000;
}

/// Returns the device's configuration space, and its registers.
fn find() -> (Registers, Registers) {
    // SAFETY: on QEMU's `virt` these belong to PCI.
    let (ecam, registers) = unsafe { (Registers::new(ECAM), Registers::new(WINDOW)) };
    let mut slots = (0..32).map(|slot| ecam.at(slot * SLOT_STRIDE));
    let slot = slots.find(|slot| slot.read(pci::ID) == edu::ID);
    let slot = slot.expect("there is no edu device");
    slot.write(pci::BAR0, WINDOW as u32);
    slot.write16(
        pci::COMMAND,
        slot.read16(pci::COMMAND) | pci::COMMAND_MEMORY,
    );
    (slot, registers)
}

/// Starts moving eight bytes: `fetch` into the device from `address`, or `store` out to it.
pub fn start(direction: &str, address: usize) {
    let (source, destination, command) = match direction {
        "fetch" => (address as u64, edu::BUFFER, 0),
        "store" => (edu::BUFFER, address as u64, edu::COMMAND_TO_RAM),
        unknown => panic!("there is no direction {unknown:?}"),
    };
    let (slot, registers) = find();
    slot.write16(pci::COMMAND, pci::COMMAND_MEMORY | pci::COMMAND_BUS_MASTER);
    registers.write64(edu::SOURCE, source);
    registers.write64(edu::DESTINATION, destination);
    registers.write64(edu::COUNT, 8);
    registers.write64(edu::COMMAND, command | edu::COMMAND_RUN);
}

/// Waits until the device is idle, and prints `mastering` with 1 if it may reach memory.
pub fn finish() {
    let (slot, registers) = find();
    let timer = Timer::Virtual;
    gic::enable(timer.intid(), DEFAULT_PRIORITY);
    while registers.read64(edu::COMMAND) & edu::COMMAND_RUN != 0 {
        timer.fire_after(Duration::from_millis(10));
        aarch64_cpu::asm::wfi();
        let interrupt = gic::gic().acknowledge();
        timer.stop();
        interrupt.inspect(|&it| gic::gic().end(it));
    }
    let is_master = slot.read16(pci::COMMAND) & pci::COMMAND_BUS_MASTER != 0;
    println!("mastering {}", u8::from(is_master));
}
