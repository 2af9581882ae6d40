//! Reads `[keys]`.

use bartizan_keys::keyring::Keyring;
use bartizan_keys::trust::Trust;

use super::document::{Document, Entry, Table};
use super::{payload, updates};
use crate::error::{Result, error};
use crate::model::Domain;
use crate::source::Source;

const KEYS: &[&str] = &["ring", "release"];

/// The keys that the image trusts. Each payload of `domains` that comes signed must be signed by
/// one.
pub(crate) fn trust(document: &Document<'_>, domains: &[Domain]) -> Result<Trust> {
    let source = document.source;
    let top = document.top();
    let trust = top.optional("keys", |entry| keys(source, &entry.table("[keys]")?))?;
    let trust = trust.unwrap_or(Trust::Development(None));
    for monitor in domains.iter().filter_map(Domain::monitor) {
        if let Some(payload) = &monitor.file {
            payload::check_signature(payload, &trust)
                .map_err(|error| error.at(&monitor.payload_place))?;
        }
    }
    updates::check_means(domains, &trust)?;
    Ok(trust)
}

fn keys(source: &Source, table: &Table<'_>) -> Result<Trust> {
    table.allow(KEYS)?;
    // It has no default, so that nobody ships the development key by leaving a line out.
    let example = "true, or false to trust the development key too";
    let release = table.required("release", example, Entry::boolean)?;
    let ring = table.optional("ring", |entry| {
        Ok(Keyring::open(&source.input(entry.text()?))?)
    })?;
    match (release.value, ring) {
        (false, ring) => Ok(Trust::Development(ring)),
        (true, Some(ring)) => Ok(Trust::Release(ring)),
        (true, None) => Err(error!("a release cannot use the development key")
            .at(&release.place)
            .help(r#"run `bartizan key new keys`, and add ring = "keys""#)),
    }
}
