//! Reads what only a sandbox, a domain with no cores, may say.

use bartizan_abi::image::{MAX_CORES, PAGE};

use super::document::{Entry, Table};
use crate::error::{Result, error};
use crate::model::{Domain, Sandbox};
use crate::units::{MIB, Size};

/// Ample for a bare-metal program. A sandbox's store takes twice this from the board.
const DEFAULT_DOWNLOAD: u64 = 4 * MIB;

/// Returns the settings of `domain` as a sandbox, if it is one.
pub(super) fn sandbox(
    table: &Table<'_>,
    domain: &Domain,
    board_cores: u32,
) -> Result<Option<Sandbox>> {
    let name = &domain.name;
    if !domain.cores.is_empty() {
        let mut misplaced = ["max_cores", "max_download"].into_iter();
        return match misplaced.find_map(|key| table.get(key)) {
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

    let usual_cores = if domain.is_linux() {
        (board_cores - 1).max(1)
    } else {
        1
    };
    let download = table.optional("max_download", |entry| max_download(entry, domain))?;
    Ok(Some(Sandbox {
        max_cores: (table.optional("max_cores", max_cores)?).unwrap_or(usual_cores),
        max_download: download.unwrap_or(domain.memory.min(DEFAULT_DOWNLOAD)),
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

fn max_download(entry: &Entry<'_>, domain: &Domain) -> Result<u64> {
    let size = entry.size()?;
    if size > domain.memory {
        let size = Size(size);
        let memory = Size(domain.memory);
        return Err(error!(
            "a download of {size} would not fit in {memory} of memory"
        ));
    }
    if !size.is_multiple_of(PAGE) {
        return Err(error!("{} is not a whole number of 4KiB pages", Size(size))
            .help(r#"write it like "256KiB", or 0 for no downloads"#));
    }
    Ok(size)
}
