//! Single instructions that need thirteen pages, none of which is resident.
//!
//! The code, and each half of its data, is found through three tables of its own below the root.

use core::arch::asm;

use aarch64_cpu::registers::{ReadWriteable, TCR_EL1, TTBR1_EL1, Writeable};
use bartizan_guest::println;

use super::{PAGE, PAGES, flush, page};

/// The end of what the root's first entry maps, and so the start of the second's.
const SEAM: usize = 0xFFFF_0080_0000_0000;
const CODE: usize = 0xFFFF_0100_0000_0000;

const TABLE: u64 = 0b11;
/// A page of write-back, inner-shareable memory, marked as accessed.
const LEAF: u64 = 0b11 | 1 << 2 | 3 << 8 | 1 << 10;

/// `ldr x2, [x0]; str x1, [x0]; mov x0, x2; ret`
const SWAP: [u32; 4] = [0xF940_0002, 0xF900_0001, 0xAA02_03E0, 0xD65F_03C0];

pub fn run() {
    let root = page(PAGES);
    let mut next = PAGES;
    let mut map = |address: usize| {
        let mut table = root;
        for (shift, kind) in [(39, TABLE), (30, TABLE), (21, TABLE), (12, LEAF)] {
            next += 1;
            let entry = page(next).address() as u64 | kind;
            table.write64((address >> shift) % 512 * 8, entry);
            table = page(next);
        }
        table
    };
    let low = map(SEAM - PAGE);
    let high = map(SEAM);
    let code = map(CODE);
    for (index, word) in SWAP.into_iter().enumerate() {
        code.write(4 * index, word);
    }

    TTBR1_EL1.set(root.address() as u64);
    TCR_EL1.modify(
        TCR_EL1::T1SZ.val(64 - 48)
            + TCR_EL1::EPD1::EnableTTBR1Walks
            + TCR_EL1::SH1::Inner
            + TCR_EL1::IRGN1::WriteBack_ReadAlloc_WriteAlloc_Cacheable
            + TCR_EL1::ORGN1::WriteBack_ReadAlloc_WriteAlloc_Cacheable,
    );
    // The code went through the data cache, and the tables are new. Clean the one, and then drop
    // every translation and instruction that the core may hold from before.
    // SAFETY: this only makes the new code and tables visible.
    unsafe {
        asm!("dc cvau, {}", "dsb ish", "tlbi vmalle1", "ic iallu", "dsb ish", "isb",
            in(reg) code.address(), options(nostack));
    }
    // SAFETY: the page holds a function of this type, which touches the word that it is given.
    let swap = unsafe { core::mem::transmute::<usize, extern "C" fn(usize, u64) -> u64>(CODE) };

    let mut last = 0;
    for round in 1..=4 {
        flush();
        let value = 0x0102_0304_0506_0708 * round;
        assert_eq!(swap(SEAM - 4, value), last);
        flush();
        let halves = (low.read(PAGE - 4), high.read(0));
        assert_eq!(halves, (value as u32, (value >> 32) as u32));
        last = value;
    }
    println!("greedy instructions ran");
}
