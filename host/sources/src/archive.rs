//! Reads a tar in one pass, and hashes each file as it goes by.

mod input;
mod pax;
mod sparse;

use std::io::{self, Read};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bartizan_abi::measure::Digest;
use bartizan_attestation::{files, printable};
use tar::{Archive, Entry, EntryType};

use self::input::Input;
use self::pax::Records;
use crate::budget::Budget;

const BLOCK: u64 = 512;

pub struct Member {
    /// As [`absolute`] makes it.
    pub path: Vec<u8>,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    File(File),
    Folder,
    /// To a path as [`absolute`] makes it.
    HardLink(Vec<u8>),
    /// To a target as it was written. Hard links to it share the bytes.
    SymbolicLink(Rc<[u8]>),
    /// A device or a FIFO.
    Special,
}

#[derive(Clone)]
pub struct File {
    pub digest: Digest,
    /// Where its bytes start in the expanded archive. They follow on from there unless it is sparse.
    pub offset: u64,
    pub length: u64,
}

/// How an archive is known to be whole.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// By the zeros that end it. Without them, one that was cut between two members would pass.
    Marked,
    /// By a digest. Some tools end a layer with the last byte of its last file.
    Verified,
}

/// The members of the tar in `input`, in order. Reads `input` to its end.
pub fn members(input: impl Read, end: End, budget: &mut Budget) -> Result<Vec<Member>> {
    let input = Input::new(input);
    let mut archive = Archive::new(&input);
    let mut entries = archive.entries()?;
    let mut members = Vec::new();
    loop {
        let (entry, headers) = input.recording(|| entries.next());
        budget.bytes(headers.len() as u64)?;
        let Some(entry) = entry else { break };
        ensure!(!input.has_ended(), "it is cut short");
        // The library's errors quote the archive's bytes.
        let mut entry = entry.map_err(|cause| {
            let cause = cause.to_string();
            anyhow!("it is a damaged tar: {}", printable(cause.as_bytes()))
        })?;
        let records = Records::among(&headers)?;
        let named = records.get("GNU.sparse.name").or(records.get("path"));
        let path = absolute(&named.map_or_else(|| entry.path_bytes(), Into::into));
        budget.entry(&path)?;
        let content = content(&mut entry, &records, budget);
        ensure!(!input.has_ended(), "it is cut short");
        let content = content.with_context(|| printable(&path).to_string())?;
        members.extend(content.map(|content| Member { path, content }));
    }
    ensure!(
        end == End::Verified || !input.has_ended(),
        "it is cut short"
    );
    // This also makes a decompressor compare its checksum.
    let mut rest = input.into_rest();
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = rest.read(&mut buffer)? {
        budget.bytes(count as u64)?;
        ensure!(
            end == End::Verified || buffer[..count].iter().all(|&byte| byte == 0),
            "data follows the end of its tar; if archives were joined, give each by itself"
        );
    }
    Ok(members)
}

/// Reads all of `entry`. Returns nothing if it only describes the archive.
fn content(
    entry: &mut Entry<'_, impl Read>,
    records: &Records<'_>,
    budget: &mut Budget,
) -> Result<Option<Content>> {
    budget.bytes(entry.size())?;
    let target = records.get("linkpath").map(Into::into);
    let target = target.or(entry.link_name_bytes()).unwrap_or_default();
    budget.name(&target)?;
    let content = match entry.header().entry_type() {
        // The oldest format marks a folder only by its name.
        EntryType::Regular if entry.size() == 0 && entry.path_bytes().ends_with(b"/") => {
            Some(Content::Folder)
        }
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let digest = match sparse::digest(entry, records, budget)? {
                Some(digest) => digest,
                None => files::digest(&mut *entry)?,
            };
            Some(Content::File(File {
                digest,
                offset: entry.raw_file_position(),
                length: entry.size(),
            }))
        }
        EntryType::Link => Some(Content::HardLink(absolute(&target))),
        EntryType::Symlink => Some(Content::SymbolicLink(target.as_ref().into())),
        EntryType::Directory => Some(Content::Folder),
        EntryType::Char | EntryType::Block | EntryType::Fifo => Some(Content::Special),
        EntryType::XGlobalHeader => None,
        // GNU tar's folder in an incremental dump, and its volume label.
        other if other.as_byte() == b'D' => Some(Content::Folder),
        other if other.as_byte() == b'V' => None,
        other => bail!(
            "its type `{}` is not known; unpack the archive, and list that folder",
            printable(&[other.as_byte()])
        ),
    };
    io::copy(entry, &mut io::sink())?;
    Ok(content)
}

/// `path` from the root, with a slash before each name. `..` stops at the root, whose path is empty.
pub fn absolute(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    let slashed = names.into_iter().flat_map(|name| [b"/", name]);
    slashed.flatten().copied().collect()
}
