//! The device's side of a split virtqueue, whose rings a hostile driver may change at any moment.

use core::sync::atomic::{Ordering, fence};

use zerocopy::{FromBytes, IntoBytes};

use crate::ids::GuestAddr;
use crate::memory::{GuestRam, Memory, OutsideRam};

/// The most entries in a queue, and so the most descriptors that one operation reads.
pub const MAX_SIZE: u16 = 16;

const HAS_NEXT: u16 = 1;
const WRITABLE: u16 = 2;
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
}

impl Queue {
    /// Takes the driver's next message, and returns its whole length. What fits is in `into`.
    pub fn pop(
        &mut self,
        ram: &GuestRam<impl Memory>,
        mut into: &mut [u8],
    ) -> Result<Option<usize>, Broken> {
        let mut total = 0;
        let taken = self.take(ram, 0, |address, length| {
            let part = into.split_off_mut(..length.min(into.len()));
            total += length;
            ram.read(address, part.unwrap_or_default()).map(|()| 0)
        })?;
        Ok(taken.map(|_| total))
    }

    /// Puts `message` in the driver's next buffer. False if there is none.
    pub fn push(&mut self, ram: &GuestRam<impl Memory>, message: &[u8]) -> Result<bool, Broken> {
        let mut rest = message;
        let written = self.take(ram, WRITABLE, |address, length| {
            let part = rest.split_off(..length.min(rest.len())).unwrap_or_default();
            ram.write(address, part).map(|()| part.len())
        })?;
        match written {
            Some(written) if written < message.len() => Err(Broken),
            _ => Ok(written.is_some()),
        }
    }

    /// Visits each part of the next buffer, then returns it with the sum of the bytes written.
    fn take(
        &mut self,
        ram: &GuestRam<impl Memory>,
        direction: u16,
        mut visit: impl FnMut(GuestAddr, usize) -> Result<usize, OutsideRam>,
    ) -> Result<Option<usize>, Broken> {
        if !self.ready {
            return Ok(None);
        }
        let waiting = ram
            .get::<u16>(self.available.offset(INDEX))?
            .wrapping_sub(self.done);
        if !self.size.is_power_of_two() || self.size > MAX_SIZE || waiting > self.size {
            return Err(Broken);
        }
        if waiting == 0 {
            return Ok(None);
        }
        // The entry was written before the index that announced it.
        fence(Ordering::Acquire);
        let slot = u64::from(self.done % self.size);
        let head: u16 = ram.get(self.available.offset(ENTRIES + 2 * slot))?;

        let (mut next, mut written) = (Some(head), 0);
        for _ in 0..self.size {
            let Some(index) = next.filter(|&index| index < self.size) else {
                break;
            };
            let place = u64::from(index) * size_of::<Descriptor>() as u64;
            let part: Descriptor = ram.get(self.descriptors.offset(place))?;
            if part.flags & !HAS_NEXT != direction {
                return Err(Broken);
            }
            written += visit(GuestAddr(part.address), part.length as usize)?;
            next = (part.flags & HAS_NEXT != 0).then_some(part.next);
        }
        if next.is_some() {
            return Err(Broken);
        }

        ram.put(
            self.used.offset(ENTRIES + 8 * slot),
            [head.into(), written as u32],
        )?;
        self.done = self.done.wrapping_add(1);
        fence(Ordering::Release);
        ram.put(self.used.offset(INDEX), self.done)?;
        Ok(Some(written))
    }
}
