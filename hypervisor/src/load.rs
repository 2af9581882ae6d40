//! Putting a domain's memory into the state that it boots from.

use bartizan_abi::image::{Domain, Fill, MAX_IDENTITY, Span, fill};
use sha2::{Digest, Sha256};

use crate::firmware::Firmware;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::{CHUNK, Memory, chunks, locate};

/// One boot of one domain.
pub struct Boot<'a> {
    /// Which domain.
    pub id: DomainId,
    /// Differs from that of every other boot of this domain.
    pub generation: u64,
    /// Its description, which [`validate`](crate::validate) has accepted.
    pub domain: &'a Domain,
    /// The bytes of each of its loads.
    pub files: &'a [&'a [u8]],
    /// The source of its fills.
    pub firmware: &'a Firmware,
}

impl Boot<'_> {
    /// Zeroes the domain's RAM, copies its files in and writes its fills, all of it out to the
    /// point of coherency. Calls `pause` after each short step.
    pub fn load(&self, memory: &impl Memory, mut pause: impl FnMut()) {
        for chunk in chunks(&self.domain.ram) {
            memory.zero(chunk);
            memory.flush(chunk);
            pause();
        }
        for (load, file) in self.domain.loads.iter().zip(self.files) {
            for (chunk, index) in file.chunks(CHUNK as usize).zip(0..) {
                self.write(memory, GuestAddr(load.guest + index * CHUNK), chunk);
                pause();
            }
        }
        for (fill, index) in self.domain.fills.iter().zip(0..) {
            let value = &mut [0; MAX_IDENTITY][..fill.guest.size as usize];
            if self.value(fill, index, value).is_some() {
                self.write(memory, GuestAddr(fill.guest.start), value);
            }
        }
    }

    fn write(&self, memory: &impl Memory, to: GuestAddr, bytes: &[u8]) {
        let size = bytes.len() as u64;
        let to = locate(&self.domain.ram, to, size).expect("validated");
        memory.write(to, bytes);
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
            fill::MAC_ADDRESS => copy(value, &self.firmware.mac_address?),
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
