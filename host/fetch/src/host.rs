//! Runs programs from Debian packages that are unpacked in the cache, and not installed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian;

/// A command that starts `program`, if it is installed.
pub fn installed(program: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(Into::into));
    let mut paths = folders.map(|folder| folder.join(program));
    paths.find(|path| path.is_file()).map(Command::new)
}

/// A command that starts `program` from the `PATH`, or else from Debian's `package`.
pub fn tool(program: &str, package: &str) -> Result<Command> {
    if let Some(command) = installed(program) {
        return Ok(command);
    }
    let root = debian::host_package(package);
    let root =
        root.with_context(|| format!("{program} is not installed, and cannot be fetched"))?;
    let places = ["usr/lib/chromium", "usr/bin", "usr/sbin", "bin", "sbin"]
        .map(|folder| root.join(folder).join(program));
    let found = places.into_iter().find(|path| path.is_file());
    let mut command = Command::new(found.with_context(|| format!("{package} has no {program}"))?);
    use_libraries(&mut command, &root);
    Ok(command)
}

/// Lets `command` find the libraries of the packages that are unpacked at `root`.
pub fn use_libraries(command: &mut Command, root: &Path) {
    let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = [root.join("usr").join(&libraries), root.join(&libraries)];
    // A library may name a private folder in there by its absolute path, as PulseAudio's does.
    let entries = fs::read_dir(&usual[0]).into_iter().flatten().flatten();
    let private = BTreeSet::from_iter(
        entries
            .map(|entry| entry.path())
            .filter(|path| path.is_dir()),
    );
    let folders = Vec::from_iter(usual.iter().chain(&private).map(|path| path.as_os_str()));
    command.env("LD_LIBRARY_PATH", folders.join(":".as_ref()));
}
