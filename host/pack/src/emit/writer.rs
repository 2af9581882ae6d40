//! Appends the parts of a boot image, each on pages of its own.
//!
//! One call both adds a part and lists it for measurement, so the list cannot disagree with the
//! file. The hypervisor measures the parts in the order of that list.

use std::mem::offset_of;

use bartizan_abi::image::{self as abi, Header, PAGE, Span, TRAILER};
use bartizan_abi::measure::Item;
use sha2::block_api::compress256;
use zerocopy::{FromZeros, IntoBytes};

use super::hypervisor::Hypervisor;

/// A boot image that is being written. Each span that it returns is a range of offsets in the file.
pub(super) struct Writer {
    bytes: Vec<u8>,
    items: Vec<Item>,
    /// The room for the system's description, which is written last because it points at the rest.
    description: Span,
}

impl Writer {
    /// Starts an image with the hypervisor, which looks for the description right after itself.
    pub fn new(hypervisor: Hypervisor) -> Self {
        let mut writer = Self {
            bytes: hypervisor.bytes,
            items: vec![item("hypervisor", hypervisor.read_only)],
            description: Span::new(0, 0),
        };
        writer.description = writer.add("system", &vec![0; size_of::<abi::System>()]);
        writer
    }

    /// Adds a part, which is measured under `name`.
    pub fn add(&mut self, name: &str, part: &[u8]) -> Span {
        let span = append(&mut self.bytes, part);
        self.items.push(item(name, span));
        span
    }

    /// Adds the list of parts to measure. A part that is added after it would not be measured.
    pub fn add_item_list(&mut self) -> Span {
        append(&mut self.bytes, self.items.as_bytes())
    }

    /// Ends the image, and returns it with the list of its parts.
    pub fn finish(mut self, description: &abi::System) -> (Vec<u8>, Vec<Item>) {
        let size = (self.bytes.len() + TRAILER.len()).next_multiple_of(PAGE as usize);
        self.bytes.resize(size - TRAILER.len(), 0);
        self.bytes.extend(TRAILER);
        self.overwrite(self.description.start as usize, description.as_bytes());
        self.overwrite(offset_of!(Header, size), &(size as u64).to_le_bytes());
        let list = description.measure.items;
        if list.size != 0 {
            // Only now does every part have its last bytes.
            for item in &mut self.items {
                let part = &self.bytes[item.file.start as usize..item.file.end() as usize];
                item.note_quarters(part, compress256);
            }
            self.bytes[list.start as usize..list.end() as usize]
                .copy_from_slice(self.items.as_bytes());
        }
        (self.bytes, self.items)
    }

    fn overwrite(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn append(file: &mut Vec<u8>, part: &[u8]) -> Span {
    let start = file.len().next_multiple_of(PAGE as usize);
    file.resize(start, 0);
    file.extend(part);
    Span::new(start as u64, part.len() as u64)
}

fn item(name: &str, file: Span) -> Item {
    let mut item = Item::new_zeroed();
    item.file = file;
    item.name[..name.len()].copy_from_slice(name.as_bytes());
    item
}
