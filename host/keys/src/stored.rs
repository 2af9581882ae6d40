//! What the files of a key ring have in common: versioned TOML, hexadecimal keys and dates.
//!
//! A file of another version is refused, and no message quotes a value from a secret's file.

use std::fmt::{self, Display};
use std::path::Path;
use std::time::SystemTime;

use bartizan_files::text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Result, error};

/// The version of each of the files.
pub(crate) const VERSION: i64 = 1;
/// The longest file, in bytes. The register of a large fleet is long.
const MAX_FILE: u64 = 1 << 30;

/// A public key or a fingerprint. It displays as its ID, which is its first 16 digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Public(pub [u8; 32]);

impl Public {
    /// Whether `text` is its ID or all of its digits.
    pub fn is_called(&self, text: &str) -> bool {
        let names = [self.to_string(), String::from(*self)];
        names.contains(&text.trim().to_ascii_lowercase())
    }
}

impl Display for Public {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(&self.0[..8]))
    }
}

impl From<Public> for String {
    fn from(key: Public) -> Self {
        hex::encode(key.0)
    }
}

impl TryFrom<String> for Public {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        let key = hex::FromHex::from_hex(digits.trim());
        key.map(Self).or(Err("a key is 64 hexadecimal digits"))
    }
}

/// A moment, to the second and in UTC. It is a record only: nothing expires.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Date(SystemTime);

impl Date {
    /// The present.
    pub fn now() -> Self {
        Self(SystemTime::now().max(SystemTime::UNIX_EPOCH))
    }
}

impl Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(self.0).fmt(f)
    }
}

impl From<Date> for String {
    fn from(date: Date) -> Self {
        date.to_string()
    }
}

impl TryFrom<String> for Date {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let time = humantime::parse_rfc3339_weak(text.trim());
        time.map(Self)
            .or(Err(r#"write a date in UTC, like "2030-01-31T12:00:00Z""#))
    }
}

/// Reads a file's keys, other than its version. No message quotes a value.
pub(crate) fn table(path: &Path) -> Result<toml::Table> {
    let name = path.display();
    let unreadable = |cause| error!("cannot read {name}: {cause}");
    let bytes = bartizan_files::read(path, MAX_FILE).map_err(unreadable)?;
    let text = text::decode(&bytes).map_err(|cause| unreadable(cause).help("save it as UTF-8"))?;
    let text = text::normalise(&text);
    let mut table: toml::Table = text.parse().map_err(|cause: toml::de::Error| {
        let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        error!("line {line} of {name} is not TOML: {}", cause.message())
    })?;
    match table.remove("version").and_then(|value| value.as_integer()) {
        Some(VERSION) => Ok(table),
        Some(version) => Err(error!("{name} has version {version}, not {VERSION}")),
        None => Err(error!(
            "{name} lacks `version = {VERSION}`, so `bartizan key` did not write it"
        )),
    }
}

/// Reads a file that holds no secret.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    table(path)?.try_into().map_err(|cause: toml::de::Error| {
        let cause = cause.to_string().trim().replace('\n', " ");
        error!("cannot use {}: {cause}", path.display())
    })
}

/// The text of a file that holds no secret.
pub fn encode(comment: &str, contents: &impl Serialize) -> String {
    let contents = toml::to_string(contents).expect("it is a table of strings and tables");
    format!("# {comment}\nversion = {VERSION}\n{contents}")
}
