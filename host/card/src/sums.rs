//! A record of the files that a command wrote, by which it later knows them and finds damage.
//!
//! The file is a heading that has the version, and then lines that `sha256sum --check` takes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::Digest;
use bartizan_attestation::files;
use hex::FromHex;
use sha2::{Digest as _, Sha256};

const HEADING: &str = "# SHA-256 of the files that Bartizan wrote, version 1";
/// Hundreds of times what a record needs.
const MAX_FILE: u64 = 1 << 20;

/// The digest of each file, by its name.
#[derive(Debug, PartialEq, Eq)]
pub struct Sums(BTreeMap<String, Digest>);

impl Sums {
    /// The record of these names and contents.
    pub fn of<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Self {
        let entry = |(name, bytes): (&str, _)| (name.to_owned(), Sha256::digest(bytes).into());
        Self(files.into_iter().map(entry).collect())
    }

    /// `None` if there is no such file, or it is empty.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        match bartizan_files::read(path, MAX_FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
            Ok(file) if file.is_empty() => Ok(None),
            Ok(file) => Self::decode(&file).map(Some),
        }
    }

    /// Reads a record from the bytes of its file.
    pub fn decode(file: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(file);
        let mut lines = text.lines();
        ensure!(lines.next() == Some(HEADING), "it lacks its heading");
        let entry = |line: &str| {
            let (digits, name) = line.split_once("  ")?;
            Some((name.to_owned(), Digest::from_hex(digits).ok()?))
        };
        let entries: Option<_> = lines.map(entry).collect();
        entries.map(Self).context("it has a damaged line")
    }

    /// The bytes of its file.
    pub fn encode(&self) -> Vec<u8> {
        let line = |(name, digest)| format!("{}  {name}\n", hex::encode(digest));
        format!("{HEADING}\n{}", String::from_iter(self.0.iter().map(line))).into()
    }

    /// The names of the files, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether `bytes` are what was written as `name`.
    pub fn lists(&self, name: &str, bytes: &[u8]) -> bool {
        self.0.get(name) == Some(&Sha256::digest(bytes).into())
    }

    /// Whether the file at `path` is what was written as `name`.
    pub fn lists_file(&self, name: &str, path: &Path) -> bool {
        /// No file that is recorded comes near this.
        const LARGEST: u64 = 2 << 30;
        let found = || bartizan_files::open_stream(path, LARGEST).and_then(files::digest);
        let matches = |digest| path.is_file() && found().is_ok_and(|found| found == digest);
        self.0.get(name).copied().is_some_and(matches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_is_read_and_is_written_the_same() {
        const SAMPLE: &[u8] = b"# SHA-256 of the files that Bartizan wrote, version 1\n\
            ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  a b\n";
        let sums = Sums::decode(SAMPLE).unwrap();
        assert!(sums.lists("a b", b"abc") && !sums.lists("a b", b"abd"));
        assert_eq!(Sums::of([("a b", &b"abc"[..])]).encode(), SAMPLE);
        assert!(Sums::decode(&SAMPLE[1..]).is_err() && Sums::decode(&SAMPLE[..70]).is_err());
    }
}
