//! Virtual memory: walks the watched domain's translation tables as its MMU would.

use bartizan_abi::call::ControlRegisters;

use crate::Memory;

/// The MMU is on.
const SCTLR_M: u64 = 1 << 0;
/// Writable memory is never executed.
const SCTLR_WXN: u64 = 1 << 19;
/// Data and tables are big-endian.
const SCTLR_EE: u64 = 1 << 25;
/// Addresses may have 52 bits with 4 KiB pages, which takes a fifth level.
const TCR_DS: u64 = 1 << 59;

// The fields of a stage-1 descriptor. Those named `TABLE` restrict every level below.
const VALID: u64 = 1 << 0;
const TABLE_OR_PAGE: u64 = 1 << 1;
const AP_EL0: u64 = 1 << 6;
const AP_READ_ONLY: u64 = 1 << 7;
/// The hardware may clear [`AP_READ_ONLY`] at the first write.
const DBM: u64 = 1 << 51;
/// The kernel may not execute.
const PXN: u64 = 1 << 53;
const PXN_TABLE: u64 = 1 << 59;
const AP_TABLE_NO_EL0: u64 = 1 << 61;
const AP_TABLE_READ_ONLY: u64 = 1 << 62;
const ADDRESS: u64 = (1 << 48) - 1;

/// The virtual addresses of one core. The tables are hostile and may change at any moment, so a
/// walk reads each entry once and at most five.
pub struct AddressSpace<'a, M> {
    memory: &'a M,
    registers: ControlRegisters,
}

/// Where a virtual address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    /// The physical address.
    pub physical: u64,
    /// How many bytes from there on have the same entry.
    pub remaining: u64,
    /// Whether the kernel can write there.
    pub writable: bool,
    /// Whether the kernel can execute there.
    pub executable: bool,
}

impl<'a, M: Memory> AddressSpace<'a, M> {
    /// The space that a core with these `registers` is in.
    pub fn new(memory: &'a M, registers: ControlRegisters) -> Self {
        Self { memory, registers }
    }

    /// `None` if `address` is not mapped. Any granule will do, with addresses of up to 48 bits,
    /// or 52 with 4 KiB pages. Tables that are big-endian or misaligned map nothing.
    pub fn translate(&self, address: u64) -> Option<Translation> {
        let ControlRegisters { sctlr, tcr, .. } = self.registers;
        if sctlr & SCTLR_M == 0 {
            return Some(Translation {
                physical: address,
                remaining: !address,
                writable: true,
                executable: true,
            });
        }
        // The two halves have the same fields in TCR_EL1, but number their granules differently.
        let (base, fields, granules, extended) = match address >> 55 & 1 {
            0 => (self.registers.ttbr0, tcr, [12, 16, 14, 0], address),
            _ => (self.registers.ttbr1, tcr >> 16, [0, 14, 12, 16], !address),
        };
        let width = 64 - (fields & 63);
        let granule = granules[(fields >> 14 & 3) as usize];
        let widest = if granule == 12 && tcr & TCR_DS != 0 {
            52
        } else {
            48
        };
        let walks = fields & 1 << 7 == 0 && granule != 0 && (25..=widest).contains(&width);
        if !walks || extended >> width != 0 {
            return None;
        }

        let step = granule - 3;
        let offset = address & ((1 << width) - 1);
        let mut shift = granule + (width - granule - 1) / step * step;
        let mut table = base & ADDRESS & !1;
        let mut limits = 0;
        // A CPU may or may not ignore the low bits of a base that is out of line.
        if sctlr & SCTLR_EE != 0 || !table.is_multiple_of((8 << (width - shift)).max(64)) {
            return None;
        }
        let entry = loop {
            let index = offset >> shift & ((1 << step) - 1);
            let entry = self.memory.word(table + 8 * index)?;
            let largest_block = if granule == 12 { 30 } else { granule + step };
            match (entry & (VALID | TABLE_OR_PAGE), shift == granule) {
                (3, true) => break entry,
                (VALID, false) if shift <= largest_block => break entry,
                (3, false) => {}
                _ => return None,
            }
            table = (entry & ADDRESS) >> granule << granule;
            limits |= entry;
            shift -= step;
        };

        let within = offset & ((1 << shift) - 1);
        let writable =
            limits & AP_TABLE_READ_ONLY == 0 && (entry & AP_READ_ONLY == 0 || entry & DBM != 0);
        let is_written = limits & AP_TABLE_READ_ONLY == 0 && entry & AP_READ_ONLY == 0;
        let is_users = entry & AP_EL0 != 0 && limits & AP_TABLE_NO_EL0 == 0;
        Some(Translation {
            physical: (entry & ADDRESS) >> shift << shift | within,
            remaining: (1 << shift) - within,
            writable,
            executable: entry & PXN == 0
                && limits & PXN_TABLE == 0
                && !(is_written && (is_users || sctlr & SCTLR_WXN != 0)),
        })
    }

