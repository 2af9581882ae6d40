//! `proxy.key`, the proxy's key file: the other half of one device's identity.
//!
//! A file that is revoked, or that every user can read, gives no keys.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bartizan_abi::identity::{self, Identity, Key};
use bartizan_abi::payload::FleetKey;
use bartizan_abi::route::Route;
use bartizan_link::public_key;
use bartizan_quote::{PublicKey, Signer};

use crate::name::check_name;
use crate::tunnel::MAX_NAME;

/// The version of a key file that names no tunnel, and of one that does.
const VERSIONS: [i64; 2] = [1, 2];
/// The longest key file, in bytes.
/// The most bytes that are read of a key file.
pub const MAX_FILE: u64 = 64 << 10;

/// What a proxy needs to talk to one device. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, PartialEq)]
pub struct Keys {
    /// Proves to the device that a challenge comes from its proxy.
    pub proxy_secret: Key,
    /// The only device that this proxy admits.
    pub device_public: Key,
    /// Checks that device's quotes.
    pub quote_public: PublicKey,
    /// Its place in a tunnel, if it has one.
    pub peer: Option<Box<Peer>>,
}

/// A device as a peer of a WireGuard interface.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// The tunnel's name in the key ring.
    pub tunnel: String,
    /// The interface's public key.
    pub host: Key,
    /// The device's.
    pub public: Key,
    /// Its IPv6 address there, which ends with its IPv4 address.
    pub address: Ipv6Addr,
}

/// Why there are no keys to use. No message quotes the file, which holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file's mode lets anyone in.
    #[error("it holds a secret but is open to every user; run `chmod 600` on it")]
    Exposed,
    /// A device's two files were mixed up.
    #[error("this is a device's identity; the proxy takes the proxy.key that was made with it")]
    Identity,
    /// `bartizan key` has withdrawn it.
    #[error("its device's identity has been revoked or replaced; see `bartizan key list`")]
    Revoked,
    /// It is too long or not text.
    #[error("a key file is UTF-8 text of less than 64 KiB, as `bartizan key provision` writes it")]
    Foreign,
    /// The TOML is wrong at that line.
    #[error("line {0}: {1}")]
    Syntax(usize, String),
    /// It lacks that key.
    #[error("`{0}` is missing")]
    Missing(&'static str),
    /// It has a key that this version does not.
    #[error("it has a key other than those that `bartizan key provision` wrote")]
    Unknown,
    /// It has a version that this build does not read.
    #[error("this proxy reads only files with `version = 1` or 2")]
    Version,
    /// That key's value is not a key.
    #[error("`{0}` must be {1} hexadecimal digits in quotes")]
    Digits(&'static str, usize),
    /// That key's value has been damaged.
    #[error("`{0}` is not as `bartizan key provision` wrote it")]
    Altered(&'static str),
}

impl Keys {
    /// Makes fresh keys for a proxy and its device, or fails if the system has no entropy.
    pub fn generate(fleet_key: FleetKey) -> io::Result<(Self, Identity)> {
        let proxy_secret = crate::random()?;
        let device_secret = crate::random()?;
        let keys = Self {
            proxy_secret,
            device_public: public_key(&device_secret),
            quote_public: Signer::new(&device_secret).public(),
            peer: None,
        };
        let identity = Identity {
            device_secret,
            proxy_public: public_key(&proxy_secret),
            fleet_key,
            route: Route::LINK,
        };
        Ok((keys, identity))
    }

    /// Reads a key file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let bytes = bartizan_files::read(path, MAX_FILE).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::FileTooLarge => Error::Foreign,
            _ => Error::Io(error),
        })?;
        let keys = Self::decode(&bytes)?;
        match path.metadata()?.permissions().mode() & 0o006 {
            0 => Ok(keys),
            _ => Err(Error::Exposed),
        }
    }

    /// Reads a key file's contents.
    pub fn decode(file: &[u8]) -> Result<Self, Error> {
        if file.starts_with(&identity::MAGIC) {
            return Err(Error::Identity);
        }
        let text = str::from_utf8(file).ok();
        let text = text.filter(|text| (text.len() as u64) < MAX_FILE);
        let text = text.ok_or(Error::Foreign)?;
        let mut table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = file.iter().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&&byte| byte == b'\n').count();
            Error::Syntax(line, error.message().to_owned())
        })?;

        if table.contains_key("revoked") {
            return Err(Error::Revoked);
        }
        let version = table.remove("version").ok_or(Error::Missing("version"))?;
        let version = VERSIONS
            .iter()
            .position(|&it| version.as_integer() == Some(it));
        let has_tunnel = version.ok_or(Error::Version)? == 1;
        let keys = Self {
            proxy_secret: take_key(&mut table, "proxy_secret")?,
            device_public: take_key(&mut table, "device_public")?,
            quote_public: take_key(&mut table, "quote_public")?,
            peer: has_tunnel.then(|| take_peer(&mut table)).transpose()?,
        };
        table.is_empty().then_some(keys).ok_or(Error::Unknown)
    }

    /// The device's public key in a key `file`, even one that is revoked.
    pub fn device_in(file: &[u8]) -> Option<Key> {
        let mut table = str::from_utf8(file).ok()?.parse().ok()?;
        take_key(&mut table, "device_public").ok()
    }

    /// What becomes of a key `file` that is revoked at `date`. It keeps all that it held.
    pub fn revoke(file: &[u8], date: impl Display) -> Vec<u8> {
        match Self::decode(file) {
            Err(Error::Revoked) => file.to_vec(),
            _ => [file, format!("\nrevoked = \"{date}\"\n").as_bytes()].concat(),
        }
    }

    /// The key file's contents.
    pub fn encode(&self) -> String {
        let mut file = format!(
            "# Keys for bartizan-proxy. Keep this file secret.\n\
             version = {}\n\
             proxy_secret = \"{}\"\n\
             device_public = \"{}\"\n\
             quote_public = \"{}\"\n",
            VERSIONS[usize::from(self.peer.is_some())],
            hex::encode(self.proxy_secret),
            hex::encode(self.device_public),
            hex::encode(self.quote_public),
        );
        if let Some(peer) = &self.peer {
            file += &format!(
                "tunnel = \"{}\"\n\
                 tunnel_host = \"{}\"\n\
                 tunnel_public = \"{}\"\n\
                 tunnel_address = \"{}\"\n",
                peer.tunnel,
                hex::encode(peer.host),
                hex::encode(peer.public),
                peer.address,
            );
        }
        file
    }
}

