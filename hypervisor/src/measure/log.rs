//! The list of measurements and its register. Nothing here shortens the one or resets the other.

use bartizan_abi::control::Refusal;
use bartizan_abi::image::Span;
use bartizan_abi::measure::{Digest, Entry, JUDGE, MAX_NAME, State, name};
use heapless::Vec;
use sha2::{Digest as _, Sha256};

use crate::access::{Permit, may};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

/// The most refusals that are listed. Anyone can cause them, and they would fill the list.
const MAX_REFUSALS: u32 = 64;

/// The list, which lies in memory that no domain has.
pub struct MeasurementLog<'a, M> {
    memory: M,
    list: Span,
    /// In rising order, if no other digest may start.
    allowed: Option<&'a [Digest]>,
    state: State,
    refusals: u32,
}

impl<'a, M: PhysicalMemory> MeasurementLog<'a, M> {
    /// A list with only its first entry.
    pub fn new(memory: M, list: Span, allowed: Option<&'a [Digest]>) -> Self {
        let state = State::default();
        let mut log = Self {
            memory,
            list,
            allowed,
            state,
            refusals: 0,
        };
        log.record([0; _], &[name::FIRST.as_bytes()]);
        log
    }

    /// Adds something that the hypervisor has measured, under a name that is given in parts.
    #[inline(never)]
    pub fn record(&mut self, digest: Digest, parts: &[&[u8]]) {
        let mut name = Vec::<u8, MAX_NAME>::new();
        for part in parts {
            let fits = &part[..part.len().min(MAX_NAME - name.len())];
            name.extend_from_slice(fits).expect("it was cut to fit");
        }
        let entry = Entry {
            digest,
            name: &name,
        };
        let state = &mut self.state;
        let mut template = Sha256::new();
        entry.template(|bytes| template.update(bytes));
        let register = Sha256::new_with_prefix(state.register).chain_update(template.finalize());
        state.register = register.finalize().into();

        // After one loss nothing more is listed, so the list stays the start of what happened.
        let end = state.bytes + (Entry::HEADER + name.len()) as u64;
        if state.lost != 0 || end > self.list.size {
            state.lost = state.lost.saturating_add(1);
            return;
        }
        entry.record(|bytes| {
            self.memory
                .write(PhysAddr(self.list.start + state.bytes), bytes);
            state.bytes += bytes.len() as u64;
        });
        state.entries += 1;
    }

    /// Whether a program with this digest may start.
    pub fn allows(&self, digest: &Digest) -> bool {
        self.allowed
            .is_none_or(|allowed| allowed.binary_search(digest).is_ok())
    }

    /// Adds a program that is about to start, or the fact that it may not.
    pub fn admit(&mut self, digest: Digest, [first, second]: [&[u8]; 2]) -> Result<(), Refusal> {
        let allowed = self.allows(&digest);
        let prefix = if allowed { "" } else { name::REFUSED };
        self.refusals = self.refusals.saturating_add(u32::from(!allowed));
        if allowed || self.refusals <= MAX_REFUSALS {
            self.record(digest, &[prefix.as_bytes(), first, second]);
        }
        allowed.then_some(()).ok_or(Refusal::NotAllowed)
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
            0 => self.record(digest, &[path]),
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
mod tests {
    use super::*;
    use crate::testing::FakeMemory;

    fn extend(
        log: &mut MeasurementLog<FakeMemory>,
        argument: u64,
        digest: u8,
        path: &[u8],
    ) -> Result<(), Refusal> {
        log.extend(
            Permit::forged(may::Extend),
            argument,
            &[&[digest; 32], path].concat(),
        )
    }

    fn names(log: &MeasurementLog<FakeMemory>) -> std::vec::Vec<String> {
        let buffer = &mut [0; 0x2000];
        let mut list = log.read(&Permit::forged(may::Quote), 0, buffer);
        let entries = core::iter::from_fn(|| Entry::take(&mut list));
        entries
            .map(|entry| entry.name.escape_ascii().to_string())
            .collect()
    }

    #[test]
    fn a_full_list_still_extends_and_writes_nothing_more() {
        let memory = FakeMemory::new(0x3000, 0);
        let mut log = MeasurementLog::new(memory, Span::new(0x1000, 130), None);
        for path in [&b"/fits"[..], b"/this does not fit", b"/a"] {
            let before = log.state.register;
            extend(&mut log, 0, 1, path).unwrap();
            assert_ne!(log.state.register, before);
        }
        assert_eq!(names(&log), [name::FIRST, "/fits"]);
        assert_eq!((log.state.entries, log.state.lost), (2, 2));
        let end = 0x1000 + log.state.bytes as usize;
        assert!(
            log.memory.cached.borrow()[end..]
                .iter()
                .all(|&byte| byte == 0)
        );
        assert_eq!(
            log.read(&Permit::forged(may::Quote), u64::MAX, &mut [0; 8]),
            []
        );
    }

    #[test]
    fn a_domain_names_only_paths_and_a_refusal_is_listed() {
        let memory = FakeMemory::new(0x2000, 0);
        let mut log = MeasurementLog::new(memory, Span::new(0, 0x2000), Some(&[[1; 32], [3; 32]]));
        for path in [&b""[..], b"policy-update", b"/a\0b", &[b'/'; MAX_NAME + 1]] {
            assert_eq!(extend(&mut log, 0, 1, path), Err(Refusal::Malformed));
        }
        assert_eq!(extend(&mut log, 2, 1, b"/a"), Err(Refusal::Malformed));
        assert_eq!(extend(&mut log, JUDGE, 3, b"/known"), Ok(()));
        assert_eq!(
            extend(&mut log, JUDGE, 2, b"/odd"),
            Err(Refusal::NotAllowed)
        );
        assert_eq!(extend(&mut log, 0, 2, b"/data"), Ok(()));
        assert_eq!(names(&log)[1..], ["/known", "refused /odd", "/data"]);
        assert!(extend(&mut log, JUDGE, 2, &[b'/'; MAX_NAME]).is_err());
        assert_eq!(names(&log)[4].len(), MAX_NAME);
        (0..1000).for_each(|_| assert!(extend(&mut log, JUDGE, 2, b"/again").is_err()));
        assert_eq!(
            (log.state.entries, log.state.lost),
            (3 + u64::from(MAX_REFUSALS), 0)
        );
    }
}
