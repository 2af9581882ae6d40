//! From the first instruction to the guest's main function.

#![allow(unsafe_code)]

use core::ops::Range;

use dtoolkit::fdt::Fdt;

use crate::{channels, cores, machine, mmu, psci};

core::arch::global_asm!(
    include_str!("start.S"),
    LINK_ADDRESS = const 0x4020_0000,
    STACK_SIZE = const 32 << 10,
    MAX_CORES = const cores::MAX,
    MAIR = const mmu::MAIR,
    TCR = const mmu::TCR,
    SCTLR = const mmu::SCTLR,
    table = sym mmu::TABLE,
    map_image = sym map_image,
    first_main = sym first_main,
    secondary_main = sym cores::secondary_main,
);

/// Names the function that the first core runs, with its MMU on and interrupts masked. The machine
/// powers off if it returns.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        fn guest_main() {
            $main()
        }
    };
}

// SAFETY: `entry!` defines it with this signature.
unsafe extern "Rust" {
    safe fn guest_main();
}

// SAFETY: `start.S` and `guest.ld` define these, and only their addresses are taken.
unsafe extern "C" {
    static image_start: u8;
    static image_end: u8;
    static secondary_core: u8;
}

/// The RAM that holds the guest's code, data and stacks.
pub fn image() -> Range<usize> {
    &raw const image_start as usize..&raw const image_end as usize
}

/// Where a core other than the first starts, with its number in `x0`.
pub(crate) fn secondary_entry() -> usize {
    &raw const secondary_core as usize
}

extern "C" fn map_image(tree: usize) {
    mmu::map_ram(image());
    mmu::map_ram(tree..tree + 1);
}

extern "C" fn first_main(address: *const u8) -> ! {
    // SAFETY: the boot protocol passes a device tree, which `GuestMachine::spare_ram` never hands out.
    let tree = unsafe { Fdt::from_raw(address) };
    let machine = machine::discover(tree.expect("x0 holds no device tree"));
    machine.ram.iter().cloned().for_each(mmu::map_ram);
    let shared = channels::all().flat_map(|end| end.halves());
    shared.for_each(mmu::map_ram);
    mmu::map_rest_as_devices();
    guest_main();
    psci::power_off()
}
