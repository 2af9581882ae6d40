//! Translation tables, for EL2's own stage 1 and for stage 2: 39-bit addresses, 4 KiB pages.
//!
//! Tables come from a fixed pool, whose first page is the root, and are never given back.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use bartizan_abi::image::{ADDRESS_LIMIT, PAGE, Span};
use tock_registers::fields::FieldValue;
use tock_registers::register_bitfields;

use crate::ids::PhysAddr;

register_bitfields![u64,
    Descriptor [
        VALID OFFSET(0) NUMBITS(1) [],
        /// A table at levels 1 and 2, a page at level 3.
        NOT_BLOCK OFFSET(1) NUMBITS(1) [],
        AttrIndx OFFSET(2) NUMBITS(3) [Device = 0, Normal = 1],
        AP OFFSET(6) NUMBITS(2) [ReadWrite = 0b01, ReadOnly = 0b11],
        MemAttr OFFSET(2) NUMBITS(4) [Device = 0b0001, Normal = 0b1111],
        S2AP_READ OFFSET(6) NUMBITS(1) [],
        S2AP_WRITE OFFSET(7) NUMBITS(1) [],
        SH OFFSET(8) NUMBITS(2) [Inner = 0b11],
        AF OFFSET(10) NUMBITS(1) [],
        XN OFFSET(54) NUMBITS(1) [],
    ]
];
use Descriptor::*;

/// The memory types that `AttrIndx` indexes: Device-nGnRE, then write-back Normal.
pub const MAIR_EL2: u64 = 0xFF_04;

const ENTRIES: usize = 512;
const ADDRESS: u64 = 0xFFFF_FFFF_F000;
const TABLE: u64 = VALID::SET.value | NOT_BLOCK::SET.value;
const LAST_LEVEL: u32 = 3;

/// A memory type and what may be done with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes(u64);

impl Attributes {
    /// EL2's code.
    pub const CODE: Self = Self::of(&[AttrIndx::Normal, AP::ReadOnly]);
    /// EL2's constants, and the boot image.
    pub const CONSTANT: Self = Self::CODE.execute_never();
    /// RAM that EL2 writes.
    pub const DATA: Self = Self::of(&[AttrIndx::Normal, AP::ReadWrite]).execute_never();
    /// EL2's devices.
    pub const DEVICE: Self = Self::of(&[AttrIndx::Device, AP::ReadWrite]).execute_never();

    /// A domain's RAM.
    pub const GUEST_RAM: Self = Self::of(&[MemAttr::Normal, S2AP_READ::SET, S2AP_WRITE::SET]);
    /// RAM that a domain shares.
    pub const GUEST_DATA: Self = Self::GUEST_RAM.execute_never();
    /// RAM that a domain may read and execute.
    pub const GUEST_CODE: Self = Self::of(&[MemAttr::Normal, S2AP_READ::SET]);
    /// RAM that a domain may only read.
    pub const GUEST_READ_ONLY: Self = Self::GUEST_CODE.execute_never();
    /// A domain's devices.
    pub const GUEST_DEVICE: Self =
        Self::of(&[MemAttr::Device, S2AP_READ::SET, S2AP_WRITE::SET]).execute_never();

    const fn of(mut fields: &[FieldValue<u64, Register>]) -> Self {
        let mut bits = SH::Inner.value | AF::SET.value;
        while let [field, rest @ ..] = fields {
            bits = bits | field.value;
            fields = rest;
        }
        Self(bits)
    }

    const fn execute_never(self) -> Self {
        Self(self.0 | XN::SET.value)
    }
}

/// Why tables could not be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The range is not whole pages below the address limit.
    BadRange,
    /// Part of the range is mapped already.
    Overlap,
    /// The pool has no table left.
    PoolEmpty,
}

/// One address space.
pub struct Tables<'a> {
    pool: &'a [AtomicU64],
    base: PhysAddr,
    used: usize,
}

/// The bytes that one entry at `level` covers.
const fn reach(level: u32) -> u64 {
    PAGE << (9 * (LAST_LEVEL - level))
}

fn leaf(level: u32, output: u64, attributes: Attributes) -> u64 {
    let kind = NOT_BLOCK.val((level == LAST_LEVEL).into()) + VALID::SET;
    output | attributes.0 | kind.value
}

fn parts(leaf: u64) -> (u64, Attributes) {
    (leaf & ADDRESS, Attributes(leaf & !ADDRESS & !TABLE))
}

fn pages(start: u64, size: u64) -> Result<Range<u64>, Error> {
    let end = start.saturating_add(size);
    let whole = (start | size).is_multiple_of(PAGE) && end <= ADDRESS_LIMIT;
    whole.then_some(start..end).ok_or(Error::BadRange)
}

