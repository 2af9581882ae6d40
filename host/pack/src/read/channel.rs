//! Reads a `[channel.NAME]`.

use bartizan_abi::image::{MAX_CHANNELS, PAGE};

use super::document::Entry;
use super::names::{Declared, check_spelling};
use crate::error::{Result, all, error};
use crate::model::{Channel, Role};
use crate::units::{KIB, MIB, Size};

const KEYS: &[&str] = &["between", "size"];
const DEFAULT_SIZE: u64 = 16 * KIB;
/// The largest ring.
const MAX_SIZE: u64 = 16 * MIB;
const EXAMPLE: &str = r#"["linux", "app"]"#;

/// Reads the channel that is to have the index `number`.
pub(super) fn channel(entry: &Entry<'_>, number: usize, declared: &Declared) -> Result<Channel> {
    check_spelling(entry, "channel")?;
    if number == MAX_CHANNELS {
        return Err(error!("a system has at most {MAX_CHANNELS} channels").at(&entry.key_place));
    }
    let table = entry.table(format!("[channel.{}]", entry.key))?;
    let _known = table.allow(KEYS);
    let between = table.required("between", EXAMPLE, |entry| ends(entry, declared));
    let size = table.optional("size", size);
    all!(_known, between, size);
    Ok(Channel {
        name: entry.key.to_owned(),
        between: between.value,
        size: size.unwrap_or(DEFAULT_SIZE),
        place: entry.key_place.clone(),
    })
}

fn ends(entry: &Entry<'_>, declared: &Declared) -> Result<[usize; 2]> {
    let [first, second] = &entry.items()[..] else {
        return Err(error!("a channel is between exactly two domains")
            .help(format!("write it like {EXAMPLE}")));
    };
    let first = end(first, declared);
    let second = end(second, declared);
    all!(first, second);
    match [first, second] {
        [first, second] if first == second => {
            let name = &declared.domains[first].name;
            Err(error!("`{name}` cannot be both ends of a channel"))
        }
        ends => Ok(ends),
    }
}

fn end(item: &Entry<'_>, declared: &Declared) -> Result<usize> {
    let name = item.text()?.trim();
    declared.check_not_refused(name)?;
    let names = || declared.domains.iter().map(|domain| domain.name.as_str());
    let error = match names().position(|other| other == name) {
        Some(index)
            if declared.domains[index].is_linux() && declared.domains[index].paging.is_some() =>
        {
            error!("`{name}` cannot have a channel, as it is Linux and is paged")
                .help("the hypervisor cannot reach a port's buffers while they are paged out")
        }
        Some(index) if declared.domains[index].role != Role::Monitor => return Ok(index),
        Some(_) => error!("the monitor `{name}` cannot have a channel")
            .help("it talks to the domain that it watches through its mailbox"),
        None => error!("there is no domain `{name}`").suggest(name, names()),
    };
    Err(error.at(&item.place))
}

fn size(entry: &Entry<'_>) -> Result<u64> {
    match entry.size()? {
        size @ PAGE..=MAX_SIZE if size.is_power_of_two() => Ok(size),
        _ => Err(error!(
            "a channel's size is a power of two from {} to {}",
            Size(PAGE),
            Size(MAX_SIZE)
        )),
    }
}
