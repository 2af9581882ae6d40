//! All the `unsafe` code: RAM through the caches and past them, and instructions that Rust lacks.

#![allow(unsafe_code)]

use core::arch::asm;
use core::ops::Range;

use aarch64_cpu::asm::barrier::{SY, dsb};
use bartizan_guest::psci::function;
use bartizan_guest::{machine, mmu};

/// The step of cache maintenance. No Armv8-A core has a shorter line.
const LINE: usize = 16;
/// ISR_EL1.I.
const IRQ_PENDING: u64 = 1 << 7;

/// Some of the spare RAM, which holds no Rust object. It is addressed in words of eight bytes.
#[derive(Clone, Copy)]
pub struct Ram {
    start: usize,
    words: usize,
    /// Where the same RAM is with no cache in between.
    alias: usize,
}

impl Ram {
    /// All of it, in runs of whole pages. Only the first core may call this, while the others are off.
    pub fn spare() -> impl Iterator<Item = Self> {
        machine().spare_ram().map(|run| Self {
            start: run.start,
            words: run.len() / 8,
            alias: mmu::map_uncached(run),
        })
    }

    pub fn longest() -> Self {
        Self::spare()
            .max_by_key(|run| run.words)
            .expect("no RAM is spare")
    }

    pub fn part(self, words: Range<usize>) -> Self {
        assert!(words.end <= self.words, "too little RAM is spare");
        Self {
            start: self.start + 8 * words.start,
            words: words.len(),
            alias: self.alias + 8 * words.start,
        }
    }

    pub fn words(self) -> Range<usize> {
        0..self.words
    }

    pub fn address(self, word: usize) -> usize {
        self.start + 8 * word
    }

    /// The same RAM, as a device or a core with its caches off sees it.
    pub fn uncached(self) -> Self {
        Self {
            start: self.alias,
            ..self
        }
    }

    pub fn read(self, word: usize) -> u64 {
        assert!(word < self.words);
        // SAFETY: an aligned word of spare RAM.
        unsafe { (self.address(word) as *const u64).read_volatile() }
    }

    pub fn write(self, word: usize, value: u64) {
        assert!(word < self.words);
        // SAFETY: an aligned word of spare RAM.
        unsafe { (self.address(word) as *mut u64).write_volatile(value) }
    }

    /// Writes it back to the point of coherency, and drops it from every data cache.
    pub fn flush(self) {
        // Earlier writes through the other mapping have landed.
        dsb(SY);
        for address in (self.start..self.address(self.words)).step_by(LINE) {
            // SAFETY: cleaning before invalidating loses no write.
            unsafe { asm!("dc civac, {}", in(reg) address, options(nostack)) };
        }
        dsb(SY);
    }

    /// Puts a function that returns `value` in its first word, as a JIT would, and calls that.
    pub fn compile_and_call(self, value: u16) -> u16 {
        const MOV_W0: u64 = 0x5280_0000;
        const RET: u64 = 0xD65F_03C0;
        self.write(0, MOV_W0 | u64::from(value) << 5 | RET << 32);
        let result: u64;
        // SAFETY: the function, or an earlier one in its place, only sets w0 and returns.
        unsafe {
            asm!("dc cvau, {code}", "dsb ish", "ic ivau, {code}", "dsb ish", "isb", "blr {code}",
                code = in(reg) self.start, out("x0") result, out("x30") _, options(nostack));
        }
        result as u16
    }
}

/// Takes a hundred cycles for each of `turns`: each addition needs the result of the one before, and
/// the loop's own instructions run beside them.
pub fn spend_hundreds_of_cycles(turns: u64) {
    // SAFETY: it only computes in its own registers.
    unsafe {
        asm!("2:", ".rept 100", "add {sum}, {sum}, {sum}", ".endr", "subs {turns}, {turns}, #1", "b.hi 2b",
            sum = inout(reg) 1u64 => _, turns = inout(reg) turns => _, options(nomem, nostack));
    }
}

/// Whether an interrupt is waiting for this core. Unlike the GIC's registers, it costs no bus access.
pub fn is_interrupted() -> bool {
    let status: u64;
    // SAFETY: reading ISR_EL1 touches no memory.
    unsafe { asm!("mrs {}, isr_el1", out(reg) status, options(nomem, nostack)) };
    status & IRQ_PENDING != 0
}

pub fn psci_version() -> u64 {
    // SAFETY: the call changes nothing.
    unsafe { machine().conduit.call(function::VERSION, [0; 3])[0] }
}
