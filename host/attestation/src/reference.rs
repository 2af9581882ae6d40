//! Reference values: what a device that boots one image must list. The file is JSON.

use std::path::Path;

use bartizan_abi::measure::Digest;
use bartizan_files::text;
use serde::{Deserialize, Serialize};

use crate::allow::AllowList;
use crate::error::Error;
use crate::omissions::Omissions;

/// One entry that the hypervisor makes at boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measured {
    /// Its name.
    pub name: String,
    /// Its digest.
    #[serde(with = "hex")]
    pub sha256: Digest,
}

/// The reference values of one release.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reference {
    /// [`Self::VERSION`], or an earlier one.
    pub version: u32,
    /// How the list starts.
    pub boot: Vec<Measured>,
    /// The files in the image's initramfs archives, which any allow-list takes in.
    pub carried: AllowList,
    /// The system file's allow-list, if it has one.
    pub allowed: Option<AllowList>,
    /// The checks that the image does without, whatever the allow-lists are. Version 1 does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub omitted: Option<Omissions>,
}

impl Reference {
    /// The version that `pack` writes.
    pub const VERSION: u32 = 2;

    /// The longest file.
    pub const MAX_FILE: u64 = 256 << 20;

    /// Reads a file that `pack` wrote.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::decode(&bartizan_files::read(path, Self::MAX_FILE)?)
    }

    /// Reads that file's bytes.
    pub fn decode(file: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let foreign = |cause| {
            Error(format!(
                "it is not a reference file from `bartizan pack`: {cause}"
            ))
        };
        let file = text::decode_lossy(file);
        let reference: Self = match serde_json::from_str(&file).map_err(foreign)? {
            Versioned {
                version: 1..=Self::VERSION,
            } => serde_json::from_str(&file).map_err(foreign)?,
            Versioned { version } => {
                return Err(Error(format!(
                    "it has version {version}, and this release reads 1 to {}",
                    Self::VERSION
                )));
            }
        };
        if reference.boot.is_empty() {
            return Err(Error("it lists nothing under `boot`".into()));
        }
        if reference.version > 1 && reference.omitted.is_none() {
            return Err(Error("it lacks `omitted`".into()));
        }
        Ok(reference)
    }

    /// The file's contents.
    pub fn encode(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings and lists") + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored files. Neither ever changes.
    const VERSION_1: &str = include_str!("../samples/version-1.reference");
    const VERSION_2: &str = include_str!("../samples/version-2.reference");

    fn load(text: &str) -> Result<Reference, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Reference::load(file.path())
    }

    #[test]
    fn a_file_of_each_version_is_read_whole() {
        for (sample, omitted) in [(VERSION_1, None), (VERSION_2, Some(18))] {
            let reference = load(sample).unwrap();
            assert_eq!(reference.encode(), sample);
            assert_eq!(reference.omitted.map(|set| set.iter().count()), omitted);
        }
    }

    #[test]
    fn a_file_that_could_pass_for_omitting_less_than_it_does_is_refused() {
        for (from, to, cause) in [
            (r#""omitted""#, r#""other""#, "lacks `omitted`"),
            (r#""kprobes""#, r#""novel""#, "unknown variant `novel`"),
            (r#""version": 2"#, r#""version": 3"#, "it has version 3"),
        ] {
            let error = load(&VERSION_2.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
