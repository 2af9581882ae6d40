//! Hands a source to the reader for its kind.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use bartizan_attestation::{SavedList, files, printable};
use bartizan_program::compression::{self, without_padding};

use crate::archive::{self, End};
use crate::budget::{Budget, MAX_BYTES};
use crate::container::{self, Store};
use crate::kind::{self, Kind};
use crate::listing::Listing;
use crate::region::Region;
use crate::tree::Tree;
use crate::{deb, disk, expand};

/// An initramfs is read whole, as Linux reads it.
const MAX_INITRAMFS: u64 = 2 << 30;

/// Lists the source at `path`, which may be a pipe. If it is a disk and `partitions` has any
/// numbers, only those are listed.
pub fn list(path: &Path, partitions: &[u32]) -> Result<Listing> {
    let budget = &mut Budget::default();
    if path.metadata()?.is_dir() {
        let listing = match container::list(&Store::folder(path)?, budget)? {
            Some(listing) => listing,
            None => files::in_folder(path)?.into(),
        };
        return checked(listing);
    }
    let stored = open(path)?;
    let start = stored.first(kind::START)?;
    let expanded = expand::expanded(&stored)?;
    let is_compressed = expanded.is_some();
    let kind = match (expanded, Kind::of(&start)) {
        (Some(expanded), _) => kind_within(expanded)?,
        // Only an initramfs comes in lz4's legacy format, or after zeros.
        (None, Kind::Unknown) if compression::is_compressed(without_padding(&start)) => Kind::Cpio,
        (None, Kind::Zeros) => Kind::Cpio,
        (None, kind) => kind,
    };
    // For the formats that are not read in order.
    let seekable = |limit| {
        if is_compressed {
            return Region::spool(expand::contents(&stored)?, limit);
        }
        Ok(stored.clone())
    };
    checked(match kind {
        Kind::Tar => {
            let members = archive::members(expand::contents(&stored)?, End::Marked, budget)?;
            tar(Tree::of(members)?, || seekable(MAX_BYTES), budget)?
        }
        // A package that only depends on others is no mistake among many.
        Kind::Deb => return deb::list(&seekable(MAX_BYTES)?, budget),
        Kind::Ext => disk::ext::list(&seekable(MAX_BYTES)?, budget)?.into(),
        Kind::Partitioned => disk::list(&seekable(MAX_BYTES)?, partitions, budget)?,
        Kind::Cpio => files::in_initramfs(&stored.all(MAX_INITRAMFS)?)?.into(),
        Kind::Text => saved_list(&seekable(SavedList::MAX_FILE)?.all(SavedList::MAX_FILE)?)?,
        Kind::Unreadable(format) => bail!("it is {}; {}", format.name, format.remedy),
        Kind::Fat => bail!("it is a FAT file system; {}", kind::MOUNT),
        Kind::Swap | Kind::Zeros | Kind::Unknown => {
            bail!("it is not a tar, a Debian package, a disk image, an initramfs or an allow-list")
        }
    })
}

/// Opens a file or a block device. Anything else is copied into a file, but no more of it than its
/// kind may have, since it may never end.
fn open(path: &Path) -> Result<Region> {
    let mut file = File::open(path)?;
    let file_type = file.metadata()?.file_type();
    if file_type.is_file() || file_type.is_block_device() {
        return Ok(Region::whole(file)?);
    }
    let mut start = Vec::new();
    file.by_ref().take(kind::START).read_to_end(&mut start)?;
    let limit = match Kind::of(&start) {
        Kind::Cpio | Kind::Zeros => MAX_INITRAMFS,
        Kind::Text => SavedList::MAX_FILE,
        _ => MAX_BYTES,
    };
    Region::spool(start.chain(file), limit)
}

fn kind_within(expanded: impl Read) -> Result<Kind> {
    let mut start = Vec::new();
    let outcome = expanded.take(kind::START).read_to_end(&mut start);
    let kind = Kind::of(&start);
    // An initramfs may go on in another format, and its own reader reports any damage.
    if kind != Kind::Cpio {
        outcome?;
    }
    Ok(kind)
}

/// Lists the images in a tar that holds any, or else its own files.
fn tar(
    tree: Tree,
    seekable: impl FnOnce() -> Result<Region>,
    budget: &mut Budget,
) -> Result<Listing> {
    let has = |mark| tree.get(format!("/{mark}").as_bytes()).is_some();
    if container::MARKS.into_iter().any(has)
        && let Some(listing) = container::list(&Store::Archive(seekable()?, &tree), budget)?
    {
        return Ok(listing);
    }
    Ok(tree.into_files().into())
}

fn saved_list(file: &[u8]) -> Result<Listing> {
    let saved = SavedList::parse(file)?;
    let mut listing = Listing::from(saved.files);
    if saved.is_signed {
        let note = "the signature of its DSSE envelope was not checked";
        listing.notes.push(note.into());
    }
    if saved.other_hashes > 0 {
        let count = saved.other_hashes;
        let note = format!("not listed: its digests of other hashes than SHA-256 ({count})");
        listing.notes.push(note);
    }
    if !saved.excludes.is_empty() {
        let count = saved.excludes.len();
        let note = format!("not listed: its excludes ({count}), which only a policy can hold");
        listing.notes.push(note);
    }
    Ok(listing)
}

/// Refuses a listing of nothing, and points out an image that was taken for mere files.
fn checked(mut listing: Listing) -> Result<Listing> {
    ensure!(!listing.files.is_empty(), "it holds no files");
    for (path, _) in &listing.files {
        if let Some(folder) = path.strip_suffix(b"/oci-layout") {
            let folder = printable(folder);
            let note =
                format!("not listed: what is in the image at {folder}/; give that by itself");
            listing.notes.push(note);
        }
    }
    Ok(listing)
}
