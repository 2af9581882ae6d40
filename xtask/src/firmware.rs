//! Gathers the built programs in one folder, so that `bartizan` can work without a checkout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan::{progress, workspace};

/// Builds everything that runs on a device, and the proxy, and copies it into `folder`.
pub fn gather(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for package in workspace::packages()? {
        let for_tests = package
            .manifest
            .starts_with(workspace::root().join("tests"));
        let runs_on_devices = package.target.is_some() && !for_tests;
        if package.binaries.is_empty() || !(runs_on_devices || package.name == "bartizan-proxy") {
            continue;
        }
        for program in package.build(None)? {
            let copy = folder.join(program.file_name().context("a binary has no name")?);
            fs::copy(&program, &copy)
                .with_context(|| format!("cannot write {}", copy.display()))?;
            progress("Wrote", copy.display());
        }
    }
    Ok(())
}
