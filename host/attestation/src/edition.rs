//! One edition of an allow-list, as a proxy keeps it after its file has changed.
//!
//! An edition is named by the SHA-256 of its encoding. So equal lists share one stored copy, and
//! damage to that copy shows.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bartizan_abi::measure::{Digest, Entry};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::allow::AllowList;
use crate::error::Error;
use crate::reference::{Measured, Reference};
use crate::verify::Fault;

/// An allow-list, and the devices that it is for.
pub struct Edition {
    id: Digest,
    /// The boot entries of the release whose own list it is, if it is one's.
    boot: Option<Vec<Measured>>,
    list: Arc<AllowList>,
}

/// A stored format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Encoded<'a> {
    boot: Option<Cow<'a, [Measured]>>,
    list: Cow<'a, AllowList>,
}

impl Edition {
    /// That of a list which holds for any release.
    pub fn of_list(list: Arc<AllowList>) -> Self {
        Self::new(None, list)
    }

    /// That of a release's own list, unless that adds nothing to what the image carries.
    pub fn of_release(release: &Reference) -> Option<Self> {
        let list = release.allowed.clone().filter(|list| !list.is_empty())?;
        Some(Self::new(Some(release.boot.clone()), Arc::new(list)))
    }

    fn new(boot: Option<Vec<Measured>>, list: Arc<AllowList>) -> Self {
        let id = Digest::default();
        let edition = Self { id, boot, list };
        let id = Sha256::digest(edition.encode()).into();
        Self { id, ..edition }
    }

    /// Its name.
    pub fn id(&self) -> Digest {
        self.id
    }

    /// Its contents, as JSON.
    pub fn encode(&self) -> String {
        let encoded = Encoded {
            boot: self.boot.as_deref().map(Cow::Borrowed),
            list: Cow::Borrowed(&self.list),
        };
        serde_json::to_string(&encoded).expect("it has only strings and lists")
    }

    /// Reads what [`Self::encode`] wrote for the edition `id`.
    pub fn decode(id: Digest, text: &str) -> Result<Self, Error> {
        if Sha256::digest(text)[..] != id {
            return Err(Error("it does not have the digest that names it".into()));
        }
        let Encoded { boot, list } =
            serde_json::from_str(text).map_err(|cause| Error(cause.to_string()))?;
        Ok(Self {
            id,
            boot: boot.map(Cow::into_owned),
            list: Arc::new(list.into_owned()),
        })
    }

    /// Whether its list has `entry`, whichever release that is for.
    pub fn lists(&self, entry: &Entry<'_>) -> bool {
        self.list.allows(&entry.digest, entry.name)
    }

    /// Whether it allows `entry` on a device that has booted `release`.
    pub fn allows(&self, release: &Reference, entry: &Fault) -> bool {
        self.boot.as_ref().is_none_or(|boot| *boot == release.boot)
            && self.list.allows(&entry.digest, &entry.name)
    }
}

impl fmt::Debug for Edition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Edition({})", hex::encode(self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_releases_list_holds_for_that_release_alone_and_is_stored_whole() {
        let release: Reference =
            serde_json::from_str(include_str!("../samples/version-2.reference")).unwrap();
        let mut other = release.clone();
        other.boot[1].sha256[0] ^= 1;
        let edition = Edition::of_release(&release).unwrap();
        let text = edition.encode();
        let stored = Edition::decode(edition.id(), &text).unwrap();
        for (name, byte, is_allowed) in [
            ("/a", 11, true),
            ("/tmp/scratch/a", 1, true),
            ("/a", 1, false),
        ] {
            let entry = Fault {
                index: 2,
                name: name.into(),
                digest: [byte; _],
            };
            assert_eq!(stored.allows(&release, &entry), is_allowed);
            assert!(!stored.allows(&other, &entry));
        }
        assert!(Edition::decode(edition.id(), &text.replace("0b0b", "0b0c")).is_err());
    }
}
