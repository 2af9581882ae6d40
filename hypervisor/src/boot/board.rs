//! What a board gives the kernel.

use dtoolkit::fdt::Fdt;

use crate::arch::mmio::Device;
use crate::drivers::{Controller, Serial, Smmu};
use crate::firmware::Firmware;
use crate::ids::CoreId;

/// A board's devices, and the few things that boards do differently.
pub trait Board: 'static {
    /// Its kind of interrupt controller.
    type Gic: Controller + 'static;

    /// Its name in system files.
    const NAME: &str;
    /// Its interrupt controller.
    const GIC: &Self::Gic;
    /// Its console.
    const SERIAL: Serial;
    /// Its SMMU, which is used if the firmware's device tree has one.
    const SMMU: Option<Smmu> = None;
    /// The other devices that the functions below use, which EL2 maps.
    const DEVICES: &[Device];
    /// For tests: every so many milliseconds, move each virtual core to another physical core and
    /// remake part of each domain's stage 2. No guest should notice.
    const STRESS_PERIOD: Option<u64> = None;

    /// Connects the console to its pins. Runs first of all, with the MMU off.
    fn connect_console() {}

    /// Adds what the device tree does not say, such as entropy. Runs with the MMU off.
    fn probe(_tree: Fdt, _firmware: &mut Firmware) {}

    /// Sends `core` to [`entry_point`](crate::arch::boot::entry_point). False if it cannot.
    fn start_core(core: CoreId) -> bool;

    /// Stops the bus masters whose bits are set, calling `pause` during any long wait.
    fn stop_bus_masters(masters: u32, pause: impl FnMut());

    /// Arms the watchdog, or starts its count again. If [`Self::probe`] found one, this is called
    /// every three seconds for as long as every core answers a kick.
    fn feed_watchdog() {}

    /// Ends the run, after a clean stop or a refusal to start.
    fn power_off();

    /// Ends the run after a panic. A board in the field should reset.
    fn abort() {
        Self::power_off();
    }
}

/// Makes a hypervisor binary for a [`Board`].
#[macro_export]
macro_rules! entry {
    ($board:ty) => {
        // SAFETY: the assembly calls these names, with these arguments. They are defined once, since
        // a binary has one panic handler.
        #[allow(unsafe_code)]
        mod entry {
            use $crate::kernel::{self, Board};
            use $crate::vgic::{Gic, Lists};

            use super::*;

            core::arch::global_asm!(
                ".globl bartizan_gic_version",
                ".set bartizan_gic_version, {}",
                const <<$board as Board>::Gic as Gic>::VERSION as u32,
            );

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_first_core(tree: $crate::arch::boot::TreeAddress) -> ! {
                kernel::first_core::<$board>(tree)
            }

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_other_core() -> ! {
                kernel::other_core::<$board>()
            }

            #[unsafe(no_mangle)]
            extern "C" fn bartizan_quick_interrupt(lists: &Lists) -> u32 {
                kernel::quick_interrupt::<$board>(lists)
            }

            #[panic_handler]
            fn panic(info: &core::panic::PanicInfo) -> ! {
                kernel::panic::<$board>(info)
            }
        }
    };
}
