//! Provisions, rotates and revokes the devices of a ring. No secret is ever replaced: an identity that
//! is rotated out is kept beside the new one.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, FleetKey};

use crate::device_files::DeviceFiles;
use crate::keyring::{INDEX, Keyring};
use crate::lifecycle;
use crate::name::{MAX_NAME, check_name};
use crate::proxy_key::Keys;
use crate::register::{Issued, REGISTER, Register};
use crate::store::Store;
use crate::stored::{Date, Public};
use crate::tunnel::{Tunnel, Way};

/// What numbered devices are called unless the user chooses.
pub const PREFIX: &str = "device-";

/// Far more than either of a device's files has.
const MAX_FILE: u64 = 1 << 20;

/// Which devices to provision.
pub enum Names {
    /// These.
    Given(Vec<String>),
    /// That many, with this prefix and the numbers after the highest that it has had.
    Numbered(String, u32),
}

impl Names {
    fn resolve(self, taken: impl IntoIterator<Item = String>) -> Result<Vec<String>> {
        let taken = BTreeSet::from_iter(taken.into_iter().map(|name| name.to_ascii_lowercase()));
        let names = match self {
            Self::Given(names) => names,
            Self::Numbered(prefix, count) => {
                let lower = prefix.to_ascii_lowercase();
                let number = |name: &String| name.strip_prefix(&lower)?.parse::<u64>().ok();
                let last = u128::from(taken.iter().filter_map(number).max().unwrap_or(0));
                let numbers = last + 1..=last + u128::from(count);
                numbers.map(|n| format!("{prefix}{n:05}")).collect()
            }
        };
        let mut seen = BTreeSet::new();
        for name in &names {
            check_name(name, MAX_NAME)?;
            let lower = name.to_ascii_lowercase();
            ensure!(
                !taken.contains(&lower),
                "{name} exists, and keys are never replaced"
            );
            ensure!(seen.insert(lower), "{name} is named twice");
        }
        Ok(names)
    }
}

/// A device's folder within its ring.
fn home(name: &str) -> PathBuf {
    Path::new("devices").join(name)
}

/// A ring whose devices are being changed.
struct Change {
    store: Store,
    ring: Keyring,
    fleet_key: FleetKey,
    register: Register,
    /// The highest address that each tunnel has given out.
    highest: HashMap<String, Ipv4Addr>,
    now: Date,
}

impl Change {
    fn begin(folder: &Path) -> Result<Self> {
        let (store, ring) = lifecycle::lock(folder)?;
        let fleet_key = ring.fleet_key()?;
        let register = Register::load(&ring)?;
        let mut highest = HashMap::new();
        for issued in &register.identities {
            if let (Way::Tunnel(tunnel), Some(address)) = (&issued.way, issued.address) {
                let known = highest.entry(tunnel.clone()).or_insert(address);
                *known = address.max(*known);
            }
        }
        Ok(Self {
            store,
            fleet_key,
            register,
            highest,
            ring,
            now: Date::now(),
        })
    }

    /// Returns the device's folder. In a tunnel it gets a new `address` unless it is to keep one.
    fn issue(&mut self, name: String, way: &Way, address: Option<Ipv4Addr>) -> Result<PathBuf> {
        let mut pair = way.generate(self.fleet_key)?;
        let address = match way {
            Way::Tunnel(tunnel) => {
                let tunnel = self.register.tunnel(tunnel)?;
                let address = address.map_or_else(|| self.next_address(tunnel), Ok)?;
                tunnel.admit(&mut pair, address)?;
                let highest = self.highest.entry(tunnel.name.clone()).or_insert(address);
                *highest = address.max(*highest);
                Some(address)
            }
            Way::Link | Way::Proxy(_) => None,
        };
        let home = home(&name);
        DeviceFiles::in_dir(&home).plan(&mut self.store, &pair);
        self.register.identities.push(Issued {
            name,
            public: Public(pair.0.device_public),
            created: self.now,
            revoked: None,
            way: way.clone(),
            address,
        });
        Ok(self.ring.folder.join(home))
    }

    /// No address is given out twice, since a firewall may still know it as another device's.
    fn next_address(&self, tunnel: &Tunnel) -> Result<Ipv4Addr> {
        tunnel.address_after(self.highest.get(&tunnel.name).copied())
    }

    /// Marks `identities` as revoked, and returns what is to become of the entry at `files`.
    fn withdraw(&mut self, identities: &[usize], files: &DeviceFiles) -> Result<Vec<u8>> {
        for &index in identities {
            (self.register.identities[index].revoked).get_or_insert(self.now);
        }
        let entry = self.read(&files.proxy)?.unwrap_or_default();
        Ok(Keys::revoke(&entry, self.now))
    }

