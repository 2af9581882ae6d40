//! Remembers which packages Debian last gave for a request, so that most runs need no network.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_files::SHARED;
use bartizan_process::progress;

use super::package::{Package, is_unpacked, unpacked};
use crate::cache;

/// How long an answer is used before Debian is asked again.
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a failure to ask puts off the next attempt. Offline, each costs apt's timeouts.
const RESPITE: Duration = Duration::from_secs(60 * 60);
/// Far more than an answer or a failure takes.
const MAX_FILE: u64 = 1 << 20;

/// What this process has been told. One that packs a kernel and later looks up its symbols must get
/// the same kernel, even if the answer has been renewed in between.
static GIVEN: Mutex<BTreeMap<String, Vec<Package>>> = Mutex::new(BTreeMap::new());

/// The remembered answer for `key`, or else that of `resolve`. Its packages are unpacked.
pub fn recent(key: &str, resolve: impl FnOnce() -> Result<Vec<Package>>) -> Result<Vec<Package>> {
    if let Some(packages) = GIVEN.lock().unwrap().get(key) {
        return Ok(packages.clone());
    }
    let answer = Answer::at(key)?;
    let packages = match answer.fresh()? {
        Some(packages) => packages,
        None => {
            let _lock = cache::lock(&format!("recent-{key}"))?;
            match answer.fresh()? {
                Some(packages) => packages,
                None => answer.renew_or_keep(resolve)?,
            }
        }
    };
    let mut given = GIVEN.lock().unwrap();
    Ok(given.entry(key.to_owned()).or_insert(packages).clone())
}

/// The answer of `resolve`, which replaces whatever was remembered. Its packages are unpacked.
pub fn renewed(key: &str, resolve: impl FnOnce() -> Result<Vec<Package>>) -> Result<Vec<Package>> {
    let _lock = cache::lock(&format!("recent-{key}"))?;
    let packages = Answer::at(key)?.renew(resolve)?;
    let mut given = GIVEN.lock().unwrap();
    given.insert(key.to_owned(), packages.clone());
    Ok(packages)
}

/// The files that hold one answer. Their modification times say how old it is.
struct Answer {
    list: PathBuf,
    /// Why the last renewal failed.
    failure: PathBuf,
}

impl Answer {
    fn at(key: &str) -> Result<Self> {
        let folder = bartizan_workspace::cache_dir()?.join("recent");
        Ok(Self {
            list: folder.join(format!("{key}.json")),
            failure: folder.join(format!("{key}.failed")),
        })
    }

    /// The remembered packages, if they are still unpacked.
    fn stored(&self) -> Result<Option<Vec<Package>>> {
        if !self.list.exists() {
            return Ok(None);
        }
        let packages: Vec<Package> =
            serde_json::from_slice(&bartizan_files::read(&self.list, MAX_FILE)?)
                .with_context(|| format!("{} is damaged; delete it", self.list.display()))?;
        Ok(is_unpacked(&packages)?.then_some(packages))
    }

    fn fresh(&self) -> Result<Option<Vec<Package>>> {
        Ok(self.stored()?.filter(|_| is_within(&self.list, LIFETIME)))
    }

    /// The old answer is replaced only once the new one can be used offline.
    fn renew(&self, resolve: impl FnOnce() -> Result<Vec<Package>>) -> Result<Vec<Package>> {
        let packages = resolve()?;
        unpacked(&packages)?;
        fs::create_dir_all(self.list.with_file_name(""))?;
        bartizan_files::replace(&self.list, serde_json::to_vec(&packages)?, SHARED)?;
        Ok(packages)
    }

    fn renew_or_keep(
        &self,
        resolve: impl FnOnce() -> Result<Vec<Package>>,
    ) -> Result<Vec<Package>> {
        let Some(old) = self.stored()? else {
            return self.renew(resolve);
        };
        if !is_within(&self.failure, RESPITE) {
            match self.renew(resolve) {
                Ok(new) => return Ok(new),
                Err(error) => bartizan_files::replace(&self.failure, format!("{error:#}"), SHARED)?,
            }
        }
        if let Some(Package { name, version, .. }) = old.first() {
            let why = String::from_utf8(bartizan_files::read(&self.failure, MAX_FILE)?)?;
            let why = why.lines().next().unwrap_or_default();
            let kept = format_args!("{name} {version}, which may be out of date: {why}");
            progress("Keeping", kept);
        }
        Ok(old)
    }
}

/// Whether `path` was written in the last `period`. A time in the future does not count.
fn is_within(path: &Path, period: Duration) -> bool {
    let written = path.metadata().and_then(|metadata| metadata.modified());
    written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < period))
}
