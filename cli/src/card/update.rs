//! The `update` and `roll-back` commands, which never write to the slot that boots.
//!
//! An update hides the spare slot, fills it, reads it back, and only then has the two change places.
//! The first step and the last are each a write of one sector.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_pack::System;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::disk::{Record, SECTOR};
use super::{Files, check_has_card, check_identity, files_without_identity, slot};
use crate::parts::Sources;
use crate::{keys, output, progress};

/// What to update, and with what.
#[derive(clap::Args)]
pub struct Args {
    /// The system file of the new release
    system: PathBuf,
    /// The card's device, with nothing on it mounted, or its image
    card: PathBuf,
    /// Where to write the release's reference values [default: beside the system file, under a
    /// name that only this release has]
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    sources: Sources,
}

/// A card that nobody else is using.
struct Card {
    file: File,
    record: Record,
}

impl Card {
    fn open(path: &Path) -> Result<Self> {
        let kind = path.metadata()?.file_type();
        ensure!(
            kind.is_file() || kind.is_block_device(),
            "it is neither a disk nor a file"
        );
        // With this flag, Linux refuses a disk of which a partition is mounted.
        let exclusive = if kind.is_file() {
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
            .map_err(|_| anyhow!("another update is using it"))?;
        let (length, mut start) = (file.seek(SeekFrom::End(0))?, [0; SECTOR]);
        file.read_at(&mut start, 0)?;
        let record = Record::parse(&start, length)?;
        Ok(Self { file, record })
    }

    fn read(&self, span: Range<u64>) -> Result<Vec<u8>> {
        // What the medium holds, and not what this machine remembers having written.
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed)?;
        let mut bytes = vec![0; (span.end - span.start) as usize];
        self.file.read_exact_at(&mut bytes, span.start)?;
        Ok(bytes)
    }

    fn files(&self, slot: usize) -> Result<Files> {
        slot::files(&mut self.read(self.record.span(slot))?)
    }

    /// Returns once the medium has been seen to hold `bytes`.
    fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, at)?;
        self.file.sync_all()?;
        let is_whole = self.read(at..at + bytes.len() as u64)? == bytes;
        ensure!(
            is_whole,
            "it does not hold what was written; the card may be worn out"
        );
        Ok(())
    }
}

/// Puts a release on a card, with the identity that the card has.
pub fn run(args: &Args) -> Result<()> {
    let mut system = System::load(&args.system)?;
    check_has_card(&system)?;
    update(&mut system, args).with_context(|| format!("cannot update {}", args.card.display()))?;
    progress("Updated", args.card.display());
    keys::note_development(&system);
    Ok(())
}

fn update(system: &mut System, args: &Args) -> Result<()> {
    let card = Card::open(&args.card)?;
    let identity = card.files(0)?.remove(IDENTITY);
    if system.monitors().next().is_some() {
        let none = "it has no identity for the monitor; write a new card with `bartizan image`";
        check_identity(system, identity.as_ref().context(none)?).context("its identity")?;
    }
    let image = args.sources.pack(system)?;
    let mut files = files_without_identity(system, &image, &args.sources)?;
    files.extend(identity.map(|bytes| (IDENTITY.to_owned(), bytes)));
    let spare = card.record.span(1);
    let mut slot = vec![0; (spare.end - spare.start) as usize];
    slot::fill(
        &mut slot,
        usize::from(spare.start > card.record.span(0).start),
        &files,
    )
    .with_context(|| format!("a slot has {} MiB", slot.len() >> 20))?;

    let name = format!(
        "{}.reference",
        hex::encode(&Sha256::digest(image.bytes())[..4])
    );
    let reference = (args.reference.clone()).unwrap_or_else(|| args.system.with_extension(name));
    output::write_reference(&image, &reference)?;
    card.write(0, &card.record.with_spare_hidden().0)?;
    card.write(spare.start, &slot)?;
    card.write(0, &card.record.swapped().0)
}

/// Makes the spare slot the one that boots, if it holds a whole release.
pub fn roll_back(path: &Path) -> Result<()> {
    let swap = || {
        let card = Card::open(path)?;
        ensure!(
            card.record.has_files(1) && card.files(1)?.contains_key(BOOT_IMAGE),
            "its spare slot holds no whole release"
        );
        card.write(0, &card.record.swapped().0)
    };
    swap().with_context(|| format!("cannot roll {} back", path.display()))?;
    progress("Rolled back", path.display());
    Ok(())
}
