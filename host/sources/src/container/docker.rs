//! Reads the `manifest.json` of `docker save`, which was its only index before Docker 25.
//!
//! It gives no digests, but names the configuration by its digest, and that has those of the layers.

use anyhow::{Context, Result, bail, ensure};
use bartizan_attestation::printable;
use serde::Deserialize;

use super::image::{Blob, BlobDigest, Candidate, MAX_DOCUMENT, MAX_MANIFESTS};
use super::store::Store;
use crate::budget::Budget;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Manifest {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// The images in `store`. Returns nothing if Docker did not write it.
pub fn candidates(store: &Store, budget: &mut Budget) -> Result<Option<Vec<Candidate>>> {
    if !is_saved_image(store)? {
        return Ok(None);
    }
    let unverified = |name| Blob { name, digest: None };
    let manifests: Vec<Manifest> = unverified("manifest.json".into()).document(store, budget)?;
    ensure!(
        manifests.len() <= MAX_MANIFESTS,
        "it has more than {MAX_MANIFESTS} manifests"
    );
    let candidates = manifests.into_iter().map(|manifest| {
        let digest = named_digest(&manifest.config)?;
        let name = match manifest.repo_tags.iter().flatten().next() {
            Some(tag) => format!("image {}", printable(format!("{tag:.256}").as_bytes())),
            None => format!("image {digest:.19}"),
        };
        let configuration = Blob {
            name: manifest.config,
            digest: Some(digest),
        };
        let layers = manifest.layers.into_iter().flatten().map(unverified);
        Candidate::image(name, &configuration, layers.collect(), store, budget)
    });
    candidates.collect::<Result<_>>().map(Some)
}

/// Many programs have a `manifest.json`, so this looks inside. It refuses the two other ways to save
/// an image, whose layers would be listed as if they were programs.
fn is_saved_image(store: &Store) -> Result<bool> {
    let start = |name| {
        let mut start = Vec::new();
        if store.has(name)? {
            start = store.open(name)?.first(MAX_DOCUMENT)?;
        }
        anyhow::Ok(String::from_utf8_lossy(&start).into_owned())
    };
    let manifest = start("manifest.json")?;
    let has_keys = manifest.contains(r#""Config""#) && manifest.contains(r#""Layers""#);
    if manifest.trim_start().starts_with('[') && has_keys {
        return Ok(true);
    }
    if start("version")?.starts_with("Directory Transport Version") {
        bail!("it is in skopeo's `dir:` format; convert it with `skopeo copy dir:FROM oci:TO`");
    }
    // `repositories` maps each tag to the folder of its top layer.
    for word in start("repositories")?.split('"').take(MAX_MANIFESTS) {
        let is_id = word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_id && store.has(&format!("{word}/layer.tar"))? {
            bail!("it has no manifest.json, as before Docker 1.10; load it, and save it again");
        }
    }
    Ok(false)
}

/// The digest in `HEX.json`, `blobs/sha256/HEX` or `sha256:HEX`.
fn named_digest(name: &str) -> Result<BlobDigest> {
    let stem = name.strip_suffix(".json").unwrap_or(name);
    let digits = stem.rsplit(['/', ':']).next().unwrap_or(stem);
    let digest = BlobDigest::try_from(format!("sha256:{digits}"));
    digest.context("its configuration is not named by its digest")
}