impl<'a> Tables<'a> {
    /// An empty address space in `pool`, which is at least one page, at `base`.
    pub fn new(pool: &'a [AtomicU64], base: PhysAddr) -> Self {
        for entry in &pool[..ENTRIES] {
            entry.store(0, Ordering::Relaxed);
        }
        let used = 1;
        Self { pool, base, used }
    }

    /// The root table.
    pub fn root(&self) -> PhysAddr {
        self.base
    }

    /// Hands the rest of the pool to a second address space, keeping `spare` tables.
    pub fn split_pool(&mut self, spare: usize) -> Result<Self, Error> {
        let kept = (self.used + spare) * ENTRIES;
        let halves = self.pool.split_at_checked(kept);
        let (kept, rest) = halves.filter(|h| !h.1.is_empty()).ok_or(Error::PoolEmpty)?;
        self.pool = kept;
        let base = self.base.0 + size_of_val(kept) as u64;
        Ok(Self::new(rest, PhysAddr(base)))
    }

    /// Maps `output` at `address`, in the largest blocks that fit.
    pub fn map(&mut self, address: u64, output: Span, attributes: Attributes) -> Result<(), Error> {
        pages(output.start, output.size)?;
        let mut range = pages(address, output.size)?;
        while !range.is_empty() {
            let to = output.start + (range.start - address);
            let (entry, level) = self.walk(range.start);
            if entry.load(Ordering::Relaxed) != 0 {
                return Err(Error::Overlap);
            }
            let size = reach(level);
            if (range.start | to).is_multiple_of(size) && size <= range.end - range.start {
                entry.store(leaf(level, to, attributes), Ordering::Release);
                range.start += size;
            } else {
                // A release, so that a walker which finds the new table finds it empty.
                entry.store(self.new_table(|_| 0)?, Ordering::Release);
            }
        }
        Ok(())
    }

    /// Gives whatever is mapped in `span` new `attributes`, or unmaps it if there are none, while
    /// cores may be using it.
    ///
    /// Each entry is broken before it is remade. In between, `invalidate` must drop every cached
    /// translation of the address that it is given, and other cores fault and have to retry.
    pub fn change(
        &mut self,
        span: Span,
        attributes: Option<Attributes>,
        mut invalidate: impl FnMut(u64),
    ) -> Result<(), Error> {
        let mut range = pages(span.start, span.size)?;
        while !range.is_empty() {
            let (entry, level) = self.walk(range.start);
            let old = entry.load(Ordering::Relaxed);
            let size = reach(level);
            if old == 0 {
                range.start = (range.start + 1).next_multiple_of(size);
                continue;
            }
            let address = range.start;
            let (output, old_attributes) = parts(old);
            let new = if address.is_multiple_of(size) && size <= range.end - address {
                range.start += size;
                attributes.map_or(0, |attributes| leaf(level, output, attributes))
            } else {
                let step = reach(level + 1);
                self.new_table(|index| leaf(level + 1, output + index * step, old_attributes))?
            };
            entry.store(0, Ordering::Release);
            invalidate(address);
            entry.store(new, Ordering::Release);
        }
        Ok(())
    }

    /// Where `address` leads, if anywhere.
    pub fn lookup(&self, address: u64) -> Option<(PhysAddr, Attributes)> {
        let (entry, level) = self.walk(address);
        let entry = entry.load(Ordering::Relaxed);
        let (output, attributes) = parts(entry);
        (entry != 0 && address < ADDRESS_LIMIT)
            .then_some((PhysAddr(output + address % reach(level)), attributes))
    }

    /// The leaf or empty entry that covers `address`, and its level.
    fn walk(&self, address: u64) -> (&'a AtomicU64, u32) {
        let mut table = 0;
        let mut level = 1;
        loop {
            let entry = &self.pool[table + (address / reach(level)) as usize % ENTRIES];
            let value = entry.load(Ordering::Relaxed);
            if level == LAST_LEVEL || value & TABLE != TABLE {
                return (entry, level);
            }
            table = ((value & ADDRESS) - self.base.0) as usize / size_of::<u64>();
            level += 1;
        }
    }

    /// Fills a fresh table and returns the entry that points to it.
    fn new_table(&mut self, entry: impl Fn(u64) -> u64) -> Result<u64, Error> {
        let table = self.pool.chunks_exact(ENTRIES).nth(self.used);
        for (slot, index) in table.ok_or(Error::PoolEmpty)?.iter().zip(0..) {
            slot.store(entry(index), Ordering::Relaxed);
        }
        let address = self.base.0 + self.used as u64 * PAGE;
        self.used += 1;
        Ok(address | TABLE)
    }
}

#[cfg(test)]
mod tests;
