//! The verifier. It does no I/O, reads each entry once, and keeps only those that no list has.
//!
//! Nothing in a list counts until the whole of it gives the register that was signed. Only then is
//! an entry blamed, so damage on the way is never taken for what the device ran.
//!
//! A `retired` entry accounts for the earlier entries with its digest, and for no later one. Only
//! the device's proxy can cause it, and does so only for entries that its former lists allowed.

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
        let knows = |list: &AllowList| list.allows(&entry.digest, entry.name);
        lists().next().is_none() || lists().chain([&release.carried]).any(knows)
    }

    /// Whether a device may run the program `entry` under any of the releases.
    pub fn may_run(&self, entry: &Entry<'_>) -> bool {
        self.releases
            .iter()
            .any(|(_, release)| self.allows(release, entry))
    }

    /// Whether a program can pass by a path that the measurer of `release` takes to be judged.
    fn excludes_more_than(&self, release: &Reference) -> bool {
        let omitted = self.omitted(release);
        // A device that enforces a list starts a program at such a path only if it has the digest.
        let starts_any =
            omitted.has(Omission::AllowListEnforcement) || omitted.has(Omission::OthersUnknown);
        let known = || release.allowed.iter().flat_map(AllowList::excludes);
        let mut own = self.allowed.iter().flat_map(|list| list.excludes());
        starts_any && own.any(|pattern| !known().any(|known| known == pattern))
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

/// A release whose boot entries agree with the list so far.
#[derive(Debug)]
struct Candidate {
    release: usize,
    /// The entries that it does not allow, and that have not been retired since.
    unlisted: Vec<Fault>,
}

/// Follows one boot's list.
#[derive(Debug)]
pub struct Verifier {
    expected: Arc<Expectations>,
    /// There may be several, since two releases may differ in nothing but their lists.
    candidates: Vec<Candidate>,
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
        let candidate = |release| Candidate {
            release,
            unlisted: Vec::new(),
        };
        Self {
            candidates: (0..expected.releases.len()).map(candidate).collect(),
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
            || entry.name.ends_with(name::PAYLOAD_UPDATE.as_bytes())
            || entry.name.ends_with(name::PROGRAM_UPDATE.as_bytes());
        let is_retirement = entry.name == name::RETIRED.as_bytes();
        let is_runtime = is_download || is_linux || is_refusal || is_signed || is_retirement;

        self.candidates.retain(|candidate| {
            match releases[candidate.release].1.boot.get(index as usize) {
                Some(wanted) => {
                    wanted.name.as_bytes() == entry.name && wanted.sha256 == entry.digest
                }
                None => is_runtime,
            }
        });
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
        for Candidate { release, unlisted } in &mut self.candidates {
            if is_retirement {
                unlisted.retain(|earlier| earlier.digest != entry.digest);
            } else if is_judged && !self.expected.allows(&releases[*release].1, entry) {
                unlisted.push(fault());
            }
        }
        None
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
        match self.passed().next() {
            Some((title, _)) => Ok(title),
            None => Err(self.excuse(|_, _| false).expect_err("no release passes")),
        }
    }

    /// Gives a second judge the entries behind a [`Failure::Program`]. If it `was_allowed` all that
    /// some release lacks, returns those. Otherwise blames an entry that neither judge allows.
    pub fn excuse(
        &self,
        was_allowed: impl Fn(&Reference, &Fault) -> bool,
    ) -> Result<&[Fault], Failure> {
        let mut blamed: Option<&Fault> = None;
        for ((_, release), unlisted) in self.booted() {
            let Some(fault) = unlisted.iter().find(|it| !was_allowed(release, it)) else {
                return Ok(unlisted);
            };
            // The release that accounts for the most is the one that the device is taken to run.
            blamed = blamed.filter(|it| it.index > fault.index).or(Some(fault));
        }
        let short = Failure::Short(self.entries());
        Err(blamed.cloned().map_or(short, Failure::Program))
    }

    /// Whether the device has to list a program under each of its paths, once [`Self::conclude`] has
    /// passed it. An entry under an excluded path would otherwise stand for any other.
    pub fn needs_each_path(&self) -> bool {
        let mut releases = self.passed();
        releases.any(|(_, release)| self.expected.excludes_more_than(release))
    }

    /// The checks that the device does without, once [`Self::conclude`] has passed it.
    ///
    /// Releases that differ only in their lists all stay in the running, and a program passes if any
    /// of them allows it. So what one of them omits is omitted.
    pub fn omitted(&self) -> Omissions {
        self.passed()
            .fold(Omissions::default(), |all, (_, release)| {
                all | self.expected.omitted(release)
            })
    }

    /// The releases whose boot entries are all in the list, each with what it does not allow.
    fn booted(&self) -> impl Iterator<Item = (&(String, Arc<Reference>), &[Fault])> {
        let candidates = self.candidates.iter();
        let releases = candidates.map(|it| (&self.expected.releases[it.release], &it.unlisted[..]));
        releases.filter(|((_, reference), _)| reference.boot.len() as u64 <= self.entries())
    }

    /// Those of them that allow the rest of the list.
    fn passed(&self) -> impl Iterator<Item = &(String, Arc<Reference>)> {
        let booted = self.booted();
        booted.filter_map(|(release, unlisted)| unlisted.is_empty().then_some(release))
    }

    /// The programs that the device refused to start, since this was last called.
    pub fn take_refusals(&mut self) -> Vec<Fault> {
        std::mem::take(&mut self.refusals)
    }
}

#[cfg(test)]
mod tests;
