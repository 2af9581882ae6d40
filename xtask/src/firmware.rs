//! Gathers the built programs in one folder, so that `bartizan` can work without a checkout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan::{progress, workspace};

/// Ends the name of a hypervisor that disturbs its guests on purpose, for tests.
const TEST_VARIANT: &str = "-stressed";

/// Builds everything that runs on a device, and the proxy, and copies it into `folder`.
pub fn gather(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for package in workspace::packages()? {
        let for_tests = package
            .manifest
            .starts_with(workspace::root().join("tests"));
        let runs_on_devices = package.target.is_some() && !for_tests;
        if !(runs_on_devices || package.name == "bartizan-proxy") {
            continue;
        }
        let shipped = |name: &&String| !name.ends_with(TEST_VARIANT);
        for name in package.binaries.iter().filter(shipped) {
            let program = workspace::build(&package.name, name)?;
            let copy = folder.join(name);
            fs::copy(&program, &copy)
                .with_context(|| format!("cannot write {}", copy.display()))?;
            progress("Wrote", copy.display());
        }
    }
    Ok(())
}
