//! Container images: an OCI layout, or what `docker save` writes, as a folder or a tar.
//!
//! An image's files are those that a container starts with. Every manifest, configuration and layer
//! is compared with the digest that names it before its files count.

mod docker;
mod image;
mod oci;
mod store;

use anyhow::{Context, Result, bail, ensure};

pub use self::store::Store;
use crate::budget::Budget;
use crate::listing::Listing;

/// A source is worth opening as a [`Store`] only if it has one of these at its top.
pub const MARKS: [&str; 3] = ["oci-layout", "manifest.json", "repositories"];

/// Lists every arm64 image in `store`. Returns nothing if it is no store of images.
pub fn list(store: &Store, budget: &mut Budget) -> Result<Option<Listing>> {
    let mut candidates = Vec::new();
    let is_layout = store.has("oci-layout")?;
    if is_layout {
        candidates = oci::candidates(store, budget)?;
    }
    // Docker writes both kinds of index, and some versions leave an untagged image out of OCI's.
    if candidates.is_empty() {
        match docker::candidates(store, budget)? {
            Some(found) => candidates = found,
            None if is_layout => bail!("it holds no image"),
            None => return Ok(None),
        }
    }
    let mut listing = Listing::default();
    let mut is_any_listed = false;
    for candidate in candidates {
        let name = candidate.name;
        match candidate.layers {
            Ok(layers) => {
                let files = image::files(store, &layers, budget).with_context(|| name.clone())?;
                let plural = if files.len() == 1 { "" } else { "s" };
                let note = format!("{name}: listed {} file{plural}", files.len());
                listing.notes.push(note);
                listing.files.extend(files);
                is_any_listed = true;
            }
            Err(why) => listing.notes.push(format!("{name}: not listed: {why}")),
        }
    }
    ensure!(
        is_any_listed,
        "it has no image for linux/arm64; pull or build one with `--platform linux/arm64` ({})",
        listing.notes.join("; ")
    );
    Ok(Some(listing))
}
