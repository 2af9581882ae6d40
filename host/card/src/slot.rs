//! One boot slot of a card: a FAT32 file system with its files at the top.

use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use fatfs::{
    Date, DateTime, FatType, FileSystem, FormatVolumeOptions, FsOptions, Time, TimeProvider,
};

use crate::Files;

const LABELS: [[u8; 11]; 2] = [*b"BARTIZAN_A ", *b"BARTIZAN_B "];

/// Makes `slot`, which is all zeros and is the card's first or second, a file system that holds `files`.
pub fn fill(slot: &mut [u8], number: usize, files: &Files) -> Result<()> {
    let format = FormatVolumeOptions::new()
        .fat_type(FatType::Fat32)
        .bytes_per_cluster(1024)
        .volume_id(0xBA27_0000 + number as u32)
        .volume_label(LABELS[number]);
    fatfs::format_volume(Cursor::new(&mut *slot), format)?;
    add_files(slot, files)
}

/// Puts `files` in the empty file system `slot`.
pub fn add_files(slot: &mut [u8], files: &Files) -> Result<()> {
    let volume = FileSystem::new(Cursor::new(slot), FsOptions::new().time_provider(&Epoch))?;
    for (name, bytes) in files {
        let written = (volume.root_dir().create_file(name)).and_then(|mut f| f.write_all(bytes));
        written.with_context(|| format!("cannot put {name} on the card"))?;
    }
    Ok(volume.unmount()?)
}

/// The files in the bytes of one slot.
pub fn files(partition: &[u8]) -> Result<Files> {
    let left = 2 * partition.len();
    let volume = FileSystem::new(
        Bounded {
            bytes: Cursor::new(partition),
            left,
        },
        FsOptions::new(),
    )?;
    let mut files = Files::new();
    for entry in volume.root_dir().iter() {
        let entry = entry?;
        let mut bytes = Vec::new();
        if entry.is_file() {
            entry.to_file().read_to_end(&mut bytes)?;
            files.insert(entry.file_name(), bytes);
        }
    }
    Ok(files)
}

/// A slot that is never written, and can be read only so much. A damaged file system can lead round in a circle.
struct Bounded<'a> {
    bytes: Cursor<&'a [u8]>,
    left: usize,
}

impl Read for Bounded<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        /// What a read costs at least, so that a circle of tiny ones ends soon too.
        const LEAST: usize = 64;
        let length = self.bytes.read(into)?;
        let left = self.left.checked_sub(length.max(LEAST));
        self.left = left.ok_or_else(|| io::Error::other("its file system is damaged"))?;
        Ok(length)
    }
}

impl Write for Bounded<'_> {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Bounded<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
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