    /// The user may have moved a device's files to where they are used.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let path = self.ring.folder.join(path);
        match bartizan_files::read(&path, MAX_FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
            Ok(bytes) => Ok(Some(bytes)),
        }
    }

    fn commit(mut self) -> Result<()> {
        self.store.replace(REGISTER, self.register.file());
        self.store.commit()
    }
}

/// Adds devices to the ring in `folder`, all or none, and returns their folders.
pub fn provision(folder: &Path, names: Names, way: &Way) -> Result<Vec<PathBuf>> {
    let mut change = Change::begin(folder)?;
    let mut homes = Vec::new();
    for name in names.resolve(change.register.by_name().into_keys())? {
        change.store.require_free(&home(&name))?;
        homes.push(change.issue(name, way, None)?);
    }
    change.commit().map(|()| homes)
}

/// Makes development devices in `folder`, all or none, and returns their folders.
pub fn provision_development(folder: &Path, names: Names, way: &Way) -> Result<Vec<PathBuf>> {
    ensure!(
        !matches!(way, Way::Tunnel(_)),
        "only a key ring has tunnels"
    );
    let mut store = Store::create(folder)?;
    ensure!(
        !folder.join(INDEX).exists(),
        "{} is a key ring; keep development identities in another folder",
        folder.display()
    );
    let present = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let names = names.resolve(present.collect::<Result<Vec<_>>>()?)?;
    for name in &names {
        DeviceFiles::in_dir(name.as_ref()).plan(&mut store, &way.generate(DEVELOPMENT_FLEET_KEY)?);
    }
    store.commit()?;
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

/// Adds a numbered device to `ring`, and copies its identity into `folder`. Its proxy's entry stays
/// in the ring alone, where revocation reaches it.
pub fn provision_into(ring: &Keyring, folder: &Path) -> Result<DeviceFiles> {
    let homes = provision(&ring.folder, Names::Numbered(PREFIX.into(), 1), &Way::Link)?;
    let made = DeviceFiles::in_dir(&homes[0]);
    let copy = DeviceFiles::in_dir(Path::new("")).identity;
    let identity = bartizan_files::read(&made.identity, MAX_FILE)
        .with_context(|| format!("cannot read {}", made.identity.display()))?;
    let mut store = Store::create(folder)?;
    store.add(&copy, identity)?;
    store.commit()?;
    Ok(DeviceFiles {
        identity: folder.join(copy),
        ..made
    })
}

/// Gives devices new identities, keeping the old ones as revoked, and returns their folders. Each
/// reaches its proxy as it did, unless there is a new `way`.
pub fn rotate(folder: &Path, names: &[String], way: Option<&Way>) -> Result<Vec<PathBuf>> {
    let mut change = Change::begin(folder)?;
    let mut homes = Vec::new();
    for (name, identities) in change.register.find(names)? {
        let files = DeviceFiles::in_dir(&home(&name));
        let kept = DeviceFiles::in_dir(&home(&name).join(format!("revoked-{}", identities.len())));
        let entry = change.withdraw(&identities, &files)?;
        change.store.add(kept.proxy, entry)?;
        if let Some(identity) = change.read(&files.identity)? {
            change.store.add(kept.identity, identity)?;
        }
        let last = &change.register.identities[identities[identities.len() - 1]];
        let way = way.unwrap_or(&last.way).clone();
        let address = last.address.filter(|_| way == last.way);
        homes.push(change.issue(name, &way, address)?);
    }
    change.commit().map(|()| homes)
}

/// Makes the proxy refuse the entries of devices, and returns their folders.
pub fn revoke(folder: &Path, names: &[String]) -> Result<Vec<PathBuf>> {
    let mut change = Change::begin(folder)?;
    let mut homes = Vec::new();
    for (name, identities) in change.register.find(names)? {
        let files = DeviceFiles::in_dir(&home(&name));
        let entry = change.withdraw(&identities, &files)?;
        change.store.replace(files.proxy, entry);
        homes.push(folder.join(home(&name)));
    }
    change.commit().map(|()| homes)
}

/// Refuses an identity that `ring` lists as revoked.
pub fn refuse_revoked(ring: &Keyring, identity: &Identity) -> Result<()> {
    let public = Public(bartizan_link::public_key(&identity.device_secret));
    for issued in Register::if_present(ring)?.identities {
        if let Some(date) = issued.revoked.filter(|_| issued.public == public) {
            let name = issued.name;
            bail!("this identity of {name} was revoked at {date}; pass another with --identity");
        }
    }
    Ok(())
}
