//! Walks an ext2, ext3 or ext4 file system by inode.
//!
//! The library reads folders and files, and compares the checksums of metadata. Two modules check
//! what it would take on trust, before it sees that.

mod extents;
mod superblock;

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::Digest;
use bartizan_attestation::files::Found;
use bartizan_attestation::printable;
use ext4plus::prelude::{Ext4, Ext4Read, File, Inode, InodeFlags, PathBuf, ReadDir};
use sha2::{Digest as _, Sha256};

use self::superblock::Superblock;
use crate::budget::Budget;
use crate::kind::MOUNT;
use crate::region::Region;

type InodeNumber = NonZeroU32;

const ROOT: InodeNumber = InodeNumber::new(2).unwrap();

impl Ext4Read for Region {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(self.fill(offset, buffer)?)
    }
}

/// Every regular file of the file system in `region`.
pub fn list(region: &Region, budget: &mut Budget) -> Result<Vec<Found>> {
    let superblock = Superblock::read(region)?;
    budget.bytes(superblock.descriptors_size())?;
    let volume = Ext4::load(Box::new(region.clone()))
        .with_context(|| format!("its ext file system cannot be read; {MOUNT}"))?;
    let mut walk = Walk {
        pending: vec![(Vec::new(), ROOT)],
        region,
        superblock,
        volume,
        budget,
        folders: HashSet::new(),
        digests: HashMap::new(),
        found: Vec::new(),
    };
    while let Some((path, number)) = walk.pending.pop() {
        let shown = if path.is_empty() { b"/" } else { &path[..] };
        (walk.visit(&path, number)).with_context(|| printable(shown).to_string())?;
    }
    Ok(walk.found)
}

struct Walk<'a> {
    region: &'a Region,
    superblock: Superblock,
    volume: Ext4,
    budget: &'a mut Budget,
    pending: Vec<(Vec<u8>, InodeNumber)>,
    /// Those that have been read.
    folders: HashSet<InodeNumber>,
    /// A file with many names, as BusyBox has, is hashed and charged for once.
    digests: HashMap<InodeNumber, Digest>,
    found: Vec<Found>,
}

impl Walk<'_> {
    fn visit(&mut self, path: &[u8], number: InodeNumber) -> Result<()> {
        if let Some(digest) = self.digests.get(&number) {
            self.found.push((path.into(), *digest));
            return Ok(());
        }
        let raw = self.superblock.inode(self.region, number.get())?;
        let inode = Inode::read(&self.volume, number)?;
        let kind = inode.file_type();
        if !kind.is_dir() && !kind.is_regular_file() {
            return Ok(());
        }
        // The library names the flag for folders, but files have it too.
        let is_encrypted = inode.flags().contains(InodeFlags::DIRECTORY_ENCRYPTED);
        ensure!(
            !is_encrypted,
            "it is encrypted; unlock it, and list that folder"
        );
        self.budget.bytes(inode.size_in_bytes())?;
        let block_size = self.superblock.block_size;
        extents::check(self.region, &raw, block_size, self.budget)?;
        if kind.is_dir() {
            return self.read_folder(path, &inode);
        }

        let mut file = File::open_inode(&self.volume, inode)?;
        let mut hash = Sha256::new();
        let mut block = vec![0; block_size as usize];
        while let count @ 1.. = file.read_bytes(&mut block)? {
            hash.update(&block[..count]);
        }
        let digest = hash.finalize().into();
        self.digests.insert(number, digest);
        self.found.push((path.into(), digest));
        Ok(())
    }

    fn read_folder(&mut self, path: &[u8], inode: &Inode) -> Result<()> {
        ensure!(
            self.folders.insert(inode.index),
            "this folder is in two places; repair a copy with `e2fsck -f`"
        );
        for entry in ReadDir::new(self.volume.clone(), inode, PathBuf::empty())? {
            let entry = entry?;
            let name = entry.file_name();
            if name != "." && name != ".." {
                let path = [path, b"/", name.as_ref()].concat();
                self.budget.entry(&path)?;
                self.pending.push((path, entry.inode));
            }
        }
        Ok(())
    }
}
