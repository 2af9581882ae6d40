//! Gathers the built programs in one folder, so that `bartizan` can work without a checkout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_files::Draft;
use bartizan_process::progress;
use bartizan_workspace::{self as workspace, release};

/// Ends the name of a hypervisor that disturbs its guests on purpose, for tests.
const TEST_VARIANT: &str = "-stressed";

/// Builds everything that runs on a device, QEMU's plugin and the proxy, and copies it into `folder`.
pub fn gather(folder: &Path) -> Result<()> {
    gather_for_devices(folder)?;
    copy("bartizan-proxy", "bartizan-proxy", folder)
}

/// Likewise, without the proxy.
pub fn gather_for_devices(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let tests = workspace::root().join("tests");
    for package in workspace::packages()? {
        if package.target.is_some() && !package.manifest.starts_with(&tests) {
            let mut shipped =
                (package.binaries.iter()).filter(|name| !name.ends_with(TEST_VARIANT));
            shipped.try_for_each(|name| copy(&package.name, name, folder))?;
        }
    }
    copy_file(&workspace::build_tracer(true)?, release::TRACER, folder)
}

fn copy(package: &str, name: &str, folder: &Path) -> Result<()> {
    copy_file(&workspace::build(package, name)?, name, folder)
}

fn copy_file(program: &Path, name: &str, folder: &Path) -> Result<()> {
    let copy = folder.join(name);
    let write = || {
        let draft = Draft::following_links(&copy, 0o777)?;
        std::io::copy(&mut bartizan_files::open(program)?, &mut draft.file())?;
        draft.stage()?.replace()
    };
    write().with_context(|| format!("cannot write {}", copy.display()))?;
    progress("Wrote", copy.display());
    Ok(())
}
