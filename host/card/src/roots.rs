//! The two root slots. Each starts with the partition table that a Pi's Linux sees when it has booted
//! with that slot: the root is its first partition, and the user's data its second.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bartizan_abi::card::{DATA, ROOT_HEADER, SECTOR, Table, kind};
use bartizan_pack::Root;

const PIECE: usize = 1 << 20;

/// Linux's table for the root `slot` of a card.
pub(crate) fn header(card: &Table, slot: &Range<u64>) -> Table {
    let mut table = Table::empty();
    table.set(0, kind::LINUX, ROOT_HEADER..slot.end - slot.start);
    if !card.span(DATA).is_empty() {
        // Linux cuts a partition off at the end of its disk, so this follows one that has been grown.
        let largest = u64::from(u32::MAX) * SECTOR as u64;
        table.set(1, kind::LINUX, card.span(DATA).start - slot.start..largest);
    }
    table
}

/// Refuses a card whose root `slot` cannot take `root`.
pub(crate) fn check(slot: Option<&Range<u64>>, root: Option<&Root>) -> Result<()> {
    const REMEDY: &str = "write a new card with `bartizan image`";
    ensure!(
        slot.is_some() || root.is_none(),
        "it has no root slots; {REMEDY}"
    );
    ensure!(
        slot.is_none() || root.is_some(),
        "it has root slots, and the system has no `root`; {REMEDY}"
    );
    if let Some((slot, root)) = slot.zip(root) {
        let room = slot.end - slot.start - ROOT_HEADER;
        ensure!(
            root.length <= room,
            "its root slots have {} MiB, which is too little; {REMEDY}",
            room >> 20
        );
    }
    Ok(())
}

/// Shows `each` the pieces of `root`, with their offsets.
pub(crate) fn read(root: &Root, mut each: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let unreadable = || format!("cannot read {}", root.path.display());
    let mut file = File::open(&root.path).with_context(unreadable)?;
    let mut buffer = vec![0; PIECE];
    for offset in (0..root.length).step_by(PIECE) {
        let piece = &mut buffer[..PIECE.min((root.length - offset) as usize)];
        file.read_exact(piece).with_context(unreadable)?;
        each(offset, piece)?;
    }
    Ok(())
}
