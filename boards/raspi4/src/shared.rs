//! Connects the pins, and each `shared` device of board.toml, to their filter.

use core::marker::PhantomData;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::image::Wiring;
use bartizan_filters::Registers;
use bartizan_filters::shared::{self, Access, Shared};
use bartizan_hypervisor::ids::GuestAddr;
use bartizan_hypervisor::platform::SharedDevices;

use crate::filters::Mmio;
use crate::{PERIPHERALS, survey};

/// I2C3 to I2C6, and SPI3 to SPI6, as board.toml numbers them. In QEMU, an access to one would be a
/// bus error at EL2.
const NOT_IN_QEMU: u32 = 0b1111 << 9 | 0b111 << 14;

static SHARED: Shared = Shared::new();
/// It is written once, before any other core runs.
static IS_QEMU: AtomicBool = AtomicBool::new(false);

/// Notes which chip this is.
pub(crate) fn probe() {
    IS_QEMU.store(survey::is_qemu(), Relaxed);
}

/// What lies behind the filter. Tests put a model there.
pub trait Chip {
    /// Its registers, from [`shared::BASE`] on.
    fn registers() -> impl Registers;
    /// Whether it lacks what QEMU lacks: some buses, and the pins' edge detectors.
    fn is_qemu() -> bool;
}

/// The board's own.
pub struct Bcm2711;

impl Chip for Bcm2711 {
    #[inline(always)]
    fn registers() -> impl Registers {
        Mmio(PERIPHERALS)
    }

    #[inline(always)]
    fn is_qemu() -> bool {
        IS_QEMU.load(Relaxed)
    }
}

/// The shared devices of `C`.
pub struct Devices<C>(PhantomData<C>);

impl<C: Chip> Devices<C> {
    #[inline(always)]
    fn absent() -> u32 {
        if C::is_qemu() { NOT_IN_QEMU } else { 0 }
    }
}

impl<C: Chip> SharedDevices for Devices<C> {
    const SCREENED: Option<u32> = Some(shared::PINS_INTID);

    #[inline(always)]
    fn find(address: GuestAddr) -> Option<(u32, usize)> {
        shared::find(address.0)
    }

    #[inline(always)]
    fn access(
        owner: &Wiring,
        (device, offset): (u32, usize),
        size: usize,
        stored: Option<u32>,
    ) -> Result<Option<u32>, &'static str> {
        if Self::absent() & 1 << device != 0 {
            return Err("QEMU lacks the device");
        }
        let access = Access {
            device,
            offset,
            size,
            stored,
        };
        let outcome = SHARED.access(&mut C::registers(), owner, access);
        outcome.map_err(|refusal| refusal.0)
    }

    fn reset(owner: &Wiring) {
        let devices = owner.devices & !Self::absent();
        SHARED.reset(&mut C::registers(), &Wiring { devices, ..*owner });
    }

    fn freeze(owner: &Wiring) {
        SHARED.freeze(&mut C::registers(), owner);
    }

    fn sample() {
        SHARED.sample(&mut C::registers(), !C::is_qemu());
    }

    #[inline(always)]
    fn lines(owner: &Wiring, devices: u32, each: impl FnMut(u32, bool)) {
        SHARED.lines(&mut C::registers(), owner, devices, each);
    }

    #[inline(always)]
    fn screen() -> bool {
        SHARED.screen(&mut C::registers())
    }
}
