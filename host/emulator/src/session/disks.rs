//! What QEMU gets as a drive: the file of `--disk`, or an SD card with that file as its third partition.
//!
//! A card is a VMDK descriptor, which joins files end to end. So nothing of the user's is copied, and
//! each write reaches their file at once, as it does on a board with PCI.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_card::data;
use bartizan_card::disk::{self, SECTOR};
use bartizan_pack::Root;

/// An SD card reports its size in these. What Linux wrote to the rest of the last one would be lost.
const UNIT: u64 = 512 << 10;

/// A file, and QEMU's name for its format.
pub(super) struct Drive {
    pub path: PathBuf,
    pub format: &'static str,
}

impl Drive {
    /// The file at `path`, as it is.
    pub fn raw(path: &Path) -> Result<Self> {
        let path =
            (path.canonicalize()).with_context(|| format!("cannot use {}", path.display()))?;
        let format = "raw";
        Ok(Self { path, format })
    }

    /// A card that holds `parts` end to end.
    pub fn card<'a>(parts: impl IntoIterator<Item = &'a Path>, folder: &Path) -> Result<Self> {
        let mut text = "# Disk DescriptorFile\nversion=1\nCID=fffffffe\nparentCID=ffffffff\n\
                        createType=\"monolithicFlat\"\n"
            .to_owned();
        let mut add = |name: &str, bytes: u64| {
            text += &format!("RW {} FLAT \"{name}\" 0\n", bytes / SECTOR as u64);
        };
        let mut length = 0;
        for (number, part) in parts.into_iter().enumerate() {
            // The descriptor has no way to quote a name.
            let name = format!("card.{number}");
            symlink(Self::raw(part)?.path, folder.join(&name))?;
            let bytes = part.metadata()?.len();
            add(&name, bytes);
            length += bytes;
        }
        // QEMU takes only a card whose size is a power of two.
        let rest = length.next_power_of_two() - length;
        if rest > 0 {
            File::create_new(folder.join("card.rest"))?.set_len(rest)?;
            add("card.rest", rest);
        }
        let path = folder.join("card.vmdk");
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        let format = "vmdk";
        Ok(Self { path, format })
    }
}

/// Writes all of a card that starts as `card` does but for its third partition, which is `disk`.
pub(super) fn new_card(
    mut card: Vec<u8>,
    root: Option<&Root>,
    disk: Option<&Path>,
    folder: &Path,
) -> Result<PathBuf> {
    let length =
        |path: &Path| disk_length(path).with_context(|| format!("cannot use {}", path.display()));
    disk::add_partitions(&mut card, root, disk.map(length).transpose()?)?;
    let slots = folder.join("card.slots");
    File::create_new(&slots)
        .and_then(|file| data::write_card(&file, &card, root, None))
        .with_context(|| format!("cannot write {}", slots.display()))?;
    Ok(slots)
}

fn disk_length(path: &Path) -> Result<u64> {
    let length = bartizan_files::open(path)?.metadata()?.len();
    ensure!(
        length > 0 && length.is_multiple_of(UNIT),
        "a disk on an SD card is a whole number of 512 KiB; `truncate -s %512K` rounds a file up"
    );
    Ok(length)
}
