//! Who holds a token: the proxy's own, in its file, and named ones that can be revoked.
//!
//! Only the digests of the named ones are kept, in a file beside that. They stay out of the database,
//! so that restoring a backup brings back none that has been revoked.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use bartizan_files::PRIVATE;
use bartizan_keys::name::{MAX_NAME, check_name};
use bartizan_proxy_api::{Moment, NamedToken, Token};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::base::{lock, random};

/// What the events call whoever uses the proxy's own token.
const OWNER: &str = "root";
const VERSION: u32 = 1;
const MAX_FILE: u64 = 16 << 20;
/// The most that are not revoked.
const MAX_TOKENS: usize = 1000;
const HEADING: &str =
    "# The digests of bartizan-proxy's named tokens. Change them with `bartizan-proxy token`.\n";

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    Read,
    Operate,
    /// It can also make and revoke tokens.
    Own,
}

/// Whoever has made a request.
#[derive(Clone)]
pub struct Caller {
    /// `None` for a local reader who needs no token.
    pub name: Option<String>,
    pub access: Access,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    read_only: bool,
    created: Moment,
    revoked: Option<Moment>,
    #[serde(with = "hex")]
    sha256: [u8; 32],
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u32,
    #[serde(default, rename = "token")]
    tokens: Vec<Entry>,
}

pub struct Tokens {
    own: [u8; 32],
    path: PathBuf,
    named: Mutex<Vec<Entry>>,
    /// Held for the whole of a change, which waits for the disk.
    turn: Mutex<()>,
}

fn hash(token: &str) -> [u8; 32] {
    digest(&SHA256, token.as_bytes())
        .as_ref()
        .try_into()
        .expect("that is SHA-256's length")
}

impl Tokens {
    /// The proxy's own is in `file`, which is made if it is missing.
    pub fn open(file: &Path) -> Result<Self> {
        let own = hash(Token::load_or_create(file)?.reveal());
        let path = file.with_added_extension("named");
        let read = || match bartizan_files::read(&path, MAX_FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            bytes => {
                let File { version, tokens } = toml::from_slice(&bytes?)?;
                ensure!(
                    version == VERSION,
                    "it has version {version}, not {VERSION}"
                );
                Ok(tokens)
            }
        };
        let named =
            read().with_context(|| format!("cannot use the tokens in {}", path.display()))?;
        Ok(Self {
            own,
            path,
            named: Mutex::new(named),
            turn: Mutex::default(),
        })
    }

    /// Whose `token` is, if anyone's.
    pub fn holder(&self, token: &str) -> Option<Caller> {
        let given = hash(token);
        let caller = |name: &str, access| Caller {
            name: Some(name.to_owned()),
            access,
        };
        if given.ct_eq(&self.own).into() {
            return Some(caller(OWNER, Access::Own));
        }
        let named = lock(&self.named);
        let entry = named
            .iter()
            .find(|it| it.revoked.is_none() && given.ct_eq(&it.sha256).into())?;
        Some(caller(
            &entry.name,
            if entry.read_only {
                Access::Read
            } else {
                Access::Operate
            },
        ))
    }

    pub fn list(&self) -> Vec<NamedToken> {
        lock(&self.named).iter().map(Entry::view).collect()
    }

    /// Returns it with its secret, once it is on the disk.
    pub fn create(&self, name: String, read_only: bool) -> Result<NamedToken> {
        check_name(&name, MAX_NAME)?;
        let _turn = lock(&self.turn);
        let mut all = lock(&self.named).clone();
        let live = || all.iter().filter(|entry| entry.revoked.is_none());
        let is_taken = (live().map(|entry| &*entry.name).chain([OWNER]))
            .any(|it| it.eq_ignore_ascii_case(&name));
        ensure!(!is_taken, "there is a token called {name} already");
        ensure!(
            live().count() < MAX_TOKENS,
            "a proxy has at most {MAX_TOKENS} tokens"
        );
        let token = hex::encode(random::<32>());
        let entry = Entry {
            name,
            read_only,
            created: Moment::now(),
            revoked: None,
            sha256: hash(&token),
        };
        all.push(entry.clone());
        self.store(&all)?;
        *lock(&self.named) = all;
        Ok(NamedToken {
            token: Some(token),
            ..entry.view()
        })
    }

    /// It is refused from now on, even if that cannot be stored.
    pub fn revoke(&self, name: &str) -> Result<()> {
        let _turn = lock(&self.turn);
        let all = {
            let mut named = lock(&self.named);
            let entry = named.iter_mut().rfind(|entry| entry.name == name);
            let entry = entry.with_context(|| match name {
                OWNER => {
                    "to replace the proxy's own token, remove its file and restart the proxy".into()
                }
                _ => format!("there is no token called {name:?}"),
            })?;
            entry.revoked.get_or_insert(Moment::now());
            named.clone()
        };
        self.store(&all)
            .context("it is refused until the proxy restarts, so revoke it again")
    }

    fn store(&self, all: &[Entry]) -> Result<()> {
        let file = File {
            version: VERSION,
            tokens: all.to_vec(),
        };
        bartizan_files::replace(
            &self.path,
            HEADING.to_owned() + &toml::to_string(&file)?,
            PRIVATE,
        )
        .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Entry {
    fn view(&self) -> NamedToken {
        NamedToken {
            name: self.name.clone(),
            read_only: self.read_only,
            created: self.created,
            revoked: self.revoked,
            token: None,
        }
    }
}