fn take_peer(table: &mut toml::Table) -> Result<Box<Peer>, Error> {
    let mut text = |name| match table.remove(name).ok_or(Error::Missing(name))? {
        toml::Value::String(text) => Ok(text),
        _ => Err(Error::Altered(name)),
    };
    let tunnel = text("tunnel")?;
    check_name(&tunnel, MAX_NAME).or(Err(Error::Altered("tunnel")))?;
    let address = text("tunnel_address")?.parse();
    Ok(Box::new(Peer {
        tunnel,
        address: address.or(Err(Error::Altered("tunnel_address")))?,
        host: take_key(table, "tunnel_host")?,
        public: take_key(table, "tunnel_public")?,
    }))
}

fn take_key<const N: usize>(table: &mut toml::Table, name: &'static str) -> Result<[u8; N], Error> {
    let value = table.remove(name).ok_or(Error::Missing(name))?;
    let mut key = [0; N];
    let digits = value.as_str().unwrap_or_default().trim();
    hex::decode_to_slice(digits, &mut key).or(Err(Error::Digits(name, 2 * N)))?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Keys = Keys {
        proxy_secret: [0xAB; 32],
        device_public: [0xCD; 32],
        quote_public: [0xEF; 65],
        peer: None,
    };

    #[test]
    fn a_file_is_read_however_an_editor_saved_it() {
        let file = SAMPLE.encode();
        for saved in [
            file.replace('\n', "\r\n"),
            format!("\u{FEFF}{file}"),
            file.replace("ab", "AB"),
            file.trim().replace('"', "'"),
        ] {
            let keys = Keys::decode(saved.as_bytes()).unwrap();
            assert_eq!(keys.encode(), file);
        }
    }

    #[test]
    fn a_refusal_names_its_cause_and_never_the_secret() {
        let file = SAMPLE.encode();
        for (damaged, cause) in [
            (String::new(), "`version` is missing"),
            (file.replace("= 1", "= 3"), "version = 1"),
            (file.replace("= 1", "= 2"), "`tunnel` is missing"),
            (file.replace("ab\"", "\""), "`proxy_secret` must be 64"),
            (file.replace("ab\"", "ab"), "line 3"),
            (file.replace("device_", ""), "`device_public` is missing"),
            (format!("{file}port = 1"), "a key other than"),
            (format!("{file}{}", " ".repeat(70_000)), "64 KiB"),
            (format!("{file}revoked = false"), "revoked or replaced"),
            ("BARTIZID".into(), "a device's identity"),
        ] {
            let error = Keys::decode(damaged.as_bytes()).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("abab"), "{error}");
        }
    }
}
