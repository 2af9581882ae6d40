//! The allow-lists that have been in force for a device, so that an entry is judged by those under
//! which it ran.
//!
//! An entry bears no time. So a list that leaves the proxy's file stays in force for the device
//! until the device's next quote, however long that takes. It allows no entry after that quote, and
//! none at all if the board was reset after the list had left. It is forgotten once an attestation
//! passes, since the device has by then retired all that only this list allowed.

use std::sync::Arc;
use std::time::Duration;

use bartizan_abi::measure::{Digest, Entry};
use bartizan_attestation::{Edition, Fault, Reference};
use bartizan_proxy_api::Moment;
use serde::{Deserialize, Serialize};

/// The most former lists that are kept for a device that stays away.
const MAX_FORMER: usize = 32;

/// Oldest first. Each method that changes it returns whether there is anything new to store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ListHistory(Vec<Term>);

/// One list's time in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Term {
    #[serde(with = "hex")]
    id: Digest,
    /// Devices share this, so it is stored apart.
    #[serde(skip)]
    edition: Option<Arc<Edition>>,
    /// When it left the file.
    until: Option<Moment>,
    /// How many entries the first quote after that covered.
    entries: Option<u64>,
}

impl ListHistory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn editions(&self) -> impl Iterator<Item = &Arc<Edition>> {
        self.0.iter().flat_map(|term| &term.edition)
    }

    /// Gives a history that has been read the contents of its lists.
    pub fn resolve<E>(
        &mut self,
        mut find: impl FnMut(Digest) -> Result<Arc<Edition>, E>,
    ) -> Result<(), E> {
        for term in &mut self.0 {
            term.edition = Some(find(term.id)?);
        }
        Ok(())
    }

    /// Notes that from `now` on the file has just the `current` lists.
    pub fn follow(&mut self, current: &[Arc<Edition>], now: Moment) -> bool {
        let mut has_changed = false;
        for term in &mut self.0 {
            if term.until.is_none() && !current.iter().any(|edition| edition.id() == term.id) {
                term.until = Some(now);
                has_changed = true;
            }
        }
        for edition in current {
            let term = Term {
                id: edition.id(),
                edition: Some(edition.clone()),
                until: None,
                entries: None,
            };
            let known = self.0.iter_mut().find(|known| known.id == term.id);
            has_changed |= known.as_ref().is_none_or(|known| known.until.is_some());
            match known {
                Some(known) => *known = term,
                None => self.0.push(term),
            }
        }
        // The oldest cover what has been attested, and the newest what is likeliest to be installed.
        let former = (0..self.0.len()).filter(|&place| self.0[place].until.is_some());
        let surplus = former.clone().count().saturating_sub(MAX_FORMER);
        let dropped = Vec::from_iter(former.skip(MAX_FORMER / 2).take(surplus));
        for &place in dropped.iter().rev() {
            self.0.remove(place);
        }
        has_changed
    }

    /// Ends the former lists at a quote over so many `entries`. It was `asked` for then, of a board
    /// that had been up for `uptime`.
    pub fn close(&mut self, entries: u64, asked: Moment, uptime: Duration) -> bool {
        let mut has_changed = false;
        for term in &mut self.0 {
            if let (Some(until), None) = (term.until, term.entries) {
                let has_overlap = asked < until.after(uptime);
                term.entries = Some(if has_overlap { entries } else { 0 });
                has_changed = true;
            }
        }
        has_changed
    }

    /// Whether a former list allowed `entry`, on a device that has booted `release`.
    pub fn allowed(&self, release: &Reference, entry: &Fault) -> bool {
        let covers = |term: &&Term| term.entries.is_some_and(|end| entry.index < end);
        let mut editions = self.0.iter().filter(covers).flat_map(|term| &term.edition);
        editions.any(|edition| edition.allows(release, entry))
    }

    /// Whether any of them allows `entry`, whenever it ran.
    pub fn has_allowed(&self, entry: &Entry<'_>) -> bool {
        self.editions().any(|edition| edition.lists(entry))
    }

    /// Forgets the former lists that have been closed, as they mean nothing to a later boot or
    /// after an attestation has passed.
    pub fn forget_closed(&mut self) -> bool {
        let count = self.0.len();
        self.0.retain(|term| term.entries.is_none());
        self.0.len() != count
    }
}

#[cfg(test)]
mod tests {
    use bartizan_attestation::AllowList;

    use super::*;

    fn edition(byte: u8) -> Arc<Edition> {
        let list = AllowList::parse(&AllowList::line(&[byte; _], b"/any")).unwrap();
        Arc::new(Edition::of_list(Arc::new(list)))
    }

    #[test]
    fn a_device_that_stays_away_keeps_its_first_lists_and_its_last() {
        let mut history = ListHistory::default();
        for byte in 0..100 {
            assert!(history.follow(&[edition(byte)], Moment::now()));
            assert!(!history.follow(&[edition(byte)], Moment::now()));
        }
        let kept = (0..16).chain(83..100).map(|byte| edition(byte).id());
        assert!(history.editions().map(|edition| edition.id()).eq(kept));
    }

    #[test]
    fn a_list_that_comes_back_is_in_force_again() {
        let mut history = ListHistory::default();
        let now = Moment::now();
        history.follow(&[edition(1)], now);
        history.follow(&[edition(2)], now);
        assert!(history.close(5, now, Duration::ZERO));
        assert!(history.follow(&[edition(1), edition(2)], now));
        assert!(!history.close(6, now, Duration::ZERO) && !history.forget_closed());
        assert_eq!(history.editions().count(), 2);
    }
}
