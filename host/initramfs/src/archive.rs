//! A file tree in memory, and its `newc` cpio form.
//!
//! Entries are written in name order, owned by root and dated zero. A name sorts after each of
//! its prefixes, so Linux meets every directory before its contents.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use cpio::newc::{self, Builder, ModeFileType};

/// Linux's `NAME_MAX` and `PATH_MAX`. It skips an entry that exceeds them without a word.
const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4096;

/// One entry of the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Directory,
    Data(Vec<u8>),
    Program(Vec<u8>),
    Link(&'static str),
    /// The device that Linux opens as init's standard streams.
    Console,
}

impl Node {
    pub fn text(text: &str) -> Self {
        Self::Data(text.into())
    }
}

#[derive(Default)]
pub struct Archive {
    nodes: BTreeMap<String, Node>,
}

impl Archive {
    /// Adds `node` at the absolute `path`, with its parent directories. A file replaces a file.
    pub fn add(&mut self, path: &str, node: Node) -> Result<()> {
        let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
        let name = path
            .strip_prefix('/')
            .filter(|name| name.split('/').all(plain))
            .with_context(|| format!("{path:?} is not a plain absolute path"))?;
        ensure!(
            path.len() < PATH_MAX && name.split('/').all(|part| part.len() <= NAME_MAX),
            "{path:?} is too long for Linux"
        );
        for (end, _) in name.match_indices('/') {
            self.insert(&name[..end], Node::Directory)?;
        }
        self.insert(name, node)
    }

    fn insert(&mut self, name: &str, node: Node) -> Result<()> {
        if let Some(old) = self.nodes.get(name) {
            ensure!(
                (*old == Node::Directory) == (node == Node::Directory),
                "/{name} would be both a file and a directory in the initramfs"
            );
        }
        self.nodes.insert(name.to_owned(), node);
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        for (inode, (name, node)) in (1..).zip(&self.nodes) {
            let header = Builder::new(name).ino(inode);
            let (header, kind, contents): (_, _, &[u8]) = match node {
                Node::Directory => (header.mode(0o755), ModeFileType::Directory, &[]),
                Node::Data(bytes) => (header.mode(0o644), ModeFileType::Regular, bytes),
                Node::Program(bytes) => (header.mode(0o755), ModeFileType::Regular, bytes),
                Node::Link(to) => (header.mode(0o777), ModeFileType::Symlink, to.as_bytes()),
                Node::Console => {
                    let header = header.mode(0o600).rdev_major(5).rdev_minor(1);
                    (header, ModeFileType::Char, &[])
                }
            };
            let size = u32::try_from(contents.len())
                .with_context(|| format!("/{name} is too large for an initramfs"))?;
            let mut entry = header.set_mode_file_type(kind).write(&mut output, size);
            entry.write_all(contents)?;
            entry.finish()?;
        }
        Ok(newc::trailer(output)?)
    }
}
