//! Runs programs from Debian packages that are unpacked in the cache, and not installed.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian;

/// A command that starts `program` from the `PATH`, or else from Debian's `package`.
pub fn tool(program: &str, package: &str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut installed = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(Into::into));
    if let Some(folder) = installed.find(|folder| folder.join(program).is_file()) {
        return Ok(Command::new(folder.join(program)));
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
pub(crate) fn use_libraries(command: &mut Command, root: &Path) {
    let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut path = OsString::from(root.join("usr").join(&libraries));
    path.push(":");
    path.push(root.join(&libraries));
    command.env("LD_LIBRARY_PATH", path);
}
