//! The verifier. It does no I/O, keeps no entries, and reads each entry once.
//!
//! Nothing in a list counts until the whole of it gives the register that was signed. Only then is
//! an entry blamed, so damage on the way is never taken for what the device ran.

use std::fmt::{self, Display};
use std::sync::Arc;

use bartizan_abi::measure::{Digest, Entry, State, name};
use bartizan_abi::wire::Nonce;
use bartizan_quote::{PublicKey, Quote};

use crate::allow::AllowList;
use crate::omissions::{Omission, Omissions};
use crate::printable::printable;
use crate::reference::Reference;
use crate::register::{extended, template_hash};

/// The most programs that the device refused to start, and that wait to be reported.
const MAX_REFUSALS: usize = 16;

/// What a device may have run.
#[derive(Debug, Default)]
pub struct Expectations {
    /// The releases that it may have booted, each with what to call it.
    pub releases: Vec<(String, Arc<Reference>)>,
    /// Programs that are allowed beside those in a release's own list.
    pub allowed: Vec<Arc<AllowList>>,
}

impl Expectations {
    /// The checks that a device does without if it runs `release`.
    pub fn omitted(&self, release: &Reference) -> Omissions {
        let of_image = release.omitted.unwrap_or(Omission::OthersUnknown.into());
        of_image | Omissions::of_allow_lists(self.lists(release))
    }

    /// The allow-lists that judge a device that runs `release`.
    fn lists<'a>(&'a self, release: &'a Reference) -> impl Iterator<Item = &'a AllowList> {
        let own = self.allowed.iter().map(|list| &**list);
        release.allowed.iter().chain(own)
    }

    /// With no allow-list at all, every program is allowed.
    fn allows(&self, release: &Reference, entry: &Entry<'_>) -> bool {
        let lists = || self.lists(release);
        let knows =
            |list: &AllowList| list.digests.contains(&entry.digest) || list.is_excluded(entry.name);
        lists().next().is_none() || lists().chain([&release.carried]).any(knows)
    }
}

/// An entry that should not be there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Its place in the list, from 0.
    pub index: u64,
    /// Its name.
    pub name: Vec<u8>,
    /// Its digest.
    pub digest: Digest,
}

/// Why attestation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The quote proves nothing.
    #[error(transparent)]
    Quote(#[from] bartizan_quote::Error),
    /// The device has measured more than its list holds.
    #[error("the list has overflowed after {0} entries, so later ones are unknown")]
    Overflow(u64),
    /// The list is not the one that was signed.
    #[error(
        "the list does not give the quoted register: an entry was edited, removed or reordered"
    )]
    Altered,
    /// The list ends before the boot image does.
    #[error("the list ends after {0} entries, within the boot image")]
    Short(u64),
    /// The device booted another image.
    #[error("{0} is in no accepted release")]
    Release(Fault),
    /// The device ran something else.
    #[error("{0} is not in the allow-list")]
    Program(Fault),
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = self.index;
        let name = printable(&self.name);
        let digest = hex::encode(self.digest);
        write!(f, "entry {index}, {name} (sha256 {digest}),")
    }
}

/// A quote, with all that it takes to check it but the list.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    /// What the challenger chose.
    pub nonce: Nonce,
    /// What the device says that it signed.
    pub state: State,
    /// The proof.
    pub quote: Quote,
}

/// Follows one boot's list.
#[derive(Debug)]
pub struct Verifier {
    expected: Arc<Expectations>,
    /// The releases that every entry so far agrees with.
    candidates: Vec<usize>,
    /// Linux's entries before this one belong to a boot of it that has been forgiven.
    pardoned: u64,
    /// The start of a record whose end has yet to come.
    partial: Vec<u8>,
    replayed: State,
    failure: Option<Failure>,
    refusals: Vec<Fault>,
}

impl Verifier {
    /// One that has seen no entry, and passes over Linux's among the first `pardoned`.
    pub fn new(expected: Arc<Expectations>, pardoned: u64) -> Self {
        Self {
            candidates: (0..expected.releases.len()).collect(),
            expected,
            pardoned,
            partial: Vec::new(),
            replayed: State::default(),
            failure: None,
            refusals: Vec::new(),
        }
    }

