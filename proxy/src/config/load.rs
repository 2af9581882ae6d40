//! One device's settings, with the files that they name.
//!
//! Everything is read here, once, so that serving a heartbeat needs no key or reference from the
//! disk.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::payload::Name;
use bartizan_abi::route;
use bartizan_attestation::{AllowList, Edition, Expectations, Reference};
use bartizan_bundle::Bundle;
use bartizan_keys::proxy_key::Keys;
use bartizan_proxy_api::check_label;

use super::{
    BridgePort, DeviceEntry, Labels, MAX_LABELS, MAX_NAME, Port, Profile, Settings, Stamp, Time,
    TunnelPort, Ungated, check_interface, check_name,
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

/// The device whose key file is at `path`, even if that is revoked.
pub fn device_of(path: &Path) -> Option<bartizan_abi::identity::Key> {
    Keys::device_in(&bartizan_files::read(path, bartizan_keys::proxy_key::MAX_FILE).ok()?)
}

pub(super) fn keys(path: &Path) -> Result<Keys> {
    Keys::load(path).with_context(|| format!("cannot use the key file {}", path.display()))
}

/// Gives a tunnel's `port` the address that goes with the device's `keys`.
fn seat(port: Port, keys: &Keys) -> Result<Port> {
    match (port, &keys.peer) {
        (Port::Tunnel(port), Some(peer)) => Ok(Port::Tunnel(TunnelPort {
            address: route::embedded(peer.address),
            ..port
        })),
        (Port::Tunnel(_), None) => {
            bail!(
                "its key file names no tunnel; give it one with `bartizan key rotate --device NAME --tunnel`"
            )
        }
        (_, Some(peer)) => bail!(
            "it was provisioned for a tunnel; say `tunnel = \"{}\"`",
            peer.tunnel
        ),
        (port, None) => Ok(port),
    }
}

pub(super) fn labels(device: &DeviceEntry) -> Result<Labels> {
    let labels = Labels::from_iter(device.labels.clone().into_iter().flatten());
    ensure!(
        labels.len() <= MAX_LABELS,
        "a device has at most {MAX_LABELS} labels"
    );
    labels
        .iter()
        .try_for_each(|(key, value)| check_label(key, value))?;
    Ok(labels)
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
        let port = self.port(&device)?;
        let is_remote = matches!(port, Port::Tunnel(_) | Port::None);
        let usual = if is_remote {
            Profile::Remote
        } else {
            Profile::Local
        };
        let usual = device.profile.unwrap_or(usual).timing();
        let time = |given: Option<Time>, usual| given.map_or(usual, |Time(time)| time);
        let interval = time(device.interval, usual.interval);
        let timeout = time(device.timeout, usual.timeout);
        ensure!(
            interval < timeout,
            "the timeout ({timeout:?}) must be longer than the interval ({interval:?}), or the gate would shut between challenges"
        );
        let key_file = self.folder.join(
            device
                .keys
                .as_ref()
                .context("`keys` is missing: name its proxy.key")?,
        );
        let keys = keys(&key_file)?;
        let port = seat(port, &keys)?;
        let labels = labels(&device)?;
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
                max_check_age: time(device.max_check_age, usual.max_check_age),
                run_timeout: time(device.run_timeout, usual.run_timeout),
                attest_every: (expected.as_ref().and(usual.attest_every))
                    .map(|usual| time(device.attest_every, usual)),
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
            labels,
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
        match (
            &device.port,
            device.vlan,
            &device.sockets,
            &device.tunnel,
            device.gate,
        ) {
            (None, None, None, None, Some(Ungated::None)) => Ok(Port::None),
            (None, None, None, Some(interface), None) => {
                check_interface(interface)?;
                Ok(Port::Tunnel(TunnelPort {
                    interface: interface.clone(),
                    address: Ipv4Addr::UNSPECIFIED,
                }))
            }
            (None, None, Some(sockets), None, None) => {
                let [device, uplink] = sockets.each_ref().map(|socket| self.folder.join(socket));
                Ok(Port::Sockets { device, uplink })
            }
            (Some(interface), vlan, None, None, None) => {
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
            _ => bail!(
                "give it either `port`, with `vlan` if that is a trunk, or `tunnel`, or `sockets`, or `gate = \"none\"`"
            ),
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
