//! A card that is being changed in place: a disk, or its image. Every write is flushed and read back.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use bartizan_abi::card::{ROOT_HEADER, SECTOR, SPARE, Table, kind};
use bartizan_pack::Root;
use rustix::fs::OFlags;

use crate::{Files, disk, roots, slot};

/// A slot is compared and written in pieces of this size.
const PIECE: usize = 1 << 20;

/// A card that nobody else is using.
pub struct Card {
    file: File,
    table: Table,
    /// The slot that was read last, since a card is slow and an update goes on to compare it.
    last_read: Option<(Range<u64>, Vec<u8>)>,
}

/// What the medium in `file` holds, and not what this machine remembers having written.
pub(crate) fn read(file: &File, span: Range<u64>) -> Result<Vec<u8>> {
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let mut bytes = vec![0; (span.end - span.start) as usize];
    file.read_exact_at(&mut bytes, span.start)?;
    Ok(bytes)
}

impl Card {
    /// Locks the disk or the image at `path`, and refuses one that is not laid out as a card.
    pub fn open(path: &Path) -> Result<Self> {
        let file_type = path.metadata()?.file_type();
        ensure!(
            file_type.is_file() || file_type.is_block_device(),
            "it is neither a disk nor a file"
        );
        // With this flag, Linux refuses a disk of which a partition is mounted.
        let exclusive = if file_type.is_file() {
            OFlags::empty()
        } else {
            OFlags::EXCL
        };
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(exclusive.bits().cast_signed());
        let mut file = options.open(path)?;
        file.try_lock()
            .map_err(|_| anyhow!("another command is using it"))?;
        let length = file.seek(SeekFrom::End(0))?;
        let mut start = [0; SECTOR];
        file.read_at(&mut start, 0)?;
        let table = disk::parse(&start, length)?;
        Ok(Self {
            file,
            table,
            last_read: None,
        })
    }

    /// The bytes of a slot, which the caller may go on to change.
    fn take_slot(&mut self, span: Range<u64>) -> Result<Vec<u8>> {
        let known = self.last_read.take().filter(|(last, _)| *last == span);
        known.map_or_else(|| read(&self.file, span), |(_, bytes)| Ok(bytes))
    }

    /// The files in the slot that boots, which is 0, or in the spare.
    pub(crate) fn files(&mut self, slot: usize) -> Result<Files> {
        ensure!(self.table.has_files(slot), "an update of it was cut short");
        let span = self.table.span(slot);
        let bytes = self.take_slot(span.clone())?;
        slot::files(&self.last_read.insert((span, bytes)).1)
    }

    pub(crate) fn read_sector(&self, at: u64) -> Result<Vec<u8>> {
        read(&self.file, at..at + SECTOR as u64)
    }

    /// Refuses `root` unless the card's root slots are for one like it, or there are neither.
    pub(crate) fn check_root(&self, root: Option<&Root>) -> Result<()> {
        roots::check(self.table.root(SPARE).as_ref(), root)
    }

    /// Makes `root` that of the spare slot, which has to be hidden.
    pub(crate) fn fill_spare_root(&self, root: &Root) -> Result<()> {
        let slot = self
            .table
            .root(SPARE)
            .ok_or_else(|| anyhow!("it has no root slots"))?;
        roots::read(root, |offset, piece| {
            let at = slot.start + ROOT_HEADER + offset;
            if read(&self.file, at..at + piece.len() as u64)? == piece {
                return Ok(());
            }
            self.write(at, piece)
        })
    }

    /// Returns once the medium has been seen to hold `bytes`.
    pub(crate) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, at)?;
        self.read_back(at, bytes)
    }

    fn read_back(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file.sync_all()?;
        let is_whole = read(&self.file, at..at + bytes.len() as u64)? == bytes;
        ensure!(
            is_whole,
            "it does not hold what was written; the card may be worn out"
        );
        Ok(())
    }

    /// Has the slots change places.
    pub(crate) fn swap(&mut self) -> Result<()> {
        self.table = self.table.swapped();
        self.write(0, &self.table.0)
    }

    /// The bytes of a slot that holds `files`, to go in the place of `slot`.
    pub(crate) fn format(&self, slot: usize, files: &Files) -> Result<Vec<u8>> {
        let span = self.table.span(slot);
        let is_second = span.start > self.table.span(1 - slot).start;
        let mut bytes = vec![0; (span.end - span.start) as usize];
        let filled = slot::fill(&mut bytes, is_second.into(), files);
        filled.map_err(|error| error.context(format!("a slot has {} MiB", bytes.len() >> 20)))?;
        Ok(bytes)
    }

    /// Marks the spare slot as holding nothing, and then makes it `bytes`. Only the pieces that differ
    /// are written, which spares a card's flash and keeps an image sparse.
    pub(crate) fn fill_spare(&mut self, bytes: &[u8]) -> Result<()> {
        let span = self.table.span(1);
        let old = self.take_slot(span.clone())?;
        let pieces = (span.start..).step_by(PIECE).zip(bytes.chunks(PIECE));
        let pieces = pieces.zip(old.chunks(PIECE));
        let changed = pieces.filter_map(|((at, new), old)| (new != old).then_some((at, new)));
        let changed = Vec::from_iter(changed);
        drop(old);
        for (at, piece) in &changed {
            self.reserve(*at, piece.len())?;
        }
        self.write(0, &self.table.with_spare(kind::RAW_DATA).0)?;
        for (at, piece) in changed {
            self.file.write_all_at(piece, at)?;
        }
        self.read_back(span.start, bytes)
    }

    /// Gives a sparse image room for a piece, so that a full disk stops an update before it has cost
    /// the spare slot its release.
    #[cfg(target_os = "linux")]
    fn reserve(&self, at: u64, length: usize) -> Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        if !self.file.metadata()?.is_file() {
            return Ok(());
        }
        match fallocate(&self.file, FallocateFlags::KEEP_SIZE, at, length as u64) {
            // The write itself will then tell.
            Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Other systems have no call for it.
    #[cfg(not(target_os = "linux"))]
    fn reserve(&self, _at: u64, _length: usize) -> Result<()> {
        Ok(())
    }
}
