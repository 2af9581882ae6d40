//! Runs programs from Debian packages that are unpacked in the cache, and not installed.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{command, debian};

/// A command that starts `program` from the `PATH`, or else from Debian's `package`.
pub fn tool(program: &str, package: &str) -> Result<Command> {
    if command::output(Command::new(program).arg("--version")).is_ok() {
        return Ok(Command::new(program));
    }
    let root = debian::host_package(package);
    let root =
        root.with_context(|| format!("{program} is not installed, and cannot be fetched"))?;
    let mut command = Command::new(root.join("usr/bin").join(program));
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
