//! The little that shutting the ports takes, read from a file that may be wrong in any other way.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bartizan_files::text;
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
    /// value is an error if the file may mean a port that is not among them.
    pub fn salvage(path: &Path) -> (Self, Result<()>) {
        let folder = path.parent().unwrap_or(Path::new(""));
        let fault = match File::read(path).and_then(check_ports) {
            Ok(file) => return (Self::of(&file, folder), Ok(())),
            Err(fault) => fault,
        };
        let mut outline = Self::of(&File::default(), folder);
        // If this fails, `fault` says why.
        if let Ok(bytes) = bartizan_files::read(path, file::MAX_FILE) {
            outline.glean(&text::normalise(&text::decode_lossy(&bytes)), folder);
        }
        (outline, Err(fault))
    }

    /// Takes every `port` in a file that is wrong, under whatever heading. Shutting one too many
    /// does less harm than leaving one open.
    fn glean(&mut self, text: &str, folder: &Path) {
        let parse = |text| DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
        let document = parse(text);
        if let Some(table) = file::string(&document, "table")
            && check_table(table).is_ok()
        {
            table.clone_into(&mut self.table);
        }
        if let Some(state) = file::string(&document, "state") {
            self.state = Some(folder.join(state));
        }
        self.add_ports(&document);
        // The parser drops a table whose heading is damaged or repeated.
        for line in text.lines().filter(|line| line.contains("port")) {
            self.add_ports(&parse(line));
        }
    }

    fn add_ports(&mut self, value: &DeValue<'_>) {
        let port = file::string(value, "port").map(str::trim);
        let port = port.filter(|port| check_interface(port).is_ok());
        self.ports.extend(port.map(str::to_owned));
        for (_, inner) in value.as_table().into_iter().flatten() {
            self.add_ports(inner.get_ref());
        }
    }
}

/// Refuses a file with an entry whose port is in doubt.
fn check_ports(file: File) -> Result<File> {
    if let Some((name, fault)) = file.unreadable.first_key_value() {
        bail!("device {name:?}: {fault}");
    }
    for (name, device) in &file.device {
        let checked = device.port.as_deref().map_or(Ok(()), check_interface);
        checked.with_context(|| format!("the port of device {name:?}"))?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn salvage(entries: &[u8]) -> (Vec<String>, bool) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("proxy.toml");
        let start = b"version = 1\n# port = 'old'\n[device.a]\nport = 'eth1'\n";
        std::fs::write(&path, [start, entries].concat()).unwrap();
        let (outline, read) = Outline::salvage(&path);
        (Vec::from_iter(outline.ports), read.is_ok())
    }

    #[test]
    fn a_mistake_is_reported_and_hides_no_port() {
        let both = ["eth1", "eth2"].map(String::from).to_vec();
        assert_eq!(salvage(b"[device.b]\nport = 'eth2'"), (both.clone(), true));
        for entries in [
            &b"[devices.b]\nport = 'eth2'"[..],
            b"[device.b.7]\nport = 'eth2'",
            b"[device.a]\nport = 'eth2'",
            b"[device.b\nport = 'eth2'",
            b"port = 'eth2'",
            b"[device.b]\nport = 'eth2 '",
            b"[device.b]\nport = eth2",
            b"[device.b]\nport = 'eth2' # K\xFChlung",
        ] {
            let shown = entries.escape_ascii();
            assert_eq!(salvage(entries), (both.clone(), false), "{shown}");
        }
        let misspelt = salvage(b"[device.b]\nprot = 'eth2'");
        assert_eq!(misspelt, (both[..1].to_vec(), false));
    }
}
