//! Touching any address, with any kind of instruction.

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{ReadWriteable, TCR_EL1, TTBR1_EL1, Writeable};
use bartizan_guest::println;

use crate::registers;

core::arch::global_asm!(include_str!("memory.S"));

type Touch = unsafe extern "C" fn(address: usize) -> u64;

macro_rules! touches {
    ($($name:literal => $symbol:ident,)*) => {
        unsafe extern "C" {
            $(fn $symbol(address: usize) -> u64;)*
        }
        const TOUCHES: &[(&str, Touch)] = &[$(($name, $symbol)),*];
    };
}

touches! {
    "read" => touch_read,
    "write" => touch_write,
    "read-signed-byte" => touch_read_signed_byte,
    "read-signed-byte-narrow" => touch_read_signed_byte_narrow,

    "read-pair" => touch_read_pair,
    "write-pair" => touch_write_pair,
    "read-and-step" => touch_read_and_step,
    "write-and-step" => touch_write_and_step,
    "read-vector" => touch_read_vector,
    "read-exclusive" => touch_read_exclusive,
    "zero-block" => touch_zero_block,
}

/// Prints `pc ADDRESS` for the instruction that is about to touch `address`, and `survived VALUE`
/// if the guest does.  What is written is zero.
pub fn touch(how: &str, address: usize) {
    if how == "walk" {
        return touch("read", through_table_at(address));
    }
    let routine = match TOUCHES.iter().find(|(name, _)| *name == how) {
        Some(&(_, routine)) => routine,
        // SAFETY: there is none. The hypervisor is expected to end the guest here.
        None if how == "execute" => unsafe { core::mem::transmute::<usize, Touch>(address) },
        None => panic!("there is no way to touch called {how:?}"),
    };
    registers::scramble();
    println!("pc {:#x}", routine as usize);
    // SAFETY: the host names no address within the guest's image.
    let value = unsafe { routine(address) };
    println!("survived {value:#x}");
}

/// Returns an address whose translation starts by reading the first word of the page at `table`.
fn through_table_at(table: usize) -> usize {
    const BITS: u64 = 39;
    TTBR1_EL1.set(table as u64);
    TCR_EL1.modify(TCR_EL1::EPD1::EnableTTBR1Walks + TCR_EL1::T1SZ.val(64 - BITS));
    barrier::isb(barrier::SY);
    // The offset within the page has no bearing on where the table is.
    usize::MAX << BITS | 0x128
}
