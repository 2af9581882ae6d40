//! A domain's downloaded program: a sandbox's, or a signed one for a domain that has cores.
//!
//! The store has two halves. A download goes into the one that is not in use, so one that is bad or
//! never finished costs the domain nothing.

mod digest;

use bartizan_abi::control::{MAX_SEGMENTS, Refusal};
use bartizan_abi::image::{Domain, Load, Span};
use bartizan_abi::program::Manifest;
use heapless::Vec;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, IntoBytes};

use crate::access::{Permit, may};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

/// A program in the store.
#[derive(Clone, Debug)]
pub struct Program {
    /// Where it starts.
    pub entry: u64,
    /// With physical addresses for their files.
    pub segments: Vec<Load, MAX_SEGMENTS>,
    /// Its version, if it was signed.
    version: u64,
}

/// The state of one domain's store.
#[derive(Default)]
pub struct DownloadStore {
    installed: Option<Program>,
    spare_half: u64,
    received: u64,
    /// Of what has been received.
    hash: Sha256,
}

/// The RAM that a downloaded program may occupy: the first bank, below the loads that stay.
pub fn program_room(domain: &Domain) -> Span {
    let bank = domain
        .ram
        .first()
        .map_or(Span::new(0, 0), |bank| bank.guest_span());
    let kept = domain
        .loads
        .iter()
        .skip(domain.downloads.program_loads as usize);
    let end = kept.map(|load| load.guest).fold(bank.end(), u64::min);
    Span::new(bank.start, end.saturating_sub(bank.start))
}

impl DownloadStore {
    /// What the domain boots instead of the boot image's program.
    pub fn installed(&self) -> Option<&Program> {
        self.installed.as_ref()
    }

    fn spare(&self, domain: &Domain) -> Span {
        let Span { start, size } = domain.downloads.store;
        Span::new(start + self.spare_half * (size / 2), size / 2)
    }

    /// Adds `bytes` at `offset`, which is zero or where the last ones ended.
    pub fn receive(
        &mut self,
        _: &Permit<may::Load>,
        domain: &Domain,
        memory: &impl PhysicalMemory,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        if offset != 0 && offset != self.received {
            return Err(Refusal::Malformed);
        }
        let spare = self.spare(domain);
        let end = offset + bytes.len() as u64;
        if end > spare.size {
            return Err(Refusal::TooLarge);
        }
        memory.write(PhysAddr(spare.start + offset), bytes);
        if offset == 0 {
            self.hash = Sha256::new();
        }
        self.hash.update(bytes);
        self.received = end;
        Ok(())
    }

    /// Checks the description of what has been received.
    pub fn describe(
        &self,
        domain: &Domain,
        entry: u64,
        segments: &[u8],
    ) -> Result<Program, Refusal> {
        let room = program_room(domain);
        let received = Span::new(0, self.received);
        let mut program = Program {
            entry,
            segments: Vec::new(),
            version: 0,
        };
        for bytes in segments.chunks(size_of::<Load>()) {
            let mut segment = Load::read_from_bytes(bytes).map_err(|_| Refusal::Malformed)?;
            if !received.contains(segment.file) {
                return Err(Refusal::Malformed);
            }
            if !room.contains(Span::new(segment.guest, segment.file.size)) {
                return Err(Refusal::TooLarge);
            }
            segment.file.start += self.spare(domain).start;
            program
                .segments
                .push(segment)
                .map_err(|_| Refusal::Malformed)?;
        }
        let holds_entry = |segment: &Load| {
            Span::new(segment.guest, segment.file.size).contains(Span::new(entry, 4))
        };
        let starts = entry.is_multiple_of(4) && program.segments.iter().any(holds_entry);
        starts.then_some(program).ok_or(Refusal::Malformed)
    }

    /// The version of the program in use.
    pub fn version(&self, domain: &Domain) -> u64 {
        self.installed()
            .map_or(domain.downloads.version, |program| program.version)
    }

    /// Checks that what has been received is the signed program of `manifest`, and may replace that one.
    pub fn describe_signed(
        &self,
        domain: &Domain,
        version: u64,
        manifest: &Manifest,
    ) -> Result<Program, Refusal> {
        if domain.downloads.version == 0 || manifest.layout != domain.downloads.layout {
            return Err(Refusal::OtherLayout);
        }
        if version <= self.version(domain) {
            return Err(Refusal::NotNewer);
        }
        if manifest.digest != *self.hash.clone().finalize() {
            return Err(Refusal::Altered);
        }
        let used = manifest.segments.iter().take_while(|[.., size]| *size != 0);
        let segments = manifest.segments[..used.count()].as_bytes();
        let program = self.describe(domain, manifest.entry, segments)?;
        Ok(Program { version, ..program })
    }

