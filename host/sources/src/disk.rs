//! Disks with a partition table.
//!
//! Each partition is listed, or gets a note that says why not. One that may hold Linux's programs
//! in a format that cannot be read is an error.

pub mod ext;
mod table;

use anyhow::{Context, Result, bail, ensure};

use self::table::Partition;
use crate::budget::Budget;
use crate::kind::{self, Kind};
use crate::listing::Listing;
use crate::region::Region;

/// Lists the `chosen` partitions of `disk`, or all if none is chosen.
pub fn list(disk: &Region, chosen: &[u32], budget: &mut Budget) -> Result<Listing> {
    let partitions = table::partitions(disk)?;
    for number in chosen {
        let exists = partitions.iter().any(|it| it.number == *number);
        ensure!(exists, "it has no partition {number}");
    }
    let mut listing = Listing::default();
    for partition in partitions {
        let number = partition.number;
        let outcome = if chosen.is_empty() || chosen.contains(&number) {
            add(disk, &partition, &mut listing, budget)
        } else {
            Ok("not listed: it was not chosen".into())
        };
        let outcome = outcome.with_context(|| format!("partition {number}"))?;
        listing.notes.push(format!("partition {number}: {outcome}"));
    }
    ensure!(
        !listing.files.is_empty(),
        "it has no ext2, ext3 or ext4 partition with files in it ({})",
        listing.notes.join("; ")
    );
    Ok(listing)
}

/// Adds the files of `partition` to `listing`, and says what was done.
fn add(
    disk: &Region,
    partition: &Partition,
    listing: &mut Listing,
    budget: &mut Budget,
) -> Result<String> {
    const OTHERS: &str = "`--partition` chooses the others";
    // An image may be trimmed to the end of its last file system, which checks its own length.
    let present = disk.length().saturating_sub(partition.offset);
    ensure!(present > 0, "it starts past the end of the image");
    let region = disk.part(partition.offset, partition.length.min(present))?;
    let why = match Kind::of(&region.first(kind::START)?) {
        Kind::Ext => {
            let files = ext::list(&region, budget)?;
            let count = files.len();
            listing.files.extend(files);
            let plural = if count == 1 { "" } else { "s" };
            return Ok(format!("listed {count} file{plural}"));
        }
        Kind::Unreadable(format) => bail!("it is {}; {} ({OTHERS})", format.name, format.remedy),
        Kind::Partitioned => bail!("it is a disk in itself; copy it out, and list that ({OTHERS})"),
        Kind::Fat => "it is FAT, which is taken to hold boot files",
        Kind::Swap => "it is swap space",
        Kind::Zeros => "it starts with zeros, and so has no file system",
        Kind::Tar | Kind::Deb | Kind::Cpio | Kind::Text | Kind::Unknown => {
            "it has no file system of a known kind"
        }
    };
    Ok(format!("not listed: {why}"))
}
