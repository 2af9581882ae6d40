//! Reference values: what a device that boots one image must list. The file is JSON.

use std::path::Path;

use bartizan_abi::measure::Digest;
use bartizan_files::text;
use serde::{Deserialize, Serialize};

use crate::allow::AllowList;
use crate::error::Error;

const MAX_FILE: u64 = 256 << 20;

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
    /// [`Self::VERSION`].
    pub version: u32,
    /// How the list starts.
    pub boot: Vec<Measured>,
    /// The files in the image's initramfs archives, which any allow-list takes in.
    pub carried: AllowList,
    /// The system file's allow-list, if it has one.
    pub allowed: Option<AllowList>,
}

impl Reference {
    /// The version of the file.
    pub const VERSION: u32 = 1;

    /// Reads a file that `pack` wrote.
    pub fn load(path: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let foreign = |cause| {
            Error(format!(
                "it is not a reference file from `bartizan pack`: {cause}"
            ))
        };
        let file = bartizan_files::read(path, MAX_FILE)?;
        let file = text::decode_lossy(&file);
        let reference: Self = match serde_json::from_str(&file).map_err(foreign)? {
            Versioned {
                version: Self::VERSION,
            } => serde_json::from_str(&file).map_err(foreign)?,
            Versioned { version } => {
                return Err(Error(format!(
                    "it has version {version}, not {}",
                    Self::VERSION
                )));
            }
        };
        if reference.boot.is_empty() {
            return Err(Error("it lists nothing under `boot`".into()));
        }
        Ok(reference)
    }

    /// The file's contents.
    pub fn encode(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings and lists") + "\n"
    }
}
