//! The register: a ring's list of every identity that it has issued. It holds no secret.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::keyring::Keyring;
use crate::name::{MAX_NAME, check_name};
use crate::stored::{self, Date, Public};
use crate::tunnel::{Tunnel, Way};

/// The register's file.
pub(crate) const REGISTER: &str = "devices.toml";

/// The contents of the register's file.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Register {
    /// The identities, oldest first.
    #[serde(default, rename = "device")]
    pub identities: Vec<Issued>,
    /// The tunnels that devices can be given.
    #[serde(default, rename = "tunnel", skip_serializing_if = "Vec::is_empty")]
    pub tunnels: Vec<Tunnel>,
}

/// One identity. A device has one more for each rotation.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Issued {
    /// The device's name.
    pub name: String,
    /// The device's public key.
    pub public: Public,
    /// When it was issued.
    pub created: Date,
    /// When it was revoked or rotated out, if it has been.
    pub revoked: Option<Date>,
    /// How it reaches its proxy, unless that is on its own link.
    #[serde(default, skip_serializing_if = "Way::is_link")]
    pub way: Way,
    /// Its address, if that is through a tunnel.
    pub address: Option<Ipv4Addr>,
}

impl Register {
    pub(crate) fn load(ring: &Keyring) -> Result<Self> {
        let path = ring.folder.join(REGISTER);
        let register: Self = stored::load(&path)?;
        let mut names = register.identities.iter().map(|issued| &issued.name);
        let checked = names.try_for_each(|name| check_name(name, MAX_NAME));
        checked.with_context(|| format!("cannot use {}", path.display()))?;
        Ok(register)
    }

    /// The register of `ring`. It is empty in a copy of a ring that has only the public half.
    pub fn if_present(ring: &Keyring) -> Result<Self> {
        if ring.folder.join(REGISTER).exists() {
            Self::load(ring)
        } else {
            Ok(Self::default())
        }
    }

    pub(crate) fn file(&self) -> String {
        let comment = "The devices of a Bartizan key ring. Change them with `bartizan key`.";
        stored::encode(comment, self)
    }

    /// The tunnel that is called `name`.
    pub(crate) fn tunnel(&self, name: &str) -> Result<&Tunnel> {
        let tunnel = self.tunnels.iter().find(|tunnel| tunnel.name == name);
        tunnel.with_context(|| {
            format!("the ring has no tunnel called {name:?}; `bartizan key tunnel` makes one")
        })
    }

    /// The indices of each device's identities, by its name in lower case: some file systems would
    /// take `A` and `a` for one folder.
    pub(crate) fn by_name(&self) -> HashMap<String, Vec<usize>> {
        let mut devices = HashMap::<_, Vec<_>>::new();
        for (index, issued) in self.identities.iter().enumerate() {
            let name = issued.name.to_ascii_lowercase();
            devices.entry(name).or_default().push(index);
        }
        devices
    }

    /// The name and the indices of each of the devices that `names` asks for.
    pub(crate) fn find(&self, names: &[String]) -> Result<BTreeSet<(String, Vec<usize>)>> {
        let devices = self.by_name();
        let find = |name: &String| match devices.get(&name.to_ascii_lowercase()) {
            Some(all) => Ok((self.identities[all[0]].name.clone(), all.clone())),
            None => bail!("the ring has no device called {name:?}; see `bartizan key list`"),
        };
        names.iter().map(find).collect()
    }
}
