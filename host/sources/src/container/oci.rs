//! Follows the index of an OCI layout to its images. Docker's media types have the same fields.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bartizan_attestation::printable;
use serde::Deserialize;

use super::image::{Blob, BlobDigest, Candidate, MAX_MANIFESTS, NO_IMAGE, Platform};
use super::store::Store;
use crate::budget::Budget;

/// The annotations that name an image, the fuller first.
const NAMES: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];
const CONFIGURATIONS: [&str; 2] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
];

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: BlobDigest,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }

    /// Why it is passed over unread, if it is. A layout need not have other platforms' blobs.
    fn objection(&self) -> Option<String> {
        if self.annotation("vnd.docker.reference.type") == Some("attestation-manifest") {
            return Some(NO_IMAGE.into());
        }
        self.platform.as_ref()?.objection()
    }
}

/// All that the layout's indexes name, in order.
pub fn candidates(store: &Store, budget: &mut Budget) -> Result<Vec<Candidate>> {
    let top = Blob {
        name: "index.json".into(),
        digest: None,
    };
    let top: Document = top.document(store, budget)?;
    let mut candidates = Vec::new();
    // Each descriptor comes with the tag of the index that has it.
    let top = top.manifests.into_iter().flatten().rev();
    let mut pending = Vec::from_iter(top.map(|descriptor| (descriptor, String::new())));
    let mut count = pending.len();
    while let Some((descriptor, mut tag)) = pending.pop() {
        ensure!(
            count <= MAX_MANIFESTS,
            "it has more than {MAX_MANIFESTS} manifests"
        );
        if let Some(own) = NAMES.iter().find_map(|key| descriptor.annotation(key)) {
            tag = printable(format!("{own:.256}@").as_bytes()).to_string();
        }
        let name = format!("image {tag}{:.19}", descriptor.digest);
        if let Some(why) = descriptor.objection() {
            candidates.push(Candidate::passed_over(name, why));
            continue;
        }
        let document: Document = descriptor.digest.blob().document(store, budget)?;
        if let Some(manifests) = document.manifests {
            count += manifests.len();
            pending.extend(manifests.into_iter().rev().map(|it| (it, tag.clone())));
            continue;
        }
        candidates.push(match document.config {
            Some(config) if CONFIGURATIONS.contains(&&config.media_type[..]) => {
                let layers = document.layers.iter().flatten();
                let layers = layers.map(|layer| layer.digest.blob()).collect();
                Candidate::image(name, &config.digest.blob(), layers, store, budget)?
            }
            Some(_) => Candidate::passed_over(name, NO_IMAGE.into()),
            None => Candidate::passed_over(name, "its manifest is of no known kind".into()),
        });
    }
    Ok(candidates)
}
