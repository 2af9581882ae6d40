//! The Pi's hypervisor for tests, with a shim between the SD filter and QEMU's controller.
//!
//! QEMU's EMMC2 denies having SDMA, and ignores a command's DMA bit. Its engine is there all the same,
//! and starts when it is given an address. So the shim holds the address back until the card has its
//! command. It takes that address as a B0 chip would, or as a C0 if the device tree has `/c0`.

#![no_std]
#![no_main]

use core::fmt::Arguments;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bartizan_abi::image::{Mapping, Span};
use bartizan_filters::Registers;
use bartizan_filters::sd::Sd;
use bartizan_hypervisor::arch::mmio::MmioDevice;
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::{Fdt, Firmware};
use bartizan_hypervisor::drivers::{GicV2, Serial};
use bartizan_hypervisor::ids::{CoreId, GuestAddr};
use bartizan_hypervisor::platform::Filters;
use bartizan_raspi4::filters::{Filtered, Mmio, SD, Slot, memory};
use bartizan_raspi4::{EMMC2, RaspberryPi4, card};

const SDMA_ADDRESS: usize = 0x00;
const COMMAND: usize = 0x0C;
const USES_DMA: u32 = 1 << 0;
const HAS_DATA: u32 = 1 << 21;
const STATUS: usize = 0x30;
const TIMED_OUT: u32 = 1 << 16;
const CAPABILITIES: usize = 0x40;
/// SDMA, and as on the board ADMA2, which the filter has to hide.
const ENGINES: u32 = 1 << 22 | 1 << 19;

static FILTER: Slot<Sd> = Slot::empty();
static BUS_ADDRESS: AtomicU32 = AtomicU32::new(0);
static BUS_OFFSET: AtomicU32 = AtomicU32::new(0xC000_0000);

struct Shim;

impl Registers for Shim {
    #[inline(always)]
    fn read(&mut self, offset: usize) -> u32 {
        EMMC2.read(offset) | if offset == CAPABILITIES { ENGINES } else { 0 }
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, value: u32) {
        match offset {
            SDMA_ADDRESS => BUS_ADDRESS.store(value, Relaxed),
            COMMAND if value & HAS_DATA != 0 && value & USES_DMA != 0 => {
                EMMC2.write(COMMAND, value & !HAS_DATA);
                let address = BUS_ADDRESS
                    .load(Relaxed)
                    .wrapping_sub(BUS_OFFSET.load(Relaxed));
                assert!(address < 1 << 30, "DMA to {address:#x}, beyond the RAM");
                if EMMC2.read(STATUS) & TIMED_OUT == 0 {
                    EMMC2.write(SDMA_ADDRESS, address);
                }
            }
            _ => EMMC2.write(offset, value),
        }
    }

    fn wait(&mut self, nanoseconds: u32) {
        Mmio(EMMC2).wait(nanoseconds);
    }
}

struct Pi;

impl Filters for Pi {
    const ANY: bool = true;

    #[inline(always)]
    fn find(address: GuestAddr) -> Option<(u32, usize)> {
        Filtered::find(address)
    }

    fn reset(
        filter: u32,
        ram: &[Mapping],
        code: Span,
        pause: impl FnMut(),
        log: impl Fn(Arguments),
    ) {
        match filter {
            SD => FILTER.set(card::filter(&mut Shim, memory(ram, code), pause, log)),
            _ => Filtered::reset(filter, ram, code, pause, log),
        }
    }

    #[inline(always)]
    fn access(
        filter: u32,
        offset: usize,
        size: usize,
        stored: Option<u32>,
    ) -> Result<u32, &'static str> {
        match filter {
            SD => FILTER.access(&mut Shim, offset, size, stored),
            _ => Filtered::access(filter, offset, size, stored),
        }
    }
}

impl Board for Pi {
    type Gic = GicV2;
    type Filters = Self;
    type Shared = <RaspberryPi4 as Board>::Shared;

    const NAME: &str = "raspi4 with a shim for SDMA";
    const GIC: &GicV2 = RaspberryPi4::GIC;
    const SERIAL: Serial = RaspberryPi4::SERIAL;
    const DEVICES: &[MmioDevice] = RaspberryPi4::DEVICES;
    const ORDERS_LOADS_AFTER_STORES: bool = RaspberryPi4::ORDERS_LOADS_AFTER_STORES;

    fn connect_console() {
        RaspberryPi4::connect_console();
    }

    fn probe(tree: Fdt, firmware: &mut Firmware) {
        if tree.find_node("/c0").is_some() {
            BUS_OFFSET.store(0, Relaxed);
        }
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
