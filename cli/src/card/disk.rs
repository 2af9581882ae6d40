//! A card's bytes: a master boot record, and two FAT32 boot slots of one size.
//!
//! The boot loader takes the first partition that holds its files. The second is empty.

use std::io::{Cursor, Read, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fatfs::{
    Date, DateTime, FatType, FileSystem, FormatVolumeOptions, FsOptions, Time, TimeProvider,
};

use super::Files;

const SECTOR: usize = 512;
const MIB: usize = 1 << 20;
/// Partitions start on a flash card's erase block.
const ALIGNMENT: usize = 4 * MIB;
const SMALLEST_SLOT: usize = 128 * MIB;
const LABELS: [[u8; 11]; 2] = [*b"BARTIZAN_A ", *b"BARTIZAN_B "];

const DISK_ID: Range<usize> = 440..444;
const PARTITIONS: usize = 446;
const SIGNATURE: Range<usize> = 510..512;
const BOOTABLE: u8 = 0x80;
const FAT32_LBA: u8 = 0x0C;
/// The cylinder, head and sector that mean "see the sector number".
const BEYOND_CHS: [u8; 3] = [0xFE, 0xFF, 0xFF];

/// A card whose first slot holds `files`. The same files always give the same bytes.
pub fn write(files: &Files) -> Result<Vec<u8>> {
    // Each slot has room for a system half as large again.
    let size: usize = files.values().map(Vec::len).sum();
    let slot = (size + size / 2)
        .next_multiple_of(ALIGNMENT)
        .max(SMALLEST_SLOT);
    let mut card = vec![0; ALIGNMENT + LABELS.len() * slot];
    card[DISK_ID].copy_from_slice(b"BRTZ");
    card[SIGNATURE].copy_from_slice(&[0x55, 0xAA]);

    for (number, label) in LABELS.into_iter().enumerate() {
        let start = ALIGNMENT + number * slot;
        let [first, count] = [start, slot].map(|bytes| ((bytes / SECTOR) as u32).to_le_bytes());
        let flags = if number == 0 { BOOTABLE } else { 0 };
        let entry = [
            &[flags][..],
            &BEYOND_CHS,
            &[FAT32_LBA],
            &BEYOND_CHS,
            &first,
            &count,
        ]
        .concat();
        card[PARTITIONS + number * entry.len()..][..entry.len()].copy_from_slice(&entry);

        let format = FormatVolumeOptions::new()
            .fat_type(FatType::Fat32)
            .bytes_per_cluster(1024)
            .volume_id(0xBA27_0000 + number as u32)
            .volume_label(label);
        fatfs::format_volume(Cursor::new(&mut card[start..][..slot]), format)?;
    }

    let options = FsOptions::new().time_provider(&Epoch);
    let volume = FileSystem::new(Cursor::new(&mut card[ALIGNMENT..][..slot]), options)?;
    for (name, bytes) in files {
        let written = (volume.root_dir().create_file(name)).and_then(|mut f| f.write_all(bytes));
        written.with_context(|| format!("cannot put {name} on the card"))?;
    }
    volume.unmount()?;
    Ok(card)
}

/// The files in a card's slot, which is 0 or 1.
pub fn read(card: &mut [u8], slot: usize) -> Result<Files> {
    ensure!(
        card.get(SIGNATURE) == Some(&[0x55, 0xAA]),
        "the card has no partition table"
    );
    let entry = card[PARTITIONS..SIGNATURE.start]
        .as_chunks::<16>()
        .0
        .get(slot);
    let entry = entry.filter(|entry| entry[4] == FAT32_LBA);
    let words = entry.context("the card has no such slot")?.as_chunks().0;
    let [start, size] = [words[2], words[3]].map(|word| u32::from_le_bytes(word) as usize * SECTOR);
    let partition = card
        .get_mut(start..start + size)
        .context("the card is cut short")?;

    let volume = FileSystem::new(Cursor::new(partition), FsOptions::new())?;
    let mut files = Files::new();
    for entry in volume.root_dir().iter() {
        let (entry, mut bytes) = (entry?, Vec::new());
        if entry.is_file() {
            entry.to_file().read_to_end(&mut bytes)?;
            files.insert(entry.file_name(), bytes);
        }
    }
    Ok(files)
}

/// Dates every file at the start of FAT's calendar.
#[derive(Debug)]
struct Epoch;

impl TimeProvider for Epoch {
    fn get_current_date(&self) -> Date {
        Date {
            year: 1980,
            month: 1,
            day: 1,
        }
    }

    fn get_current_date_time(&self) -> DateTime {
        DateTime {
            date: self.get_current_date(),
            time: Time {
                hour: 0,
                min: 0,
                sec: 0,
                millis: 0,
            },
        }
    }
}
