//! The Pi's hypervisor for tests, with a model behind the filter of its shared devices. QEMU has
//! neither the extra PL011s nor the pins' interrupts.
//!
//! The filter, the screening of the pins' line and the polling are those that ship. The model has
//! wires from pin 20 to 22 and from pin 17 to 23, and each PL011 hears itself.

#![no_std]
#![no_main]

use bartizan_filters::Registers;
use bartizan_hypervisor::arch::mmio::MmioDevice;
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::{Fdt, Firmware};
use bartizan_hypervisor::drivers::{GicV2, Serial};
use bartizan_hypervisor::ids::CoreId;
use bartizan_hypervisor::lock::BusyLock;
use bartizan_hypervisor::vgic::{Change, Gic, Intid};
use bartizan_pins_model as model;
use bartizan_raspi4::RaspberryPi4;
use bartizan_raspi4::shared::{Chip, Devices};

static CHIP: BusyLock<model::Chip> = BusyLock::new({
    let mut chip = model::Chip::NEW;
    chip.gpio.jumpers = &[(20, 22), (17, 23)];
    chip
});

struct Model;

impl Model {
    /// Acknowledging an interrupt makes it no longer pending, and the next access pends it again.
    #[inline(never)]
    fn with<T>(work: impl FnOnce(&mut model::Chip) -> T) -> T {
        let mut chip = CHIP.lock();
        let outcome = work(&mut chip);
        assert_eq!(chip.strays, 0, "the chip did not answer");
        for (intid, is_high) in chip.lines() {
            let intid = Intid(intid as u8);
            let change = if is_high {
                Change::Pend
            } else {
                Change::Unpend
            };
            RaspberryPi4::GIC.change(CoreId::FIRST, intid.bank(), intid.bit(), change);
        }
        outcome
    }
}

impl Registers for Model {
    fn read(&mut self, offset: usize) -> u32 {
        Self::with(|chip| chip.read(offset))
    }

    fn write(&mut self, offset: usize, value: u32) {
        Self::with(|chip| chip.write(offset, value));
    }

    fn wait(&mut self, _: u32) {}
}

impl Chip for Model {
    fn registers() -> impl Registers {
        Self
    }

    fn is_qemu() -> bool {
        false
    }
}

struct Pi;

impl Board for Pi {
    type Gic = GicV2;
    type Filters = <RaspberryPi4 as Board>::Filters;
    type Shared = Devices<Model>;

    const NAME: &str = "raspi4 with a model of its pins";
    const GIC: &GicV2 = RaspberryPi4::GIC;
    const SERIAL: Serial = RaspberryPi4::SERIAL;
    const DEVICES: &[MmioDevice] = RaspberryPi4::DEVICES;

    fn probe(tree: Fdt, firmware: &mut Firmware) {
        RaspberryPi4::probe(tree, firmware);
    }

    fn start_core(core: CoreId) -> bool {
        RaspberryPi4::start_core(core)
    }

    fn stop_bus_masters(masters: u32, pause: impl FnMut()) {
        RaspberryPi4::stop_bus_masters(masters, pause);
    }

    fn power_off() {
        RaspberryPi4::power_off();
    }

    fn reset() {
        RaspberryPi4::reset();
    }
}

bartizan_hypervisor::entry!(Pi);
