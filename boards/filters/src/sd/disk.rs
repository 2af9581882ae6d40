//! The part of a card that a guest sees as its whole disk: the third partition, and before that the
//! root slots from the one that has booted, if the card has any.
//!
//! A transfer that is never stopped runs upwards, so all that must stay hidden has to lie below the
//! disk, and all that must stay unwritten below the third partition. `bartizan image` has always laid
//! cards out like that, and any other card has no disk.

use core::ops::Range;

use bartizan_abi::card::{self, BOOTING, DATA, ROOTS, SPARE, Table};
use bartizan_devices::sd::Host;
use bartizan_devices::sd::registers::clock;

use crate::Registers;

/// The bytes in a sector.
pub const SECTOR: u32 = card::SECTOR as u32;
/// The sectors in a unit of the size that an SDHC card reports.
const UNIT: u64 = 1024;

/// A field of the Card-Specific Data, by its lowest bit and its width.
#[derive(Clone, Copy)]
struct Field(u32, u32);

const CSD_STRUCTURE: Field = Field(126, 2);
const CCC_ERASE: Field = Field(84 + 5, 1);
const READ_BL_LEN: Field = Field(80, 4);
const V1_C_SIZE: Field = Field(62, 12);
const V1_C_SIZE_MULT: Field = Field(47, 3);
const V2_C_SIZE: Field = Field(48, 28);
const ERASE_BLK_EN: Field = Field(46, 1);

impl Field {
    fn get(self, csd: u128) -> u64 {
        (csd >> self.0) as u64 & ((1 << self.1) - 1)
    }

    fn set(self, csd: &mut u128, value: u64) {
        *csd ^= u128::from(self.get(*csd) ^ value) << self.0;
    }
}

/// Where the disk is on its card, and how that card is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    start: u32,
    sectors: u32,
    /// How many of its first sectors cannot be written.
    pub(super) read_only: u32,
    /// Turns a sector's number into its address: a card of up to 2 GB counts bytes.
    address_shift: u32,
    /// The CSD of an SDHC card of the disk's size, as the response registers would hold it.
    csd: [u32; 4],
    /// Whether the card erases single sectors, and not whole groups around them.
    pub(super) can_erase: bool,
}

/// The disk on the card whose entry `booted` has booted, or why there is none. One boot image serves
/// cards of many layouts, so only the card can say. This is for before any guest has touched the
/// controller, and leaves that reset.
pub fn find_disk(device: &mut impl Registers, booted: usize) -> Result<Disk, &'static str> {
    const UNREADABLE: &str = "the card cannot be read";
    let mut host = Host(device);
    let disk = host.start().and_then(|card| {
        let mut table = Table([0; _]);
        host.read(0, &mut table.0).ok_or(UNREADABLE)?;
        Disk::find(&table, booted, card.csd, card.counts_sectors)
    });
    host.reset(clock::RESET_ALL).ok_or(UNREADABLE)?;
    disk
}

impl Disk {
    /// The disk on a card whose first sector is `table`, or why it has none.
    pub fn find(
        table: &Table,
        booted: usize,
        mut csd: u128,
        counts_sectors: bool,
    ) -> Result<Self, &'static str> {
        let address_shift = if counts_sectors { 0 } else { SECTOR.ilog2() };
        let addressable = u64::from(u32::MAX >> address_shift) + 1;
        let (Range { start, end }, writable) =
            place(table, booted, capacity(csd).min(addressable))?;
        let sectors = end - start;

        let can_erase = ERASE_BLK_EN.get(csd) & CCC_ERASE.get(csd);
        CCC_ERASE.set(&mut csd, can_erase);
        CSD_STRUCTURE.set(&mut csd, 1);
        READ_BL_LEN.set(&mut csd, SECTOR.ilog2().into());
        V2_C_SIZE.set(&mut csd, sectors / UNIT - 1);
        Ok(Self {
            start: start as u32,
            sectors: sectors as u32,
            read_only: (writable - start) as u32,
            address_shift,
            // The controller drops the last byte, which is a checksum.
            csd: [8, 40, 72, 104].map(|bit| (csd >> bit) as u32),
            can_erase: can_erase != 0,
        })
    }

    /// The sector of the card that is the disk's first.
    pub fn start(&self) -> u32 {
        self.start
    }

    /// The disk's size.
    pub fn sectors(&self) -> u32 {
        self.sectors
    }

    /// The card's address for the disk's `sector`, if the disk has `count` sectors from there on.
    pub(super) fn address(&self, sector: u32, count: u32) -> Option<u32> {
        let is_inside = sector < self.sectors && count <= self.sectors - sector;
        is_inside.then(|| (self.start + sector) << self.address_shift)
    }

    pub(super) fn csd_word(&self, number: usize) -> u32 {
        self.csd[number]
    }
}

/// A card's sectors.
fn capacity(csd: u128) -> u64 {
    if CSD_STRUCTURE.get(csd) != 0 {
        return (V2_C_SIZE.get(csd) + 1) * UNIT;
    }
    let blocks = (V1_C_SIZE.get(csd) + 1) << (V1_C_SIZE_MULT.get(csd) + 2);
    (blocks << READ_BL_LEN.get(csd)) / u64::from(SECTOR)
}

/// The disk's sectors, which are a whole number of units and end within `capacity`, and the first
/// that may be written.
fn place(table: &Table, booted: usize, capacity: u64) -> Result<(Range<u64>, u64), &'static str> {
    if !table.is_ours() {
        return Err("`bartizan image` did not write the card");
    }
    let sectors =
        |bytes: Range<u64>| bytes.start / u64::from(SECTOR)..bytes.end / u64::from(SECTOR);
    let [first, second, data, fourth] =
        [BOOTING, SPARE, DATA, ROOTS].map(|n| sectors(table.span(n)));
    let mut limit = capacity;
    let (start, writable) = match table.root(booted) {
        Some(root) => (sectors(root).start, fourth.end),
        None if data.is_empty() => return Err("the card has no third partition"),
        None => {
            if !fourth.is_empty() && fourth.end > data.start {
                limit = limit.min(fourth.start);
            }
            (data.start, data.start)
        }
    };
    if start < first.end.max(second.end).max(1) {
        return Err("the card's third partition does not lie above its boot slots");
    }
    // Rounding down would cut the end off a file system that fills the partition.
    let end = writable + (data.end - data.start).next_multiple_of(UNIT);
    if end > limit {
        return Err("the card's third partition, in units of 512 KiB, does not fit in its place");
    }
    Ok((start..end, writable))
}
