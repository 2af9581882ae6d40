//! A card that a board boots from: its partition table, and the sectors beside its slots.
//!
//! | Part | Entry | Contents |
//! |---|---|---|
//! | The first 4 MiB | None | The [`Table`], the [`IDENTITY`], and the monitor's [`BACKLOG`] and [`RECORDS`] |
//! | Two boot slots | 1 and 2 | FAT32. The first entry boots, whichever slot it names |
//! | Two root slots, perhaps | 4 | Each is [`ROOT_HEADER`] and a file system. The lower one goes with the lower boot slot |
//! | The user's data, perhaps | 3 | Anything |
//!
//! Each switch of releases is one write of the table, which is one sector.

use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bytes in a sector.
pub const SECTOR: usize = 512;
/// One sector.
pub type Sector = [u8; SECTOR];

/// The offset of an identity that `bartizan enrol` has left for the board to seal.
pub const IDENTITY: u64 = 1 << 20;
/// The offset of the sealed identity.
pub const SEALED_IDENTITY: u64 = 2 << 20;
/// Where the monitor keeps the measurements that no proxy has judged.
pub const BACKLOG: Range<u64> = (2 << 20) + (64 << 10)..3 << 20;
/// The offsets of the two copies of what the monitor remembers across a reset.
pub const RECORDS: [u64; 2] = [3 << 20, 7 << 19];
/// The bytes of a root slot before its file system. They start with the table that Linux sees.
pub const ROOT_HEADER: u64 = 1 << 20;

/// The index of the entry that boots, unless the boot loader is told to try the other.
pub const BOOTING: usize = 0;
/// The index of the other boot slot's entry.
pub const SPARE: usize = 1;
/// The index of the entry for the user's data.
pub const DATA: usize = 2;
/// The index of the entry for both root slots.
pub const ROOTS: usize = 3;

/// The types of partition.
pub mod kind {
    /// A boot slot that holds a file system.
    pub const FAT32_LBA: u8 = 0x0C;
    /// The root slots, and a boot slot while it is written. No boot loader takes it for a file system.
    pub const RAW_DATA: u8 = 0xDA;
    /// The user's data.
    pub const LINUX: u8 = 0x83;
}

const DISK_ID: Range<usize> = 440..444;
/// It stands for this layout too: another would get another.
const OURS: [u8; 4] = *b"BRTZ";
const ENTRIES: usize = 446;
const SIGNATURE: Range<usize> = 510..512;
const BOOTABLE: u8 = 0x80;
/// The cylinder, head and sector that mean "see the sector number".
const BEYOND_CHS: [u8; 3] = [0xFE, 0xFF, 0xFF];

/// A master boot record. Any bytes are one, so its reader has to check what it says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Table(pub Sector);

impl Table {
    /// One with no partitions.
    pub fn empty() -> Self {
        let mut table = Self([0; _]);
        table.0[DISK_ID].copy_from_slice(&OURS);
        table.0[SIGNATURE].copy_from_slice(&[0x55, 0xAA]);
        table
    }

    /// Whether it began as [`Self::empty`].
    pub fn is_ours(&self) -> bool {
        self.0[SIGNATURE] == [0x55, 0xAA] && self.0[DISK_ID] == OURS
    }

    fn entry(&self, index: usize) -> &[u8; 16] {
        &self.0[ENTRIES..].as_chunks().0[index]
    }

    /// The [`kind`] of an entry.
    pub fn kind(&self, index: usize) -> u8 {
        self.entry(index)[4]
    }

    /// The bytes of the card that an entry has.
    pub fn span(&self, index: usize) -> Range<u64> {
        let words = self.entry(index).as_chunks().0;
        let [start, size] = [2, 3].map(|n| u64::from(u32::from_le_bytes(words[n])) * SECTOR as u64);
        start..start + size
    }

    /// Gives an entry those bytes, which are whole sectors.
    pub fn set(&mut self, index: usize, kind: u8, span: Range<u64>) {
        let sectors = |bytes: u64| ((bytes / SECTOR as u64) as u32).to_le_bytes();
        let entry = &mut self.0[ENTRIES..].as_chunks_mut::<16>().0[index];
        entry[0] = if index == BOOTING { BOOTABLE } else { 0 };
        entry[1..4].copy_from_slice(&BEYOND_CHS);
        entry[4] = kind;
        entry[5..8].copy_from_slice(&BEYOND_CHS);
        entry[8..12].copy_from_slice(&sectors(span.start));
        entry[12..].copy_from_slice(&sectors(span.end - span.start));
    }

    /// Whether a boot slot holds a whole file system.
    pub fn has_files(&self, slot: usize) -> bool {
        self.kind(slot) == kind::FAT32_LBA
    }

    /// This table, with the spare slot marked as of that [`kind`].
    pub fn with_spare(mut self, kind: u8) -> Self {
        self.set(SPARE, kind, self.span(SPARE));
        self
    }

    /// This table, with the spare slot booting and the other one spare.
    pub fn swapped(mut self) -> Self {
        let [booting, spare] = [BOOTING, SPARE].map(|slot| self.span(slot));
        self.set(BOOTING, kind::FAT32_LBA, spare);
        self.set(SPARE, kind::FAT32_LBA, booting);
        self
    }

    /// The root slot that goes with a boot slot, if the card has root slots.
    pub fn root(&self, slot: usize) -> Option<Range<u64>> {
        let [own, other, data, both] = [slot, 1 - slot, DATA, ROOTS].map(|index| self.span(index));
        let size = (both.end - both.start) / 2;
        let start = both.start + if own.start < other.start { 0 } else { size };
        let is_in_place = self.kind(ROOTS) == kind::RAW_DATA
            && both.start == own.end.max(other.end)
            && (data.is_empty() || data.start == both.end)
            && size > ROOT_HEADER
            && size.is_multiple_of(ROOT_HEADER);
        is_in_place.then_some(start..start + size)
    }
}

/// What an emulated board keeps in place of a real one's fuses. It is a file of one sector.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fuses {
    /// [`Self::MAGIC`].
    pub magic: [u8; 16],
    /// The board's own key.
    pub key: [u8; 32],
    /// The one-way counter, which is the number of bits that are set.
    pub counter: [u8; 32],
    /// 1 if the next boot is to try the spare slot. The boot loader clears it.
    pub tryboot: u8,
    /// Zeros.
    pub reserved: [u8; SECTOR - 81],
}

impl Fuses {
    /// The file's first bytes, which have its version.
    pub const MAGIC: [u8; 16] = *b"BARTIZAN FUSES 1";
    /// Those of a new board.
    pub const BLANK: Self = Self {
        magic: Self::MAGIC,
        key: [0; _],
        counter: [0; _],
        tryboot: 0,
        reserved: [0; _],
    };
}
