//! A ring's devices: the register that lists them, and their provisioning, rotation and revocation.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, FleetKey};
use bartizan_keys::keyring::{INDEX, Keyring};
use bartizan_keys::name::{MAX_NAME, check_name};
use bartizan_keys::proxy_key::Keys;
use bartizan_keys::stored::{self, Date, Public};
use serde::{Deserialize, Serialize};

use super::Files;
use super::store::Store;
use crate::parts::read;

/// The register's file.
pub(crate) const REGISTER: &str = "devices.toml";
/// What numbered devices are called unless the user chooses.
pub(super) const PREFIX: &str = "device-";

/// Far more than either of a device's files has.
const MAX_FILE: u64 = 1 << 20;

/// Every identity that a ring has issued, oldest first.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Register {
    #[serde(default, rename = "device")]
    pub identities: Vec<Issued>,
}

/// One identity. A device has one more for each rotation.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Issued {
    pub name: String,
    pub public: Public,
    pub created: Date,
    pub revoked: Option<Date>,
}

impl Register {
    fn load(ring: &Keyring) -> Result<Self> {
        let path = ring.folder.join(REGISTER);
        let register: Self = stored::load(&path)?;
        let mut names = register.identities.iter().map(|issued| &issued.name);
        let checked = names.try_for_each(|name| check_name(name, MAX_NAME));
        checked.with_context(|| format!("cannot use {}", path.display()))?;
        Ok(register)
    }

    /// It is empty in a copy of a ring that has only the public half.
    pub fn if_present(ring: &Keyring) -> Result<Self> {
        match ring.folder.join(REGISTER).exists() {
            true => Self::load(ring),
            false => Ok(Self::default()),
        }
    }

    pub fn file(&self) -> String {
        let comment = "The devices of a Bartizan key ring. Change them with `bartizan key`.";
        stored::encode(comment, self)
    }

    /// The indices of each device's identities, by its name in lower case: some file systems would
    /// take `A` and `a` for one folder.
    fn by_name(&self) -> HashMap<String, Vec<usize>> {
        let mut devices = HashMap::<_, Vec<_>>::new();
        for (index, issued) in self.identities.iter().enumerate() {
            let name = issued.name.to_ascii_lowercase();
            devices.entry(name).or_default().push(index);
        }
        devices
    }

    /// The name and the indices of each of the devices that `names` asks for.
    fn find(&self, names: &[String]) -> Result<BTreeSet<(String, Vec<usize>)>> {
        let devices = self.by_name();
        let find = |name: &String| match devices.get(&name.to_ascii_lowercase()) {
            Some(all) => Ok((self.identities[all[0]].name.clone(), all.clone())),
            None => bail!("the ring has no device called {name:?}; see `bartizan key list`"),
        };
        names.iter().map(find).collect()
    }
}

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
        let (store, ring) = super::lock(folder)?;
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
        let public = Files::in_dir(&home).renew(&mut self.store, self.fleet_key)?;
        self.register.identities.push(Issued {
            name,
            public,
            created: self.now,
            revoked: None,
        });
        Ok(self.ring.folder.join(home))
    }

    /// Marks `identities` as revoked, and returns what is to become of the entry at `files`.
    fn withdraw(&mut self, identities: &[usize], files: &Files) -> Result<Vec<u8>> {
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
            read => {
                Ok(Some(read.with_context(|| {
                    format!("cannot read {}", path.display())
                })?))
            }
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
        Files::in_dir(name.as_ref()).renew(&mut store, DEVELOPMENT_FLEET_KEY)?;
    }
    store.commit()?;
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

/// Adds a numbered device to `ring`, and copies its identity into `folder`. Its proxy's entry stays
/// in the ring alone, where revocation reaches it.
pub(crate) fn provision_into(ring: &Keyring, folder: &Path) -> Result<Files> {
    let homes = provision(&ring.folder, Names::Numbered(PREFIX.into(), 1))?;
    let (made, copy) = (
        Files::in_dir(&homes[0]),
        Files::in_dir(Path::new("")).identity,
    );
    let mut store = Store::create(folder)?;
    store.add(&copy, read(&made.identity)?)?;
    store.commit()?;
    Ok(Files {
        identity: folder.join(copy),
        ..made
    })
}

/// Gives devices new identities, keeping the old ones as revoked, and returns their folders.
pub fn rotate(folder: &Path, names: &[String]) -> Result<Vec<PathBuf>> {
    let mut change = Change::begin(folder)?;
    let mut homes = Vec::new();
    for (name, identities) in change.register.find(names)? {
        let files = Files::in_dir(&home(&name));
        let kept = Files::in_dir(&home(&name).join(format!("revoked-{}", identities.len())));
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
        let files = Files::in_dir(&home(&name));
        let entry = change.withdraw(&identities, &files)?;
        change.store.replace(files.proxy, entry);
        homes.push(folder.join(home(&name)));
    }
    change.commit().map(|()| homes)
}

/// Refuses an identity that `ring` lists as revoked.
pub(crate) fn refuse_revoked(ring: &Keyring, identity: &Identity) -> Result<()> {
    let public = Public(bartizan_link::public_key(&identity.device_secret));
    for issued in Register::if_present(ring)?.identities {
        if let Some(date) = issued.revoked.filter(|_| issued.public == public) {
            let name = issued.name;
            bail!("this identity of {name} was revoked at {date}; pass another with --identity");
        }
    }
    Ok(())
}
