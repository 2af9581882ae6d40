//! Compares a module with the record of its file, which `pack` has put in the settings.
//!
//! It reads the module's copy if there is one, so that what passes is what later sweeps hold it to.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::integrity::KPROBE;
use bartizan_module_digest::{CONSTANTS, Digester, Layout, Loaded};
use bartizan_payload::{PAGE, Span, Watched};
use zerocopy::{FromBytes, IntoBytes};

use super::{Module, Sweep};
use crate::arena::{Item, ItemHeader};
use crate::compare::Page;
use crate::linux::Linux;

/// A module's code and constants, and the modules that it may refer to.
pub(super) struct Contents<'a, W> {
    pub linux: &'a Linux<'a, W>,
    pub header: &'a ItemHeader,
    /// Empty if Linux's own pages are to be read.
    pub copy: &'a [Page],
    pub others: &'a [Module],
}

impl<W: Watched> Contents<'_, W> {
    /// The word of code at `offset`.
    pub fn word(&self, offset: u32) -> Option<u32> {
        let mut word = 0;
        self.read(offset, word.as_mut_bytes()).map(|()| word)
    }

    fn has_kprobe(&self) -> bool {
        let mut words = [0; PAGE as usize / 4];
        (0..self.header.text().size)
            .step_by(PAGE as usize)
            .any(|offset| {
                self.read(offset as u32, words.as_mut_bytes()).is_some() && words.contains(&KPROBE)
            })
    }

    fn read_live(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let length = bytes.len().min((PAGE - address % PAGE) as usize);
            let start = self.linux.space.translate(address)?.physical;
            let skipped = start % 8;
            let size = (skipped + length as u64).next_multiple_of(8);
            let units = self.linux.watched.read(Span::new(start - skipped, size))?;
            let live = units
                .iter()
                .flat_map(|unit| unit.load(Relaxed).to_le_bytes());
            for (byte, live) in
                (bytes.split_off_mut(..length)?.iter_mut()).zip(live.skip(skipped as usize))
            {
                *byte = live;
            }
            address = address.wrapping_add(length as u64);
        }
        Some(())
    }
}

impl<W: Watched> Loaded for Contents<'_, W> {
    fn layout(&self) -> &Layout {
        &self.header.layout
    }

    fn others(&self) -> impl Iterator<Item = &Layout> {
        self.others.iter().map(|module| &module.layout)
    }

    fn kernel(&self) -> Span {
        Span::new(
            self.linux.placement.text,
            self.linux.header.modules.image_size,
        )
    }

    fn read(&self, offset: u32, bytes: &mut [u8]) -> Option<()> {
        let (region, before) = match offset {
            ..CONSTANTS => (self.header.text(), 0),
            _ => (self.header.constants(), self.header.text().size),
        };
        let offset = u64::from(offset % CONSTANTS);
        (offset + bytes.len() as u64 <= region.size).then_some(())?;
        if self.copy.is_empty() {
            return self.read_live(region.start.wrapping_add(offset), bytes);
        }
        let copy = self.copy.as_bytes().get((before + offset) as usize..)?;
        bytes.copy_from_slice(copy.get(..bytes.len())?);
        Some(())
    }
}

/// How a module compares with its file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Likeness {
    Same,
    Different,
    /// It differs, but a kprobe covers one of its instructions and may be the cause.
    Probed,
}

impl<W: Watched> Sweep<'_, W> {
    pub(super) fn has_file(&self, layout: &Layout) -> bool {
        self.catalogue.records(layout.name).next().is_some()
    }

    /// The room after its sites that [`Self::likeness`] needs, in sites.
    pub(super) fn scratch_for(&self, layout: &Layout) -> u64 {
        let records = self.catalogue.records(layout.name);
        records
            .map(|it| it.alternatives() as u64)
            .max()
            .unwrap_or(0)
    }

    pub(super) fn likeness(&self, item: &mut Item, others: &[Module]) -> Likeness {
        let contents = Contents {
            linux: self.linux,
            header: item.header,
            copy: item.pages,
            others,
        };
        let (sites, spare) = item.sites.split_at_mut(item.header.sites as usize);
        let scratch = <[[u32; 2]]>::mut_from_bytes(spare.as_mut_bytes()).unwrap_or_default();
        let mut records = self.catalogue.records(item.header.layout.name);
        if records.any(|record| Digester::new(&contents, record).matches(sites, scratch)) {
            Likeness::Same
        } else if contents.has_kprobe() {
            Likeness::Probed
        } else {
            Likeness::Different
        }
    }
}
