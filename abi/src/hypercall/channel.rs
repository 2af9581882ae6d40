//! A channel between two domains: a byte stream each way through shared memory, and a doorbell.
//!
//! The memory has two halves of one size. Each end writes its own half and can only read the other.
//!
//! ```text
//! 0      u32  MAGIC
//! 4      u32  VERSION
//! 8      u32  capacity: the size of the ring, a power of two
//! 64     u32  written: how many bytes this end has put in its ring, modulo 2^32
//! 68     u32  read: how many bytes this end has taken from the other's ring
//! 4096        the ring: byte n of the stream is at n % capacity
//! ```
//!
//! An end stores a counter with release ordering after it has moved the bytes, loads the other's
//! with acquire ordering before it moves any, and then rings with
//! [`CHANNEL_RING`](crate::call::CHANNEL_RING). Both map the memory write-back and inner-shareable.
//!
//! The memory outlives a restart of either end, so an end that boots carries on from the counters
//! that it finds.

use core::ops::Range;

/// Opens each half.
pub const MAGIC: u32 = u32::from_le_bytes(*b"BCHN");
/// The version of this layout.
pub const VERSION: u32 = 1;
/// The offset of the capacity.
pub const CAPACITY: usize = 8;
/// The offset of the count of bytes written.
pub const WRITTEN: usize = 64;
/// The offset of the count of bytes read.
pub const READ: usize = 68;
/// The offset of the ring.
pub const RING: usize = 4096;

/// One direction of a channel, at one moment. One of its counters is the other end's, and so may
/// be anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// A power of two, from a source that the other end cannot write.
    pub capacity: u32,
    /// The writer's counter.
    pub written: u32,
    /// The reader's counter.
    pub read: u32,
}

impl Stream {
    /// How many bytes wait. `None` if the counters make no sense: the reader then sets its own to
    /// the writer's, and the writer waits for that.
    pub fn waiting(self) -> Option<u32> {
        Some(self.written.wrapping_sub(self.read)).filter(|&waiting| waiting <= self.capacity)
    }

    /// The offsets in the writer's half of the next bytes to read, at most `limit` of them, up to the
    /// end of the ring.
    pub fn readable(self, limit: usize) -> Range<usize> {
        self.run(self.read, self.waiting().unwrap_or(0), limit)
    }

    /// Likewise the next bytes to write.
    pub fn writable(self, limit: usize) -> Range<usize> {
        let room = self.waiting().map_or(0, |waiting| self.capacity - waiting);
        self.run(self.written, room, limit)
    }

    fn run(self, position: u32, available: u32, limit: usize) -> Range<usize> {
        let start = position & (self.capacity - 1);
        let length = limit.min(available.min(self.capacity - start) as usize);
        RING + start as usize..RING + start as usize + length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(written: u32, read: u32) -> Stream {
        let capacity = 16;
        Stream {
            capacity,
            written,
            read,
        }
    }

    #[test]
    fn runs_stop_at_the_end_of_the_ring_as_the_counters_wrap() {
        let wrapped = stream(2, u32::MAX - 2);
        assert_eq!(wrapped.readable(100), RING + 13..RING + 16);
        assert_eq!(wrapped.writable(100), RING + 2..RING + 13);
        assert_eq!(wrapped.writable(1), RING + 2..RING + 3);
        assert!(stream(16, 0).writable(1).is_empty() && stream(16, 16).readable(1).is_empty());
    }

    #[test]
    fn senseless_counters_move_nothing() {
        for senseless in [stream(17, 0), stream(0, 1)] {
            assert_eq!(senseless.waiting(), None);
            assert!(senseless.readable(1).is_empty() && senseless.writable(1).is_empty());
        }
    }
}
