//! A download's [digest](bartizan_abi::measure::download).

use bartizan_abi::image::Domain;
use bartizan_abi::measure::Digest;
use bartizan_abi::measure::download::own_layout;
use sha2::{Digest as _, Sha256};
use zerocopy::IntoBytes;

use super::{DownloadStore, program_room};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

impl DownloadStore {
    /// The digest of what has been received, if it is placed so.
    #[inline(never)]
    pub fn digest(
        &self,
        domain: &Domain,
        memory: &impl PhysicalMemory,
        entry: u64,
        segments: &[u8],
    ) -> Digest {
        let file = self.hash.clone().finalize();
        let start = self.spare(domain).start;
        let read = |offset, into: &mut [u8]| memory.read(PhysAddr(start + offset), into);
        let own = own_layout(self.received, program_room(domain).start, &read);
        if own.is_some_and(|(own, loads)| own == entry && loads[..].as_bytes() == segments) {
            return file.into();
        }
        let placed = Sha256::new_with_prefix(file).chain_update(entry.to_le_bytes());
        placed.chain_update(segments).finalize().into()
    }
}
