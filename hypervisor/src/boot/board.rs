//! What a board gives the hypervisor, and how that becomes a [`Platform`] and a binary.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, Ordering};

use bartizan_abi::image::System;
use dtoolkit::fdt::Fdt;
use spin::once::Once;

use crate::arch::mmio::MmioDevice;
use crate::arch::{self, Cpu};
use crate::config::firmware::Firmware;
use crate::drivers::{GicDriver, Serial, Smmu};
use crate::hypercall;
use crate::ids::CoreId;
use crate::lock::Yield;
use crate::platform::{Filters, Platform, Processor, SharedDevices};
use crate::state::Storage;
use crate::vcpu;
use crate::vgic::ListRegisters;

/// The end of the run resets the board, as it has to in a trial for the old release to come back.
pub(super) static RESETS: AtomicBool = AtomicBool::new(false);
/// The system, from when its devices are mapped.
pub(super) static SYSTEM: Once<&System, Yield> = Once::new();

/// A board's devices, and the few things that boards do differently.
pub trait Board: 'static {
    /// Its kind of interrupt controller.
    type Gic: GicDriver;
    /// The filters of the devices that are `filtered` in its `board.toml`, or `()`.
    type Filters: Filters;
    /// Its pins, and the devices that are `shared` there, or `()`.
    type Shared: SharedDevices;

    /// Its name in system files.
    const NAME: &str;
    /// Its interrupt controller.
    const GIC: &Self::Gic;
    /// Its console.
    const SERIAL: Serial;
    /// Its SMMU, which is used if the firmware's device tree has one.
    const SMMU: Option<Smmu> = None;
    /// The other devices that the functions below use, which EL2 maps.
    const DEVICES: &[MmioDevice];
    /// Whether its cores may have the crypto extension, with which the boot is measured sooner.
    const CRYPTO_EXTENSION: bool = false;
    /// For tests: every so many milliseconds, move each virtual core to another physical core and
    /// remake part of each domain's stage 2. No guest should notice.
    const STRESS_PERIOD: Option<u64> = None;

    /// No load passes an earlier store on its cores, so guests need no workaround for Spectre v4.
    const ORDERS_LOADS_AFTER_STORES: bool = false;

    /// Connects the console to its pins. Runs first of all, with the MMU off.
    fn connect_console() {}

    /// Adds what the device tree does not say, such as entropy. Runs with the MMU off.
    fn probe(_tree: Fdt, _firmware: &mut Firmware) {}

    /// Sends `core` to [`entry_point`](crate::arch::boot::entry_point). False if it cannot.
    fn start_core(core: CoreId) -> bool;

    /// Stops the bus masters whose bits are set, calling `pause` during any long wait.
    fn stop_bus_masters(masters: u32, pause: impl FnMut());

    /// Overwrites this core's branch history, as it changes from one virtual core to another.
    fn clear_branch_history() {}

    /// Arms the watchdog, or starts its count again. If [`Self::probe`] found one, this is called
    /// every three seconds for as long as every core answers a kick.
    fn feed_watchdog() {}

    /// Ends the run, after a clean stop or a refusal to start.
    fn power_off();

    /// Starts the boot loader again.
    fn reset();

    /// Ends the run after a panic. A board in the field should reset.
    fn abort() {
        Self::power_off();
    }
}

/// The board `B` with its AArch64 cores.
pub struct Hardware<B>(PhantomData<B>);

impl<B: Board> Platform for Hardware<B> {
    type Cpu = Cpu;
    type Context = arch::context::Context;
    type Worker = arch::worker::Worker;
    type Ram = arch::ram::Ram;
    type Gic = B::Gic;
    type Serial = Serial;
    type Smmu = Smmu;
    type Filters = B::Filters;
    type Shared = B::Shared;

    const GIC: &B::Gic = B::GIC;
    const SERIAL: Serial = B::SERIAL;
    const CRYPTO_EXTENSION: bool = B::CRYPTO_EXTENSION;
    const SMMU: Option<Smmu> = B::SMMU;
    const STRESS_PERIOD: Option<u64> = B::STRESS_PERIOD;

    fn stop_bus_masters(masters: u32, pause: impl FnMut()) {
        B::stop_bus_masters(masters, pause);
    }

    fn clear_branch_history() {
        B::clear_branch_history();
    }

    fn feed_watchdog() {
        B::feed_watchdog();
    }

    fn reset_at_end(resets: bool) {
        RESETS.store(resets, Ordering::Release);
    }

    fn power_off() -> ! {
        freeze_pins::<B>();
        B::SERIAL.drain();
        if RESETS.load(Ordering::Acquire) {
            B::reset();
        } else {
            B::power_off();
        }
        loop {
            Cpu::sleep();
        }
    }
}

/// Puts every domain's pins at their safe levels, as the run ends.
pub(super) fn freeze_pins<B: Board>() {
    for domain in SYSTEM.get().iter().flat_map(|system| system.domains.iter()) {
        B::Shared::freeze(&domain.wiring);
    }
}

/// The exception vectors' quick handler for an interrupt. It returns one that it leaves to the run loop.
#[inline(always)]
pub fn quick_interrupt<B: Board>(lists: &ListRegisters) -> u32 {
    let left = vcpu::try_forward_interrupt::<Hardware<B>>(lists).err();
    left.unwrap_or(arch::HANDLED)
}

/// Likewise for `HVC #0` and `SMC #0`, with the guest's first registers. False if it leaves the call.
#[inline(always)]
pub fn quick_call<B: Board>(storage: &Storage<Hardware<B>>, x: &mut [u64; 4]) -> bool {
    hypercall::try_answer(x, B::ORDERS_LOADS_AFTER_STORES, |vcpu| {
        let domain = Cpu::running_domain()?;
        storage.scaler.get()?.lock().vcpu_state(domain, vcpu)
    })
}

/// Makes a hypervisor binary for a [`Board`].
#[macro_export]
macro_rules! entry {
    ($board:ty) => {
        // SAFETY: the assembly calls these names, with these arguments. They are defined once, since
        // a binary has one panic handler.
        #[allow(unsafe_code)]
        mod entry {
            use $crate::boot::{self, Board, Hardware};
            use $crate::state::Storage;
            use $crate::vgic::{Gic, ListRegisters};

            use super::*;

            static STORAGE: Storage<Hardware<$board>> = Storage::empty();

            core::arch::global_asm!(
                ".globl bartizan_gic_version",
                ".set bartizan_gic_version, {}",
                const <<$board as Board>::Gic as Gic>::VERSION as u32,
            );

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_first_core(tree: $crate::arch::boot::TreeAddress) -> ! {
                boot::first_core::<$board>(&STORAGE, tree)
            }

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_other_core() -> ! {
                boot::other_core::<$board>(&STORAGE)
            }

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_quick_interrupt(lists: &ListRegisters) -> u32 {
                boot::quick_interrupt::<$board>(lists)
            }

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_quick_call(x: &mut [u64; 4]) -> bool {
                boot::quick_call::<$board>(&STORAGE, x)
            }

            #[panic_handler]
            fn panic(info: &core::panic::PanicInfo) -> ! {
                boot::panic::<$board>(info)
            }
        }
    };
}
