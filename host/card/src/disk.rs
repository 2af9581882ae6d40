//! A card's bytes: a master boot record, two FAT32 boot slots of one size, and perhaps a root disk.
//!
//! The boot loader takes the first entry of the table that holds its files. The second is the spare.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::{Files, slot};

/// The length of the master boot record.
pub const SECTOR: usize = 512;
const MIB: usize = 1 << 20;
/// Partitions start on a flash card's erase block.
const ALIGNMENT: usize = 4 * MIB;
const SMALLEST_SLOT: usize = 128 * MIB;
const LARGEST_SLOT: u64 = 8 << 30;
/// The table counts sectors in 32 bits.
const LARGEST_CARD: u64 = (SECTOR as u64) << 32;

const DISK_ID: Range<usize> = 440..444;
/// It stands for this layout too: another would get another.
const OURS: [u8; 4] = *b"BRTZ";
const PARTITIONS: usize = 446;
const SIGNATURE: Range<usize> = 510..512;
const BOOTABLE: u8 = 0x80;
const FAT32_LBA: u8 = 0x0C;
/// The type of a slot while it is being written, which no boot loader takes for a file system.
const RAW_DATA: u8 = 0xDA;
const LINUX: u8 = 0x83;
/// The cylinder, head and sector that mean "see the sector number".
const BEYOND_CHS: [u8; 3] = [0xFE, 0xFF, 0xFF];

/// A master boot record.
#[derive(Clone)]
pub struct Record(pub [u8; SECTOR]);

impl Record {
    /// Refuses what is not the start of a card of `length` bytes that [`write()`] laid out.
    pub fn parse(card: &[u8], length: u64) -> Result<Self> {
        let record = Self(*card.first_chunk().context("the card is cut short")?);
        ensure!(
            record.0[SIGNATURE] == [0x55, 0xAA] && record.0[DISK_ID] == OURS,
            "it is not a card that `bartizan image` wrote"
        );
        let [first, second, others @ ..] = [0, 1, 2, 3].map(|entry| record.span(entry));
        ensure!(first.end.max(second.end) <= length, "the card is cut short");
        let apart = |a: &Range<u64>, b: &Range<u64>| a.end <= b.start || b.end <= a.start;
        let is_sound = |slot: &Range<u64>| {
            slot.start >= ALIGNMENT as u64
                && (SMALLEST_SLOT as u64..=LARGEST_SLOT).contains(&(slot.end - slot.start))
                && others.iter().all(|other| apart(slot, other))
        };
        ensure!(
            record.has_files(0)
                && [FAT32_LBA, RAW_DATA].contains(&record.entry(1)[4])
                && is_sound(&first)
                && is_sound(&second)
                && apart(&first, &second),
            "its boot slots have been changed"
        );
        Ok(record)
    }

    fn entry(&self, number: usize) -> &[u8; 16] {
        &self.0[PARTITIONS..].as_chunks().0[number]
    }

    fn set(&mut self, number: usize, kind: u8, span: Range<u64>) {
        let sectors = |bytes: u64| ((bytes / SECTOR as u64) as u32).to_le_bytes();
        let flags = if number == 0 { BOOTABLE } else { 0 };
        let first = sectors(span.start);
        let count = sectors(span.end - span.start);
        let entry = [
            &[flags][..],
            &BEYOND_CHS,
            &[kind],
            &BEYOND_CHS,
            &first,
            &count,
        ]
        .concat();
        self.0[PARTITIONS + number * entry.len()..][..entry.len()].copy_from_slice(&entry);
    }

    /// The bytes of the card that an entry has.
    pub fn span(&self, entry: usize) -> Range<u64> {
        let words = self.entry(entry).as_chunks().0;
        let [start, size] = [2, 3].map(|n| u64::from(u32::from_le_bytes(words[n])) * SECTOR as u64);
        start..start + size
    }

