//! A [card's](bartizan_abi::card) bytes.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use bartizan_abi::card::SECTOR;
use bartizan_abi::card::{BOOTING, DATA, ROOT_HEADER, ROOTS, SPARE, Table, kind};
use bartizan_pack::Root;

use crate::{Files, slot};

const MIB: usize = 1 << 20;
/// Partitions start on a flash card's erase block.
const ALIGNMENT: usize = 4 * MIB;
pub(crate) const SMALLEST_SLOT: usize = 128 * MIB;
const LARGEST_SLOT: u64 = 8 << 30;
/// The table counts sectors in 32 bits.
const LARGEST_CARD: u64 = (SECTOR as u64) << 32;

/// Refuses what is not the start of a card of `length` bytes that [`write()`] laid out.
pub fn parse(card: &[u8], length: u64) -> Result<Table> {
    let table = Table(*card.first_chunk().context("the card is cut short")?);
    ensure!(
        table.is_ours(),
        "it is not a card that `bartizan image` wrote"
    );
    let [first, second, others @ ..] = [BOOTING, SPARE, DATA, ROOTS].map(|entry| table.span(entry));
    ensure!(first.end.max(second.end) <= length, "the card is cut short");
    let apart = |a: &Range<u64>, b: &Range<u64>| a.end <= b.start || b.end <= a.start;
    let is_sound = |slot: &Range<u64>| {
        slot.start >= ALIGNMENT as u64
            && (SMALLEST_SLOT as u64..=LARGEST_SLOT).contains(&(slot.end - slot.start))
            && others.iter().all(|other| apart(slot, other))
    };
    ensure!(
        table.has_files(BOOTING)
            && [kind::FAT32_LBA, kind::RAW_DATA].contains(&table.kind(SPARE))
            && is_sound(&first)
            && is_sound(&second)
            && apart(&first, &second),
        "its boot slots have been changed"
    );
    Ok(table)
}

/// The table of the card whose image is at `path`.
pub fn table_of(path: &Path) -> Result<Table> {
    let start = bartizan_files::read_start(path, SECTOR as u64)?;
    parse(&start, path.metadata()?.len())
}

/// A card whose first slot holds `files`. The same files always give the same bytes.
pub fn write(files: &Files) -> Result<Vec<u8>> {
    // Each slot has room for a system half as large again.
    let size: usize = files.values().map(Vec::len).sum();
    let slot = (size + size / 2)
        .next_multiple_of(ALIGNMENT)
        .max(SMALLEST_SLOT);
    let mut card = vec![0; ALIGNMENT + 2 * slot];
    let mut table = Table::empty();
    for (number, files) in [files, &Files::new()].into_iter().enumerate() {
        let start = ALIGNMENT + number * slot;
        table.set(number, kind::FAT32_LBA, start as u64..(start + slot) as u64);
        slot::fill(&mut card[start..][..slot], number, files)?;
    }
    card[..SECTOR].copy_from_slice(&table.0);
    Ok(card)
}

/// Refuses a `length` that no third partition can have.
pub fn check_data(length: u64) -> Result<()> {
    ensure!(
        length > 0 && length.is_multiple_of(SECTOR as u64) && length < LARGEST_CARD,
        "a disk is a whole number of {SECTOR}-byte sectors, and under 2 TiB"
    );
    Ok(())
}

/// Gives `card` the partitions that are to follow it: slots for `root`, and `data` bytes of data.
pub fn add_partitions(card: &mut [u8], root: Option<&Root>, data: Option<u64>) -> Result<()> {
    let mut start = card.len() as u64;
    let mut table = parse(card, start)?;
    if let Some(root) = root {
        let end = start + 2 * (ROOT_HEADER + root.slot).next_multiple_of(ALIGNMENT as u64);
        table.set(ROOTS, kind::RAW_DATA, start..end);
        start = end;
    }
    if let Some(length) = data {
        check_data(length)?;
        check_data(start + length)?;
        table.set(DATA, kind::LINUX, start..start + length);
    }
    card[..SECTOR].copy_from_slice(&table.0);
    Ok(())
}

fn span_with_files(table: &Table, slot: usize) -> Result<Range<u64>> {
    ensure!(
        slot <= SPARE && table.has_files(slot),
        "the card has no such slot"
    );
    Ok(table.span(slot))
}

/// The files in a card's slot: 0 for the one that boots, or 1.
pub fn read(card: &[u8], slot: usize) -> Result<Files> {
    let span = span_with_files(&parse(card, card.len() as u64)?, slot)?;
    slot::files(&card[span.start as usize..span.end as usize])
}

/// Likewise, for the card whose image is at `path`.
pub fn read_file(path: &Path, slot: usize) -> Result<Files> {
    let span = span_with_files(&table_of(path)?, slot)?;
    let mut bytes = vec![0; (span.end - span.start) as usize];
    bartizan_files::open(path)?.read_exact_at(&mut bytes, span.start)?;
    slot::files(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_leads_back_to_itself_or_slots_that_overlap_are_refused() {
        const DELETED: u8 = 0xE5;
        const PARTITIONS: usize = 446;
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
