//! The boot key, with which a Raspberry Pi's boot loader checks what it boots, and its signature files.
//!
//! The loader takes only RSA of 2,048 bits, with PKCS #1 v1.5 and SHA-256. The secret half is in the
//! ring, or else is wherever an outside command finds it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bartizan_files::text;
use rsa::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding,
};
use rsa::traits::PublicKeyParts;
use rsa::{Pkcs1v15Sign, PrivateKey, PublicKey};
use sha2::{Digest, Sha256};

use crate::keyring::Keyring;
use crate::signing::refuse_exposed;
use crate::store::Store;
use crate::stored::Public;

/// The ring's file for the public half, in PEM.
pub const PUBLIC: &str = "boot.pem";
/// Its file for the secret half, in PEM and PKCS #8.
pub const SECRET: &str = "boot.key";

const BITS: usize = 2048;
const MAX_FILE: u64 = 64 << 10;
/// The start of FAT's calendar. The loader does not check the time, and the same release always has
/// the same bytes.
const TIME: u64 = 315_532_800;
const SIGNATURE_LINE: &str = "rsa2048: ";

/// The public half.
#[derive(Clone)]
pub struct BootKey {
    key: PublicKey,
    ring: PathBuf,
}

fn read_text(path: &Path) -> Result<String> {
    let read = || {
        Ok(text::normalise(&text::decode(&bartizan_files::read(
            path, MAX_FILE,
        )?)?))
    };
    let text = read()
        .map_err(|cause: anyhow::Error| cause.context(format!("cannot read {}", path.display())))?;
    Ok(Vec::from_iter(text.trim().lines().map(str::trim)).join("\n"))
}

fn read_public(path: &Path) -> Result<PublicKey> {
    let name = path.display();
    let Ok(key) = PublicKey::from_public_key_pem(&read_text(path)?) else {
        bail!("{name} is not a public RSA key in PEM; `openssl pkey -pubout` writes one");
    };
    ensure!(
        key.n().bit_width() as usize == BITS,
        "{name} must have {BITS} bits, as the Pi takes no other"
    );
    Ok(key)
}

/// Plans the files of a new key, or only the public half of the one whose file is `outside`.
pub(crate) fn add(store: &mut Store, outside: Option<&Path>) -> Result<()> {
    let public = match outside {
        Some(path) => read_public(path)?,
        None => {
            let key = PrivateKey::new(&mut getrandom::SysRng, BITS)?;
            store.add(SECRET, key.to_pkcs8_pem(LineEnding::LF)?.as_str())?;
            key.to_public_key()
        }
    };
    store.add(PUBLIC, public.to_public_key_pem(LineEnding::LF)?)
}

fn scheme() -> Pkcs1v15Sign {
    Pkcs1v15Sign::new::<Sha256>()
}

impl BootKey {
    /// Whether `ring` has one.
    pub fn is_in(ring: &Keyring) -> bool {
        ring.folder.join(PUBLIC).exists()
    }

    /// Reads that of `ring`.
    pub fn of(ring: &Keyring) -> Result<Self> {
        let folder = ring.folder.display();
        ensure!(
            Self::is_in(ring),
            "the ring {folder} has no boot key; `bartizan key boot {folder}` adds one"
        );
        Ok(Self {
            key: read_public(&ring.folder.join(PUBLIC))?,
            ring: ring.folder.clone(),
        })
    }

    /// The SHA-256 of its `SubjectPublicKeyInfo`.
    pub fn fingerprint(&self) -> Result<Public> {
        Ok(Public(
            Sha256::digest(self.key.to_public_key_der()?.as_bytes()).into(),
        ))
    }

    /// The signature file for `bytes`. It is made by `program` if there is one.
    pub fn sign(&self, bytes: &[u8], program: Option<&Path>) -> Result<String> {
        let digest = Sha256::digest(bytes);
        let (signer, signature) = match program {
            Some(program) => (program.to_owned(), sign_outside(bytes, program)?),
            None => (
                self.ring.join(SECRET),
                self.secret()?.sign(scheme(), &digest)?,
            ),
        };
        // A board that is locked to this key would not boot it.
        ensure!(
            self.key.verify(scheme(), &digest, &signature).is_ok(),
            "{} signs with another key than {}",
            signer.display(),
            self.ring.join(PUBLIC).display()
        );
        let [digest, signature] = [&digest[..], &signature].map(hex::encode);
        Ok(format!(
            "{digest}\nts: {TIME}\n{SIGNATURE_LINE}{signature}\n"
        ))
    }

    fn secret(&self) -> Result<PrivateKey> {
        let path = self.ring.join(SECRET);
        let name = path.display();
        ensure!(
            path.exists(),
            "{name} is missing; for a key that is kept elsewhere, pass --sign-with"
        );
        refuse_exposed(&path)?;
        let key = PrivateKey::from_pkcs8_pem(&read_text(&path)?);
        key.map_err(|_| anyhow!("{name} is not a secret RSA key in PEM and PKCS #8"))
    }

    /// Checks `bytes` against their signature `file`, as the boot loader does.
    pub fn verify(&self, bytes: &[u8], file: &[u8]) -> Result<()> {
        let digest = Sha256::digest(bytes);
        let text = String::from_utf8_lossy(file);
        let mut lines = text.lines();
        ensure!(
            lines.next() == Some(&hex::encode(digest)),
            "its digest is not the one in its signature file"
        );
        let digits = lines.find_map(|line| line.strip_prefix(SIGNATURE_LINE));
        let signature = digits.and_then(|digits| hex::decode(digits).ok());
        let verified = self
            .key
            .verify(scheme(), &digest, &signature.context("it is not signed")?);
        verified.map_err(|_| anyhow!("it is not signed by the board's key"))
    }
}

/// Runs a wrapper for an HSM, as the Pi's own tools do.
fn sign_outside(bytes: &[u8], program: &Path) -> Result<Vec<u8>> {
    let name = program.display();
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    let mut command = Command::new(program);
    command.args(["-a", "rsa2048-sha256"]).arg(file.path());
    // It may ask for a PIN.
    let output = command
        .stdin(Stdio::inherit())
        .stderr(Stdio::inherit())
        .output();
    let output = output.with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} failed ({})", output.status);
    let digits = Vec::from_iter(
        output
            .stdout
            .into_iter()
            .filter(|it| !it.is_ascii_whitespace()),
    );
    let signature = hex::decode(digits).ok().filter(|it| it.len() == BITS / 8);
    signature.with_context(|| {
        format!(
            "{name} must print only the signature, as {} hexadecimal digits",
            BITS / 4
        )
    })
}
