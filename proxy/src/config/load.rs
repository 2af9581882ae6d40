//! One device's settings, with the files that they name.
//!
//! Everything is read here, once, so that serving a heartbeat needs no key or reference from the
//! disk.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::payload::Name;
use bartizan_attestation::{AllowList, Edition, Expectations, Reference};
use bartizan_bundle::Bundle;
use bartizan_keys::proxy_key::Keys;

use super::{
    BridgePort, DeviceEntry, MAX_NAME, Port, Settings, Stamp, Time, check_interface, check_name,
};
use crate::gate::Timing;

/// Reads each file that devices share once.
pub(super) struct Files<'a> {
    folder: &'a Path,
    releases: HashMap<PathBuf, Loaded<Reference>>,
    lists: HashMap<PathBuf, Loaded<AllowList>>,
    bundles: HashMap<PathBuf, Loaded<Bundle>>,
}

/// A file that says what a device may run.
struct Loaded<T> {
    stamp: Stamp,
    contents: Arc<T>,
    /// That of the allow-list in it, if it has one.
    edition: Option<Arc<Edition>>,
}

impl<'a> Files<'a> {
    /// Paths start from `folder`.
    pub(super) fn new(folder: &'a Path) -> Self {
        Self {
            folder,
            releases: HashMap::new(),
            lists: HashMap::new(),
            bundles: HashMap::new(),
        }
    }
}

/// Tells whether what `path` leads to has changed. `None` if that is no regular file.
pub(crate) fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = std::fs::metadata(path)
        .ok()
        .filter(std::fs::Metadata::is_file);
    metadata.map(|m| (m.ino(), m.len(), m.ctime(), m.ctime_nsec()))
}

pub(super) fn keys(path: &Path) -> Result<Keys> {
    Keys::load(path).with_context(|| format!("cannot use the key file {}", path.display()))
}

fn cached<'a, T, E: Into<anyhow::Error>>(
    cache: &'a mut HashMap<PathBuf, Loaded<T>>,
    path: &Path,
    load: fn(&Path) -> Result<T, E>,
    edition: fn(&Arc<T>) -> Option<Edition>,
) -> Result<&'a Loaded<T>> {
    if !cache.contains_key(path) {
        let stamp = stamp(path).unwrap_or_default();
        let contents = load(path)
            .map_err(Into::into)
            .with_context(|| format!("cannot use {}", path.display()))?;
        let contents = Arc::new(contents);
        let loaded = Loaded {
            stamp,
            edition: edition(&contents).map(Arc::new),
            contents,
        };
        cache.insert(path.to_owned(), loaded);
    }
    Ok(&cache[path])
}

