//! The digests of the files in a root file system or an initramfs.
//!
//! Each file gets the path and the digest that the measurer on the device will report for it.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bartizan_abi::measure::Digest;
use bartizan_program::compression::{self, without_padding};
use cpio::NewcReader;
use sha2::{Digest as _, Sha256};

/// The most that the compressed parts of an initramfs may expand to, in all.
const MAX_EXPANDED: u64 = 2 << 30;

/// A regular file: its absolute path inside the tree, and its digest.
pub type Found = (Vec<u8>, Digest);

/// The SHA-256 of all that `file` has left.
pub fn digest(mut file: impl Read) -> io::Result<Digest> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    Ok(hash.finalize().into())
}

/// Every regular file under `root`, by name. It follows no link, and stays on one file system.
pub fn in_folder(root: &Path) -> io::Result<Vec<Found>> {
    let named = |path: &Path, error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    };
    let device = fs::metadata(root)?.dev();
    let mut folders = vec![root.to_owned()];
    let mut found = Vec::new();
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|error| named(&folder, error))? {
            let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            if metadata.is_dir() && metadata.dev() == device {
                folders.push(path);
            } else if metadata.is_file() {
                let digest = bartizan_files::open(&path)
                    .and_then(digest)
                    .map_err(|error| named(&path, error))?;
                let name = path
                    .strip_prefix(root)
                    .map_err(io::Error::other)?
                    .as_os_str();
                found.push(([b"/", name.as_bytes()].concat(), digest));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// Every regular file in `newc` archives that are joined end to end, each plain or compressed.
///
/// A compressed file in an archive, such as a module, has the digest of its stored bytes. Those are
/// what the measurer reads when the file is opened.
pub fn in_initramfs(bytes: &[u8]) -> io::Result<Vec<Found>> {
    let mut rest = without_padding(without_bootconfig(bytes));
    let mut room = MAX_EXPANDED;
    let mut found = Vec::new();
    while !rest.is_empty() {
        if compression::is_compressed(rest) {
            let expanded;
            (expanded, rest) = compression::expand_prefix(rest, room).map_err(io::Error::other)?;
            room -= expanded.len() as u64;
            let mut inner = without_padding(&expanded);
            while !inner.is_empty() {
                inner = archive(inner, &mut found)?;
            }
        } else {
            rest = archive(rest, &mut found)?;
        }
    }
    if found.is_empty() {
        return Err(io::Error::other("it holds no files"));
    }
    Ok(found)
}

/// Drops the settings that `bootconfig` appends for Linux. Their size, a checksum and a mark follow
/// them.
fn without_bootconfig(initramfs: &[u8]) -> &[u8] {
    let archives = || {
        let marked = initramfs.strip_suffix(b"#BOOTCONFIG\n")?;
        let (summed, _checksum) = marked.split_last_chunk::<4>()?;
        let (rest, size) = summed.split_last_chunk()?;
        rest.get(..rest.len().checked_sub(u32::from_le_bytes(*size) as usize)?)
    };
    archives().unwrap_or(initramfs)
}

/// Adds the files of the archive that starts `input`, and returns what follows it and its padding.
fn archive<'a>(mut input: &'a [u8], found: &mut Vec<Found>) -> io::Result<&'a [u8]> {
    if !matches!(input, [b'0', b'7', b'0', b'7', b'0', b'1' | b'2', ..]) {
        return Err(io::Error::other(
            "it is not a `newc` cpio archive, plain or compressed by gzip, zstd, xz or lz4",
        ));
    }
    let files = entries(&mut input)
        .map_err(|cause| io::Error::other(format!("it is a damaged cpio archive ({cause})")))?;
    found.extend(files);
    Ok(without_padding(input))
}

/// Reads up to an archive's trailer.
///
/// Hard links share an inode number, and only one of them need carry the contents. As in Linux, the
/// last that has any gives them to all, and inode numbers mean nothing past the trailer.
fn entries(input: &mut &[u8]) -> io::Result<Vec<Found>> {
    const KIND: u32 = 0o170_000;
    const REGULAR: u32 = 0o100_000;
    let mut files = Vec::new();
    let mut linked = HashMap::new();
    loop {
        let mut file = NewcReader::new(&mut *input)?;
        let entry = file.entry().clone();
        if entry.mode() & KIND == REGULAR {
            let digest = digest(&mut file)?;
            let inode =
                (entry.nlink() > 1).then(|| (entry.dev_major(), entry.dev_minor(), entry.ino()));
            if let Some(inode) = inode.filter(|_| entry.file_size() > 0) {
                linked.insert(inode, digest);
            }
            let name = entry.name().trim_start_matches("./");
            files.push((format!("/{}", name.trim_start_matches('/')), inode, digest));
        }
        file.finish()?;
        if entry.is_trailer() {
            break;
        }
    }
    let files = files.into_iter().map(|(name, inode, own)| {
        let shared = inode.and_then(|inode| linked.get(&inode).copied());
        (name.into(), shared.unwrap_or(own))
    });
    Ok(files.collect())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_tree_and_its_archives_have_the_same_files() -> io::Result<()> {
        let root = tempfile::tempdir()?;
        fs::create_dir(root.path().join("bin"))?;
        fs::write(root.path().join("bin/a b"), "one")?;
        std::os::unix::fs::symlink("/", root.path().join("out"))?;
        let expected = [(b"/bin/a b".to_vec(), Sha256::digest("one").into())];
        assert_eq!(in_folder(root.path())?, expected);

        let mut file = cpio::NewcBuilder::new("./bin/a b")
            .mode(0o100_755)
            .write(Vec::new(), 3);
        file.write_all(b"one")?;
        let plain = cpio::newc::trailer(file.finish()?)?;
        let joined = [&plain[..], &[0; 99], &plain].concat();
        assert_eq!(
            in_initramfs(&joined)?,
            [expected.clone(), expected].concat()
        );
        assert!(in_initramfs(&plain[..120]).is_err() && in_initramfs(b"\x28\xB5\x2F\xFD").is_err());
        Ok(())
    }
}
