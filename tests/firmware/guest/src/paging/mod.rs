//! What the guest does as a paged domain, with 4 MiB of RAM.
//!
//! The first MiB holds the program, and is pinned for the measurements. [`AREA`] is what gets paged.

#![allow(unsafe_code)]

mod greedy;
mod measure;

use core::arch::asm;

use aarch64_cpu::registers::{ReadWriteable, SCTLR_EL1};
use bartizan_abi::call::CONTROL;
use bartizan_abi::control::{self, Reply, Request};
use bartizan_abi::pager::Statistics;
use bartizan_guest::mmio::Registers;
use bartizan_guest::println;
use bartizan_guest::psci::Conduit;

use crate::shell::Words;

const PAGE: usize = 4096;
const AREA: usize = 0x4010_0000;
/// More than any test's pool has frames.
const PAGES: usize = 96;
/// Fills the first half of each 16 bytes, so that a test can search for it.
const SECRET: u64 = u64::from_le_bytes(*b"(secret)");

pub fn run(mut words: Words) {
    match words.word() {
        "fill" => fill(words.number(), words.number(), words.number()),
        "verify" => verify(words.number(), words.number(), words.number()),
        "flush" => flush(),
        "churn" => churn(),
        "without-mmu" => without_mmu(),
        "greedy" => greedy::run(),
        "attack" => attack(words.number()),
        "counters" => println!("{:?}", statistics()),
        "call-with" => call_with(words.number()),
        "frequency" => println!("counter frequency {}", statistics().frequency),
        "time-faults" => measure::faults(),
        "time-interrupts" => measure::interrupts(words.number()),
        "hackbench" => measure::hackbench(),
        unknown => panic!("there is no paging command {unknown:?}"),
    }
}

/// Reads or writes any page of the area.
pub fn touch(random: &mut crate::random::Random) {
    let page = page(random.below(PAGES));
    if random.pick(&[false, true]) {
        page.write64(0, SECRET);
    } else {
        page.read64(0);
    }
}

fn page(index: usize) -> Registers {
    // SAFETY: the area is spare RAM.
    unsafe { Registers::new(AREA + index * PAGE) }
}

/// The offsets and words of a page that was filled with `seed`.
fn pattern(index: usize, seed: usize) -> impl Iterator<Item = (usize, u64)> {
    let word = move |offset| (seed << 32 | (index * PAGE + offset)) as u64;
    let pairs = (0..PAGE).step_by(16);
    pairs.flat_map(move |offset| [(offset, SECRET), (offset + 8, word(offset))])
}

fn fill(first: usize, count: usize, seed: usize) {
    for index in first..first + count {
        pattern(index, seed).for_each(|(offset, word)| page(index).write64(offset, word));
    }
}

fn verify(first: usize, count: usize, seed: usize) {
    for index in first..first + count {
        let is_right = |(offset, word)| page(index).read64(offset) == word;
        assert!(pattern(index, seed).all(is_right), "page {index} is wrong");
    }
}

/// Drives everything else that is not in constant use out of the pool. Each page is used again
/// soon after its first use, which is what makes any policy keep it.
fn flush() {
    for first in (2 * PAGES..4 * PAGES).step_by(4) {
        for index in (first..first + 4).cycle().take(12) {
            page(index).read64(0);
        }
    }
}

/// Reads the area for ever.
fn churn() {
    fill(0, PAGES, 1);
    loop {
        verify(0, PAGES, 1);
    }
}

/// Pages the area out and in as Device memory, with the program's own fetches untranslated too.
fn without_mmu() {
    let set_mmu = |state| {
        let image = bartizan_guest::image();
        // With the MMU off, accesses go past the cache, so RAM and the cache have to agree first.
        for line in image.step_by(64) {
            // SAFETY: cleaning and invalidating loses no write.
            unsafe { asm!("dc civac, {}", in(reg) line, options(nostack)) };
        }
        // SAFETY: it only waits for the cleaning to end.
        unsafe { asm!("dsb sy", options(nostack)) };
        SCTLR_EL1.modify(state);
        // SAFETY: it only puts the new setting in effect.
        unsafe { asm!("isb", options(nostack)) };
    };
    set_mmu(SCTLR_EL1::M::Disable);
    fill(0, PAGES, 7);
    verify(0, PAGES, 7);
    set_mmu(SCTLR_EL1::M::Enable);
    verify(0, PAGES, 7);
}

/// As the base: keeps flipping a bit in a few pages of another domain's area, whose store is exposed
/// at `store`. Each is put back at once, so that many page-ins succeed and some are raced.
fn attack(store: usize) {
    // SAFETY: the store is no part of this domain's RAM.
    let store = unsafe { Registers::new(store) };
    println!("attacking");
    for index in (0..4).cycle() {
        let offset = index * PAGE + 8;
        let word = store.read64(offset);
        store.write64(offset, word ^ 1);
        store.write64(offset, word);
    }
}

/// The buffer of a request for this domain's counters.
#[repr(C)]
union Message {
    request: Request,
    answer: Answer,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Answer(Reply, Statistics);

const REQUEST: Request = Request {
    version: control::VERSION,
    operation: control::operation::PAGING,
    tag: 0,
    domain: control::CALLER,
    core: 0,
    argument: 0,
};

/// # Safety
/// `buffer` must be valid for writes.
unsafe fn ask(buffer: *mut Message) -> i64 {
    let sizes = [size_of::<Request>(), size_of::<Message>()].map(|size| size as u64);
    // SAFETY: the call writes no more than a message.
    unsafe {
        (*buffer).request = REQUEST;
        Conduit::Hvc.call(CONTROL, [buffer as u64, sizes[0], sizes[1]])[0] as i64
    }
}

/// Needs the stack to be pinned.
fn statistics() -> Statistics {
    let mut message = Message {
        answer: Answer::default(),
    };
    // SAFETY: the buffer is a message, and any bits make a reply.
    unsafe {
        assert_eq!(ask(&raw mut message), size_of::<Message>() as i64);
        message.answer.1
    }
}

/// Makes a call whose buffer is a page of the area, and prints the result.
fn call_with(index: usize) {
    // SAFETY: the page is spare RAM.
    println!("result {}", unsafe { ask(page(index).address() as _) });
}
