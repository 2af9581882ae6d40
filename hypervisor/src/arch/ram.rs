//! Memory outside the boot image, which is no Rust object: domains' RAM and their table pools.

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use aarch64_cpu::asm::barrier::{SY, dsb};
use bartizan_abi::image::{PAGE, Span};
use bartizan_havc::Bank;

use super::boot::image_span;
use crate::ids::{DomainId, PhysAddr};
use crate::memory::Memory;

/// The physical memory that EL2 maps for domains. Touching any other is a fault at EL2.
pub struct Ram;

/// A pointer to a range that cannot hold any of the hypervisor's own objects.
fn foreign(start: u64, size: usize) -> *mut u8 {
    assert!(!image_span().overlaps(Span::new(start, size as u64)));
    start as *mut u8
}

/// Copies as many `T`s as fit, if both ends are aligned for them, and returns the bytes copied.
///
/// # Safety
/// `size` bytes must be readable at `from` and writable at `to`.
unsafe fn copy_units<T>(from: *const u8, to: *mut u8, size: usize) -> usize {
    let (from, to) = (from.cast::<T>(), to.cast::<T>());
    let count = if from.is_aligned() && to.is_aligned() {
        size / size_of::<T>()
    } else {
        0
    };
    for index in 0..count {
        // SAFETY: aligned, and inside the ranges that the caller vouches for. Volatile, because a
        // guest may be using the same bytes.
        unsafe {
            to.add(index)
                .write_volatile(from.add(index).read_volatile())
        };
    }
    count * size_of::<T>()
}

/// # Safety
/// As for [`copy_units`].
unsafe fn copy(from: *const u8, to: *mut u8, size: usize) {
    // SAFETY: each step gets what the ones before it left of the same ranges.
    unsafe {
        let mut done = copy_units::<u64>(from, to, size);
        done += copy_units::<u32>(from.add(done), to.add(done), size - done);
        done += copy_units::<u16>(from.add(done), to.add(done), size - done);
        copy_units::<u8>(from.add(done), to.add(done), size - done);
    }
}

impl Memory for Ram {
    fn read(&self, from: PhysAddr, into: &mut [u8]) {
        // SAFETY: one end is a slice of that length, and the other is foreign.
        unsafe { copy(foreign(from.0, into.len()), into.as_mut_ptr(), into.len()) };
    }

    fn write(&self, to: PhysAddr, bytes: &[u8]) {
        // SAFETY: one end is a slice of that length, and the other is foreign.
        unsafe { copy(bytes.as_ptr(), foreign(to.0, bytes.len()), bytes.len()) };
    }

    fn zero(&self, pages: Span) {
        assert!((pages.start | pages.size).is_multiple_of(PAGE));
        let start = foreign(pages.start, pages.size as usize) as u64;
        for block in (start..pages.end()).step_by(4 << (mrs!("dczid_el0") & 0xF)) {
            // SAFETY: the block is at most 2 KiB and aligned, so it lies in the foreign pages.
            unsafe { asm!("dc zva, {}", in(reg) block, options(nostack)) };
        }
    }

    fn flush(&self, span: Span) {
        let line = 4 << (mrs!("ctr_el0") >> 16 & 0xF);
        for address in (span.start & !(line - 1)..span.end()).step_by(line as usize) {
            // SAFETY: cleaning before invalidating loses no write.
            unsafe { asm!("dc civac, {}", in(reg) address, options(nostack)) };
        }
        dsb(SY);
    }
}

/// The words of a domain's table pool, which is whole pages.
pub fn table_pool(pool: Span) -> &'static [AtomicU64] {
    assert!(pool.start != 0 && pool.start.is_multiple_of(PAGE));
    let size = pool.size as usize;
    // SAFETY: the memory is foreign, aligned and never reused, and any bits make an atomic.
    unsafe {
        core::slice::from_raw_parts(foreign(pool.start, size).cast(), size / size_of::<u64>())
    }
}

/// The memory for policies, if it is large enough. Only the first call gets it.
pub fn policy_banks(memory: Span) -> Option<&'static mut [Bank; 2]> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let banks = foreign(memory.start, memory.size as usize).cast::<[Bank; 2]>();
    let fits = banks.is_aligned() && memory.size as usize >= size_of::<[Bank; 2]>();
    if !fits || TAKEN.swap(true, Ordering::Relaxed) {
        return None;
    }
    // SAFETY: the memory is foreign, aligned and large enough, `validate` has seen that nothing else
    // uses it, this is the only reference to it, and a `Bank` is `FromBytes`.
    unsafe { banks.as_mut() }
}

/// The bytes in which a paged domain's residency is kept. Each domain may claim them once.
pub fn claim(domain: DomainId, entries: Span) -> &'static mut [u8] {
    static CLAIMED: AtomicU32 = AtomicU32::new(0);
    let (bit, size) = (1 << domain.index(), entries.size as usize);
    assert!(entries.start != 0 && CLAIMED.fetch_or(bit, Ordering::Relaxed) & bit == 0);
    // SAFETY: the memory is foreign, `validate` keeps everything else off it, and this is the only
    // reference to it.
    unsafe { core::slice::from_raw_parts_mut(foreign(entries.start, size), size) }
}
