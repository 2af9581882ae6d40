//! Putting a domain's memory into the state that it boots from.
//!
//! Nothing of an earlier boot is left, and no two boots or domains share a seed. It assumes that the
//! domain's cores have left and its bus masters are stopped.

use bartizan_abi::image::{Domain, Fill, Load, MAX_IDENTITY, Span, fill};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use crate::config::firmware::Firmware;
use crate::ids::{DomainId, GuestAddr, PhysAddr};
use crate::memory::{CHUNK, PhysicalMemory, chunks, locate};

/// One boot of one domain.
pub struct Boot<'a> {
    /// Which domain.
    pub id: DomainId,
    /// Differs from that of every other boot of this domain.
    pub generation: u64,
    /// Its description, which [`validate`](crate::config::validate) has accepted.
    pub domain: &'a Domain,
    /// The segments that replace its program, if it has a download.
    pub downloaded: Option<&'a [Load]>,
    /// The source of its fills.
    pub firmware: &'a Firmware,
}

impl Boot<'_> {
    /// Zeroes the domain's RAM, copies its files in and writes its fills, all of it out to the
    /// point of coherency. Calls `pause` after each short step, and gives up if that fails.
    pub fn load<'f, E>(
        &self,
        memory: &impl PhysicalMemory,
        file: impl Fn(&Load) -> &'f [u8],
        mut pause: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        for chunk in chunks(&self.domain.ram) {
            memory.zero(chunk);
            // The guest starts with its caches off.
            memory.flush(chunk);
            pause()?;
        }
        self.place(memory, file, |to, bytes| {
            self.write(memory, to, bytes);
            pause()
        })
    }

    /// Has `write` put any download and the image's files in place, a short piece at a time, and then the fills.
    pub fn place<'f, E>(
        &self,
        memory: &impl PhysicalMemory,
        file: impl Fn(&Load) -> &'f [u8],
        mut write: impl FnMut(GuestAddr, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        // Words, so that it is copied a word at a time.
        let mut buffer = [0u64; MAX_IDENTITY / 8];
        let buffer = buffer.as_mut_bytes();
        for segment in self.downloaded.unwrap_or_default() {
            for offset in (0..segment.file.size).step_by(buffer.len()) {
                let part = &mut buffer[..MAX_IDENTITY.min((segment.file.size - offset) as usize)];
                memory.read(PhysAddr(segment.file.start + offset), part);
                write(GuestAddr(segment.guest + offset), part)?;
            }
        }
        let replaced = self
            .downloaded
            .map_or(0, |_| self.domain.downloads.program_loads);
        for load in self.domain.loads.iter().skip(replaced as usize) {
            for (chunk, index) in file(load).chunks(CHUNK as usize).zip(0..) {
                write(GuestAddr(load.guest + index * CHUNK), chunk)?;
            }
        }
        for (fill, index) in self.domain.fills.iter().zip(0..) {
            let value = &mut [0; MAX_IDENTITY][..fill.guest.size as usize];
            if self.value(fill, index, value).is_some() {
                write(GuestAddr(fill.guest.start), value)?;
            }
        }
        Ok(())
    }

    /// The key with this `number`, which no other key or seed reveals.
    pub fn key(&self, number: u64) -> [u8; 32] {
        self.seed(u64::MAX - number, 0)
    }

    fn write(&self, memory: &impl PhysicalMemory, to: GuestAddr, bytes: &[u8]) {
        let size = bytes.len() as u64;
        let to = locate(&self.domain.ram, to, size).expect("validated");
        memory.write(to, bytes);
        // The guest starts with its caches off.
        memory.flush(Span::new(to.0, size));
    }

    fn value(&self, fill: &Fill, index: u64, value: &mut [u8]) -> Option<()> {
        let copy = |to: &mut [u8], from: &[u8]| to.iter_mut().zip(from).for_each(|(t, f)| *t = *f);
        match fill.kind {
            fill::SEED => {
                for (part, block) in value.chunks_mut(32).zip(0..) {
                    copy(part, &self.seed(index, block));
                }
            }
            fill::IDENTITY => copy(value, &self.firmware.identity),
            fill::SURVEY => copy(value, self.firmware.survey.as_bytes()),
            fill::MAC_ADDRESS => copy(value, &self.firmware.mac_address?),
            fill::FAIL_IF_EMULATED if self.firmware.is_emulated => copy(value, b"fail"),
            fill::FAIL_IF_REAL if !self.firmware.is_emulated => copy(value, b"fail"),
            _ => return None,
        }
        Some(())
    }

    /// The one-step key derivation of NIST SP 800-56C: a hash of a counter, the secret, and
    /// fixed-length context.
    fn seed(&self, fill: u64, block: u32) -> [u8; 32] {
        let mut hash = Sha256::new_with_prefix((block + 1).to_be_bytes());
        hash.update(&self.firmware.entropy);
        for number in [self.id.index() as u64, self.generation, fill] {
            hash.update(number.to_be_bytes());
        }
        hash.finalize().into()
    }
}

#[cfg(test)]
mod tests;
