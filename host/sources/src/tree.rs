//! The files that unpacking a tar, or the layers of an image in turn, would leave.
//!
//! Nothing is unpacked, and no symbolic link is followed: a path is only a key.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use bartizan_attestation::files::Found;
use bartizan_attestation::printable;

use crate::archive::{Content, Member};

/// The start of the name of a whiteout, which removes the rest of that name from the lower layers.
const WHITEOUT: &[u8] = b".wh.";
/// The whiteout that removes all that the lower layers have in its folder.
const OPAQUE: &[u8] = b".wh..wh..opq";

/// What is at each path. Hard links have been resolved.
#[derive(Default)]
pub struct Tree(BTreeMap<Vec<u8>, Content>);

impl Tree {
    /// Unpacks a plain archive, in which a whiteout is a file like any other.
    pub fn of(members: Vec<Member>) -> Result<Self> {
        let mut tree = Self::default();
        for member in members {
            tree.add(member)?;
        }
        Ok(tree)
    }

    /// Puts an image's layer on top. Its whiteouts hide only what is below it, wherever they come
    /// among its members.
    pub fn add_layer(&mut self, members: Vec<Member>) -> Result<()> {
        let mut others = Vec::new();
        for member in members {
            let (folder, name) = split(&member.path);
            if name == OPAQUE {
                self.empty(folder);
            } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
                let path = [folder, b"/", hidden].concat();
                self.empty(&path);
                self.0.remove(&path);
            } else {
                others.push(member);
            }
        }
        others.into_iter().try_for_each(|member| self.add(member))
    }

    pub fn get(&self, path: &[u8]) -> Option<&Content> {
        self.0.get(path)
    }

    pub fn into_files(self) -> Vec<Found> {
        let files = self.0.into_iter().filter_map(|entry| match entry {
            (path, Content::File(file)) => Some((path, file.digest)),
            _ => None,
        });
        files.collect()
    }

    fn add(&mut self, Member { path, mut content }: Member) -> Result<()> {
        if let Content::HardLink(target) = &content {
            content = match self.0.get(target) {
                Some(linked) => linked.clone(),
                None => bail!(
                    "{} is a hard link to {}, which it does not hold",
                    printable(&path),
                    printable(target)
                ),
            };
        }
        // A member implies the folders above it, and those replace a file.
        let mut above = split(&path).0;
        while !above.is_empty() && !self.0.contains_key(above) {
            above = split(above).0;
        }
        if let Some(replaced @ Content::File(_)) = self.0.get_mut(above) {
            *replaced = Content::Folder;
        }
        if !matches!(content, Content::Folder) {
            ensure!(!path.is_empty(), "its root is not a folder");
            self.empty(&path);
        }
        self.0.insert(path, content);
        Ok(())
    }

    /// Removes all that is under `folder`.
    fn empty(&mut self, folder: &[u8]) {
        // `0` is the byte after `/`.
        let under = [folder, b"/"].concat()..[folder, b"0"].concat();
        self.0.extract_if(under, |_, _| true).for_each(drop);
    }
}

/// The folder and the last name of `path`. The root's path is empty.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}
