//! What the hypervisor is to measure, and the reference values that it will then list.

use std::io;

use bartizan_abi::image::{Span, unpadded};
use bartizan_abi::measure::{Item, name};
use bartizan_attestation::{AllowList, Measured, Reference, files};
use sha2::{Digest, Sha256};

use crate::system::Domain;

/// What `[measurement]` comes to. A system with a monitor is measured even without that table.
pub struct Measurement {
    /// The most bytes in the list.
    pub list: u64,
    /// The programs that are expected, if the system file names any.
    pub allowed: Option<AllowList>,
    /// Whether no others start.
    pub enforces: bool,
    /// The index of the domain whose programs are measured, if any.
    pub programs: Option<usize>,
}

impl Measurement {
    /// The domain that measures its programs, among a system's `domains`.
    pub(crate) fn measurer<'a>(&self, domains: &'a [Domain]) -> Option<&'a Domain> {
        domains.get(self.programs?)
    }
}

/// The parts of an image, gathered as it is put together.
#[derive(Default)]
pub(crate) struct Inventory {
    pub items: Vec<Item>,
    carried: AllowList,
}

impl Inventory {
    pub fn add(&mut self, name: &str, file: Span) {
        let mut item = Item { file, name: [0; _] };
        item.name[..name.len()].copy_from_slice(name.as_bytes());
        self.items.push(item);
    }

    /// Allows the files in an initramfs.
    pub fn carry(&mut self, initramfs: &[u8]) -> io::Result<()> {
        let found = files::in_initramfs(initramfs)?;
        self.carried
            .digests
            .extend(found.iter().map(|(_, digest)| digest));
        Ok(())
    }

    /// The digests for the hypervisor to enforce, in rising order.
    pub fn enforced(&self, measurement: &Measurement) -> Vec<u8> {
        let allowed = measurement.allowed.iter().filter(|_| measurement.enforces);
        allowed
            .flat_map(|allowed| allowed.digests.union(&self.carried.digests))
            .flatten()
            .copied()
            .collect()
    }

    /// The reference values of the finished `image`.
    pub fn reference(self, measurement: &Measurement, image: &[u8]) -> Reference {
        let first = Measured {
            name: name::FIRST.into(),
            sha256: [0; _],
        };
        let measure = |item: &Item| Measured {
            name: unpadded(&item.name).into(),
            sha256: Sha256::digest(&image[item.file.start as usize..item.file.end() as usize])
                .into(),
        };
        Reference {
            version: Reference::VERSION,
            boot: [first]
                .into_iter()
                .chain(self.items.iter().map(measure))
                .collect(),
            carried: self.carried,
            allowed: measurement.allowed.clone(),
        }
    }
}
