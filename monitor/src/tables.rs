//! Builds stage-1 translation tables: one to one, 39 bits, 4 KiB granule.
//!
//! The tables are plain data, so they are tested on the host. No [`Access`] is both writable and
//! executable. Whoever changes tables that are in use has to invalidate the TLB.

use bartizan_abi::image::{ADDRESS_LIMIT, PAGE, Span};

/// `MAIR_EL1`: attribute 0 is Device-nGnRE, and attribute 1 is write-back memory.
pub const MEMORY_ATTRIBUTES: u64 = 0xFF_04;

const ENTRIES: usize = 512;
/// Enough for the domain itself and for four watched banks with ragged ends.
const TABLES: usize = 32;
/// How much an entry maps at each level.
const LEVELS: [u64; 3] = [1 << 30, 2 << 20, PAGE];

// The fields of a stage-1 descriptor.
const VALID: u64 = 1 << 0;
const TABLE_OR_PAGE: u64 = 1 << 1;
/// `AttrIndx` 1.
const WRITE_BACK: u64 = 1 << 2;
const AP_EL0: u64 = 1 << 6;
const AP_READ_ONLY: u64 = 1 << 7;
const SH_INNER: u64 = 3 << 8;
/// The access flag. It is set from the start, so that no first access faults.
const AF: u64 = 1 << 10;
/// EL1 may not execute.
const PXN: u64 = 1 << 53;
/// EL0 may not execute.
const UXN: u64 = 1 << 54;
const ADDRESS: u64 = (1 << 48) - PAGE;

/// What a range is for. The runtime may also read and write whatever the payload may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The runtime's registers.
    Device,
    /// The runtime reads and executes it.
    RuntimeCode,
    /// The runtime reads it.
    RuntimeRead,
    /// The runtime reads and writes it.
    RuntimeWrite,
    /// The payload reads and executes it.
    PayloadCode,
    /// The payload reads it.
    PayloadRead,
    /// The payload reads and writes it.
    PayloadWrite,
}

impl Access {
    fn bits(self) -> u64 {
        const MEMORY: u64 = WRITE_BACK | SH_INNER;
        const DATA: u64 = PXN | UXN;
        match self {
            Self::Device => DATA,
            Self::RuntimeCode => MEMORY | AP_READ_ONLY | UXN,
            Self::RuntimeRead => MEMORY | AP_READ_ONLY | DATA,
            Self::RuntimeWrite => MEMORY | DATA,
            Self::PayloadCode => MEMORY | AP_EL0 | AP_READ_ONLY | PXN,
            Self::PayloadRead => MEMORY | AP_EL0 | AP_READ_ONLY | DATA,
            Self::PayloadWrite => MEMORY | AP_EL0 | DATA,
        }
    }
}

/// A root table and those below it. They hold their own addresses, so they must not move once
/// something is mapped.
#[repr(C, align(4096))]
pub struct Tables {
    tables: [[u64; ENTRIES]; TABLES],
    /// The index of the last table in use.
    last: usize,
}

impl Tables {
    /// Tables that map nothing.
    pub const fn empty() -> Self {
        Self {
            tables: [[0; ENTRIES]; TABLES],
            last: 0,
        }
    }

    /// The address for `TTBR0_EL1`.
    pub fn root(&self) -> u64 {
        self.tables.as_ptr() as u64
    }

    /// Maps `span` with the largest blocks that fit. Returns `None` if it is not whole pages, if
    /// part of it is mapped already, or if the tables run out.
    pub(crate) fn map(&mut self, span: Span, access: Access) -> Option<()> {
        if !(span.start | span.size).is_multiple_of(PAGE) || span.end() > ADDRESS_LIMIT {
            return None;
        }
        let mut address = span.start;
        while address < span.end() {
            let fits = |size: &u64| address.is_multiple_of(*size) && address + size <= span.end();
            let size = LEVELS.into_iter().find(fits)?;
            let kind = if size == PAGE { TABLE_OR_PAGE } else { 0 };
            let entry = self.entry(address, size).filter(|entry| **entry == 0)?;
            *entry = address | access.bits() | AF | kind | VALID;
            address += size;
        }
        Some(())
    }

    /// Changes or removes the rights to a span that was mapped in pages. An entry keeps its address
    /// and its type of memory, so it needs no break before it is made again.
    pub(crate) fn change(&mut self, span: Span, access: Option<Access>) {
        for page in (span.start..span.end()).step_by(PAGE as usize) {
            let entry = self.entry(page, PAGE).expect("it was mapped in pages");
            *entry = access.map_or(0, |to| page | to.bits() | AF | TABLE_OR_PAGE | VALID);
        }
    }

    /// The entry that maps `size` bytes at `address`, after adding any tables above it.
    fn entry(&mut self, address: u64, size: u64) -> Option<&mut u64> {
        let index = |size: u64| (address / size) as usize % ENTRIES;
        let root = self.root();
        let mut table = 0;
        for above in LEVELS.into_iter().take_while(|&level| level > size) {
            let entry = &mut self.tables.get_mut(table)?[index(above)];
            if *entry == 0 {
                self.last += 1;
                *entry = (root + self.last as u64 * PAGE) | TABLE_OR_PAGE | VALID;
            } else if *entry & TABLE_OR_PAGE == 0 {
                return None;
            }
            table = (((*entry & ADDRESS) - root) / PAGE) as usize;
        }
        Some(&mut self.tables.get_mut(table)?[index(size)])
    }
}

#[cfg(test)]
impl Tables {
    /// Walks to `address` as the MMU would, and returns what EL1 and EL0 may do there: `rw-/---`.
    pub(crate) fn rights(&self, address: u64) -> Option<String> {
        let mut table = 0;
        for size in LEVELS {
            let entry = self.tables[table][(address / size) as usize % ENTRIES];
            if entry & VALID == 0 {
                return None;
            }
            if size == PAGE || entry & TABLE_OR_PAGE == 0 {
                assert_eq!(entry & ADDRESS, address / size * size);
                let writable = entry & AP_READ_ONLY == 0;
                let shared = entry & AP_EL0 != 0;
                let letter = |allowed: bool, letter| if allowed { letter } else { '-' };
                return Some(String::from_iter([
                    'r',
                    letter(writable, 'w'),
                    letter(entry & PXN == 0, 'x'),
                    '/',
                    letter(shared, 'r'),
                    letter(shared && writable, 'w'),
                    letter(entry & UXN == 0, 'x'),
                ]));
            }
            table = (((entry & ADDRESS) - self.root()) / PAGE) as usize;
        }
        unreachable!("the last level holds only pages")
    }
}
