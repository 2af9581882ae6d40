//! One exact package, and its way into the cache.
//!
//! The cache keeps each download in `packages`, so that it outlasts Debian's own copy.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_attestation::files;
use bartizan_process::{command, progress};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::mirror::{self, Mirror};
use crate::cache;

/// Where the security archive keeps what the main one keeps in `pool/`.
const SECURITY_POOL: &str = "pool/updates/";

/// One version of a package.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// Its path in Debian's archive.
    pub file: String,
    /// The digest of that file, in hexadecimal.
    pub sha256: String,
}

impl Package {
    /// Refuses fields that are unfit to become paths and addresses.
    pub fn check(&self) -> Result<()> {
        let is_word = |text: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "+-.:_~".contains(c);
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.len() <= 200
                && text.chars().all(is_allowed)
        };
        let Self { name, file, .. } = self;
        ensure!(is_word(name), "{name:?} is not the name of a package");
        ensure!(is_word(&self.version), "{name} has a malformed `version`");
        ensure!(
            file.starts_with("pool/") && file.ends_with(".deb") && file.split('/').all(is_word),
            "the `file` of {name} is not a package in Debian's pool"
        );
        ensure!(
            hex::decode(&self.sha256).is_ok_and(|digest| digest.len() == 32),
            "the `sha256` of {name} is not 64 hexadecimal digits"
        );
        Ok(())
    }

    /// Adds its files to the folder `into`.
    pub(super) fn unpack(&self, into: &Path) -> Result<()> {
        let archive = self.archive()?;
        command::output(Command::new("dpkg-deb").arg("-x").arg(archive).arg(into)).map(drop)
    }

    /// Whether it comes from the security archive.
    pub(super) fn is_security_fix(&self) -> bool {
        self.file.starts_with(SECURITY_POOL)
    }

    /// Its file in the cache, which has just been checked against the digest.
    fn archive(&self) -> Result<PathBuf> {
        let folder = bartizan_workspace::cache_dir()?.join("packages");
        self.fetch()?.with_context(|| {
            format!(
                "the mirror no longer has {}; get it from Debian's snapshot archive, \
                 or from the cache of a machine that has used it, and put it in {}",
                self.file_name(),
                folder.display()
            )
        })
    }

    fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or(&self.file)
    }

    /// Likewise, or `None` if neither the cache nor the mirror has it.
    pub(super) fn fetch(&self) -> Result<Option<PathBuf>> {
        let folder = bartizan_workspace::cache_dir()?.join("packages");
        let name = self.file_name();
        let kept = folder.join(name);
        let _lock = (!kept.exists()).then(|| cache::lock(name)).transpose()?;
        if kept.exists() {
            self.verify(&kept).with_context(|| {
                format!("cannot use {}; delete it to fetch it again", kept.display())
            })?;
            return Ok(Some(kept));
        }
        progress("Fetching", format_args!("{} {}", self.name, self.version));
        fs::create_dir_all(&folder)?;
        // The name is fixed, so that what a killed download left goes when it is tried again.
        let scratch = format!("{name}.partial");
        if folder.join(&scratch).exists() {
            fs::remove_dir_all(folder.join(&scratch))?;
        }
        let scratch =
            (tempfile::Builder::new().prefix(&scratch).rand_bytes(0)).tempdir_in(&folder)?;
        let partial = scratch.path().join(name);
        if !self.download(&partial)? {
            return Ok(None);
        }
        (self.verify(&partial))
            .with_context(|| format!("cannot use the mirror's {name}: {}", Mirror::remedy()))?;
        // Otherwise a loss of power could leave a short file under the name that is trusted.
        bartizan_files::open(&partial)?.sync_all()?;
        fs::rename(partial, &kept)?;
        Ok(Some(kept))
    }

    fn download(&self, to: &Path) -> Result<bool> {
        let Mirror { main, security } = Mirror::find()?;
        match self.file.strip_prefix(SECURITY_POOL) {
            // A point release copies a fix to the main archive, where it may stay for longer.
            Some(rest) => Ok(mirror::download(&security, &self.file, to)?
                || mirror::download(&main, &format!("pool/{rest}"), to)?),
            None => mirror::download(&main, &self.file, to),
        }
    }

    fn verify(&self, path: &Path) -> Result<()> {
        let found = hex::encode(files::digest(bartizan_files::open(path)?)?);
        let wanted = &self.sha256;
        ensure!(
            found.eq_ignore_ascii_case(wanted),
            "its SHA-256 is {found}, not {wanted}"
        );
        Ok(())
    }
}

/// The folder that holds the files of all of `packages`, which are fetched if need be.
pub fn unpacked(packages: &[Package]) -> Result<PathBuf> {
    cache::entry(&entry(packages), |into| {
        packages.iter().try_for_each(|package| package.unpack(into))
    })
}

/// Whether [`unpacked`] has nothing left to do.
pub(super) fn is_unpacked(packages: &[Package]) -> Result<bool> {
    Ok(cache::existing(&entry(packages))?.is_some())
}

/// The entry is named after the digests, so that it can only hold files that matched them.
fn entry(packages: &[Package]) -> String {
    let digests = String::from_iter(packages.iter().map(|package| package.sha256.as_str()));
    let digest = Sha256::digest(digests.to_ascii_lowercase());
    let name = packages.first().map_or("nothing", |first| &first.name);
    format!("{name}_{}", hex::encode(&digest[..16]))
}