    /// The aligned 64-bit word at `address`.
    pub fn word(&self, address: u64) -> Option<u64> {
        self.memory.word(self.translate(address)?.physical)
    }

    /// Fills `bytes` from `address` on, across any number of pages.
    pub fn copy(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let mut done = 0;
        while done < bytes.len() {
            let at = address.checked_add(done as u64)?;
            let word = self.word(at & !7)?.to_le_bytes();
            let part = &word[at as usize % 8..];
            let length = part.len().min(bytes.len() - done);
            bytes[done..][..length].copy_from_slice(&part[..length]);
            done += length;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use core::sync::atomic::AtomicU64;
    use std::collections::BTreeMap;

    use super::*;
    use crate::Span;

    struct Words(BTreeMap<u64, AtomicU64>);

    impl Memory for Words {
        fn read(&self, span: Span) -> Option<&[AtomicU64]> {
            self.0.get(&span.start).map(core::slice::from_ref)
        }
    }

    /// 48 bits and 4 KiB pages above, and 42 bits and 64 KiB pages below.
    const REGISTERS: ControlRegisters = ControlRegisters {
        sctlr: SCTLR_M,
        tcr: 2 << 30 | 16 << 16 | 1 << 14 | 22,
        ttbr0: 0x10_0000,
        ttbr1: 0x77 << 48 | 0x1000 | 1,
        mair: 0,
        vbar: 0,
    };
    const KERNEL: u64 = 0xFFFF_8000_0000_0000;

    fn words() -> Words {
        let words = [
            (0x1000 + 8 * 256, 0x2003),
            (0x1000 + 8 * 257, 0x80_0000_0001),
            (0x2000, 0x3003),
            (0x2008, 0x3003 | AP_TABLE_READ_ONLY | PXN_TABLE),
            (0x3000, 0x4003),
            (0x3008, 0x4020_0001),
            (0x4000, 0x9003 | AP_READ_ONLY),
            (0x4008, 0x7003 | PXN),
            (0x4010, 0x8001),
            (0x9FF8, u64::from_le_bytes(*b"....abcd")),
            (0x7000, u64::from_le_bytes(*b"efgh....")),
            (0x10_0008, 0x20_0003),
            (0x20_0010, 0x5_0003 | AP_EL0),
        ];
        Words(words.map(|(at, word)| (at, word.into())).into())
    }

    #[test]
    fn pages_and_blocks_lead_where_the_mmu_would_go() {
        let words = words();
        let space = AddressSpace::new(&words, REGISTERS);
        for (address, expected) in [
            (KERNEL + 0x10, Some((0x9010, 0xFF0, false, true))),
            (KERNEL + 0x1000, Some((0x7000, 0x1000, true, false))),
            (
                KERNEL + 0x21_2345,
                Some((0x4021_2345, 0x1E_DCBB, true, true)),
            ),
            (
                KERNEL + 0x4020_0000,
                Some((0x4020_0000, 0x20_0000, false, false)),
            ),
            (0x2002_1234, Some((0x5_1234, 0xEDCC, true, false))),
            // A block at the last level or the first, a table outside RAM, and too many bits.
            (KERNEL + 0x2000, None),
            (KERNEL + (1 << 39), None),
            (KERNEL + 0x40_0000, None),
            (1 << 42 | 0x2002_1234, None),
        ] {
            let found = space.translate(address);
            let found = found.map(|t| (t.physical, t.remaining, t.writable, t.executable));
            assert_eq!(found, expected, "{address:#x}");
        }
    }

    #[test]
    fn tables_that_the_mmu_may_read_differently_map_nothing() {
        let words = words();
        // Adding the index to this base would come to the first table's usual entry.
        let mut shifted = REGISTERS;
        let mut swapped = REGISTERS;
        shifted.ttbr1 = 0x1000 + 8 * 256;
        swapped.sctlr |= SCTLR_EE;
        for (registers, address) in [(shifted, !0 << 48), (swapped, KERNEL)] {
            assert_eq!(
                AddressSpace::new(&words, registers).translate(address),
                None
            );
        }
    }

    #[test]
    fn a_copy_follows_each_page_and_stops_at_a_hole() {
        let words = words();
        let mut bytes = [0; 7];
        let space = AddressSpace::new(&words, REGISTERS);
        space.copy(KERNEL + 0xFFC, &mut bytes).unwrap();
        assert_eq!(&bytes, b"abcdefg");
        assert_eq!(space.copy(KERNEL + 0x2000, &mut bytes), None);
    }

    #[test]
    fn no_value_of_the_control_register_upsets_a_walk() {
        let words = words();
        let mapped = (0..=0xFFFF).filter(|fields| {
            let tcr = fields << 16;
            let space = AddressSpace::new(&words, ControlRegisters { tcr, ..REGISTERS });
            space.translate(KERNEL).is_some()
        });
        // Bits 6 and 8 to 13 have no bearing on where an address leads.
        assert_eq!(mapped.count(), 128);
    }
}
