//! The device's side of a split virtqueue, whose rings a hostile driver may change at any moment.

use core::sync::atomic::{Ordering, fence};

use heapless::Vec;
use zerocopy::{FromBytes, IntoBytes};

use crate::ids::GuestAddr;
use crate::memory::{GuestRam, OutsideRam, PhysicalMemory};

/// The most entries in a queue, and so the most descriptors that one operation reads.
pub const MAX_SIZE: u16 = 16;

const DESC_F_NEXT: u16 = 1;
const DESC_F_WRITE: u16 = 2;
/// Where both rings keep their index, and where their entries start.
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    address: u64,
    length: u32,
    flags: u16,
    next: u16,
}

/// The driver broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken;

impl From<OutsideRam> for Broken {
    fn from(_: OutsideRam) -> Self {
        Self
    }
}

/// One queue, as the driver has set it up.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub size: u16,
    pub ready: bool,
    pub descriptors: GuestAddr,
    pub available: GuestAddr,
    pub used: GuestAddr,
    /// Buffers are returned in order, so one count serves both rings.
    done: u16,
    /// How much of the next buffer a stream has taken.
    taken: usize,
}

/// The parts of one buffer, copied out of the driver's reach.
struct Chain {
    head: u16,
    parts: Vec<(GuestAddr, usize), { MAX_SIZE as usize }>,
}

impl Chain {
    fn len(&self) -> usize {
        self.parts.iter().map(|part| part.1).sum()
    }

    /// Copies out from `skip` bytes in, and returns how many bytes that was.
    fn read(
        &self,
        ram: &GuestRam<impl PhysicalMemory>,
        mut skip: usize,
        into: &mut [u8],
    ) -> Result<usize, Broken> {
        let mut copied = 0;
        for &(address, length) in &self.parts {
            let skipped = skip.min(length);
            let count = (length - skipped).min(into.len() - copied);
            ram.read(address.offset(skipped as u64), &mut into[copied..][..count])?;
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
        ram: &GuestRam<impl PhysicalMemory>,
        into: &mut [u8],
    ) -> Result<Option<usize>, Broken> {
        let Some(chain) = self.next(ram, 0)? else {
            return Ok(None);
        };
        chain.read(ram, 0, into)?;
        self.give_back(ram, &chain, 0)?;
        Ok(Some(chain.len()))
    }

    /// Takes as much of the driver's next buffer as fits. Returns how much that was, and whether the
    /// buffer is finished.
    pub fn pop_some(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        into: &mut [u8],
    ) -> Result<(usize, bool), Broken> {
        let Some(chain) = self.next(ram, 0)? else {
            return Ok((0, false));
        };
        let count = chain.read(ram, self.taken, into)?;
        self.taken += count;
        let finished = self.taken >= chain.len();
        if finished {
            self.give_back(ram, &chain, 0)?;
        }
        Ok((count, finished))
    }

    /// Puts as much of `bytes` as fits in the driver's next buffer, if there is one.
    pub fn push(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        bytes: &[u8],
    ) -> Result<Option<usize>, Broken> {
        let Some(chain) = self.next(ram, DESC_F_WRITE)? else {
            return Ok(None);
        };
        let mut written = 0;
        for &(address, length) in &chain.parts {
            let count = length.min(bytes.len() - written);
            ram.write(address, &bytes[written..][..count])?;
            written += count;
        }
        self.give_back(ram, &chain, written)?;
        Ok(Some(written))
    }

    /// Whether the driver has offered a buffer.
    pub fn has_buffer(&self, ram: &GuestRam<impl PhysicalMemory>) -> Result<bool, Broken> {
        if !self.ready {
            return Ok(false);
        }
        let waiting = ram
            .get::<u16>(self.available.offset(INDEX))?
            .wrapping_sub(self.done);
        let sound = self.size.is_power_of_two() && self.size <= MAX_SIZE && waiting <= self.size;
        sound.then_some(waiting != 0).ok_or(Broken)
    }

    fn slot(&self) -> u64 {
        (self.done % self.size).into()
    }

    fn next(
        &self,
        ram: &GuestRam<impl PhysicalMemory>,
        direction: u16,
    ) -> Result<Option<Chain>, Broken> {
        if !self.has_buffer(ram)? {
            return Ok(None);
        }
        // The entry was written before the index that announced it.
        fence(Ordering::Acquire);
        let head: u16 = ram.get(self.available.offset(ENTRIES + 2 * self.slot()))?;
        let mut chain = Chain {
            head,
            parts: Vec::new(),
        };
        let mut next = Some(head);
        while let Some(index) = next {
            let place = u64::from(index) * size_of::<Descriptor>() as u64;
            let part: Descriptor = ram.get(self.descriptors.offset(place))?;
            if index >= self.size || part.flags & !DESC_F_NEXT != direction {
                return Err(Broken);
            }
            // A loop overfills the chain.
            chain
                .parts
                .push((GuestAddr(part.address), part.length as usize))
                .map_err(|_| Broken)?;
            next = (part.flags & DESC_F_NEXT != 0).then_some(part.next);
        }
        Ok(Some(chain))
    }

    fn give_back(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        chain: &Chain,
        written: usize,
    ) -> Result<(), Broken> {
        ram.put(
            self.used.offset(ENTRIES + 8 * self.slot()),
            [chain.head.into(), written as u32],
        )?;
        self.done = self.done.wrapping_add(1);
        self.taken = 0;
        // The driver must find the entry and the buffer when it sees the index.
        fence(Ordering::Release);
        Ok(ram.put(self.used.offset(INDEX), self.done)?)
    }
}
