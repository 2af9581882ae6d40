//! Finds the stock parts of a Linux guest: Debian's kernel with its modules, and BusyBox.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::debian::{self, Suite};

/// The kernel series that a system file can name as `debian:SERIES`, and their metapackages.
const SERIES: [(&str, Suite, &str); 4] = [
    ("6.1", Suite::Stable, "linux-image-arm64"),
    ("6.1-rt", Suite::Stable, "linux-image-rt-arm64"),
    ("6.12", Suite::Backports, "linux-image-arm64"),
    ("6.12-rt", Suite::Backports, "linux-image-rt-arm64"),
];

/// An unpacked kernel package.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The root of the package's files.
    pub root: PathBuf,
    /// What `uname -r` prints.
    pub release: String,
    /// The arm64 `Image`.
    pub image: PathBuf,
    /// The folder `lib/modules/RELEASE`.
    pub modules: PathBuf,
}

impl Kernel {
    /// Debian's current kernel of a series such as `6.1`, fetched on first use.
    pub fn debian(series: &str) -> Result<Self> {
        let Some(&(_, suite, package)) = SERIES.iter().find(|(name, ..)| *name == series) else {
            let known = SERIES.map(|(name, ..)| format!("debian:{name}")).join(", ");
            bail!("there is no kernel debian:{series}; choose from {known}");
        };
        let root = debian::metapackage(suite, package).context(
            "no Linux kernel: unpack Debian's linux-image package for arm64 \
             and pass its folder with --kernel",
        )?;
        Self::unpacked(&root)
    }

    /// The kernel in `root`, which has `boot/vmlinuz-RELEASE` and `[usr/]lib/modules/RELEASE`.
    pub fn unpacked(root: &Path) -> Result<Self> {
        let boot = root.join("boot");
        let releases: Vec<String> = fs::read_dir(&boot)
            .into_iter()
            .flatten()
            .filter_map(|entry| {
                let name = entry.ok()?.file_name();
                Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned())
            })
            .collect();
        let [release] = releases.as_slice() else {
            bail!(
                "{} is not an unpacked kernel package: it should hold one boot/vmlinuz-RELEASE",
                root.display()
            );
        };
        let modules = under_usr_or_not(root, &format!("lib/modules/{release}"))?;
        Ok(Self {
            root: root.to_owned(),
            release: release.clone(),
            image: boot.join(format!("vmlinuz-{release}")),
            modules,
        })
    }

    /// Where the package keeps the device tree `file`, such as `broadcom/bcm2711-rpi-4-b.dtb`.
    pub fn device_tree(&self, file: &str) -> PathBuf {
        let release = &self.release;
        self.root
            .join(format!("usr/lib/linux-image-{release}/{file}"))
    }
}

/// Debian's statically linked BusyBox, fetched on first use.
pub fn busybox() -> Result<PathBuf> {
    let root = debian::package(Suite::Stable, "busybox-static")
        .context("no BusyBox: pass a statically linked one for arm64 with --busybox")?;
    under_usr_or_not(&root, "bin/busybox")
}

/// Newer packages keep under `usr` what older ones kept at the root.
fn under_usr_or_not(root: &Path, path: &str) -> Result<PathBuf> {
    let old = root.join(path);
    let found = if old.exists() {
        old
    } else {
        root.join("usr").join(path)
    };
    ensure!(found.exists(), "{} has no {path}", root.display());
    Ok(found)
}
