//! The file of guarded ports, beside the database.
//!
//! The database has the same names. This copy is what shuts the ports at the host's boot, and when
//! the database cannot be opened.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const MAX_FILE: u64 = 16 << 20;
const HEADING: &str =
    "# The ports that bartizan-proxy keeps shut. `bartizan-proxy free` takes one out.\n";

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    ports: BTreeSet<String>,
}

pub fn path_beside(database: &Path) -> PathBuf {
    database.with_added_extension("ports")
}

/// None, if there is no such file.
pub fn read(path: &Path) -> Result<BTreeSet<String>> {
    let read = || match bartizan_files::read(path, MAX_FILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeSet::new()),
        bytes => decode(&bytes?),
    };
    read().with_context(|| format!("cannot read the guarded ports from {}", path.display()))
}

fn decode(bytes: &[u8]) -> Result<BTreeSet<String>> {
    let file: File =
        toml::from_slice(bytes).map_err(|error| anyhow::anyhow!("{}", error.message()))?;
    ensure!(
        file.version == VERSION,
        "it has version {}, not {VERSION}",
        file.version
    );
    Ok(file.ports)
}

pub fn write(path: &Path, ports: &BTreeSet<String>) -> Result<()> {
    let file = File {
        version: VERSION,
        ports: ports.clone(),
    };
    let text = HEADING.to_owned() + &toml::to_string_pretty(&file)?;
    bartizan_files::replace(path, text, bartizan_files::SHARED)
        .with_context(|| format!("cannot write the guarded ports to {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_a_file_that_was_cut_short_is_not() {
        let sample = "version = 1\nports = [\n    \"enx02425a\",\n    \"eth1\",\n]\n";
        assert_eq!(
            Vec::from_iter(decode(sample.as_bytes()).unwrap()),
            ["enx02425a", "eth1"]
        );
        for length in 0..sample.len() - 1 {
            assert!(decode(&sample.as_bytes()[..length]).is_err(), "{length}");
        }
    }
}
