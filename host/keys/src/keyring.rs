//! A key ring: the folder that holds a fleet's keys.
//!
//! Opening one reads only [`INDEX`], which is public. A secret is read when it is needed, and is
//! checked against the index.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use bartizan_abi::monitor::MAX_SIGNERS;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, FleetKey};
use bartizan_files::spelling;
use bartizan_loader::is_development;
use ed25519_dalek::VerifyingKey;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result, error};
use crate::signing::{self, AES_256_GCM, ED25519, SecretKey};
use crate::stored::{self, Date, Public};

/// The file that holds the public halves.
pub const INDEX: &str = "ring.toml";
/// The file that holds the fleet key.
pub const FLEET: &str = "fleet.key";
/// The most keys that are current or retired. A development image needs a place for its own.
pub const MAX_TRUSTED: usize = MAX_SIGNERS - 1;
/// Stands for the ID of the current key.
pub const CURRENT: &str = "current";

/// The public half of a ring.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keyring {
    /// Where it is.
    #[serde(skip)]
    pub folder: PathBuf,
    /// The [`fingerprint`] of the fleet key.
    pub fleet: Public,
    /// Every signing key that it has had, oldest first.
    pub signing: Vec<Signer>,
}

/// The public half of an Ed25519 key, and its history.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signer {
    /// The key.
    pub public: Public,
    /// When it was made.
    pub created: Date,
    /// When another became the current one.
    pub retired: Option<Date>,
    /// When it stopped being trusted.
    pub revoked: Option<Date>,
}

/// What a signing key may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It signs unless another is asked for.
    Current,
    /// It is still trusted.
    Retired,
    /// It signs nothing, and no new image trusts it.
    Revoked,
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Current => CURRENT,
            Self::Retired => "retired",
            Self::Revoked => "revoked",
        })
    }
}

impl Signer {
    /// What it may do.
    pub fn state(&self) -> State {
        match (self.revoked, self.retired) {
            (Some(_), _) => State::Revoked,
            (None, Some(_)) => State::Retired,
            (None, None) => State::Current,
        }
    }

    /// Where its secret half is, within the ring.
    pub fn secret_path(&self) -> PathBuf {
        format!("signing/{}.key", self.public).into()
    }
}

/// Names a fleet key without giving it away.
pub fn fingerprint(key: &FleetKey) -> Public {
    let hash = Sha256::new_with_prefix("Bartizan fleet key");
    Public(hash.chain_update(key).finalize().into())
}

impl Keyring {
    /// Reads the index of the ring in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let index = folder.join(INDEX);
        if let Ok(false) | Err(std::io::ErrorKind::NotADirectory) =
            index.try_exists().map_err(|cause| cause.kind())
        {
            return Err(
                error!("{} is not a key ring", folder.display()).help(format!(
                    "name a folder that has a {INDEX}; `bartizan key new` makes one"
                )),
            );
        }
        let ring = Self {
            folder: folder.to_owned(),
            ..stored::load(&index)?
        };
        let context = format!("cannot use {}", index.display());
        ring.check().map_err(|error| error.context(context))?;
        Ok(ring)
    }

    fn check(&self) -> Result<()> {
        if self.fleet == fingerprint(&DEVELOPMENT_FLEET_KEY) {
            return Err(error!("its fleet key is the development one"));
        }
        for (index, Signer { public, .. }) in self.signing.iter().enumerate() {
            if is_development(&public.0) {
                return Err(error!(
                    "{public} is the development key, which is no secret"
                ));
            }
            if VerifyingKey::from_bytes(&public.0).map_or(true, |point| point.is_weak()) {
                return Err(error!("{public} is not a sound Ed25519 key"));
            }
            if self.signing[..index].iter().any(|k| k.public == *public) {
                return Err(error!("it lists {public} twice"));
            }
        }
        match self.trusted().filter(|k| k.retired.is_none()).count() {
            1 if self.trusted().count() <= MAX_TRUSTED => Ok(()),
            1 => Err(error!("it trusts more than {MAX_TRUSTED} keys")),
            count => Err(error!("it has {count} current keys, not one")),
        }
    }

    /// The text of its index.
    pub fn index_file(&self) -> String {
        let comment = "The public half of a Bartizan key ring. Change it with `bartizan key`.";
        stored::encode(comment, self)
    }

    /// The keys that are not revoked.
    pub fn trusted(&self) -> impl Iterator<Item = &Signer> {
        self.signing.iter().filter(|key| key.revoked.is_none())
    }

    /// The index in [`Self::signing`] of the key with that ID, or of the [`CURRENT`] one.
    pub fn position(&self, id: &str) -> Result<usize> {
        let wants_current = id.trim().eq_ignore_ascii_case(CURRENT);
        let is_wanted = |key: &Signer| {
            if wants_current {
                key.state() == State::Current
            } else {
                key.public.is_called(id)
            }
        };
        self.signing.iter().position(is_wanted).ok_or_else(|| {
            let ids = Vec::from_iter(self.trusted().map(|key| key.public.to_string()));
            Error {
                message: format!("the ring {} has no key {id:?}", self.folder.display()),
                help: spelling::suggest(id, ids.iter().map(String::as_str).chain([CURRENT])),
            }
        })
    }

    /// The key with that ID, unless it is revoked.
    pub fn signer(&self, id: &str) -> Result<&Signer> {
        let key = &self.signing[self.position(id)?];
        match key.revoked {
            None => Ok(key),
            Some(date) => Err(error!("the key {} was revoked at {date}", key.public)),
        }
    }

    /// Reads the secret half of the key with that ID, unless it is revoked.
    pub fn secret_key(&self, id: &str) -> Result<SecretKey> {
        let signer = self.signer(id)?;
        let path = self.secret(&signer.secret_path())?;
        let key = SecretKey::new(&signing::load(&path, ED25519)?);
        if key.public() != signer.public.0 {
            return Err(error!("{} holds another key", path.display()));
        }
        Ok(key)
    }

    /// Whether this copy of the ring includes the fleet key.
    pub fn has_fleet_key(&self) -> bool {
        self.folder.join(FLEET).exists()
    }

    /// Reads the fleet key.
    pub fn fleet_key(&self) -> Result<FleetKey> {
        let path = self.secret(FLEET.as_ref())?;
        let key = signing::load(&path, AES_256_GCM)?;
        if fingerprint(&key) != self.fleet {
            return Err(error!("{} holds another fleet's key", path.display()));
        }
        Ok(key)
    }

    fn secret(&self, name: &Path) -> Result<PathBuf> {
        let path = self.folder.join(name);
        match path.try_exists() {
            Ok(false) => Err(error!(
                "{} is missing: this needs the ring's secret half",
                path.display()
            )),
            _ => Ok(path),
        }
    }
}