    /// How many bytes of the list it has been given, and so where to fetch from.
    pub fn offset(&self) -> u64 {
        self.replayed.bytes
    }

    /// How many entries it has read.
    pub fn entries(&self) -> u64 {
        self.replayed.entries
    }

    /// Takes the next bytes of the list.
    pub fn feed(&mut self, bytes: &[u8]) {
        let joined = [&std::mem::take(&mut self.partial), bytes].concat();
        let mut list = &joined[..];
        while let Some(entry) = Entry::take(&mut list) {
            self.replayed.register = extended(&self.replayed.register, &template_hash(&entry));
            if self.failure.is_none() {
                self.failure = self.judge(&entry);
            }
            self.replayed.entries += 1;
        }
        self.partial = list.to_vec();
        self.replayed.bytes += bytes.len() as u64;
    }

    fn judge(&mut self, entry: &Entry<'_>) -> Option<Failure> {
        let index = self.replayed.entries;
        let releases = &self.expected.releases;
        let fault = || Fault {
            index,
            name: entry.name.to_vec(),
            digest: entry.digest,
        };
        let is_download = entry.name.ends_with(name::DOWNLOAD.as_bytes());
        let is_linux = entry.name.starts_with(b"/");
        let is_refusal = entry.name.starts_with(name::REFUSED.as_bytes());
        // The monitor has checked these against the keys in the image.
        let is_signed = entry.name == name::POLICY_UPDATE.as_bytes()
            || entry.name.ends_with(name::PAYLOAD_UPDATE.as_bytes());
        let is_runtime = is_download || is_linux || is_refusal || is_signed;

        self.candidates.retain(
            |&release| match releases[release].1.boot.get(index as usize) {
                Some(wanted) => {
                    wanted.name.as_bytes() == entry.name && wanted.sha256 == entry.digest
                }
                None => is_runtime,
            },
        );
        if self.candidates.is_empty() {
            return Some(Failure::Release(fault()));
        }
        if is_refusal {
            self.refusals
                .extend((self.refusals.len() < MAX_REFUSALS).then(fault));
            return None;
        }
        let is_judged = if is_linux {
            index >= self.pardoned
        } else {
            is_download
        };
        // Two releases may differ in nothing but their lists.
        self.candidates
            .retain(|&release| !is_judged || self.expected.allows(&releases[release].1, entry));
        self.candidates
            .is_empty()
            .then(|| Failure::Program(fault()))
    }

    /// Judges the device, once the list has been fed up to where `evidence` says that it ends.
    /// Returns what the release that it booted is called.
    pub fn conclude(&self, key: &PublicKey, evidence: &Evidence) -> Result<&str, Failure> {
        if !evidence
            .quote
            .verify(key, &evidence.nonce, &evidence.state.register)?
        {
            return Err(Failure::Overflow(self.entries()));
        }
        if !self.partial.is_empty() || self.replayed.register != evidence.state.register {
            return Err(Failure::Altered);
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        let booted = self.booted().next();
        Ok(&booted.ok_or(Failure::Short(self.entries()))?.0)
    }

    /// The checks that the device does without, once [`Self::conclude`] has passed it.
    ///
    /// Releases that differ only in their lists all stay in the running, and a program passes if any
    /// of them allows it. So what one of them omits is omitted.
    pub fn omitted(&self) -> Omissions {
        self.booted()
            .fold(Omissions::default(), |all, (_, release)| {
                all | self.expected.omitted(release)
            })
    }

    /// The releases whose boot entries are all in the list, and that allow the rest of it.
    fn booted(&self) -> impl Iterator<Item = &(String, Arc<Reference>)> {
        let candidates = self.candidates.iter();
        let releases = candidates.map(|&release| &self.expected.releases[release]);
        releases.filter(|(_, reference)| reference.boot.len() as u64 <= self.entries())
    }

    /// The programs that the device refused to start, since this was last called.
    pub fn take_refusals(&mut self) -> Vec<Fault> {
        std::mem::take(&mut self.refusals)
    }
}

#[cfg(test)]
mod tests;
