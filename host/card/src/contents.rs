//! The files of one release, as a boot slot holds them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_keys::boot_key::BootKey;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use bartizan_pack::{Board, Image, Root, System};
use bartizan_parts::Sources;
use sha2::{Digest, Sha256};

use crate::{CONFIG, Files, release, roots, signed};

/// Refuses a system whose board does not boot from a card.
pub fn check_board(system: &System) -> Result<()> {
    let with_cards = Board::all().iter().filter(|board| board.card.is_some());
    ensure!(
        system.config_txt().is_some(),
        "{} does not boot from a card unless the system has a [release]; these boards do: {}",
        system.board().name,
        Vec::from_iter(with_cards.map(|board| board.name)).join(", ")
    );
    Ok(())
}

/// Reads a device's identity, and refuses a file that is none.
pub fn read_identity(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let bytes = bartizan_files::read(path, MAX_IDENTITY as u64)
        .with_context(|| format!("cannot read {name}"))?;
    Identity::decode(&bytes).with_context(|| format!("cannot use {name}"))?;
    Ok(bytes)
}

/// Everything in a slot that boots `image`, with the checksums of it all. A numbered release is
/// signed, and has no use for `identity` here.
pub fn files(
    system: &System,
    image: &Image,
    sources: &Sources,
    identity: Option<Vec<u8>>,
) -> Result<Files> {
    let config = system
        .config_txt()
        .with_context(|| format!("{} has no card", system.board().name))?;
    let mut files = Files::from([
        (CONFIG.to_owned(), config.into_bytes()),
        (BOOT_IMAGE.to_owned(), image.bytes().to_vec()),
    ]);
    let tree = system.tree_name().zip(image.board_tree());
    files.extend(tree.map(|(name, tree)| (name.to_owned(), tree.to_vec())));
    files.extend(sources.boot_loader_files(system)?);
    match system.release().zip(system.trust().keyring()) {
        Some((release, ring)) => {
            let root = release.root.as_ref().map(digest_of).transpose()?;
            let sign = |bytes: &[u8]| BootKey::of(ring)?.sign(bytes, sources.sign_with.as_deref());
            files = signed::wrap(&files, release, &ring.fleet, root, sign)?;
        }
        None => files.extend(identity.map(|bytes| (IDENTITY.to_owned(), bytes))),
    }
    release::add_sums(&mut files);
    Ok(files)
}

fn digest_of(root: &Root) -> Result<[u8; 32]> {
    let mut hash = Sha256::new();
    roots::read(root, |_, piece| {
        hash.update(piece);
        Ok(())
    })?;
    Ok(hash.finalize().into())
}
