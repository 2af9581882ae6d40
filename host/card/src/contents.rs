//! The files of one release, as a boot slot holds them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use bartizan_pack::{Board, Image, System};

use crate::{CONFIG, Files, release};

/// Refuses a system whose board does not boot from a card.
pub fn check_board(system: &System) -> Result<()> {
    let with_cards = Board::all().iter().filter(|board| board.card.is_some());
    ensure!(
        system.board().card.is_some(),
        "{} does not boot from a card; these boards do: {}",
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

/// Everything in a slot that boots `image`, with the checksums of it all.
pub fn files(
    system: &System,
    image: &Image,
    boot_loader: Files,
    identity: Option<Vec<u8>>,
) -> Result<Files> {
    let no_card = || format!("{} has no card", system.board().name);
    let tree_name = system.tree_name().with_context(no_card)?;
    let tree = image.board_tree().with_context(no_card)?;
    let config = system.config_txt().with_context(no_card)?;
    let mut files = Files::from([
        (CONFIG.to_owned(), config.into_bytes()),
        (BOOT_IMAGE.to_owned(), image.bytes().to_vec()),
        (tree_name.to_owned(), tree.to_vec()),
    ]);
    files.extend(boot_loader);
    files.extend(identity.map(|bytes| (IDENTITY.to_owned(), bytes)));
    release::add_sums(&mut files);
    Ok(files)
}
