//! The digests of the files in a root file system or an initramfs.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bartizan_abi::measure::Digest;
use cpio::NewcReader;
use flate2::bufread::GzDecoder;
use sha2::{Digest as _, Sha256};

/// The most that a compressed archive may expand to.
const MAX_EXPANDED: u64 = 4 << 30;

/// A regular file: its absolute path inside the tree, and its digest.
pub type Found = (Vec<u8>, Digest);

fn digest(mut file: impl Read) -> io::Result<Digest> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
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
    let (device, mut folders, mut found) =
        (fs::metadata(root)?.dev(), vec![root.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|error| named(&folder, error))? {
            let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            if metadata.is_dir() && metadata.dev() == device {
                folders.push(path);
            } else if metadata.is_file() {
                let digest = File::open(&path)
                    .and_then(digest)
                    .map_err(|error| named(&path, error))?;
                let name = path.strip_prefix(root).unwrap_or(&path).as_os_str();
                found.push(([b"/", name.as_bytes()].concat(), digest));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// Every regular file in `newc` archives that are joined end to end, each plain or gzipped.
pub fn in_initramfs(mut bytes: &[u8]) -> io::Result<Vec<Found>> {
    let mut found = Vec::new();
    while skip_padding(&mut bytes)? {
        if bytes.starts_with(b"\x1F\x8B") {
            let mut inner = io::BufReader::new(GzDecoder::new(&mut bytes).take(MAX_EXPANDED));
            while skip_padding(&mut inner)? {
                archive(&mut inner, &mut found)?;
            }
        } else if bytes.starts_with(b"0707") {
            archive(&mut bytes, &mut found)?;
        } else {
            return Err(io::Error::other(
                "it is not a cpio archive, plain or gzipped",
            ));
        }
    }
    Ok(found)
}

/// Returns whether anything follows.
fn skip_padding(input: &mut impl BufRead) -> io::Result<bool> {
    while input.fill_buf()?.first() == Some(&0) {
        input.consume(1);
    }
    Ok(!input.fill_buf()?.is_empty())
}

fn archive(input: &mut impl Read, found: &mut Vec<Found>) -> io::Result<()> {
    const KIND: u32 = 0o170_000;
    const REGULAR: u32 = 0o100_000;
    loop {
        let mut file = NewcReader::new(&mut *input)?;
        let entry = file.entry().clone();
        if entry.mode() & KIND == REGULAR {
            let name = entry
                .name()
                .trim_start_matches("./")
                .trim_start_matches('/');
            found.push((format!("/{name}").into(), digest(&mut file)?));
        }
        file.finish()?;
        if entry.is_trailer() {
            return Ok(());
        }
    }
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
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packed.write_all(&plain)?;
        let joined = [&plain[..], &[0; 99], &packed.finish()?].concat();
        assert_eq!(
            in_initramfs(&joined)?,
            [expected.clone(), expected].concat()
        );
        assert!(in_initramfs(&plain[..120]).is_err() && in_initramfs(b"\x28\xB5\x2F\xFD").is_err());
        Ok(())
    }
}
