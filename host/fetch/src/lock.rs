//! The lock file, which records exactly which of Debian's packages a system is packed from.
//!
//! It is the system file's name with `.lock` added. Replacing the extension instead would claim
//! other tools' files, such as `Cargo.lock`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bartizan_files::text;
use bartizan_pack::System;
use bartizan_process::progress;
use serde::{Deserialize, Serialize};

use crate::debian::{self, Package, Part};
use crate::linux;

const VERSION: i64 = 1;
const HEADING: &str =
    "# The Debian packages that this system is packed from. `bartizan lock` renews them.";
/// Hundreds of times what a system needs.
const MAX_SIZE: u64 = 1 << 20;

/// The packages of each part, by the part's name.
type Parts = BTreeMap<String, Vec<Package>>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: i64,
    parts: Parts,
}

/// Gives a system its Debian parts: those that are recorded, and otherwise current ones.
pub struct Lock {
    /// The system file, if the system came from one. Otherwise nothing is recorded.
    system: Option<PathBuf>,
    /// What the lock file holds.
    recorded: Parts,
    /// What it should hold.
    parts: Parts,
}

impl Lock {
    /// Reads the lock file of `system`, if there is one.
    pub fn of(system: &System) -> Result<Self> {
        let recorded = match system.file().map(path_for) {
            Some(path) if path.symlink_metadata().is_ok() => read(&path).with_context(|| {
                let name = path.display();
                format!("cannot use {name} as a lock file; restore it, or move it away")
            })?,
            _ => Parts::new(),
        };
        // A part that the system no longer names must not come back, years old, when it next does.
        let named = Vec::from_iter(parts_of(system).iter().map(Part::to_string));
        let mut parts = recorded.clone();
        parts.retain(|name, _| named.contains(name));
        Ok(Self {
            system: system.file().map(Path::to_owned),
            recorded,
            parts,
        })
    }

    /// The folder that holds the files of `part`.
    pub fn unpacked(&mut self, part: Part<'_>) -> Result<PathBuf> {
        let name = part.to_string();
        if let Some((system, packages)) = self.system.as_ref().zip(self.parts.get(&name)) {
            return debian::unpacked(packages).with_context(|| {
                format!(
                    "{} asks for an exact {name} (`bartizan lock {}` moves on to Debian's current one)",
                    path_for(system).display(),
                    system.display()
                )
            });
        }
        let packages = part.recent()?;
        let folder = debian::unpacked(&packages)?;
        self.parts.insert(name, packages);
        Ok(folder)
    }

