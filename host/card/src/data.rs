//! A card's third partition, which holds the user's data, and so outlasts a new `card.img`.
//!
//! Without `--disk` it is copied from the old card. `--disk` replaces it only if that loses nothing: if
//! it is still what an earlier `--disk` put there, or is the same as the new disk. To tell, the card's
//! second sector, which no partition has, holds a stamp: `STAMP` and that disk's SHA-256.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::card::{BOOTING, DATA, ROOT_HEADER, ROOTS, SECTOR, SPARE, Table, kind};
use bartizan_abi::measure::Digest;
use bartizan_pack::Root;
use sha2::{Digest as _, Sha256};

use crate::enrol::Enrolment;
use crate::{disk, medium, release, roots, slot};

/// How a stamp of version 1 starts.
const STAMP: [u8; 16] = *b"BARTIZAN DISK 1\0";
const CHUNK: usize = 1 << 16;

/// The `card.img` that an earlier `image` wrote.
pub struct OldCard {
    file: File,
    length: u64,
    table: Table,
    stamp: Option<Digest>,
}

impl OldCard {
    /// `None` if `path` has no such card.
    pub fn at(path: &Path) -> Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let open = || {
            let start = bartizan_files::read_start(path, 2 * SECTOR as u64)?;
            let file = bartizan_files::open(path)?;
            ensure!(file.try_lock_shared().is_ok(), "an update is using it");
            let length = file.metadata()?.len();
            let Ok(table) = disk::parse(&start, length) else {
                return Ok(None);
            };
            let stamp = start[SECTOR..].strip_prefix(&STAMP);
            Ok(Some(Self {
                file,
                length,
                table,
                stamp: stamp.and_then(<[u8]>::first_chunk).copied(),
            }))
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Refuses a card in whose slots a user has changed anything, or that a board has made its own.
    pub fn check_edits(&self) -> Result<()> {
        let enrolment = Enrolment::of(|at| medium::read(&self.file, at..at + SECTOR as u64))?;
        ensure!(
            !matches!(enrolment, Enrolment::Sealed),
            "a board has sealed its identity on it; put a release on it with `bartizan update`, or pass --overwrite"
        );
        for slot in (0..2).filter(|&slot| self.table.has_files(slot)) {
            let bytes = medium::read(&self.file, self.table.span(slot))?;
            // A slot that is no file system has nothing to lose.
            let files = slot::files(&bytes).unwrap_or_default();
            release::refuse_edit(release::edits(&files).first().copied())?;
        }
        Ok(())
    }
}

/// What a third partition is to hold: part of a file.
pub struct Data {
    file: File,
    span: Range<u64>,
    origin: Origin,
}

enum Origin {
    Disk,
    OldCard { stamp: Option<Digest> },
}

impl Data {
    /// Its size in bytes.
    pub fn length(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// Whether it comes from the old card.
    pub fn is_kept(&self) -> bool {
        matches!(self.origin, Origin::OldCard { .. })
    }

    /// Shows `each` the pieces, with their offsets, and returns the digest of them all.
    fn read(&self, mut each: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<Digest> {
        let mut hash = Sha256::new();
        let mut buffer = vec![0; CHUNK];
        for at in self.span.clone().step_by(CHUNK) {
            let chunk = &mut buffer[..(self.span.end - at).min(CHUNK as u64) as usize];
            self.file.read_exact_at(chunk, at)?;
            hash.update(&*chunk);
            each(at - self.span.start, chunk)?;
        }
        Ok(hash.finalize().into())
    }

    fn digest(&self) -> io::Result<Digest> {
        self.read(|_, _| Ok(()))
    }
}

/// The third partition of the card that is to replace `old`, given the file of `--disk`.
pub fn choose(
    old: Option<OldCard>,
    disk: Option<File>,
    may_overwrite: bool,
) -> Result<Option<Data>> {
    let disk = match disk {
        Some(file) => Some(Data {
            span: 0..file.metadata()?.len(),
            file,
            origin: Origin::Disk,
        }),
        None => None,
    };
    let Some(old) = old else {
        return Ok(disk);
    };
    let span = old.table.span(DATA);
    let can_be_kept =
        old.table.kind(DATA) == kind::LINUX && !span.is_empty() && span.end <= old.length;
    let is_fourth_ours = old.table.span(ROOTS).is_empty() || old.table.root(BOOTING).is_some();
    ensure!(
        may_overwrite || is_fourth_ours && (span.is_empty() || can_be_kept),
        "it has a partition that `image` did not make; \
         choose another folder with --output, or drop that with --overwrite"
    );
    if !can_be_kept {
        return Ok(disk);
    }
    let kept = Data {
        file: old.file,
        span,
        origin: Origin::OldCard { stamp: old.stamp },
    };
    let Some(disk) = disk else {
        return Ok(Some(kept));
    };
    if !may_overwrite {
        let digest = kept.digest()?;
        ensure!(
            Some(digest) == old.stamp || digest == disk.digest()?,
            "its third partition may hold data that is nowhere else; \
             leave --disk out to keep that, or replace it with --overwrite"
        );
    }
    Ok(Some(disk))
}

/// Fills the empty `file` with `card`, and then `root` and `data`, for which that has the partitions.
/// Runs of zeros take no room.
pub fn write_card(
    file: &File,
    card: &[u8],
    root: Option<&Root>,
    data: Option<&Data>,
) -> io::Result<()> {
    static ZEROS: [u8; CHUNK] = [0; _];
    let write = |at: u64, chunk: &[u8]| {
        if *chunk == ZEROS[..chunk.len()] {
            return Ok(());
        }
        file.write_all_at(chunk, at)
    };
    let table = disk::parse(card, card.len() as u64).map_err(io::Error::other)?;
    let end = table.span(ROOTS).end.max(card.len() as u64);
    file.set_len(end + data.map_or(0, Data::length))?;
    for (at, chunk) in (0..).step_by(CHUNK).zip(card.chunks(CHUNK)) {
        write(at, chunk)?;
    }
    for slot in [BOOTING, SPARE]
        .into_iter()
        .filter_map(|slot| table.root(slot))
    {
        write(slot.start, &roots::header(&table, &slot).0)?;
    }
    if let Some((root, slot)) = root.zip(table.root(BOOTING)) {
        let copied = roots::read(root, |offset, piece| {
            let mut chunks = (slot.start + ROOT_HEADER + offset..)
                .step_by(CHUNK)
                .zip(piece.chunks(CHUNK));
            Ok(chunks.try_for_each(|(at, chunk)| write(at, chunk))?)
        });
        copied.map_err(|error| io::Error::other(format!("{error:#}")))?;
    }
    let Some(data) = data else {
        return Ok(());
    };
    let digest = data.read(|at, chunk| write(end + at, chunk))?;
    let stamp = match data.origin {
        Origin::Disk => Some(digest),
        Origin::OldCard { stamp } => stamp,
    };
    stamp.map_or(Ok(()), |digest| {
        write(SECTOR as u64, &[&STAMP[..], &digest].concat())
    })
}
