//! The Pi's hypervisor for tests, with something else behind its Ethernet filter. QEMU has no GENET.
//!
//! The filter, its slot and the path of an exit are those that ship.

#![no_std]
#![cfg(target_os = "none")]

use core::fmt::Arguments;
use core::marker::PhantomData;

use bartizan_abi::image::{Mapping, Span};
use bartizan_filters::Registers;
use bartizan_filters::genet::Genet;
use bartizan_hypervisor::arch::mmio::{IoWindow, MmioDevice};
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::{Fdt, Firmware};
use bartizan_hypervisor::drivers::{GicV2, Serial};
use bartizan_hypervisor::ids::{CoreId, GuestAddr};
use bartizan_hypervisor::platform::Filters;
use bartizan_raspi4::RaspberryPi4;
use bartizan_raspi4::filters::{ETHERNET, Filtered, Slot, memory};

#[expect(unsafe_code, reason = "the memory map is the board's promise")]
// SAFETY: this is the start of the VideoCore's RAM, which no system is put in.
const VIDEOCORE: IoWindow = unsafe { IoWindow::new(0x3B40_0000, 0x3B44_0000) };
/// RAM that nothing else uses, and that QEMU starts as zeros.
pub const SPARE: MmioDevice = VIDEOCORE.device(0x3B40_0000, 0x4_0000);

static FILTER: Slot<Genet> = Slot::empty();

/// What stands in for the controller.
pub trait Ethernet: 'static {
    /// Its registers.
    fn registers() -> impl Registers;
    /// Stops its engines, as the board stops the real one's.
    fn stop() {}
}

/// The Pi, with `E` for its Ethernet controller.
pub struct Pi<E>(PhantomData<E>);

impl<E: Ethernet> Filters for Pi<E> {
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
        if filter != ETHERNET {
            return Filtered::reset(filter, ram, code, pause, log);
        }
        E::stop();
        FILTER.set(Genet::new(&mut E::registers(), memory(ram, code)));
    }

    #[inline(always)]
    fn access(
        filter: u32,
        offset: usize,
        size: usize,
        stored: Option<u32>,
    ) -> Result<u32, &'static str> {
        match filter {
            ETHERNET => FILTER.access(&mut E::registers(), offset, size, stored),
            _ => Filtered::access(filter, offset, size, stored),
        }
    }
}

impl<E: Ethernet> Board for Pi<E> {
    type Gic = GicV2;
    type Filters = Self;
    type Shared = <RaspberryPi4 as Board>::Shared;

    const NAME: &str = "raspi4 with a stand-in for GENET";
    const GIC: &GicV2 = RaspberryPi4::GIC;
    const SERIAL: Serial = RaspberryPi4::SERIAL;
    const DEVICES: &[MmioDevice] = &{
        let mut devices = [SPARE; RaspberryPi4::DEVICES.len() + 1];
        let (_, own) = devices.split_at_mut(1);
        own.copy_from_slice(RaspberryPi4::DEVICES);
        devices
    };
    const ORDERS_LOADS_AFTER_STORES: bool = RaspberryPi4::ORDERS_LOADS_AFTER_STORES;

    fn connect_console() {
        RaspberryPi4::connect_console();
    }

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
