//! A split virtqueue: its layout, and the device's side of it.
//!
//! Each descriptor is copied out once before it is checked, so a driver that changes it gains
//! nothing. Buffers are returned in the order in which they were offered. Indirect descriptors and
//! the suppression of notifications are not supported.

use core::sync::atomic::{Ordering, fence};

use heapless::Vec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Broken, DriverMemory};

/// The most entries in a queue, and so the most descriptors in a chain.
pub const MAX_SIZE: u16 = 16;

/// The chain goes on at [`Descriptor::next`].
pub const DESC_F_NEXT: u16 = 1;
/// The device writes this part, and does not read it.
pub const DESC_F_WRITE: u16 = 2;
/// This part is a table of descriptors. It breaks the queue.
pub const DESC_F_INDIRECT: u16 = 4;

/// Where the available ring and the used ring keep their 16-bit index.
pub const RING_INDEX: u64 = 2;
/// Where their entries start. An available one is a chain's first descriptor, in 16 bits. A used one
/// is that and the count of bytes written, each in 32 bits.
pub const RING_ENTRIES: u64 = 4;

/// One part of a buffer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    /// Where it is.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The `DESC_F_` bits.
    pub flags: u16,
    /// The index of the next part's descriptor.
    pub next: u16,
}

/// One queue, as the driver has set it up.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub(crate) size: u16,
    pub(crate) ready: bool,
    pub(crate) descriptors: u64,
    pub(crate) available: u64,
    pub(crate) used: u64,
    /// Buffers are returned in order, so one count serves both rings.
    pub(crate) done: u16,
    /// How much of the next buffer a stream has taken.
    taken: usize,
}

/// Something to do with a queue, which may find it broken.
pub trait Work<T>: FnOnce(&mut Queue) -> Result<T, Broken> {}
impl<T, F: FnOnce(&mut Queue) -> Result<T, Broken>> Work<T> for F {}

/// Copies a value out from `offset` bytes past `base`.
fn get<T: FromBytes + IntoBytes>(
    memory: &impl DriverMemory,
    base: u64,
    offset: u64,
) -> Result<T, Broken> {
    let mut value = T::new_zeroed();
    memory.read(base.saturating_add(offset), value.as_mut_bytes())?;
    Ok(value)
}

/// Copies one in.
fn put<T: IntoBytes + Immutable>(
    memory: &impl DriverMemory,
    base: u64,
    offset: u64,
    value: T,
) -> Result<(), Broken> {
    memory.write(base.saturating_add(offset), value.as_bytes())
}

/// The parts of one buffer, copied out of the driver's reach.
struct Chain {
    head: u16,
    parts: Vec<(u64, usize), { MAX_SIZE as usize }>,
}

impl Chain {
    fn len(&self) -> usize {
        self.parts.iter().map(|part| part.1).sum()
    }

    /// Copies out from `skip` bytes in, and returns how many bytes that was.
    fn read(
        &self,
        memory: &impl DriverMemory,
        mut skip: usize,
        into: &mut [u8],
    ) -> Result<usize, Broken> {
        let mut copied = 0;
        for &(address, length) in &self.parts {
            let skipped = skip.min(length);
            let count = (length - skipped).min(into.len() - copied);
            let from = address.saturating_add(skipped as u64);
            memory.read(from, &mut into[copied..][..count])?;
            skip -= skipped;
            copied += count;
        }
        Ok(copied)
    }
}

impl Queue {
    /// Takes the driver's next message, and returns its whole length. What fits is in `into`.
    pub fn pop(
        &mut self,
        memory: &impl DriverMemory,
        into: &mut [u8],
    ) -> Result<Option<usize>, Broken> {
        let Some(chain) = self.next(memory, 0)? else {
            return Ok(None);
        };
        chain.read(memory, 0, into)?;
        self.give_back(memory, &chain, 0)?;
        Ok(Some(chain.len()))
    }

