//! Finds the stock parts of a Linux guest: Debian's kernel with its modules, and BusyBox.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::debian::{self, Part};

/// The package that has BusyBox, statically linked.
pub const BUSYBOX: Part<'static> = Part::Package("busybox-static");

const SPLIT: &str = "Debian's newer kernels are split: unpack linux-binary-RELEASE, \
                     linux-modules-RELEASE and linux-base-RELEASE into one folder";

/// An unpacked kernel package.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The root of the package's files.
    pub root: PathBuf,
    /// What `uname -r` prints.
    pub release: String,
    /// The arm64 `Image`, which may be compressed.
    pub image: PathBuf,
    /// The folder `lib/modules/RELEASE`.
    pub modules: PathBuf,
}

impl Kernel {
    /// Debian's kernel of a series such as `6.12` or `trixie-backports-rt`. The cache answers, unless
    /// it last asked Debian more than a day ago.
    pub fn debian(series: &str) -> Result<Self> {
        Self::unpacked(&debian::unpacked(&Part::Kernel(series).recent()?)?)
    }

    /// The kernel that Debian ships for `series` at this moment. From here on [`Self::debian`] gives
    /// the same, and so does `debian:SERIES` in a system that has no lock file.
    pub fn debian_today(series: &str) -> Result<Self> {
        Self::unpacked(&debian::unpacked(&Part::Kernel(series).today()?)?)
    }

    /// The kernel in `root`, which has `[usr/]lib/modules/RELEASE`. The image is `vmlinuz` in that
    /// folder, or `boot/vmlinuz-RELEASE`.
    pub fn unpacked(root: &Path) -> Result<Self> {
        let mut images = BTreeMap::new();
        for (name, path) in entries(&root.join("boot"))? {
            if let Some(release) = name.strip_prefix("vmlinuz-") {
                images.insert(release.to_owned(), path);
            }
        }
        for folder in ["lib/modules", "usr/lib/modules"] {
            let releases = entries(&root.join(folder))?.into_iter();
            let beside = releases.map(|(release, path)| (release, path.join("vmlinuz")));
            images.extend(beside.filter(|(_, image)| image.is_file()));
        }
        let name = root.display();
        ensure!(
            images.len() <= 1,
            "{name} holds several kernels ({}); unpack one into a folder of its own",
            Vec::from_iter(images.into_keys()).join(", ")
        );
        let Some((release, image)) = images.pop_first() else {
            bail!(
                "{name} is not an unpacked kernel package: it should hold boot/vmlinuz-RELEASE or \
                 usr/lib/modules/RELEASE/vmlinuz. {SPLIT}"
            );
        };
        let modules = under_usr_or_not(root, &format!("lib/modules/{release}"))
            .map_err(|error| anyhow!("{error}. {SPLIT}"))?;
        if image.starts_with(&modules) {
            for part in ["modules.builtin", "kernel"] {
                ensure!(
                    modules.join(part).exists(),
                    "{} has no `{part}`. {SPLIT}",
                    modules.display()
                );
            }
        }
        Ok(Self {
            root: root.to_owned(),
            release,
            image,
            modules,
        })
    }

    /// Where the package keeps the device tree `file`, such as `broadcom/bcm2711-rpi-4-b.dtb`.
    pub fn device_tree(&self, file: &str) -> PathBuf {
        let newer = self.modules.join("dtb");
        let older = || (self.root).join(format!("usr/lib/linux-image-{}", self.release));
        if newer.is_dir() { newer } else { older() }.join(file)
    }
}

/// Debian's statically linked BusyBox, fetched on first use.
pub fn busybox() -> Result<PathBuf> {
    busybox_in(&debian::unpacked(&BUSYBOX.recent()?)?)
}

/// BusyBox in its unpacked package.
pub fn busybox_in(root: &Path) -> Result<PathBuf> {
    under_usr_or_not(root, "bin/busybox")
}

/// The names and paths of what is in `folder`, which need not exist.
fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    let named = |entry: &fs::DirEntry| (entry.file_name().display().to_string(), entry.path());
    Ok(entries.iter().map(named).collect())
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
