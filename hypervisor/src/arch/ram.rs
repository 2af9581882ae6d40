//! The RAM outside the boot image: domains' memory, their table pools and the hypervisor's own tables.
//!
//! No function here takes an address on trust. [`SystemRam::claim`] demands the [`Validated`] token
//! of this very boot image, which proves that the system's ranges overlap neither one another nor
//! the image. Each range is then given out in one of two ways, and never in both:
//!
//! - as a Rust reference, if the hypervisor keeps its own data there;
//! - as a [`Ram`], which only copies, and panics at an address outside its owner's [`Extent`].

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aarch64_cpu::asm::barrier::{SY, dsb};
use bartizan_abi::image::{PAGE, Span};
use bartizan_havc::Bank;

use super::boot;
use crate::config::validate::{Extent, Validated};
use crate::ids::{DomainId, PhysAddr};
use crate::memory::PhysicalMemory;
use crate::platform::SystemMemory;

/// All the RAM that the boot image's system describes. There is only one.
pub struct SystemRam {
    validated: Validated<'static>,
    /// A bit for each domain whose pager's entries have been given out.
    entries_taken: u32,
    banks_taken: bool,
}

impl SystemRam {
    /// Panics at a second call, and if `validated` is about any system but the boot image's.
    /// The MMU is on.
    pub fn claim(validated: Validated<'static>) -> Self {
        static CLAIMED: AtomicBool = AtomicBool::new(false);
        assert!(boot::is_this_image(validated) && !CLAIMED.swap(true, Ordering::Relaxed));
        Self {
            validated,
            entries_taken: 0,
            banks_taken: false,
        }
    }
}

impl SystemMemory for SystemRam {
    type Ram = Ram;

    fn domain(&self, id: DomainId) -> Ram {
        Ram(self.validated.domain(id))
    }

    fn channel(&self, index: usize) -> Ram {
        Ram(self.validated.channel(index))
    }

    fn measurements(&self) -> Ram {
        Ram(self.validated.measurements())
    }

    fn table_pool(&self, id: DomainId) -> &'static [AtomicU64] {
        let pool = self.validated.system().domains[id.index()].tables;
        assert!(pool.start != 0);
        let words = pool.size as usize / size_of::<u64>();
        // SAFETY: validation found it to be whole pages that nothing else uses. It is only ever
        // given out as atomics, and any bits make one.
        unsafe { core::slice::from_raw_parts(pool.start as *const AtomicU64, words) }
    }

    fn pager_entries(&mut self, id: DomainId) -> &'static mut [u8] {
        let config = &self.validated.system().domains[id.index()];
        let entries = config.local().entries;
        let bit = 1 << id.index();
        assert!(config.is_paged() && entries.start != 0 && self.entries_taken & bit == 0);
        self.entries_taken |= bit;
        // SAFETY: validation found the domain's local memory apart from all other. Only its pool is
        // in an `Extent`, and the entries lie after that. This is the only reference to them.
        unsafe { core::slice::from_raw_parts_mut(entries.start as *mut u8, entries.size as usize) }
    }

    fn policy_banks(&mut self) -> Option<&'static mut [Bank; 2]> {
        let memory = self.validated.system().policy.memory;
        let banks = memory.start as *mut [Bank; 2];
        let fits = banks.is_aligned() && memory.size as usize >= size_of::<[Bank; 2]>();
        if !fits || core::mem::replace(&mut self.banks_taken, true) {
            return None;
        }
        // SAFETY: it is aligned and large enough, validation found that nothing else uses it, this
        // is the only reference to it, and a `Bank` is `FromBytes`.
        unsafe { banks.as_mut() }
    }
}

/// One owner's RAM, which holds no Rust object.
pub struct Ram(Extent<'static>);

impl Ram {
    /// A pointer to `size` bytes, all of which are the owner's. Every copy comes here, so it is
    /// kept out of line.
    #[inline(never)]
    fn pointer(&self, start: u64, size: usize) -> *mut u8 {
        assert!(self.0.contains(Span::new(start, size as u64)));
        start as *mut u8
    }
}

/// Copies as many `T`s as fit, if both ends are aligned for them, and returns the bytes copied.
///
/// # Safety
/// `size` bytes must be readable at `from` and writable at `to`.
unsafe fn copy_units<T>(from: *const u8, to: *mut u8, size: usize) -> usize {
    let from = from.cast::<T>();
    let to = to.cast::<T>();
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
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, size: usize) {
    // SAFETY: each step gets what the ones before it left of the same ranges.
    unsafe {
        let mut done = copy_units::<u64>(from, to, size);
        if done == size {
            return;
        }
        done += copy_units::<u32>(from.add(done), to.add(done), size - done);
        done += copy_units::<u16>(from.add(done), to.add(done), size - done);
        copy_units::<u8>(from.add(done), to.add(done), size - done);
    }
}

impl PhysicalMemory for Ram {
    fn read(&self, from: PhysAddr, into: &mut [u8]) {
        let from = self.pointer(from.0, into.len());
        // SAFETY: one end is a slice of that length, and the other holds no Rust object.
        unsafe { copy(from, into.as_mut_ptr(), into.len()) };
    }

    fn write(&self, to: PhysAddr, bytes: &[u8]) {
        let to = self.pointer(to.0, bytes.len());
        // SAFETY: one end is a slice of that length, and the other holds no Rust object.
        unsafe { copy(bytes.as_ptr(), to, bytes.len()) };
    }

    fn zero(&self, pages: Span) {
        assert!((pages.start | pages.size).is_multiple_of(PAGE));
        let start = self.pointer(pages.start, pages.size as usize) as u64;
        // DCZID_EL0.BS is the logarithm of the words that one DC ZVA zeroes.
        for block in (start..pages.end()).step_by(4 << (mrs!("dczid_el0") & 0xF)) {
            // SAFETY: the block is at most 2 KiB and aligned, so it lies in the owner's pages.
            unsafe { asm!("dc zva, {}", in(reg) block, options(nostack)) };
        }
    }

    fn flush(&self, span: Span) {
        clean_and_invalidate(span);
    }
}

/// Writes `span` back to the point of coherency and drops it from the data caches. That changes no
/// byte, so any address will do.
pub(super) fn clean_and_invalidate(span: Span) {
    // CTR_EL0.DminLine is the logarithm of the words in the smallest line.
    let line = 4 << (mrs!("ctr_el0") >> 16 & 0xF);
    for address in (span.start & !(line - 1)..span.end()).step_by(line as usize) {
        // SAFETY: cleaning before invalidating loses no write.
        unsafe { asm!("dc civac, {}", in(reg) address, options(nostack)) };
    }
    // Cache maintenance is complete only after a DSB, and the reader may be a device.
    dsb(SY);
}
