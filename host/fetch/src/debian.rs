//! Fetches and unpacks Debian packages, without root and without changing the system.
//!
//! Fetching has two steps. A [`Part`] is first resolved to exact packages, from lists whose
//! signatures apt has checked. Those packages are then downloaded, and checked against their
//! digests. The cache remembers the first step for a day, and a lock file for good.

mod apt;
mod kernels;
mod mirror;
mod package;
mod recent;

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache;
use apt::{Apt, Destination};
use mirror::Mirror;
pub use package::{Package, unpacked};

/// The release that guests' programs come from, whatever the host runs.
const GUEST_RELEASE: &str = "bookworm";
/// Where boot loaders come from. A release keeps one that is years older than the boards on sale.
const BOOT_LOADER_SUITE: &str = "testing";

/// Something of Debian's that goes into a system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// The kernel of a series, with its modules and device trees.
    Kernel(&'a str),
    /// One arm64 package, without its dependencies.
    Package(&'a str),
    /// The package of a board's boot loader.
    BootLoader(&'a str),
}

impl Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(series) => write!(f, "debian:{series}"),
            Self::Package(name) | Self::BootLoader(name) => f.write_str(name),
        }
    }
}

impl Part<'_> {
    /// Its packages, as Debian had them within the last day. They are in the cache.
    pub fn recent(self) -> Result<Vec<Package>> {
        recent::recent(&self.key()?, || self.resolve()).with_context(|| self.failure())
    }

    /// Its packages as Debian has them now. From here on [`Self::recent`] gives the same.
    pub fn today(self) -> Result<Vec<Package>> {
        recent::renewed(&self.key()?, || self.resolve()).with_context(|| self.failure())
    }

    fn key(self) -> Result<String> {
        Ok(match self {
            Self::Kernel(series) => {
                bartizan_pack::Series::parse(series)?;
                format!("linux-{series}")
            }
            Self::Package(name) => format!("{name}_{GUEST_RELEASE}_arm64"),
            Self::BootLoader(name) => format!("{name}_{BOOT_LOADER_SUITE}_arm64"),
        })
    }

    fn resolve(self) -> Result<Vec<Package>> {
        match self {
            Self::Kernel(series) => kernels::resolve(series),
            Self::Package(name) => Ok(vec![guest()?.candidate(name)?]),
            Self::BootLoader(name) => {
                let suite = Mirror::find()?.code_name(BOOT_LOADER_SUITE)?;
                let suite = suite.with_context(|| {
                    format!("the mirror lacks {BOOT_LOADER_SUITE}: {}", Mirror::remedy())
                })?;
                Ok(vec![
                    Apt::open(&suite, Destination::BootLoader)?.candidate(name)?,
                ])
            }
        }
    }

    fn failure(self) -> String {
        format!("cannot fetch {self}")
    }
}

fn guest() -> Result<Apt> {
    Apt::open(GUEST_RELEASE, Destination::Guest)
}

/// The folder that holds the files of the arm64 package `name`, without its dependencies.
pub fn package(name: &str) -> Result<PathBuf> {
    unpacked(&Part::Package(name).recent()?)
}

/// As [`package`], for a library that the firmware is linked with. It is never renewed, because
/// packing a system again must give the same image, and a lock file does not reach the compiler.
pub fn library(name: &str) -> Result<PathBuf> {
    cache::entry(&format!("{name}_{GUEST_RELEASE}_arm64"), |into| {
        guest()?.candidate(name)?.unpack(into)
    })
    .with_context(|| Part::Package(name).failure())
}

/// As [`package`], with everything that it depends on: a root from which its programs can run.
pub fn package_with_dependencies(name: &str) -> Result<PathBuf> {
    let key = format!("{name}+dependencies_{GUEST_RELEASE}_arm64");
    let packages = recent::recent(&key, || guest()?.with_dependencies(&[name]));
    unpacked(&packages.with_context(|| Part::Package(name).failure())?)
}

/// Unpacks a whole arm64 system of `suite` in `into`: the essential packages, `names`, and what they
/// depend on, as Debian has them now. No package's own scripts are run.
pub fn system(suite: &str, names: &[&str], into: &Path) -> Result<()> {
    let names = [&["?essential"], names].concat();
    let packages = Apt::open(suite, Destination::Guest)?.with_dependencies(&names)?;
    packages.iter().try_for_each(|package| package.unpack(into))
}

/// The tar archive of the kernel source that `suite` ships, with Debian's patches applied.
pub fn linux_source(suite: &str) -> Result<PathBuf> {
    let resolve = || kernels::source(suite).map(|package| vec![package]);
    let packages = recent::recent(&format!("linux-source_{suite}"), resolve)
        .with_context(|| format!("cannot fetch the linux-source of {suite}"))?;
    let archive = format!("usr/src/{}.tar.xz", packages[0].name);
    Ok(unpacked(&packages)?.join(archive))
}

/// The folder that holds `name` for this machine, with the dependencies that the machine lacks.
/// Debian 12's QEMU is too old, so on that release backports are preferred.
pub fn host_package(name: &str) -> Result<PathBuf> {
    let release = host_release().with_context(|| {
        format!("this machine does not run Debian: install what Debian calls {name}")
    })?;
    let destination = Destination::Host {
        backports: release == "bookworm",
    };
    let resolve = || Apt::open(&release, destination)?.with_dependencies(&[name]);
    let packages =
        recent::recent(&format!("{name}_{release}_host"), resolve).with_context(|| {
            format!("cannot fetch {name}, which `apt install {name}` also provides")
        })?;
    unpacked(&packages)
}

/// The code name of the Debian release that this machine runs.
fn host_release() -> Option<String> {
    let description = fs::read_to_string("/etc/os-release").ok()?;
    let field = |key| description.lines().find_map(|line| line.strip_prefix(key));
    field("ID=").filter(|&id| id == "debian")?;
    field("VERSION_CODENAME=").map(str::to_owned)
}