    /// Whether a slot holds a whole file system.
    pub fn has_files(&self, slot: usize) -> bool {
        self.entry(slot)[4] == FAT32_LBA
    }

    /// Whether the third partition is of the kind that [`add_root`] makes.
    pub fn has_root(&self) -> bool {
        self.entry(2)[4] == LINUX && !self.span(2).is_empty()
    }

    /// This record, with the spare slot marked as holding nothing.
    pub fn with_spare_hidden(&self) -> Self {
        let mut record = self.clone();
        record.set(1, RAW_DATA, self.span(1));
        record
    }

    /// This record, with the spare slot booting and the other one spare.
    pub fn swapped(&self) -> Self {
        let mut record = self.clone();
        record.set(0, FAT32_LBA, self.span(1));
        record.set(1, FAT32_LBA, self.span(0));
        record
    }
}

/// A card whose first slot holds `files`. The same files always give the same bytes.
pub fn write(files: &Files) -> Result<Vec<u8>> {
    // Each slot has room for a system half as large again.
    let size: usize = files.values().map(Vec::len).sum();
    let slot = (size + size / 2)
        .next_multiple_of(ALIGNMENT)
        .max(SMALLEST_SLOT);
    let mut card = vec![0; ALIGNMENT + 2 * slot];
    let mut record = Record([0; _]);
    record.0[DISK_ID].copy_from_slice(&OURS);
    record.0[SIGNATURE].copy_from_slice(&[0x55, 0xAA]);
    for (number, files) in [files, &Files::new()].into_iter().enumerate() {
        let start = ALIGNMENT + number * slot;
        record.set(number, FAT32_LBA, start as u64..(start + slot) as u64);
        slot::fill(&mut card[start..][..slot], number, files)?;
    }
    card[..SECTOR].copy_from_slice(&record.0);
    Ok(card)
}

/// Refuses a `length` that no third partition can have.
pub fn check_root(length: u64) -> Result<()> {
    ensure!(
        length > 0 && length.is_multiple_of(SECTOR as u64) && length < LARGEST_CARD,
        "a disk is a whole number of {SECTOR}-byte sectors, and under 2 TiB"
    );
    Ok(())
}

/// Gives `card` a third partition, for `length` bytes that are to follow it.
pub fn add_root(card: &mut [u8], length: u64) -> Result<()> {
    let start = card.len() as u64;
    let mut record = Record::parse(card, start)?;
    check_root(length)?;
    check_root(start + length)?;
    record.set(2, LINUX, start..start + length);
    card[..SECTOR].copy_from_slice(&record.0);
    Ok(())
}

/// The files in a card's slot: 0 for the one that boots, or 1.
pub fn read(card: &[u8], slot: usize) -> Result<Files> {
    let record = Record::parse(card, card.len() as u64)?;
    ensure!(
        slot < 2 && record.has_files(slot),
        "the card has no such slot"
    );
    let span = record.span(slot);
    slot::files(&card[span.start as usize..span.end as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_leads_back_to_itself_or_slots_that_overlap_are_refused() {
        const DELETED: u8 = 0xE5;
        const TOP_FOLDER: usize = 2;
        let mut card = write(&Files::new()).unwrap();
        let slot = &mut card[ALIGNMENT..];
        let sectors =
            |at: usize| usize::from(u16::from_le_bytes([slot[at], slot[at + 1]])) * SECTOR;
        let table = sectors(14);
        let clusters = sectors(14) + usize::from(slot[16]) * sectors(36);
        slot[table + 4 * TOP_FOLDER..][..4].copy_from_slice(&[TOP_FOLDER as u8, 0, 0, 0]);
        slot[clusters..][..1024].fill(DELETED);
        assert!(read(&card, 0).unwrap_err().to_string().contains("damaged"));

        card.copy_within(PARTITIONS + 8..PARTITIONS + 12, PARTITIONS + 16 + 8);
        assert!(read(&card, 1).unwrap_err().to_string().contains("changed"));
    }
}
