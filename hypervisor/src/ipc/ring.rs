//! Working one end of a [channel](bartizan_abi::channel) for a domain that does not map it.
//!
//! Whatever the other end writes, this one stays within the channel's memory and never waits. One core
//! works an end at a time.

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::channel::{MAGIC, READ, RING, Stream, VERSION, WRITTEN};
use bartizan_abi::image::{Channel, System};
use zerocopy::IntoBytes;

use crate::access::{Permit, may};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

/// One end. The other may write anything to its own half, at any time.
pub struct End<'a, M> {
    own: u64,
    other: u64,
    capacity: u32,
    memory: &'a M,
}

/// Gives a channel's memory the state that it has at boot.
pub fn format(channel: &Channel, memory: &impl PhysicalMemory) {
    memory.zero(channel.memory);
    for end in [0, 1].map(|end| End::new(channel, end, memory)) {
        memory.write(PhysAddr(end.own), [MAGIC, VERSION, end.capacity].as_bytes());
    }
    // An end may first look with its caches off.
    memory.flush(channel.memory);
}

impl<'a, M: PhysicalMemory> End<'a, M> {
    /// The end of one of the `system`'s channels that the subject of `permit` has.
    pub fn open(system: &System, permit: &Permit<may::UseChannel>, memory: &'a M) -> Self {
        let channel = &system.channels[permit.action().0];
        let end = channel.end_of(permit.subject().index());
        Self::new(channel, end.expect("checked"), memory)
    }

    /// End 0 or 1 of a channel that [`validate`](crate::config::validate) has accepted.
    fn new(channel: &Channel, end: usize, memory: &'a M) -> Self {
        let own = channel.half(end);
        let other = channel.half(end + 1).start;
        let capacity = (own.size - RING as u64) as u32;
        Self {
            own: own.start,
            other,
            capacity,
            memory,
        }
    }

    /// Lets `source` fill as much of `buffer` as there is room for, sends that, and returns its length.
    pub fn send(&self, buffer: &mut [u8], source: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let stream = self.stream(self.own, self.other);
        let room = stream.writable(buffer.len());
        let length = source(&mut buffer[..room.len()]);
        self.memory
            .write(PhysAddr(self.own + room.start as u64), &buffer[..length]);
        self.publish(WRITTEN, stream.written.wrapping_add(length as u32));
        length
    }

    /// Offers `sink` what waits, through `buffer`, and drops as much as it takes. True if the other
    /// end has more room for it.
    pub fn receive(&self, buffer: &mut [u8], sink: impl FnOnce(&[u8]) -> usize) -> bool {
        let stream = self.stream(self.other, self.own);
        let waiting = stream.readable(buffer.len());
        let bytes = &mut buffer[..waiting.len()];
        self.memory
            .read(PhysAddr(self.other + waiting.start as u64), bytes);
        let read = match stream.waiting() {
            None => stream.written,
            Some(0) => return false,
            Some(_) => stream.read.wrapping_add(sink(bytes) as u32),
        };
        self.publish(READ, read);
        read != stream.read
    }

    fn stream(&self, writer: u64, reader: u64) -> Stream {
        let [written, read] = [writer + WRITTEN as u64, reader + READ as u64].map(|address| {
            let mut counter = 0u32;
            self.memory.read(PhysAddr(address), counter.as_mut_bytes());
            counter
        });
        // The other end wrote its bytes, or read ours, before it moved its counter.
        fence(Ordering::Acquire);
        Stream {
            capacity: self.capacity,
            written,
            read,
        }
    }

    fn publish(&self, counter: usize, value: u32) {
        // Whoever sees the counter move must find the bytes written, or may overwrite them.
        fence(Ordering::Release);
        self.memory
            .write(PhysAddr(self.own + counter as u64), value.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use bartizan_abi::image::Span;
    use zerocopy::FromZeros;

    use super::*;
    use crate::testing::FakeMemory;

    fn ends(memory: &FakeMemory) -> [End<'_, FakeMemory>; 2] {
        let mut channel = Channel::new_zeroed();
        channel.memory = Span::new(0, 0x4000);
        [0, 1].map(|end| End::new(&channel, end, memory))
    }

    #[test]
    fn a_stream_arrives_whole_however_it_is_cut() {
        let memory = FakeMemory::new(0x4000, 0);
        let [writer, reader] = ends(&memory);
        let buffer = &mut [0; 3000];
        let sent: Vec<u8> = (0..50_000u32).map(|n| (n % 251) as u8).collect();
        let mut rest = &sent[..];
        let mut received = Vec::<u8>::new();
        for _ in 0..100 {
            writer.send(buffer, |room| std::io::Read::read(&mut rest, room).unwrap());
            reader.receive(buffer, |bytes| {
                received.extend(bytes.iter().take(777));
                bytes.len().min(777)
            });
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn a_senseless_counter_delivers_nothing_and_the_stream_goes_on() {
        let memory = FakeMemory::new(0x4000, 0);
        let [writer, reader] = ends(&memory);
        let buffer = &mut [7; 8];
        writer.publish(WRITTEN, 4097);
        assert_eq!(writer.send(buffer, |room| room.len()), 0);
        assert!(reader.receive(buffer, |_| panic!("delivered")));
        assert_eq!(writer.send(buffer, |room| room.len()), 8);
        assert!(reader.receive(&mut [0; 16], |bytes| usize::from(bytes == [7; 8])));
    }
}
