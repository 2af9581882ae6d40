//! Provisions, rotates and revokes the devices of a ring. No secret is ever replaced: an identity that
//! is rotated out is kept beside the new one.

use std::collections::BTreeSet;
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
    now: Date,
}

impl Change {
    fn begin(folder: &Path) -> Result<Self> {
        let (store, ring) = lifecycle::lock(folder)?;
        Ok(Self {
            store,
            fleet_key: ring.fleet_key()?,
            register: Register::load(&ring)?,
            ring,
            now: Date::now(),
        })
    }

    /// Returns the device's folder.
    fn issue(&mut self, name: String) -> Result<PathBuf> {
        let home = home(&name);
        let public = DeviceFiles::in_dir(&home).renew(&mut self.store, self.fleet_key)?;
        self.register.identities.push(Issued {
            name,
            public,
            created: self.now,
            revoked: None,
        });
        Ok(self.ring.folder.join(home))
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
pub fn provision(folder: &Path, names: Names) -> Result<Vec<PathBuf>> {
    let mut change = Change::begin(folder)?;
    let mut homes = Vec::new();
    for name in names.resolve(change.register.by_name().into_keys())? {
        change.store.require_free(&home(&name))?;
        homes.push(change.issue(name)?);
    }
    change.commit().map(|()| homes)
}

/// Makes development devices in `folder`, all or none, and returns their folders.
pub fn provision_development(folder: &Path, names: Names) -> Result<Vec<PathBuf>> {
    let mut store = Store::create(folder)?;
    ensure!(
        !folder.join(INDEX).exists(),
        "{} is a key ring; keep development identities in another folder",
        folder.display()
    );
    let present = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let names = names.resolve(present.collect::<Result<Vec<_>>>()?)?;
    for name in &names {
        DeviceFiles::in_dir(name.as_ref()).renew(&mut store, DEVELOPMENT_FLEET_KEY)?;
    }
    store.commit()?;
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

/// Adds a numbered device to `ring`, and copies its identity into `folder`. Its proxy's entry stays
/// in the ring alone, where revocation reaches it.
pub fn provision_into(ring: &Keyring, folder: &Path) -> Result<DeviceFiles> {
    let homes = provision(&ring.folder, Names::Numbered(PREFIX.into(), 1))?;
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

/// Gives devices new identities, keeping the old ones as revoked, and returns their folders.
pub fn rotate(folder: &Path, names: &[String]) -> Result<Vec<PathBuf>> {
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
        homes.push(change.issue(name)?);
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
