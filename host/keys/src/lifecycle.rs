//! Makes a key ring, and rotates and revokes its signing keys.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::boot_key::{self, PUBLIC};
use crate::keyring::{self, CURRENT, FLEET, INDEX, Keyring, MAX_TRUSTED, Signer, State};
use crate::random;
use crate::register::{REGISTER, Register};
use crate::signing::SecretKey;
use crate::store::Store;
use crate::stored::{Date, Public};

const GITIGNORE: &str = ".gitignore";

/// Makes a ring in `folder`, which must be missing or empty.
pub fn create(folder: &Path) -> Result<Keyring> {
    create_with(folder, None)
}

/// Likewise. If there is a `boot_key`, that is the public half of one that is kept elsewhere.
pub fn create_with(folder: &Path, boot_key: Option<&Path>) -> Result<Keyring> {
    let mut store = Store::create(folder)?;
    let name = folder.display();
    ensure!(
        fs::read_dir(folder)?.next().is_none(),
        "{name} exists and is not empty; keys are never replaced, so choose another folder"
    );
    fs::set_permissions(folder, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot make {name} private"))?;
    let fleet_key = random()?;
    let mut ring = Keyring {
        folder: folder.to_owned(),
        fleet: keyring::fingerprint(&fleet_key),
        signing: Vec::new(),
    };
    add_key(&mut store, &mut ring)?;
    store.add(FLEET, crate::signing::fleet_file(&fleet_key))?;
    store.add(REGISTER, Register::default().file())?;
    boot_key::add(&mut store, boot_key)?;
    store.add(GITIGNORE, format!("*\n!{GITIGNORE}\n!{INDEX}\n!{PUBLIC}\n"))?;
    commit(store, ring)
}

/// Gives a ring that has no boot key a new one, or the public half of one that is kept `outside`.
pub fn add_boot_key(folder: &Path, outside: Option<&Path>) -> Result<Keyring> {
    let (mut store, ring) = begin(folder)?;
    boot_key::add(&mut store, outside)?;
    // A ring whose owner has taken this file away has no use for it.
    if let Ok(rules) = fs::read_to_string(folder.join(GITIGNORE)) {
        store.replace(GITIGNORE, format!("{}\n!{PUBLIC}\n", rules.trim_end()));
    }
    store.commit().map(|()| ring)
}

/// Retires the current key in favour of a new one, and returns the old one and the ring.
pub fn rotate(folder: &Path) -> Result<(Public, Keyring)> {
    let (mut store, mut ring) = begin(folder)?;
    ensure!(
        ring.trusted().count() < MAX_TRUSTED,
        "a ring trusts at most {MAX_TRUSTED} keys; revoke a retired one first"
    );
    let old = ring.position(CURRENT)?;
    ring.signing[old].retired = Some(Date::now());
    add_key(&mut store, &mut ring)?;
    Ok((ring.signing[old].public, commit(store, ring)?))
}

/// Revokes a key, and returns it and the ring. If it was the current one, a new one replaces it.
pub fn revoke(folder: &Path, id: &str) -> Result<(Public, Keyring)> {
    let (mut store, mut ring) = begin(folder)?;
    let old = ring.position(id)?;
    if ring.signing[old].state() == State::Current {
        add_key(&mut store, &mut ring)?;
    }
    ring.signing[old].revoked.get_or_insert(Date::now());
    Ok((ring.signing[old].public, commit(store, ring)?))
}

/// Opens a ring, which no other command can change while the store lasts.
pub fn lock(folder: &Path) -> Result<(Store, Keyring)> {
    // Locking may finish the making of the ring, so it comes first.
    let store = Store::lock(folder);
    let ring = Keyring::open(folder)?;
    Ok((store?, ring))
}

/// Refuses a copy of the public half, whose changes the ring itself would never see.
fn begin(folder: &Path) -> Result<(Store, Keyring)> {
    let (store, ring) = lock(folder)?;
    ring.fleet_key()?;
    Ok((store, ring))
}

fn commit(mut store: Store, ring: Keyring) -> Result<Keyring> {
    store.replace(INDEX, ring.index_file());
    store.commit().map(|()| ring)
}

fn add_key(store: &mut Store, ring: &mut Keyring) -> Result<()> {
    let key = SecretKey::new(&random()?);
    let signer = Signer {
        public: Public(key.public()),
        created: Date::now(),
        retired: None,
        revoked: None,
    };
    ring.signing.push(signer);
    store.add(signer.secret_path(), key.file())
}
