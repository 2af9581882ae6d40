//! Reads what only a sandbox, a domain with no cores, may say.

use bartizan_abi::image::MAX_CORES;

use super::document::{Entry, Table};
use super::updates::max_download;
use crate::error::{Result, error};
use crate::model::{Domain, Sandbox};

/// Returns the settings of `domain` as a sandbox, if it is one.
pub(super) fn sandbox(
    table: &Table<'_>,
    domain: &Domain,
    board_cores: u32,
) -> Result<Option<Sandbox>> {
    let name = &domain.name;
    if !domain.cores.is_empty() {
        return match table.get("max_cores") {
            None => Ok(None),
            Some(entry) => Err(error!("`{}` is only for sandboxes", entry.key)
                .at(&entry.key_place)
                .help(format!("`{name}` has `cores`, and a sandbox has none"))),
        };
    }
    if let Some(device) = table.get("devices").and_then(|list| list.items().pop()) {
        return Err(error!("the sandbox `{name}` cannot own a device")
            .at(&device.place)
            .help("give it `cores` of its own, or a channel to the device's owner"));
    }
    if let Some(pins) = table.get("pins") {
        return Err(error!("the sandbox `{name}` cannot own pins")
            .at(&pins.key_place)
            .help("give it `cores` of its own, or a channel to the pins' owner"));
    }

    let usual_cores = if domain.is_linux() {
        (board_cores - 1).max(1)
    } else {
        1
    };
    Ok(Some(Sandbox {
        max_cores: (table.optional("max_cores", max_cores)?).unwrap_or(usual_cores),
        max_download: max_download(table, domain)?,
    }))
}

fn max_cores(entry: &Entry<'_>) -> Result<u32> {
    match entry.integer()? {
        count if (1..=MAX_CORES as u64).contains(&count) => Ok(count as u32),
        count => Err(error!(
            "a sandbox can use 1 to {MAX_CORES} cores, not {count}"
        )),
    }
}