    /// Takes as much of the driver's next buffer as fits, and returns how much that was. The rest
    /// stays for the next call.
    pub fn pop_some(
        &mut self,
        memory: &impl DriverMemory,
        into: &mut [u8],
    ) -> Result<usize, Broken> {
        // Empty buffers are passed over, so that none holds up those behind it.
        for _ in 0..MAX_SIZE {
            let Some(chain) = self.next(memory, 0)? else {
                break;
            };
            let count = chain.read(memory, self.taken, into)?;
            self.taken += count;
            let is_finished = self.taken >= chain.len();
            if is_finished {
                self.give_back(memory, &chain, 0)?;
            }
            if count != 0 || !is_finished {
                return Ok(count);
            }
        }
        Ok(0)
    }

    /// Puts as much of `bytes` as fits in the driver's next buffer, if there is one.
    pub fn push(
        &mut self,
        memory: &impl DriverMemory,
        bytes: &[u8],
    ) -> Result<Option<usize>, Broken> {
        let Some(chain) = self.next(memory, DESC_F_WRITE)? else {
            return Ok(None);
        };
        let mut written = 0;
        for &(address, length) in &chain.parts {
            let count = length.min(bytes.len() - written);
            memory.write(address, &bytes[written..][..count])?;
            written += count;
        }
        self.give_back(memory, &chain, written)?;
        Ok(Some(written))
    }

    /// Puts all of `message` in the driver's next buffer, and says whether there was one. A buffer
    /// that is too small breaks the queue.
    pub fn push_whole(
        &mut self,
        memory: &impl DriverMemory,
        message: &[u8],
    ) -> Result<bool, Broken> {
        match self.push(memory, message)? {
            Some(written) if written < message.len() => Err(Broken),
            written => Ok(written.is_some()),
        }
    }

    /// Whether the driver has offered a buffer.
    pub fn has_buffer(&self, memory: &impl DriverMemory) -> Result<bool, Broken> {
        if !self.ready {
            return Ok(false);
        }
        let offered: u16 = get(memory, self.available, RING_INDEX)?;
        let waiting = offered.wrapping_sub(self.done);
        let sound = self.size.is_power_of_two() && self.size <= MAX_SIZE && waiting <= self.size;
        sound.then_some(waiting != 0).ok_or(Broken)
    }

    fn slot(&self) -> u64 {
        (self.done % self.size).into()
    }

    fn next(&self, memory: &impl DriverMemory, direction: u16) -> Result<Option<Chain>, Broken> {
        if !self.has_buffer(memory)? {
            return Ok(None);
        }
        // The entry was written before the index that announced it.
        fence(Ordering::Acquire);
        let head: u16 = get(memory, self.available, RING_ENTRIES + 2 * self.slot())?;
        let mut chain = Chain {
            head,
            parts: Vec::new(),
        };
        let mut next = Some(head);
        while let Some(index) = next {
            let place = u64::from(index) * size_of::<Descriptor>() as u64;
            let part: Descriptor = get(memory, self.descriptors, place)?;
            if index >= self.size || part.flags & !DESC_F_NEXT != direction {
                return Err(Broken);
            }
            // A loop overfills the chain.
            chain
                .parts
                .push((part.address, part.length as usize))
                .map_err(|_| Broken)?;
            next = (part.flags & DESC_F_NEXT != 0).then_some(part.next);
        }
        Ok(Some(chain))
    }

    fn give_back(
        &mut self,
        memory: &impl DriverMemory,
        chain: &Chain,
        written: usize,
    ) -> Result<(), Broken> {
        let entry = [chain.head.into(), written as u32];
        put(memory, self.used, RING_ENTRIES + 8 * self.slot(), entry)?;
        self.done = self.done.wrapping_add(1);
        self.taken = 0;
        // The driver must find the entry and the buffer when it sees the index.
        fence(Ordering::Release);
        put(memory, self.used, RING_INDEX, self.done)
    }
}
