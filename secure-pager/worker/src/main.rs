//! The worker: carries out a paged domain's jobs, on that domain's core.
//!
//! It runs at EL1 so that it can use the vector registers, can be interrupted at any instruction,
//! and reaches nothing but that domain's frames, records and store.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use core::arch::aarch64::uint8x16x4_t;
use core::arch::{asm, global_asm};

use bartizan_abi::pager::{Primitive, worker};
use bartizan_secure_pager::{Frame, Job, Page, PageBytes, PageSealer, Record, Store};

global_asm!(
    include_str!("start.S"),
    PROGRAM = const worker::PROGRAM.start,
    ENTRY = const worker::ENTRY,
    STACK_TOP = const worker::STACK.end(),
    INTERRUPTED = const worker::INTERRUPTED,
    FAILED = const worker::FAILED,
    main = sym main,
);

extern "C" fn main(primitive: u32, k0: u64, k1: u64, k2: u64, k3: u64) -> ! {
    let primitive = Primitive::from_code(primitive).expect("validated");
    let mut sealer = PageSealer::new(primitive, &zerocopy::transmute!([k0, k1, k2, k3]));
    let mut is_intact = true;
    loop {
        let job = next_job(is_intact);
        // SAFETY: the hypervisor maps the frames here, and no one else touches a job's frame.
        let frame = unsafe { &mut *element::<PageBytes>(worker::FRAMES, job.frame.0) };
        // A guest whose MMU is off writes and reads past the caches. They may hold stale lines before
        // the job, and afterwards the only copy of what it wrote.
        flush(frame);
        is_intact = sealer.run(job, frame, &mut Mapped).is_ok();
        flush(frame);
    }
}

/// Writes `frame` back to the point of coherency, and drops it from the data caches.
fn flush(frame: &PageBytes) {
    let cache_type: u64;
    // SAFETY: reading this register has no effect.
    unsafe { asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack)) };
    // DminLine is the logarithm of the words in the smallest line.
    for line in frame.chunks(4 << (cache_type >> 16 & 0xF)) {
        // SAFETY: cleaning before invalidating loses no write.
        unsafe { asm!("dc civac, {}", in(reg) line.as_ptr(), options(nostack)) };
    }
    // SAFETY: a barrier, which waits for that.
    unsafe { asm!("dsb sy", options(nostack)) };
}

/// Reports on the last job, and waits for another.
fn next_job(is_intact: bool) -> Job {
    let (frame, write_back, load): (u64, u64, u64);
    // SAFETY: the hypervisor changes only these registers, and frames that are not borrowed.
    unsafe {
        asm!(
            "hvc #{}",
            const worker::READY,
            inout("x0") if is_intact { worker::INTACT } else { 0 } => frame,
            out("x1") write_back,
            out("x2") load,
            options(nostack),
        );
    }
    let page = |number| (number != worker::NO_PAGE).then_some(Page(number as u32));
    Job {
        frame: Frame(frame as u32),
        write_back: page(write_back),
        load: page(load),
    }
}

fn element<T>(array: u64, index: u32) -> *mut T {
    (array as *mut T).wrapping_add(index as usize)
}

/// The store and the records, where the hypervisor maps them.
struct Mapped;

/// The most that one instruction copies.
type Block = uint8x16x4_t;

/// The blocks of a page in the store. Others may change them at any moment, so they are only
/// reached by volatile accesses: the compiler may not read one twice, or use it for scratch.
fn blocks(page: Page) -> impl Iterator<Item = *mut Block> {
    let first = element::<PageBytes>(worker::STORE, page.0).cast::<Block>();
    (0..size_of::<PageBytes>() / size_of::<Block>()).map(move |index| first.wrapping_add(index))
}

impl Store for Mapped {
    fn read(&mut self, page: Page, into: &mut PageBytes) {
        for (from, to) in blocks(page).zip(into.as_chunks_mut::<{ size_of::<Block>() }>().0) {
            // SAFETY: `from` is aligned and is no Rust object, and `to` is as long as a block.
            unsafe { (to.as_mut_ptr().cast::<Block>()).write_unaligned(from.read_volatile()) };
        }
    }

    fn write(&mut self, page: Page, bytes: &PageBytes) {
        for (to, from) in blocks(page).zip(bytes.as_chunks::<{ size_of::<Block>() }>().0) {
            // SAFETY: `to` is aligned and is no Rust object, and `from` is as long as a block.
            unsafe { to.write_volatile(from.as_ptr().cast::<Block>().read_unaligned()) };
        }
    }

    fn record(&mut self, page: Page) -> &mut Record {
        // SAFETY: the records are this program's alone, and the one `Mapped` is borrowed.
        unsafe { &mut *element(worker::RECORDS, page.0) }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the hypervisor does not come back from this call.
    unsafe { asm!("hvc #{}", const worker::FAILED, options(noreturn)) }
}