impl Files<'_> {
    pub(super) fn settings(&mut self, name: &str, device: DeviceEntry) -> Result<Settings> {
        check_name(name, MAX_NAME)?;
        let time = |given: Option<Time>, seconds| {
            given.map_or(Duration::from_secs(seconds), |Time(time)| time)
        };
        let interval = time(device.interval, 1);
        let timeout = time(device.timeout, 3);
        ensure!(
            interval < timeout,
            "the timeout ({timeout:?}) must be longer than the interval ({interval:?}), or the gate would shut between challenges"
        );
        let port = self.port(&device)?;
        let key_file = self.folder.join(
            device
                .keys
                .as_ref()
                .context("`keys` is missing: name its proxy.key")?,
        );
        let keys = keys(&key_file)?;
        let mut stamps = Vec::new();
        let mut editions = Vec::new();
        let mut bundles = Vec::new();
        let expected = self.expectations(&device, &mut stamps, &mut editions, &mut bundles)?;
        bundles.sort_by_key(|bundle| bundle.signed.version);
        if let Some([twin, _]) = bundles
            .array_windows()
            .find(|[a, b]| a.signed.version == b.signed.version)
        {
            bail!("two of its bundles have version {}", twin.signed.version);
        }
        let floors = device
            .min_payload_version
            .iter()
            .flatten()
            .map(|(given, &least)| {
                let mut name: Name = [0; _];
                ensure!(
                    (1..=name.len()).contains(&given.len()),
                    "a payload's name has 1 to {} characters",
                    name.len()
                );
                name[..given.len()].copy_from_slice(given.as_bytes());
                Ok((name, least))
            });
        Ok(Settings {
            name: name.to_owned(),
            keys,
            key_file,
            port,
            timing: Timing {
                interval,
                timeout,
                max_check_age: time(device.max_check_age, 10),
                run_timeout: time(device.run_timeout, 10),
                attest_every: expected.as_ref().map(|_| time(device.attest_every, 60)),
            },
            expected,
            editions,
            stamps,
            payloads: device
                .payload
                .iter()
                .flatten()
                .map(|path| self.folder.join(path))
                .collect(),
            bundles,
            group: device.group.map(Into::into),
            rollout: device.rollout.unwrap_or_default(),
            floors: floors.collect::<Result<_>>()?,
            new_boot: device.new_boot.unwrap_or_default(),
            report_only: device.report_only.unwrap_or(false),
            log_runs: device.log_runs.unwrap_or(false),
        })
    }

    /// The port of an entry that is wrong: at least its interface, if it names one.
    pub(super) fn port_to_guard(&self, device: &DeviceEntry) -> Option<Port> {
        let whole = DeviceEntry {
            port: device.port.clone(),
            ..DeviceEntry::default()
        };
        self.port(device).or_else(|_| self.port(&whole)).ok()
    }

    fn port(&self, device: &DeviceEntry) -> Result<Port> {
        match (&device.port, device.vlan, &device.sockets) {
            (None, None, Some(sockets)) => {
                let [device, uplink] = sockets.each_ref().map(|socket| self.folder.join(socket));
                Ok(Port::Sockets { device, uplink })
            }
            (Some(interface), vlan, None) => {
                check_interface(interface)?;
                ensure!(
                    vlan.is_none_or(|vlan| (1..=4094).contains(&vlan)),
                    "`vlan` must be from 1 to 4094"
                );
                Ok(Port::Bridge(BridgePort {
                    interface: interface.clone(),
                    vlan,
                }))
            }
            _ => bail!("give it either `port`, with `vlan` if that is a trunk, or `sockets`"),
        }
    }

    fn expectations(
        &mut self,
        device: &DeviceEntry,
        stamps: &mut Vec<Stamp>,
        editions: &mut Vec<Arc<Edition>>,
        bundles: &mut Vec<Arc<Bundle>>,
    ) -> Result<Option<Arc<Expectations>>> {
        if device.attest == Some(false) {
            ensure!(
                device.bundle.as_ref().is_none_or(Vec::is_empty),
                "an update is committed only once it is attested, so `bundle` rules out `attest = false`"
            );
            return Ok(None);
        }
        let mut expected = Expectations::default();
        for path in device.reference.iter().flatten() {
            let path = self.folder.join(path);
            let edition = |release: &Arc<_>| Edition::of_release(release);
            let file = cached(&mut self.releases, &path, Reference::load, edition)?;
            stamps.push(file.stamp);
            editions.extend(file.edition.clone());
            let title = path.file_stem().unwrap_or_default().to_string_lossy();
            let release = (title.into_owned(), file.contents.clone());
            expected.releases.push(release);
        }
        for path in device.bundle.iter().flatten() {
            let path = self.folder.join(path);
            let edition = |bundle: &Arc<Bundle>| Edition::of_release(&bundle.reference);
            let file = cached(&mut self.bundles, &path, Bundle::open, edition)?;
            stamps.push(file.stamp);
            editions.extend(file.edition.clone());
            let title = path.file_stem().unwrap_or_default().to_string_lossy();
            expected
                .releases
                .push((title.into_owned(), file.contents.reference.clone()));
            bundles.push(file.contents.clone());
        }
        for path in device.allow.iter().flatten() {
            let path = self.folder.join(path);
            let edition = |list: &Arc<_>| Some(Edition::of_list(Arc::clone(list)));
            let file = cached(&mut self.lists, &path, AllowList::load, edition)?;
            stamps.push(file.stamp);
            editions.extend(file.edition.clone());
            expected.allowed.push(file.contents.clone());
        }
        ensure!(
            !expected.releases.is_empty(),
            "`reference` is missing: name the file that `bartizan pack` wrote, or a `bundle`, or say `attest = false`"
        );
        Ok(Some(Arc::new(expected)))
    }
}
