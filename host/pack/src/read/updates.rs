//! Reads how a domain's program can be replaced while the system runs.

use bartizan_abi::image::PAGE;
use bartizan_keys::trust::Trust;

use super::document::{Entry, Table};
use crate::error::{Result, error};
use crate::model::{Domain, Role, Updates, base_index, monitors};
use crate::units::{MIB, Size};

/// Ample for a bare-metal program. The store takes twice this from the board.
const DEFAULT_DOWNLOAD: u64 = 4 * MIB;

/// Returns the settings of `domain`, which has cores, if it is `updatable`.
pub(super) fn updates(table: &Table<'_>, domain: &Domain) -> Result<Option<Updates>> {
    let name = &domain.name;
    let is_updatable = table.optional("updatable", |entry| match entry.boolean()? {
        true if domain.cores.is_empty() => {
            Err(error!("the sandbox `{name}` cannot be `updatable`")
                .help("`bartizan-agent domain load` gives a sandbox another program"))
        }
        true if domain.role == Role::Base || domain.is_linux() => Err(error!(
            "only a bare-metal guest can be `updatable`, and `{name}` is none"
        )
        .help("a `[release]` updates the whole system")),
        chosen => Ok(chosen),
    })?;
    if is_updatable != Some(true) {
        let needless = table
            .get("max_download")
            .filter(|_| !domain.cores.is_empty());
        return match table.get("version").or(needless) {
            None => Ok(None),
            Some(entry) if entry.key == "version" => {
                Err(error!("`version` is only for a domain that is `updatable`")
                    .at(&entry.key_place))
            }
            Some(entry) => Err(error!(
                "`max_download` is only for sandboxes, and domains that are `updatable`"
            )
            .at(&entry.key_place)
            .help(format!("`{name}` has `cores`, and a sandbox has none"))),
        };
    }
    let version = table.optional("version", |entry| match entry.integer()? {
        0 => Err(error!("versions start at 1")),
        version => Ok(version),
    })?;
    let max_download = max_download(table, domain)?;
    if max_download == 0 {
        return Err(
            error!("`{name}` is `updatable`, so its `max_download` cannot be 0").at(&domain.place),
        );
    }
    Ok(Some(Updates {
        version: version.unwrap_or(1),
        max_download,
    }))
}

/// The most bytes that can be downloaded into `domain`.
pub(super) fn max_download(table: &Table<'_>, domain: &Domain) -> Result<u64> {
    let read = |entry: &Entry<'_>| {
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
    };
    let chosen = table.optional("max_download", read)?;
    Ok(chosen.unwrap_or(domain.memory.min(DEFAULT_DOWNLOAD)))
}

/// Checks that the system has what it takes to deliver and to verify each domain's updates.
pub(super) fn check_means(domains: &[Domain], trust: &Trust) -> Result<()> {
    let base = base_index(domains);
    for (index, domain) in domains.iter().enumerate() {
        let name = &domain.name;
        let error = if domain.care.is_restartable && base.is_none() {
            error!("there is no base domain to restart `{name}`")
        } else if domain.updates.is_none() {
            continue;
        } else if !monitors(domains).any(|(_, monitor)| Some(monitor.relay) == base) {
            error!("`{name}` is `updatable`, which takes a base and a monitor")
                .help("the base delivers an update, and a monitor verifies its signature")
        } else if monitors(domains).any(|(_, monitor)| monitor.watch == index) {
            error!("`{name}` is watched, so it cannot be `updatable`")
                .help("its monitor's payload knows one program: update both with a `[release]`")
        } else if trust.keyring().is_none() {
            error!("`{name}` is `updatable`, which takes a key ring: the development key signs no program")
                .help(r#"run `bartizan key new keys`, and add ring = "keys" to [keys]"#)
        } else {
            continue;
        };
        return Err(error.at(&domain.place));
    }
    Ok(())
}