    /// Writes the lock file, if it has changed. A system in a read-only folder can still be packed.
    pub fn save(&self) -> Result<()> {
        let is_read_only = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            matches!(
                kind,
                Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
            )
        };
        match self.write() {
            Err(error) if is_read_only(&error) => {
                let risk = "packing again may take other packages";
                progress("Unlocked", format_args!("{error:#}; {risk}"));
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn write(&self) -> Result<()> {
        let changed = self.system.as_ref().filter(|_| self.parts != self.recorded);
        let Some(path) = changed.map(|system| path_for(system)) else {
            return Ok(());
        };
        bartizan_files::replace(&path, encode(&self.parts)?, bartizan_files::SHARED)
            .with_context(|| format!("cannot write {}", path.display()))?;
        for (name, packages) in &self.parts {
            let was = match self.recorded.get(name) {
                Some(old) if old == packages => continue,
                Some(old) => format!(", from {}", old[0].version),
                None => String::new(),
            };
            progress(
                "Locked",
                format_args!("{name} at {}{was}", packages[0].version),
            );
        }
        progress("Wrote", path.display());
        Ok(())
    }
}

/// The `lock` command: records what Debian has today. A failure leaves the file as it was.
pub fn renew(system: &System) -> Result<()> {
    let file = system.file();
    let file = file.context("a lock file goes beside a system file, and this is not a file")?;
    let mut lock = Lock::of(system)?;
    for part in parts_of(system) {
        lock.parts.insert(part.to_string(), part.today()?);
    }
    if lock.parts == lock.recorded {
        if lock.parts.is_empty() {
            progress("Unchanged", "as this system takes nothing from Debian")
        } else {
            progress("Unchanged", path_for(file).display())
        }
    }
    lock.write()
}

/// Everything of Debian's that goes into the boot image or onto the card.
fn parts_of(system: &System) -> Vec<Part<'_>> {
    let kernels = system.debian_series().into_iter().map(Part::Kernel);
    let busybox = system.has_generated_initramfs().then_some(linux::BUSYBOX);
    let boot_loader = (system.board().card.as_ref()).map(|card| Part::BootLoader(&card.package));
    kernels.chain(busybox).chain(boot_loader).collect()
}

/// The lock file of the system file `system`.
pub fn path_for(system: &Path) -> PathBuf {
    let mut path = system.as_os_str().to_owned();
    path.push(".lock");
    path.into()
}

fn read(path: &Path) -> Result<Parts> {
    let bytes = bartizan_files::read(path, MAX_SIZE)?;
    decode(&text::normalise(&text::decode(&bytes)?))
}

fn decode(text: &str) -> Result<Parts> {
    let at_line = |cause: toml::de::Error| {
        let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        anyhow::anyhow!("line {line}: {}", cause.message())
    };
    let table: toml::Table = text.parse().map_err(at_line)?;
    match table.get("version").and_then(toml::Value::as_integer) {
        Some(VERSION) => {}
        Some(other) => bail!("it has version {other}, and this bartizan reads version {VERSION}"),
        None => bail!("it lacks `version = {VERSION}`"),
    }
    let Stored { parts, .. } = toml::from_str(text).map_err(at_line)?;
    for (name, packages) in &parts {
        ensure!(!packages.is_empty(), "{name:?} has no packages");
        packages.iter().try_for_each(Package::check)?;
    }
    Ok(parts)
}

fn encode(parts: &Parts) -> Result<String> {
    let stored = Stored {
        version: VERSION,
        parts: parts.clone(),
    };
    Ok(format!("{HEADING}\n{}", toml::to_string(&stored)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../fixtures/version-1.toml.lock");

    #[test]
    fn a_lock_of_version_1_is_read_however_it_was_saved_and_is_written_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let windows = format!("\u{FEFF}{}", SAMPLE.replace('\n', "\r\n"));
        let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [SAMPLE.as_bytes(), windows.as_bytes(), &wide] {
            std::fs::write(&file, bytes).unwrap();
            let parts = read(file.path()).unwrap();
            assert_eq!(parts["debian:7.3-cloud"].len(), 4);
            assert_eq!(parts["busybox-static"][0].version, "1:1.35.0-4+deb12u1+b1");
            assert_eq!(encode(&parts).unwrap(), SAMPLE);
        }
        assert!(decode(&encode(&Parts::new()).unwrap()).unwrap().is_empty());
    }

    #[test]
    fn a_damaged_or_foreign_lock_is_refused_with_its_fault() {
        for (text, fault) in [
            (String::new(), "lacks `version"),
            ("version = 1".into(), "missing field `parts`"),
            ("version = 1\nparts.a = []".into(), "no packages"),
            (SAMPLE.replace("version = 1", "version = 2"), "version 2"),
            (SAMPLE.replace("version = 1", "<<<<<<< HEAD"), "line 2"),
            (SAMPLE.replace("sha256", "sha"), "unknown field"),
            (SAMPLE.replace("sha256 = \"", "sha256 = \"00"), "64 hex"),
            (SAMPLE.replace("pool/", "pool/../"), "Debian's pool"),
            (SAMPLE.replace("name = \"", "name = \"../"), "not the name"),
        ] {
            let error = decode(&text).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }
}
