//! One end of a [`channel`](bartizan_abi::channel). Nothing here waits.
//!
//! The other end can change its half at any moment, so all memory is reached through atomics, and
//! every offset comes from a [`Stream`], which bounds it whatever the counters say.

#![allow(unsafe_code)]

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, fence};

use bartizan_abi::call::Error;
use bartizan_abi::channel::{CAPACITY, MAGIC, READ, RING, Stream, VERSION, WRITTEN};

use super::call;

/// The memory does not hold a channel of the version that this library knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotAChannel;

impl fmt::Display for NotAChannel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the memory holds no channel of version {VERSION}")
    }
}

impl core::error::Error for NotAChannel {}

/// A byte stream to another domain, and one from it.
pub struct Channel {
    own: Half,
    peer: Half,
    capacity: u32,
    index: u32,
}

impl Channel {
    /// Opens the channel whose two halves start at `address`, and carries on from its counters.
    ///
    /// # Safety
    ///
    /// Both halves must be mapped there for good, write-back and inner-shareable, and nothing but
    /// the hypervisor may have set the capacity.
    pub unsafe fn open(address: usize, index: u32) -> Result<Self, NotAChannel> {
        let own = Half(address);
        let [magic, version, capacity] = [0, 4, CAPACITY].map(|offset| own.load(offset));
        if magic != MAGIC || version != VERSION || !capacity.is_power_of_two() {
            return Err(NotAChannel);
        }
        Ok(Self {
            own,
            peer: Half(address + RING + capacity as usize),
            capacity,
            index,
        })
    }

    /// Takes as many bytes as wait and fit in `buffer`, and returns how many that is.
    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        let mut stream = self.stream(self.peer, self.own);
        let start = stream.read;
        let mut length = 0;
        if stream.waiting().is_none() {
            stream.read = stream.written;
        }
        while let run = stream.readable(buffer.len() - length)
            && !run.is_empty()
        {
            stream.read = stream.read.wrapping_add(run.len() as u32);
            for offset in run {
                buffer[length] = self.peer.byte(offset).load(Relaxed);
                length += 1;
            }
        }
        self.advance(READ, start, stream.read);
        length
    }

    /// Sends as many of `bytes` as there is room for, and returns how many that is.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let mut stream = self.stream(self.own, self.peer);
        let start = stream.written;
        let mut length = 0;
        while let run = stream.writable(bytes.len() - length)
            && !run.is_empty()
        {
            stream.written = stream.written.wrapping_add(run.len() as u32);
            for offset in run {
                self.own.byte(offset).store(bytes[length], Relaxed);
                length += 1;
            }
        }
        self.advance(WRITTEN, start, stream.written);
        length
    }

    /// How many bytes wait to be read.
    pub fn waiting(&self) -> usize {
        self.stream(self.peer, self.own).waiting().unwrap_or(0) as usize
    }

    /// How many bytes could be written.
    pub fn room(&self) -> usize {
        let waiting = self.stream(self.own, self.peer).waiting();
        waiting.map_or(0, |waiting| self.capacity - waiting) as usize
    }

    /// Raises the other end's doorbell, as reading and writing do by themselves. It fails only if
    /// the channel was opened with an index that is not this domain's.
    pub fn ring(&self) -> Result<(), Error> {
        call::ring(self.index)
    }

    fn stream(&self, writer: Half, reader: Half) -> Stream {
        Stream {
            capacity: self.capacity,
            written: writer.load(WRITTEN),
            read: reader.load(READ),
        }
    }

    fn advance(&self, counter: usize, from: u32, to: u32) {
        if from != to {
            // Release: the other end must not see the counter move before the bytes have.
            self.own.word(counter).store(to, Release);
            // The bytes have moved even if the doorbell is refused.
            let _ = self.ring();
        }
    }
}

/// The address of one half, which [`Channel::open`] was promised is mapped.
#[derive(Clone, Copy)]
struct Half(usize);

impl Half {
    /// Only relaxed loads are allowed on read-only memory, so a fence does the acquiring.
    fn load(self, offset: usize) -> u32 {
        let value = self.word(offset).load(Relaxed);
        fence(Acquire);
        value
    }

    fn word(self, offset: usize) -> &'static AtomicU32 {
        // SAFETY: every caller names an aligned field of the header.
        unsafe { AtomicU32::from_ptr((self.0 + offset) as *mut u32) }
    }

    fn byte(self, offset: usize) -> &'static AtomicU8 {
        // SAFETY: every caller has the offset from a `Stream`, which keeps it within the ring.
        unsafe { AtomicU8::from_ptr((self.0 + offset) as *mut u8) }
    }
}
