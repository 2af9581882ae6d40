//! Reads the top-level keys that are for the board's boot loader.

use super::document::{self, Entry, Table};
use crate::error::{Result, Source, error};
use crate::system::{BootLoader, Hardware};
use crate::{card, vendor};

pub(crate) fn boot_loader(hardware: &Hardware, source: &Source) -> Result<BootLoader> {
    let board = hardware.board;
    let document = document::parse(&source.text)?;
    let top = Table::new("the system file", 0..0, document.get_ref());

    let tree = |entry: &Entry<'_>| {
        let name = entry.text()?;
        let read = || match board.tree {
            Some(_) => vendor::parse(&super::file(source, entry)?)
                .map_err(|error| error.context(format!("cannot use {name}"))),
            None => Err(error!("{}'s device trees are generated", board.name)),
        };
        Ok(entry.locate(read().map_err(|error| error.at(&entry.place))?))
    };
    let line = |item: &Entry<'_>| {
        let card = board.card.as_ref();
        let card = card.ok_or_else(|| error!("{} has no config.txt", board.name))?;
        card::line(card, item.text()?).map_err(|error| error.at(&item.place))
    };
    let own = top.optional("device_tree", tree)?;
    let overlays = top.optional("overlays", |list| list.items().iter().map(tree).collect())?;
    let config = top.optional("config_txt", |list| list.items().iter().map(line).collect())?;
    Ok(BootLoader {
        trees: vendor::Choice {
            own,
            overlays: overlays.unwrap_or_default(),
        },
        config: config.unwrap_or_default(),
    })
}
