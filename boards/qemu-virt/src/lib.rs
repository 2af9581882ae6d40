//! QEMU's `virt` machine, started with `virtualization=on,highmem=off`.

#![no_std]
#![cfg(target_os = "none")]

mod pins;

use core::marker::PhantomData;

use bartizan_hypervisor::arch::mmio::{IoWindow, MmioDevice};
use bartizan_hypervisor::arch::smc;
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::{Fdt, Firmware};
use bartizan_hypervisor::drivers::{GicDriver, GicV2, GicV3, PciHost, Serial, Smmu};
use bartizan_hypervisor::ids::CoreId;
use bartizan_hypervisor::vgic::Intid;

#[expect(unsafe_code, reason = "the memory map is the board's promise")]
// SAFETY: the machine's flash ends where this starts, and its RAM starts where this ends.
const IO: IoWindow = unsafe { IoWindow::new(0x0800_0000, 0x4000_0000) };

const GICD: MmioDevice = IO.device(0x0800_0000, 0x1_0000);
const GICC: MmioDevice = IO.device(0x0801_0000, 0x2000);
const GICH: MmioDevice = IO.device(0x0803_0000, 0x1000);
const GICR: MmioDevice = IO.device(0x080A_0000, 0x10_0000);
const UART: MmioDevice = IO.device(0x0900_0000, 0x1000);
const GPIO: MmioDevice = IO.device(0x0903_0000, 0x1000);
const SMMU: MmioDevice = IO.device(0x0905_0000, 0x2_0000);
const ECAM: MmioDevice = IO.device(0x3F00_0000, 0x100_0000);

/// Bus master 0 stands for everything on PCI.
const PCI: u32 = 1 << 0;

/// An interrupt controller that the machine can have.
pub trait Fitted: GicDriver {
    /// Where it is.
    const HERE: &Self;
}

impl Fitted for GicV2 {
    const HERE: &Self = &Self {
        distributor: GICD,
        cpu: GICC,
        control: GICH,
        virtual_cpu: 0x0804_0000,
    };
}

impl Fitted for GicV3 {
    const HERE: &Self = &Self {
        distributor: GICD,
        redistributors: GICR,
    };
}

/// The machine with the interrupt controller `G`. `STRESSED` is for tests.
pub struct QemuVirt<G, const STRESSED: bool = false>(PhantomData<G>);

impl<G: Fitted, const STRESSED: bool> Board for QemuVirt<G, STRESSED> {
    type Gic = G;
    type Filters = ();
    type Shared = pins::Pl061;

    const NAME: &str = "qemu-virt";
    const GIC: &G = G::HERE;
    const SERIAL: Serial = Serial {
        registers: UART,
        intid: Intid(33),
        clock: 24_000_000,
    };
    const SMMU: Option<Smmu> = Some(Smmu {
        registers: SMMU,
        event_intid: Intid(106),
    });
    const DEVICES: &[MmioDevice] = &[GPIO, ECAM];
    const CRYPTO_EXTENSION: bool = true;
    const STRESS_PERIOD: Option<u64> = if STRESSED { Some(20) } else { None };

    fn probe(_: Fdt, firmware: &mut Firmware) {
        firmware.is_emulated = true;
    }

    fn start_core(core: CoreId) -> bool {
        smc::start_core(core)
    }

    fn stop_bus_masters(masters: u32, pause: impl FnMut()) {
        if masters & PCI != 0 {
            PciHost(ECAM).silence(pause);
        }
    }

    fn power_off() {
        smc::power_off();
    }

    fn reset() {
        smc::reset();
    }
}
