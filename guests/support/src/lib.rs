//! Start-up code and drivers for bare-metal guests.
//!
//! A guest built on this crate is an arm64 `Image` that runs at EL1 from any page-aligned address
//! and learns the machine from its device tree. The same binary therefore runs with no hypervisor,
//! under another one, and as any kind of Bartizan domain.
//!
//! The guest names its main function with [`entry!`], and its build script passes the linker
//! `-Tguest.ld`, `-pie`, `-znotext` and `-znorelro`. Exception handlers save no vector registers,
//! so the target is `aarch64-unknown-none-softfloat`. For any other, this crate is empty.

#![no_std]
#![cfg(target_os = "none")]

pub mod channels;
pub mod console;
pub mod cores;
pub mod exception;
pub mod gic;
pub mod machine;
pub mod mmio;
pub mod mmu;
pub mod psci;
mod start;
pub mod timer;

pub use machine::machine;
pub use start::image;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    exception::mask();
    console::print_unlocked(format_args!("guest panic: {info}"));
    psci::power_off()
}
