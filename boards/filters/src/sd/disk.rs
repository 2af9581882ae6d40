//! The part of a card that a guest sees as its whole disk: the third partition.
//!
//! A transfer that is never stopped runs upwards, so all that must stay hidden has to lie below the
//! disk. `bartizan image` has always laid cards out like that, and any other card has no disk.

/// The bytes in a sector.
pub const SECTOR: u32 = 512;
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
    /// Turns a sector's number into its address: a card of up to 2 GB counts bytes.
    address_shift: u32,
    /// The CSD of an SDHC card of the disk's size, as the response registers would hold it.
    csd: [u32; 4],
    /// Whether the card erases single sectors, and not whole groups around them.
    pub(super) can_erase: bool,
}

impl Disk {
    /// The disk on a card whose first sector is `table`, or why it has none.
    pub fn find(
        table: &[u8; SECTOR as usize],
        mut csd: u128,
        counts_sectors: bool,
    ) -> Result<Self, &'static str> {
        let address_shift = if counts_sectors { 0 } else { SECTOR.ilog2() };
        let addressable = u64::from(u32::MAX >> address_shift) + 1;
        let (start, sectors) = place(table, capacity(csd).min(addressable))?;

        let can_erase = ERASE_BLK_EN.get(csd) & CCC_ERASE.get(csd);
        CCC_ERASE.set(&mut csd, can_erase);
        CSD_STRUCTURE.set(&mut csd, 1);
        READ_BL_LEN.set(&mut csd, SECTOR.ilog2().into());
        V2_C_SIZE.set(&mut csd, sectors / UNIT - 1);
        Ok(Self {
            start: start as u32,
            sectors: sectors as u32,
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

/// The disk's first sector and its size, which is a whole number of units and ends within `capacity`.
fn place(table: &[u8; SECTOR as usize], capacity: u64) -> Result<(u64, u64), &'static str> {
    const DISK_ID: usize = 440;
    const ENTRIES: usize = 446;
    if !table[DISK_ID..].starts_with(b"BRTZ") || !table.ends_with(&[0x55, 0xAA]) {
        return Err("`bartizan image` did not write the card");
    }
    let [first, second, own, fourth] = [0, 1, 2, 3].map(|entry| {
        let words = table[ENTRIES + 16 * entry..].as_chunks().0;
        let [start, size] = [2, 3].map(|word| u64::from(u32::from_le_bytes(words[word])));
        start..start + size
    });
    if own.is_empty() {
        return Err("the card has no third partition");
    }
    if own.start < first.end.max(second.end).max(1) {
        return Err("the card's third partition does not lie above its boot slots");
    }
    let mut limit = capacity;
    if !fourth.is_empty() && fourth.end > own.start {
        limit = limit.min(fourth.start);
    }
    // Rounding down would cut the end off a file system that fills the partition.
    let wanted = (own.end - own.start).next_multiple_of(UNIT);
    if own.start + wanted > limit {
        return Err("the card's third partition, in units of 512 KiB, does not fit in its place");
    }
    Ok((own.start, wanted))
}