    /// Puts what has just been described to use.
    pub fn install(&mut self, _: &Permit<may::Load>, program: Program) {
        self.installed = Some(program);
        self.received = 0;
        self.spare_half ^= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeMemory, mapping};

    const RAM: u64 = 0x4000_0000;

    fn permit() -> Permit<may::Load> {
        Permit::forged(may::Load)
    }

    fn load(guest: u64, start: u64, size: u64) -> Load {
        Load {
            guest,
            file: Span::new(start, size),
        }
    }

    /// 64 KiB of RAM with a device tree in its last page, and room for downloads of one page.
    fn sandbox() -> Domain {
        let mut domain = Domain::empty();
        domain.ram.push(mapping(RAM, 0x10_0000, 0x1_0000)).unwrap();
        domain.loads.push(load(RAM, 0, 8)).unwrap();
        domain.loads.push(load(RAM + 0xF000, 8, 8)).unwrap();
        domain.downloads.program_loads = 1;
        domain.downloads.store = Span::new(0x1000, 0x2000);
        domain
    }

    #[test]
    fn a_download_never_touches_the_program_in_use() {
        let domain = &sandbox();
        let memory = &FakeMemory::new(0x4000, 0);
        let mut store = DownloadStore::default();
        store
            .receive(&permit(), domain, memory, 0, &[1; 0x1000])
            .unwrap();
        assert_eq!(
            store.receive(&permit(), domain, memory, 0x1000, &[1]),
            Err(Refusal::TooLarge)
        );
        store.install(
            &permit(),
            store
                .describe(domain, RAM, load(RAM, 0, 0x1000).as_bytes())
                .unwrap(),
        );
        store
            .receive(&permit(), domain, memory, 0, &[2; 0x1000])
            .unwrap();
        let file = store.installed.unwrap().segments[0].file;
        assert_eq!(
            memory.cached.borrow()[file.start as usize..file.end() as usize],
            [1; 0x1000]
        );
    }

    #[test]
    fn a_download_has_its_files_digest_only_where_that_file_goes() {
        use sha2::{Digest, Sha256};
        let domain = &sandbox();
        let memory = &FakeMemory::new(0x4000, 0);
        let mut store = DownloadStore::default();
        for (offset, bytes) in [(0, &[9; 8]), (0, &[1; 8]), (8, &[2; 8])] {
            store
                .receive(&permit(), domain, memory, offset, bytes)
                .unwrap();
        }
        let digest = |entry, loads: &[Load]| store.digest(domain, memory, entry, loads.as_bytes());
        let digests = [
            digest(RAM, &[load(RAM, 0, 16)]),
            digest(RAM + 4, &[load(RAM, 0, 16)]),
            digest(RAM + 4, &[load(RAM + 4, 0, 16)]),
            digest(RAM, &[load(RAM, 8, 8)]),
            digest(RAM, &[load(RAM, 0, 16), load(RAM, 8, 4)]),
        ];
        assert_eq!(digests[0], *Sha256::digest([[1; 8], [2; 8]].concat()));
        assert_eq!(
            std::collections::BTreeSet::from(digests).len(),
            digests.len()
        );
    }

    #[test]
    fn a_program_comes_from_what_was_sent_and_stays_in_its_room() {
        let domain = &sandbox();
        let memory = &FakeMemory::new(0x4000, 0);
        let mut store = DownloadStore::default();
        store
            .receive(&permit(), domain, memory, 0, &[1; 16])
            .unwrap();
        assert_eq!(
            store.receive(&permit(), domain, memory, 8, &[1]),
            Err(Refusal::Malformed)
        );
        let refusal = |entry, bytes: &[u8]| store.describe(domain, entry, bytes).err();
        assert_eq!(
            refusal(RAM + 0xEFFC, load(RAM + 0xEFF0, 0, 16).as_bytes()),
            None
        );
        for segment in [
            load(RAM + 0xEFF4, 0, 16),
            load(RAM - 4, 0, 16),
            load(u64::MAX, 0, 16),
        ] {
            assert_eq!(refusal(RAM, segment.as_bytes()), Some(Refusal::TooLarge));
        }
        let good = load(RAM, 0, 16);
        for bytes in [
            load(RAM, 1, 16).as_bytes(),
            &good.as_bytes()[1..],
            [good; 9].as_bytes(),
            &[],
        ] {
            assert_eq!(refusal(RAM, bytes), Some(Refusal::Malformed));
        }
        assert_eq!(refusal(RAM + 16, good.as_bytes()), Some(Refusal::Malformed));
    }
}
