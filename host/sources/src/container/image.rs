//! What both kinds of index lead to: blobs, an image's configuration, and its layers.

use std::fmt::{self, Display};
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use bartizan_attestation::files::Found;
use bartizan_attestation::printable;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256, Sha512};

use super::store::Store;
use crate::archive::{self, End};
use crate::budget::Budget;
use crate::expand;
use crate::tree::Tree;

/// The most bytes of an index, a manifest or a configuration.
pub const MAX_DOCUMENT: u64 = 4 << 20;
/// The most manifests in a store.
pub const MAX_MANIFESTS: usize = 1024;

/// Something that an index names.
pub struct Candidate {
    /// What notes call it.
    pub name: String,
    /// Its layers from the lowest, or why it is passed over.
    pub layers: Result<Vec<Layer>, String>,
}

pub struct Layer {
    pub blob: Blob,
    /// The digest of its tar, once expanded.
    diff_id: BlobDigest,
}

/// A file in a store, and the digest that it must have if its index gives one.
pub struct Blob {
    pub name: String,
    pub digest: Option<BlobDigest>,
}

/// `ALGORITHM:HEX`. Both parts have been checked, so they are safe in a path and in a message.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct BlobDigest {
    algorithm: String,
    digits: String,
}

#[derive(Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default)]
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<BlobDigest>>,
}

impl TryFrom<String> for BlobDigest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |digits: &str| {
            digits
                .bytes()
                .all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
        };
        let (algorithm, digits) = match text.split_once(':') {
            Some(("sha256", digits)) if digits.len() == 64 && is_hex(digits) => ("sha256", digits),
            Some(("sha512", digits)) if digits.len() == 128 && is_hex(digits) => ("sha512", digits),
            _ => bail!(
                "{:?} is no SHA-256 or SHA-512 digest",
                format!("{text:.140}")
            ),
        };
        Ok(Self {
            algorithm: algorithm.into(),
            digits: digits.into(),
        })
    }
}

impl Display for BlobDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.algorithm, self.digits))
    }
}

impl BlobDigest {
    /// The blob that has this digest, in an OCI layout.
    pub fn blob(&self) -> Blob {
        Blob {
            name: format!("blobs/{}/{}", self.algorithm, self.digits),
            digest: Some(self.clone()),
        }
    }

    fn verifier<R>(&self, input: R) -> Verifier<'_, R> {
        let hash = match &self.algorithm[..] {
            "sha256" => Hash::Sha256(Sha256::new()),
            _ => Hash::Sha512(Sha512::new()),
        };
        Verifier {
            input,
            hash,
            expected: self,
        }
    }
}

enum Hash {
    Sha256(Sha256),
    Sha512(Sha512),
}

/// Hashes what is read through it.
struct Verifier<'a, R> {
    input: R,
    hash: Hash,
    expected: &'a BlobDigest,
}

impl<R: Read> Read for Verifier<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        match &mut self.hash {
            Hash::Sha256(hash) => hash.update(&buffer[..count]),
            Hash::Sha512(hash) => hash.update(&buffer[..count]),
        }
        Ok(count)
    }
}

impl<R: Read> Verifier<'_, R> {
    /// Reads the rest, and compares.
    fn finish(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        let digits = match self.hash {
            Hash::Sha256(hash) => hex::encode(hash.finalize()),
            Hash::Sha512(hash) => hex::encode(hash.finalize()),
        };
        let expected = self.expected;
        ensure!(
            digits == expected.digits,
            "it does not have the digest {expected}, so it is damaged or was changed"
        );
        Ok(())
    }
}

impl Blob {
    fn shown(&self) -> String {
        printable(self.name.as_bytes()).to_string()
    }

    /// Reads it as JSON.
    pub fn document<T: DeserializeOwned>(&self, store: &Store, budget: &mut Budget) -> Result<T> {
        let region = store.open(&self.name)?;
        let mut read = || {
            let bytes = region.all(MAX_DOCUMENT)?;
            budget.bytes(region.length())?;
            if let Some(digest) = &self.digest {
                digest.verifier(&bytes[..]).finish()?;
            }
            anyhow::Ok(serde_json::from_slice(&bytes)?)
        };
        read().with_context(|| self.shown())
    }
}

impl Platform {
    /// Why an image for this platform is passed over, if it is.
    pub fn objection(&self) -> Option<String> {
        let platform = format!("{:.32}/{:.32}", self.os, self.architecture);
        match &platform[..] {
            "linux/arm64" | "linux/aarch64" => None,
            "unknown/unknown" | "/" => Some(NO_IMAGE.into()),
            _ => Some(format!("it is for {}", printable(platform.as_bytes()))),
        }
    }
}

pub const NO_IMAGE: &str = "it is an attestation, a signature or another artifact";

impl Candidate {
    pub fn passed_over(name: String, why: String) -> Self {
        let layers = Err(why);
        Self { name, layers }
    }

    /// The image that a manifest describes by its `configuration` and the `blobs` of its layers.
    pub fn image(
        name: String,
        configuration: &Blob,
        blobs: Vec<Blob>,
        store: &Store,
        budget: &mut Budget,
    ) -> Result<Self> {
        let configuration: Configuration = configuration.document(store, budget)?;
        if let Some(why) = configuration.platform.objection() {
            return Ok(Self::passed_over(name, why));
        }
        let diff_ids = configuration.rootfs.diff_ids.unwrap_or_default();
        ensure!(
            diff_ids.len() == blobs.len(),
            "{name}: its manifest and its configuration differ in their number of layers"
        );
        for blob in &blobs {
            budget.entry(blob.name.as_bytes())?;
        }
        let layers = blobs.into_iter().zip(diff_ids);
        let layers = Ok(layers
            .map(|(blob, diff_id)| Layer { blob, diff_id })
            .collect());
        Ok(Self { name, layers })
    }
}

/// What is left once all `layers` have been applied.
pub fn files(store: &Store, layers: &[Layer], budget: &mut Budget) -> Result<Vec<Found>> {
    let mut tree = Tree::default();
    for layer in layers {
        let region = store.open(&layer.blob.name)?;
        let mut apply = || {
            budget.bytes(region.length())?;
            if let Some(digest) = &layer.blob.digest {
                digest.verifier(region.clone()).finish()?;
            }
            let mut tar = layer.diff_id.verifier(expand::contents(&region)?);
            let members = archive::members(&mut tar, End::Verified, budget)?;
            tar.finish()?;
            tree.add_layer(members)
        };
        apply().with_context(|| format!("layer {}", layer.blob.shown()))?;
    }
    Ok(tree.into_files())
}
