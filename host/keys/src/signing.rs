//! Secret keys, their files, and the signed files that they make.
//!
//! A secret is read only from a file that no other user can reach.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bartizan_abi::payload::FleetKey;
use bartizan_abi::signed::{FORMAT, Header, MAGIC, PublicKey};
use ed25519_dalek::{Signer, SigningKey};
use zerocopy::IntoBytes;

use crate::error::{Result, error};
use crate::stored::{self, VERSION};

pub(crate) const ED25519: &str = "ed25519";
pub(crate) const AES_256_GCM: &str = "aes-256-gcm";

/// A key that signs. It has no `Debug`, so that it cannot end up in a log.
pub struct SecretKey(SigningKey);

impl SecretKey {
    /// The key that 32 random bytes make.
    pub fn new(random: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(random))
    }

    /// The key that everyone has.
    pub fn development() -> Self {
        Self(bartizan_loader::development_key())
    }

    /// The key that verifies its signatures.
    pub fn public(&self) -> PublicKey {
        self.0.verifying_key().to_bytes()
    }

    /// The text of its file.
    pub fn file(&self) -> String {
        secret_file(ED25519, self.0.as_bytes())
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

    /// The file of the payload whose memory starts with `image`.
    pub fn seal(&self, image: &[u8], version: u64, fleet_key: &FleetKey) -> Result<Vec<u8>> {
        bartizan_loader::seal(image, version, &self.0, fleet_key)
            .map_err(|why| error!("cannot sign the payload: {why}"))
    }
}

/// The text of a fleet key's file.
pub fn fleet_file(key: &FleetKey) -> String {
    secret_file(AES_256_GCM, key)
}

fn secret_file(algorithm: &str, key: &[u8; 32]) -> String {
    let digits = hex::encode(key);
    format!(
        "# Keep this file secret.\n\
         version = {VERSION}\nalgorithm = {algorithm:?}\nsecret = {digits:?}\n"
    )
}

/// Reads a secret's file. No message quotes it.
pub(crate) fn load(path: &Path, algorithm: &str) -> Result<[u8; 32]> {
    let name = path.display();
    let table = stored::table(path)?;
    let text = |key| table.get(key).and_then(toml::Value::as_str).map(str::trim);
    if !text("algorithm").is_some_and(|found| found.eq_ignore_ascii_case(algorithm)) {
        return Err(error!("{name} does not hold an {algorithm} key"));
    }
    let Some(Ok(key)) = text("secret").map(hex::FromHex::from_hex) else {
        return Err(error!(
            "`secret` in {name} must be 64 hexadecimal digits in quotes"
        ));
    };
    refuse_exposed(path).map(|()| key)
}

/// Refuses a file with a secret that other users can reach.
pub fn refuse_exposed(path: &Path) -> Result<()> {
    let name = path.display();
    let metadata = path
        .metadata()
        .map_err(|cause| error!("cannot read {name}: {cause}"))?;
    if metadata.permissions().mode() & 0o077 != 0 {
        let error = error!("{name} holds a secret but is open to other users");
        return Err(error.help("run `chmod 600` on it"));
    }
    Ok(())
}
