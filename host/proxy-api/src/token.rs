//! The secret that the API takes, and its file.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_files::PRIVATE;
use serde::{Deserialize, Serialize};

use crate::Moment;

const MIN_TOKEN: usize = 16;
const MAX_FILE: u64 = 1 << 20;

/// What the API says of a token that has a name.
#[derive(Clone, Serialize, Deserialize)]
pub struct NamedToken {
    /// What the events call whoever uses it.
    pub name: String,
    /// It changes nothing.
    pub read_only: bool,
    /// When it was made.
    pub created: Moment,
    /// When it was revoked, if it has been.
    pub revoked: Option<Moment>,
    /// The secret, which only the response that makes it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// The secret that lets an operator read reports and change things. It has no `Debug` or `Display`,
/// so that it does not end up in a log by accident.
pub struct Token(String);

impl Token {
    /// Reads its file.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let bytes = bartizan_files::read(path, MAX_FILE)?;
            let text = bartizan_files::text::decode(&bytes)?;
            let token = text.as_bytes().trim_ascii();
            ensure!(
                token.len() >= MIN_TOKEN && token.iter().all(u8::is_ascii_graphic),
                "a token is one word of {MIN_TOKEN} characters or more"
            );
            ensure!(
                path.metadata()?.permissions().mode() & 0o006 == 0,
                "it is open to every user; run `chmod 600` on it"
            );
            Ok(Self(String::from_utf8_lossy(token).into_owned()))
        };
        read().with_context(|| format!("cannot use the token in {}", path.display()))
    }

    /// Likewise, but first makes one if there is none. An empty file, such as a full disk leaves,
    /// holds none.
    pub fn load_or_create(path: &Path) -> Result<Self> {
        Self::load_or_write(path, hex::encode(bartizan_keys::random::<32>()?))
    }

    /// Likewise, with `fresh` as the new one.
    pub fn load_or_write(path: &Path, fresh: String) -> Result<Self> {
        let line = fresh + "\n";
        let made = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                bartizan_files::create(path, line, PRIVATE)
            }
            Ok(file) if file.is_file() && file.len() == 0 => {
                bartizan_files::replace(path, line, PRIVATE)
            }
            _ => Ok(()),
        };
        made.with_context(|| format!("cannot create {}", path.display()))?;
        Self::load(path)
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}
