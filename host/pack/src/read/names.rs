//! The names of domains and channels: which are allowed, and which have been declared so far.

use bartizan_abi::image::{MAX_DOMAINS, MAX_NAME};

use super::document::Entry;
use crate::error::{Error, Result, error};
use crate::model::Domain;

/// The console's tags for lines that come from no domain.
const RESERVED_NAMES: &[&str] = &["hv", "proxy", "agent"];

/// The domains whose tables have been read so far.
#[derive(Default)]
pub(super) struct Declared {
    pub domains: Vec<Domain>,
    /// The names of those whose tables have a mistake.
    refused: Vec<String>,
}

impl Declared {
    /// Adds the domain of `entry`, or notes that it was refused.
    pub fn add(&mut self, entry: &Entry<'_>, domain: Option<Domain>) {
        match domain {
            Some(domain) => self.domains.push(domain),
            None => self.refused.push(entry.key.to_owned()),
        }
    }

    /// Whether none was refused.
    pub fn is_complete(&self) -> bool {
        self.refused.is_empty()
    }

    /// Fails, with nothing to add, if the domain called `name` has been refused.
    pub fn check_not_refused(&self, name: &str) -> Result<()> {
        if self.refused.iter().any(|refused| refused == name) {
            return Err(Error::consequence());
        }
        Ok(())
    }
}

/// Checks that `entry`'s key can name one more domain after the `earlier` ones.
pub(super) fn check_domain_name(entry: &Entry<'_>, earlier: &[Domain]) -> Result<()> {
    let name = entry.key;
    check_spelling(entry, "domain")?;
    let error = if RESERVED_NAMES.contains(&name) {
        error!("`{name}` cannot name a domain: the console's [{name}] tag is taken")
    } else if let Some(other) = earlier.iter().find(|other| other.name == name) {
        error!("there is already a domain called `{name}`").against(&other.place, "here")
    } else if earlier.len() == MAX_DOMAINS {
        error!("a system has at most {MAX_DOMAINS} domains, monitors included")
    } else {
        return Ok(());
    };
    Err(error.at(&entry.key_place))
}

/// Checks that `entry`'s key can name a `kind` of thing.
pub(super) fn check_spelling(entry: &Entry<'_>, kind: &str) -> Result<()> {
    let name = entry.key;
    if is_name(name) {
        return Ok(());
    }
    Err(error!("{name:?} cannot name a {kind}")
        .at(&entry.key_place)
        .help(format!("use up to {MAX_NAME} letters, digits, `-` and `_`")))
}

/// Whether `name` fits the formats, and needs no quoting anywhere.
pub(super) fn is_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    (1..=MAX_NAME).contains(&name.len()) && name.chars().all(allowed)
}
