//! A channel between two domains: a byte stream each way through shared memory, and a doorbell.
//!
//! The memory has two halves of one size. An end sees its own half, which it can write, and straight
//! after it the other end's, which it can only read. It maps both write-back and inner-shareable.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 4 | [`MAGIC`] |
//! | 4 | 4 | [`VERSION`] |
//! | 8 | 4 | `capacity`: the size of the ring, a power of two |
//! | 64 | 4 | `written`: how many bytes this end has put in its ring, modulo 2^32 |
//! | 68 | 4 | `read`: how many bytes this end has taken from the other's ring, modulo 2^32 |
//! | 4096 | `capacity` | The ring. Byte `n` of the stream is at `n % capacity` |
//!
//! The rest of the first page is reserved. The hypervisor zeroes both halves and writes the first
//! three fields once, when the board starts. The memory outlives a restart of either end, so an end
//! that boots carries on from the counters that it finds.
//!
//! # Moving bytes
//!
//! 1. Load the other end's counter with acquire ordering, so that no access to the ring comes first.
//! 2. Copy bytes out of the other end's ring, or into the free part of your own.
//! 3. Store your own counter with release ordering, so that the other end sees the copy finished.
//! 4. Raise the other end's doorbell with [`CHANNEL_RING`](crate::call::CHANNEL_RING).
//!
//! # A hostile end
//!
//! The other end can change any byte of its half at any time. So take the capacity only from your
//! own half, load each counter once, and copy bytes out before you check them. [`Stream`] gives
//! offsets that lie inside the ring whatever the counters hold.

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

    /// The offsets in the writer's half of the next bytes to write, at most `limit` of them, up to the
    /// end of the ring.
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
