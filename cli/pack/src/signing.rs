//! Signing keys: the two files of a key pair, and the signed files that a secret key makes.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bartizan_abi::signed::{FORMAT, Header, MAGIC, PublicKey};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use zerocopy::IntoBytes;

use crate::error::{Result, error};
use crate::read;

/// The version of both key files.
const VERSION: i64 = 1;
const ALGORITHM: &str = "ed25519";
const SECRET: &str = "secret";
const PUBLIC: &str = "public";

/// A key that signs. It has no `Debug`, so that it cannot end up in a log.
pub struct SecretKey(SigningKey);

impl SecretKey {
    /// The key that 32 random bytes make.
    pub fn new(random: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(random))
    }

    /// Reads a secret key's file.
    pub fn load(path: &Path) -> Result<Self> {
        let key = Self::new(&load(path, SECRET)?);
        if path
            .metadata()
            .is_ok_and(|file| file.permissions().mode() & 0o006 != 0)
        {
            let error = error!(
                "{} holds a secret but is open to every user",
                path.display()
            );
            return Err(error.help("run `chmod 600` on it"));
        }
        Ok(key)
    }

    /// The key that verifies its signatures.
    pub fn public(&self) -> PublicKey {
        self.0.verifying_key().to_bytes()
    }

    /// The text of its own file.
    pub fn secret_file(&self) -> String {
        encode(SECRET, self.0.as_bytes())
    }

    /// The text of its public key's file.
    pub fn public_file(&self) -> String {
        encode(PUBLIC, &self.public())
    }

    /// A [signed file](bartizan_abi::signed) that holds `body`.
    pub fn sign(&self, purpose: u32, version: u64, body: &[u8]) -> Vec<u8> {
        let header = Header {
            magic: MAGIC,
            format: FORMAT.into(),
            purpose: purpose.into(),
            version: version.into(),
            signer: self.public(),
        };
        let mut file = [header.as_bytes(), body].concat();
        file.extend(self.0.sign(&file).to_bytes());
        file
    }
}

/// Reads a public key's file.
pub(crate) fn public_key(path: &Path) -> Result<PublicKey> {
    let key = load(path, PUBLIC)?;
    match VerifyingKey::from_bytes(&key) {
        Ok(point) if !point.is_weak() => Ok(key),
        _ => Err(error!(
            "{} does not hold a sound Ed25519 key",
            path.display()
        )),
    }
}

fn encode(half: &str, key: &[u8; 32]) -> String {
    let digits = hex::encode(key);
    format!("version = {VERSION}\nalgorithm = {ALGORITHM:?}\n{half} = {digits:?}\n")
}

/// No message quotes the file, which may hold a secret.
fn load(path: &Path, half: &str) -> Result<[u8; 32]> {
    let table = read::normalise(&read::text(path)?).parse::<toml::Table>();
    let table = table.unwrap_or_default();
    let text = |key| table.get(key).and_then(toml::Value::as_str);
    let other = if half == SECRET { PUBLIC } else { SECRET };
    let problem = match table.get("version").and_then(toml::Value::as_integer) {
        Some(VERSION) if text(other).is_some() => format!("it is the {other} one"),
        Some(VERSION) if text("algorithm") == Some(ALGORITHM) => {
            match text(half).map(|digits| hex::FromHex::from_hex(digits.trim())) {
                Some(Ok(key)) => return Ok(key),
                _ => format!("`{half}` must be 64 hexadecimal digits in quotes"),
            }
        }
        Some(VERSION) | None => "`bartizan key new` did not write it".to_owned(),
        Some(version) => format!("it has version {version}, not {VERSION}"),
    };
    Err(error!(
        "{} is not a {half} signing key: {problem}",
        path.display()
    ))
}
