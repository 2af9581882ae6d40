//! Connects each `filtered` device of board.toml to its filter.

use core::fmt::Arguments;

use bartizan_abi::image::{Mapping, Span};
use bartizan_filters::genet::Genet;
use bartizan_filters::sd::Shared;
use bartizan_filters::{Filter, Memory, Registers};
use bartizan_hypervisor::arch::Cpu;
use bartizan_hypervisor::arch::mmio::MmioDevice;
use bartizan_hypervisor::ids::GuestAddr;
use bartizan_hypervisor::lock::BusyLock;
use bartizan_hypervisor::platform::{Clock, Filters, Processor};

use crate::{EMMC2, GENET, card, survey};

/// The number of the Ethernet controller's filter.
pub const ETHERNET: u32 = 0;
/// Likewise the SD controller's.
pub const SD: u32 = 1;

static GENET_FILTER: Slot<Genet> = Slot::empty();
pub(crate) static SD_FILTER: BusyLock<Shared> = BusyLock::new(Shared::UNOWNED);

/// The board's filters.
pub struct Filtered;

impl Filters for Filtered {
    const ANY: bool = true;

    #[inline(always)]
    fn find(address: GuestAddr) -> Option<(u32, usize)> {
        let within = |filter, device: MmioDevice| {
            let offset = address.0.wrapping_sub(device.pages().start);
            (offset < device.pages().size).then_some((filter, offset as usize))
        };
        within(ETHERNET, GENET).or_else(|| within(SD, EMMC2))
    }

    fn reset(
        filter: u32,
        ram: &[Mapping],
        code: Span,
        pause: impl FnMut(),
        log: impl Fn(Arguments),
    ) {
        if filter == SD {
            let filter = card::filter(&mut Mmio(EMMC2), memory(ram, code), pause, log);
            SD_FILTER.lock().end_reset(filter);
        }
        // QEMU has no GENET, and an access to where it would be is a bus error at EL2.
        if filter == ETHERNET && !survey::is_qemu() {
            GENET_FILTER.set(Genet::new(&mut Mmio(GENET), memory(ram, code)));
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
            ETHERNET => GENET_FILTER.access(&mut Mmio(GENET), offset, size, stored),
            _ => apply(
                &mut *SD_FILTER.lock(),
                &mut Mmio(EMMC2),
                offset,
                size,
                stored,
            ),
        }
    }

    fn borrow_card(by_force: bool) -> Option<u32> {
        SD_FILTER.lock().lend(&mut Mmio(EMMC2), by_force)
    }

    fn return_card() {
        SD_FILTER.lock().take_back(&mut Mmio(EMMC2));
    }
}

/// What the owner of `ram` may aim a bus master at. Only the base has one, and its RAM is one to
/// one, so `code` is physical too.
pub fn memory(ram: &[Mapping], code: Span) -> Memory {
    Memory::new(ram.iter().map(|bank| bank.host), code)
}

/// Holds one filter, which its owner's cores take turns at. No other lock is taken inside it.
pub struct Slot<F>(BusyLock<Option<F>>);

impl<F: Filter> Slot<F> {
    /// One that refuses everything.
    pub const fn empty() -> Self {
        Self(BusyLock::new(None))
    }

    /// Replaces the filter, or takes it away.
    pub fn set(&self, filter: impl Into<Option<F>>) {
        *self.0.lock() = filter.into();
    }

    /// As [`Filters::access`].
    #[inline(always)]
    pub fn access(
        &self,
        device: &mut impl Registers,
        offset: usize,
        size: usize,
        stored: Option<u32>,
    ) -> Result<u32, &'static str> {
        let mut slot = self.0.lock();
        let filter = slot.as_mut().ok_or("the device cannot be used here")?;
        apply(filter, device, offset, size, stored)
    }
}

#[inline(always)]
fn apply(
    filter: &mut impl Filter,
    device: &mut impl Registers,
    offset: usize,
    size: usize,
    stored: Option<u32>,
) -> Result<u32, &'static str> {
    if size != size_of::<u32>() {
        return Err("the access is not of one word");
    }
    let outcome = match stored {
        Some(value) => filter.write(device, offset, value).map(|()| 0),
        None => filter.read(device, offset),
    };
    outcome.map_err(|refusal| refusal.0)
}

/// A real device.
pub struct Mmio(pub MmioDevice);

impl Registers for Mmio {
    #[inline(always)]
    fn read(&mut self, offset: usize) -> u32 {
        self.0.read(offset)
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, value: u32) {
        self.0.write(offset, value);
    }

    #[inline(always)]
    fn wait(&mut self, nanoseconds: u32) {
        Cpu::complete_writes();
        if nanoseconds == 0 {
            return;
        }
        // The counter's first tick may be all but over.
        let ticks = (u64::from(nanoseconds) * Cpu::frequency()).div_ceil(1_000_000_000) + 1;
        let end = Cpu::ticks() + ticks;
        while Cpu::ticks() < end {}
    }
}
