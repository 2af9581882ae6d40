//! Reads `[release]`.

use std::time::Duration;

use bartizan_abi::bundle::{MAX_FITS, MAX_SECURITY};
use bartizan_abi::image::MAX_NAME;
use bartizan_keys::trust::Trust;

use super::document::{Document, Entry, Table};
use super::names::is_name;
use crate::board::Board;
use crate::error::{Result, error, every};
use crate::model::{Release, Root};
use crate::source::{Place, Source};
use crate::units::{GIB, MIB, Size};

pub(super) const KEYS: &[&str] = &[
    "name",
    "version",
    "security",
    "replaces",
    "deadline",
    "root",
    "root_slot",
    "list_root",
];
const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);
/// Two of these and the boot slots stay within what a partition table can count.
const MAX_ROOT_SLOT: u64 = 512 * GIB;

/// The release, if the file has the table.
pub(crate) fn release(
    document: &Document<'_>,
    board: &Board,
    trust: &Trust,
) -> Result<Option<Release>> {
    let top = document.top();
    let Some(entry) = top.get("release") else {
        return Ok(None);
    };
    let place = &entry.key_place;
    let release = read(&entry.table("[release]")?, place, document.source)?;
    let error = if board.release.is_none() {
        error!("{} cannot run a release", board.name)
    } else if !trust.is_release() {
        // Anyone could sign an update otherwise.
        error!("a release must trust only the keys of its own ring").help(
            "run `bartizan key new keys`, and add [keys] with ring = \"keys\" and release = true",
        )
    } else {
        return Ok(Some(release));
    };
    Err(error.at(place))
}

fn read(table: &Table<'_>, place: &Place, source: &Source) -> Result<Release> {
    table.allow(KEYS)?;
    let version = table.required("version", "1", |entry| match entry.integer()? {
        0 => Err(error!("a release's version starts at 1")),
        version => Ok(version),
    })?;
    let security = table.optional("security", |entry| {
        let level = entry
            .integer()?
            .try_into()
            .ok()
            .filter(|&it| it <= MAX_SECURITY);
        level.ok_or_else(|| error!("the board counts only to security level {MAX_SECURITY}"))
    })?;
    let replaces = table.optional("replaces", |entry| match entry.items() {
        items if items.len() < MAX_FITS => every(items.iter().map(name)),
        _ => Err(error!(
            "a release replaces at most {} other systems",
            MAX_FITS - 1
        )),
    })?;
    let deadline = table.optional("deadline", |entry| match entry.duration()? {
        time if (10..=24 * 3600).contains(&time.as_secs()) => Ok(time),
        _ => Err(error!("a trial lasts from 10 s to 24 h")),
    })?;
    Ok(Release {
        name: table.required("name", r#""pump""#, name)?.value,
        version: version.value,
        security: security.unwrap_or(0),
        replaces: replaces.unwrap_or_default(),
        deadline: deadline.unwrap_or(DEFAULT_DEADLINE),
        root: root(table, source)?,
        place: place.clone(),
    })
}

fn name(entry: &Entry<'_>) -> Result<String> {
    let name = entry.text()?;
    if is_name(name) {
        return Ok(name.to_owned());
    }
    let error = error!("{name:?} cannot name a system").at(&entry.place);
    Err(error.help(format!("use up to {MAX_NAME} letters, digits, `-` and `_`")))
}

fn root(table: &Table<'_>, source: &Source) -> Result<Option<Root>> {
    let file = table.optional("root", |entry| {
        let path = source.input(entry.text()?);
        let length = bartizan_files::open(&path).and_then(|file| file.metadata());
        match length.map(|it| it.len()) {
            Ok(length @ 1..=MAX_ROOT_SLOT) => Ok((path, length)),
            Ok(_) => Err(error!(
                "{} is empty, or is over {}",
                path.display(),
                Size(MAX_ROOT_SLOT)
            )),
            Err(cause) => Err(error!("cannot use {}: {cause}", path.display())),
        }
    })?;
    let Some((path, length)) = file else {
        return match ["root_slot", "list_root"]
            .iter()
            .find_map(|key| table.get(key))
        {
            Some(entry) => {
                Err(error!("`{}` has no effect without `root`", entry.key).at(&entry.key_place))
            }
            None => Ok(None),
        };
    };
    let slot = table.optional("root_slot", |entry| match entry.size()? {
        size if (length..=MAX_ROOT_SLOT).contains(&size) => Ok(size),
        _ => Err(error!(
            "a root slot has from {}, which the root takes, to {}",
            Size(length),
            Size(MAX_ROOT_SLOT)
        )),
    })?;
    Ok(Some(Root {
        path,
        length,
        slot: slot
            .unwrap_or(MAX_ROOT_SLOT.min(2 * length))
            .next_multiple_of(MIB),
        is_listed: table.optional("list_root", Entry::boolean)?.unwrap_or(true),
    }))
}
