//! Reads a `[channel.NAME]`.

use bartizan_abi::image::{MAX_CHANNELS, PAGE};

use super::document::Entry;
use super::{Reader, check_spelling};
use crate::channel::{Channel, MAX_SIZE};
use crate::error::{Result, all, error};
use crate::system::Role;
use crate::units::{KIB, Size};

const KEYS: &[&str] = &["between", "size"];
const DEFAULT_SIZE: u64 = 16 * KIB;
const EXAMPLE: &str = r#"["linux", "app"]"#;

impl Reader<'_> {
    /// Reads the channel that is to have the index `number`.
    pub(super) fn channel(&self, entry: &Entry<'_>, number: usize) -> Result<Channel> {
        check_spelling(entry, "channel")?;
        if number == MAX_CHANNELS {
            return Err(error!("a system has at most {MAX_CHANNELS} channels").at(&entry.key_place));
        }
        let table = entry.table(format!("[channel.{}]", entry.key))?;
        let _known = table.allow(KEYS);
        let between = table.required("between", EXAMPLE, |entry| self.ends(entry));
        let size = table.optional("size", size);
        all!(_known, between, size);
        Ok(Channel {
            name: entry.key.to_owned(),
            between: between.value,
            size: size.unwrap_or(DEFAULT_SIZE),
            place: entry.key_place.clone(),
        })
    }

    fn ends(&self, entry: &Entry<'_>) -> Result<[usize; 2]> {
        let [first, second] = &entry.items()[..] else {
            return Err(error!("a channel is between exactly two domains")
                .help(format!("write it like {EXAMPLE}")));
        };
        let (first, second) = (self.end(first), self.end(second));
        all!(first, second);
        match [first, second] {
            [first, second] if first == second => {
                let name = &self.domains[first].name;
                Err(error!("`{name}` cannot be both ends of a channel"))
            }
            ends => Ok(ends),
        }
    }

    fn end(&self, item: &Entry<'_>) -> Result<usize> {
        let name = item.text()?.trim();
        self.check_not_refused(name)?;
        let names = || self.domains.iter().map(|domain| domain.name.as_str());
        let error = match names().position(|other| other == name) {
            Some(index)
                if self.domains[index].is_linux() && self.domains[index].paging.is_some() =>
            {
                error!("`{name}` cannot have a channel, as it is Linux and is paged")
                    .help("the hypervisor cannot reach a port's buffers while they are paged out")
            }
            Some(index) if self.domains[index].role != Role::Monitor => return Ok(index),
            Some(_) => error!("the monitor `{name}` cannot have a channel")
                .help("it talks to the domain that it watches through its mailbox"),
            None => error!("there is no domain `{name}`").suggest(name, names()),
        };
        Err(error.at(&item.place))
    }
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
