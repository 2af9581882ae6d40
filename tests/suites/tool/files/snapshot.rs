//! The whole contents of a folder, kept in memory so that it can be compared and put back.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use bartizan_harness::Result;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const BLOCK: usize = 4096;

/// A file, without its blocks of zeros: a card has hundreds of megabytes of those.
#[derive(PartialEq)]
pub struct Sparse {
    length: u64,
    blocks: Vec<(u64, Vec<u8>)>,
}

impl Sparse {
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut blocks = Vec::new();
        let mut end = 0;
        loop {
            let start = match seek(&file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(Self { length, blocks }),
                start => start?,
            };
            end = seek(&file, SeekFrom::Hole(start))?;
            let start = start - start % BLOCK as u64;
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start)?;
            for (at, block) in (start..).step_by(BLOCK).zip(bytes.chunks(BLOCK)) {
                if *block != [0; BLOCK][..block.len()] {
                    blocks.push((at, block.to_vec()));
                }
            }
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.length as usize];
        for (at, block) in &self.blocks {
            bytes[*at as usize..][..block.len()].copy_from_slice(block);
        }
        bytes
    }
}

#[derive(PartialEq)]
pub enum Entry {
    Folder { mode: u32 },
    Link(PathBuf),
    File { mode: u32, contents: Sparse },
}

/// Everything in a folder, by its path from there.
pub struct Snapshot(pub BTreeMap<String, Entry>);

impl Snapshot {
    pub fn of(root: &Path) -> Result<Self> {
        let mut entries = BTreeMap::new();
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let path = entry?.path();
                let metadata = path.symlink_metadata()?;
                let mode = metadata.permissions().mode();
                let entry = if metadata.is_symlink() {
                    Entry::Link(path.read_link()?)
                } else if metadata.is_dir() {
                    folders.push(path.clone());
                    Entry::Folder { mode }
                } else {
                    let contents = Sparse::read(&path)?;
                    Entry::File { mode, contents }
                };
                entries.insert(path.strip_prefix(root)?.display().to_string(), entry);
            }
        }
        Ok(Self(entries))
    }

    /// The paths at which the two differ.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let only_there = other.0.keys().filter(|name| !self.0.contains_key(*name));
        let names = self.0.keys().chain(only_there).map(String::as_str);
        (names.filter(|name| self.0.get(*name) != other.0.get(*name))).collect()
    }

    /// Makes `root` as it was.
    pub fn restore(&self, root: &Path) -> Result<()> {
        let present = Self::of(root)?;
        let mut changed = self.differences(&present);
        changed.sort_unstable();
        for name in changed.iter().rev() {
            match present.0.get(*name) {
                Some(Entry::Folder { .. }) => fs::remove_dir(root.join(name))?,
                Some(_) => fs::remove_file(root.join(name))?,
                None => {}
            }
        }
        for name in changed {
            let path = root.join(name);
            match self.0.get(name) {
                Some(Entry::Link(target)) => symlink(target, path)?,
                Some(Entry::Folder { mode }) => {
                    fs::create_dir(&path)?;
                    fs::set_permissions(path, Permissions::from_mode(*mode))?;
                }
                Some(Entry::File { mode, contents }) => {
                    let file = File::create_new(path)?;
                    file.set_permissions(Permissions::from_mode(*mode))?;
                    file.set_len(contents.length)?;
                    for (at, block) in &contents.blocks {
                        file.write_all_at(block, *at)?;
                    }
                }
                None => {}
            }
        }
        Ok(())
    }
}
