//! The files of a saved image, by name. No name leads out of the folder or the tar that holds them.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bartizan_attestation::printable;

use crate::archive::{Content, absolute};
use crate::region::Region;
use crate::tree::{Tree, split};

const MAX_LINKS: usize = 8;

pub enum Store<'a> {
    /// By its canonical path.
    Folder(PathBuf),
    /// A tar that is not compressed, and what it holds.
    Archive(Region, &'a Tree),
}

impl Store<'_> {
    pub fn folder(path: &Path) -> io::Result<Self> {
        path.canonicalize().map(Self::Folder)
    }

    /// Whether a regular file has `name`. A root file system may have anything else there.
    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(match self {
            Self::Folder(root) => match root.join(name).symlink_metadata() {
                Ok(metadata) => metadata.is_file(),
                Err(error) if error.kind() == ErrorKind::NotFound => false,
                Err(error) => return Err(error).context(name.to_owned()),
            },
            Self::Archive(_, tree) => {
                matches!(tree.get(&absolute(name.as_bytes())), Some(Content::File(_)))
            }
        })
    }

    /// The file with `name`. Docker stores a layer that comes twice as a link to the first.
    pub fn open(&self, name: &str) -> Result<Region> {
        let opened = match self {
            Self::Folder(root) => in_folder(root, name),
            Self::Archive(tar, tree) => in_archive(tar, tree, name),
        };
        opened.with_context(|| printable(name.as_bytes()).to_string())
    }
}

fn in_folder(root: &Path, name: &str) -> Result<Region> {
    let path = root.join(name).canonicalize()?;
    ensure!(path.starts_with(root), "it leads out of the image's folder");
    Ok(Region::whole(bartizan_files::open(path)?)?)
}

fn in_archive(tar: &Region, tree: &Tree, name: &str) -> Result<Region> {
    let mut path = absolute(name.as_bytes());
    for _ in 0..MAX_LINKS {
        match tree.get(&path) {
            Some(Content::File(file)) => return Ok(tar.part(file.offset, file.length)?),
            Some(Content::SymbolicLink(target)) => {
                path = absolute(&[split(&path).0, b"/", target].concat());
            }
            _ => bail!("the archive has no such file"),
        }
    }
    bail!("it is a loop of links")
}
