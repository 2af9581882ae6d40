//! The little that shutting the ports takes, read from a file that may be wrong in any other way.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use toml::de::{DeTable, DeValue};

use super::file::{self, File};
use super::{check_interface, check_table};

/// Which ports a file names, and where the proxy that serves it keeps its things.
pub struct Outline {
    /// The name of the gate's nftables tables.
    pub table: String,
    /// The database, beside which the guarded ports are listed.
    pub state: Option<PathBuf>,
    /// The interfaces that devices name.
    pub ports: BTreeSet<String>,
}

impl Outline {
    /// That of `file`, whose paths start from `folder`.
    pub fn of(file: &File, folder: &Path) -> Self {
        let ports = file
            .device
            .values()
            .filter_map(|device| device.port.clone());
        Self {
            table: file.table.clone(),
            state: file.state.as_ref().map(|state| folder.join(state)),
            ports: ports.filter(|port| check_interface(port).is_ok()).collect(),
        }
    }

    /// Takes what can be understood of the file at `path`, with defaults for the rest. The second
    /// value is an error if anything had to be skipped.
    pub fn salvage(path: &Path) -> (Self, Result<()>) {
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut outline = Self::of(&File::default(), folder);
        let text = match file::read_text(path) {
            Ok(text) => text,
            Err(error) => return (outline, Err(error)),
        };
        let (document, errors) = DeTable::parse_recoverable(&text);
        let document = DeValue::Table(document.into_inner());
        if let Some(table) =
            file::string(&document, "table").filter(|table| check_table(table).is_ok())
        {
            outline.table = table.to_owned();
        }
        if let Some(state) = file::string(&document, "state") {
            outline.state = Some(folder.join(state));
        }
        let devices = document
            .get("device")
            .and_then(|it| it.get_ref().as_table());
        let ports = devices
            .into_iter()
            .flatten()
            .filter_map(|(_, device)| file::string(device.get_ref(), "port"));
        outline.ports = ports
            .filter(|port| check_interface(port).is_ok())
            .map(str::to_owned)
            .collect();
        let error = errors.into_iter().next();
        (outline, error.map_or(Ok(()), |error| Err(error.into())))
    }
}
