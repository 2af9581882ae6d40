//! What stands for a downloaded program in the list and in an allow-list.
//!
//! The sender says where the bytes go and where they start. With other places, the bytes of an
//! allowed file would be another program. So a download has its file's own digest only if it is
//! placed as that file asks; otherwise its digest is the hash of that one, its entry and its loads.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::base::Span;
use crate::boot::image::{Load, Loads};

/// More than a linker makes, which bounds the hypervisor's work.
const MAX_HEADERS: u64 = 32;
const PT_LOAD: u64 = 1;
const IMAGE_MAGIC: u32 = u32::from_le_bytes(*b"ARM\x64");
/// Where an arm64 `Image` that gives no size goes.
const LEGACY_TEXT_OFFSET: u64 = 0x8_0000;

/// The entry point and the loads that a file of `size` bytes asks for, in RAM that starts at `ram`.
/// `read` copies from an offset, and is asked only for bytes that the file has.
pub fn own_layout(size: u64, ram: u64, read: &dyn Fn(u64, &mut [u8])) -> Option<(u64, Loads)> {
    fn at<T: FromBytes + IntoBytes>(
        offset: u64,
        size: u64,
        read: &dyn Fn(u64, &mut [u8]),
    ) -> Option<T> {
        let mut value = T::new_zeroed();
        let is_there = Span::new(0, size).contains(Span::new(offset, size_of::<T>() as u64));
        is_there.then(|| read(offset, value.as_mut_bytes()))?;
        Some(value)
    }

    let mut loads = Loads::new_zeroed();
    let header: [u64; 8] = at(0, size, read).unwrap_or_default();
    if !header.as_bytes().starts_with(b"\x7FELF") {
        let guest = ram.checked_add(match header {
            [.., magic] if magic as u32 != IMAGE_MAGIC => 0,
            [_, _, 0, ..] => LEGACY_TEXT_OFFSET,
            [_, text_offset, ..] => text_offset,
        })?;
        let file = Span::new(0, size);
        return loads.push(Load { guest, file }).map(|()| (guest, loads));
    }

    let [_, _, _, entry, table, _, _, counts] = header;
    let count = Some(counts & 0xFFFF).filter(|&count| count <= MAX_HEADERS)?;
    let mut by_virtual = None;
    let mut by_physical = None;
    for index in 0..count {
        let place = table.checked_add(index * size_of::<[u64; 7]>() as u64)?;
        let [kind, offset, linked, guest, length, ..]: [u64; 7] = at(place, size, read)?;
        if kind & 0xFFFF_FFFF == PT_LOAD && length != 0 {
            let file = Span::new(offset, length);
            loads.push(Load { guest, file })?;
            let within = |base| {
                entry
                    .checked_sub(base)
                    .filter(|&into| into < length)?
                    .checked_add(guest)
            };
            by_virtual = by_virtual.or(within(linked));
            by_physical = by_physical.or(within(guest));
        }
    }
    Some((by_virtual.or(by_physical)?, loads))
}
