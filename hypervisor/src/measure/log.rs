//! The list of measurements and its register. Nothing here shortens the one or resets the other.
//!
//! What a domain asks for is listed once, however often that domain boots, until a monitor has it
//! forgotten.

use bartizan_abi::control::Refusal;
use bartizan_abi::image::Span;
use bartizan_abi::measure::{Digest, Entry, JUDGE, MAX_NAME, State, name};
use heapless::Vec;
use sha2::{Digest as _, Sha256};

use super::index::{Index, Kind};
use crate::access::{Permit, may};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

/// The most refusals that are listed. Anyone can cause them, and they would fill the list.
const MAX_REFUSALS: u32 = 64;

/// The list, which lies in memory that no domain has.
pub struct MeasurementLog<'a, M> {
    memory: M,
    list: Span,
    index: Index,
    /// In rising order, if no other digest may start.
    allowed: Option<&'a [Digest]>,
    state: State,
    refusals: u32,
    /// Whether a file is listed under each of its paths, and not only under the first.
    lists_each_path: bool,
}

impl<'a, M: PhysicalMemory> MeasurementLog<'a, M> {
    /// A list with only its first entry. It takes one half of `pages`, and its index the other.
    pub fn new(memory: M, pages: Span, allowed: Option<&'a [Digest]>) -> Self {
        let list = Span::new(pages.start, pages.size / 2);
        let mut log = Self {
            index: Index::new(&memory, Span::new(list.end(), list.size)),
            memory,
            list,
            allowed,
            state: State::default(),
            refusals: 0,
            lists_each_path: false,
        };
        log.record([0; _], &[name::FIRST.as_bytes()]);
        log
    }

    /// Adds something that the hypervisor has measured, under a name that is given in parts.
    pub fn record(&mut self, digest: Digest, parts: &[&[u8]]) {
        self.add(digest, parts, None);
    }

    /// Adds an entry, unless the index has it as that `kind`. Returns whether it was new.
    #[inline(never)]
    fn add(&mut self, digest: Digest, parts: &[&[u8]], kind: Option<Kind>) -> bool {
        let mut name = Vec::<u8, MAX_NAME>::new();
        for part in parts {
            let fits = &part[..part.len().min(MAX_NAME - name.len())];
            name.extend_from_slice(fits).expect("it was cut to fit");
        }
        let entry = Entry {
            digest,
            name: &name,
        };
        let mut template = Sha256::new();
        entry.template(|bytes| template.update(bytes));
        let hash: Digest = template.finalize().into();
        if let Some(kind) = kind {
            let by_name = kind == Kind::Entry || self.lists_each_path;
            let kind = if by_name { Kind::Entry } else { kind };
            let key = if by_name { hash } else { digest };
            match self.index.find(&self.memory, kind, &key) {
                Ok(_) => return false,
                Err(Some(free)) => self.index.add(&self.memory, free, kind, key),
                Err(None) => {}
            }
        }
        let state = &mut self.state;
        let register = Sha256::new_with_prefix(state.register).chain_update(hash);
        state.register = register.finalize().into();

        // After one loss nothing more is listed, so the list stays the start of what happened.
        let end = state.bytes + (Entry::HEADER + name.len()) as u64;
        if state.lost != 0 || end > self.list.size {
            state.lost = state.lost.saturating_add(1);
            return true;
        }
        entry.record(|bytes| {
            self.memory
                .write(PhysAddr(self.list.start + state.bytes), bytes);
            state.bytes += bytes.len() as u64;
        });
        state.entries += 1;
        true
    }

    /// Whether Linux may start a program with this digest, at any path, with no further entry.
    ///
    /// If not, the answer may stay so: a caller has to [`admit`](Self::admit) the program by its
    /// path each time, which lists it only if that is news.
    pub fn has_admitted(&self, digest: &Digest) -> bool {
        let found = self.index.find(&self.memory, Kind::Admitted, digest);
        found.is_ok()
    }

    /// Adds a program that is about to start, or the fact that it may not.
    pub fn admit(&mut self, digest: Digest, [first, second]: [&[u8]; 2]) -> Result<(), Refusal> {
        let has_it = |allowed: &[Digest]| allowed.binary_search(&digest).is_ok();
        if self.allowed.is_none_or(has_it) {
            // A download's name says which sandbox has it.
            let is_path = first.starts_with(b"/");
            let kind = if is_path { Kind::Admitted } else { Kind::Entry };
            self.add(digest, &[first, second], Some(kind));
            return Ok(());
        }
        if self.refusals < MAX_REFUSALS {
            let name = [name::REFUSED.as_bytes(), first, second];
            self.refusals += u32::from(self.add(digest, &name, Some(Kind::Entry)));
        }
        Err(Refusal::NotAllowed)
    }

    /// [`RETIRE`](bartizan_abi::measure::RETIRE).
    pub fn retire(&mut self, _: Permit<may::Quote>, digest: Digest) {
        self.record(digest, &[name::RETIRED.as_bytes()]);
        self.index.remove(&self.memory, Kind::Admitted, digest);
        self.index.remove(&self.memory, Kind::Unjudged, digest);
        // These keys do not show their digests.
        self.index.clear(Kind::Entry);
    }

    /// [`LIST_ANEW`](bartizan_abi::measure::LIST_ANEW).
    pub fn list_anew(&mut self, _: Permit<may::Quote>, each_path: bool) -> u64 {
        for kind in [Kind::Admitted, Kind::Unjudged, Kind::Entry] {
            self.index.clear(kind);
        }
        self.lists_each_path |= each_path;
        self.state.entries
    }

    /// [`EXTEND`](bartizan_abi::measure::EXTEND).
    pub fn extend(
        &mut self,
        _: Permit<may::Extend>,
        argument: u64,
        data: &[u8],
    ) -> Result<(), Refusal> {
        let (&digest, path) = data.split_first_chunk().ok_or(Refusal::Malformed)?;
        // So no domain can pass for the hypervisor.
        if !path.starts_with(b"/") || path.contains(&0) || path.len() > MAX_NAME {
            return Err(Refusal::Malformed);
        }
        match argument {
            0 => _ = self.add(digest, &[path], Some(Kind::Unjudged)),
            JUDGE => self.admit(digest, [path, &[]])?,
            _ => return Err(Refusal::Malformed),
        }
        Ok(())
    }

    /// The register, and how long the list is.
    pub fn state(&self, _: &Permit<may::Quote>) -> State {
        self.state
    }

    /// Fills as much of `buffer` as the list has from `offset` on, and returns that part.
    pub fn read<'b>(&self, _: &Permit<may::Quote>, offset: u64, buffer: &'b mut [u8]) -> &'b [u8] {
        let offset = offset.min(self.state.bytes);
        let length = buffer.len().min((self.state.bytes - offset) as usize);
        self.memory
            .read(PhysAddr(self.list.start + offset), &mut buffer[..length]);
        &buffer[..length]
    }
}

#[cfg(test)]
mod tests;
