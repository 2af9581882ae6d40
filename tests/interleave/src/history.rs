//! The steps of one run, and which of them could have come in the other order.
//!
//! A step *precedes* a later one of its own thread, a later one that it conflicts with, and all that
//! those precede. Two runs that agree on that relation compute the same.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::thread::{Access, MAX_THREADS, Step};

/// A number for each thread.
#[derive(Clone, Copy, Default)]
pub struct Clock(pub [u32; MAX_THREADS]);

impl Clock {
    pub fn join(&mut self, other: Self) {
        self.0 = std::array::from_fn(|thread| self.0[thread].max(other.0[thread]));
    }
}

/// Something for each object that has been accessed.
pub type Objects<T> = HashMap<usize, T, BuildHasherDefault<Mixer>>;

/// One multiplication, since every step looks its object up.
#[derive(Default)]
pub struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, value: usize) {
        self.0 = (self.0 ^ value as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn finish(&self) -> u64 {
        self.0.rotate_left(32)
    }
}

pub struct Event {
    pub thread: usize,
    pub step: Step,
    /// For each thread, how far into the run the events go that precede this one, or are this one.
    clock: Clock,
}

/// Events are known by their places in the run.
#[derive(Clone, Copy, Default)]
struct Object {
    is_closed: bool,
    write: Option<u32>,
    /// The last write that found it open, which a step that waits could have overtaken.
    open_write: Option<u32>,
    /// Each thread's last read since the last write.
    reads: [Option<u32>; MAX_THREADS],
}

#[derive(Default)]
pub struct History {
    pub events: Vec<Event>,
    clocks: [Clock; MAX_THREADS],
    objects: Objects<Object>,
}

impl History {
    /// Forgets the events, but not what they have left closed.
    pub fn restart(&mut self) {
        self.events.clear();
        self.clocks = Default::default();
        self.objects.retain(|_, object| {
            *object = Object {
                is_closed: object.is_closed,
                ..Object::default()
            };
            object.is_closed
        });
    }

    pub fn set_open(&mut self, object: usize, is_open: bool) {
        self.objects.entry(object).or_default().is_closed = !is_open;
    }

    pub fn allows(&self, step: Step) -> bool {
        !step.waits() || !self.object(step.object).is_closed
    }

    /// Whether `object` has been written since the event at `place`.
    pub fn is_written_since(&self, object: usize, place: usize) -> bool {
        self.object(object).write > Some(place as u32)
    }

    /// Has the last event precede all that `thread` does from now on.
    pub fn wake(&mut self, thread: usize) {
        self.clocks[thread].join(self.events.last().expect("it was woken").clock);
    }

    pub fn push(&mut self, thread: usize, step: Step) {
        let place = self.events.len() as u32;
        let object = self.objects.entry(step.object).or_default();
        let clock = &mut self.clocks[thread];
        clock.0[thread] = place + 1;
        let reads = object.reads.iter().filter(|_| step.writes());
        for &earlier in reads.chain([&object.write]).flatten() {
            clock.join(self.events[earlier as usize].clock);
        }
        if step.writes() {
            object.reads = Default::default();
            object.write = Some(place);
            if !object.is_closed {
                object.open_write = Some(place);
            }
        } else {
            object.reads[thread] = Some(place);
        }
        match step.access {
            Access::Lock | Access::TryLock => object.is_closed = true,
            Access::Unlock => object.is_closed = false,
            _ => {}
        }
        let clock = *clock;
        self.events.push(Event {
            thread,
            step,
            clock,
        });
    }

    /// The events that the next step of `thread` could have overtaken. With each comes a bit for every
    /// thread that could run in its place, on the way to that.
    pub fn races(&self, thread: usize, step: Step) -> impl Iterator<Item = (usize, u8)> {
        let object = self.object(step.object);
        let reads = (object.reads.into_iter().flatten()).filter(move |_| step.writes());
        let write = match step.waits() {
            true => object.open_write,
            false => object.write.filter(|_| reads.clone().next().is_none()),
        };
        let mut clock = self.clocks[thread];
        for read in reads.clone() {
            clock.join(self.events[read as usize].clock);
        }
        let rivals = reads.chain(write).map(|place| place as usize);
        rivals
            .filter(move |&rival| !self.precedes(rival, self.clocks[thread]))
            .map(move |rival| (rival, self.starters(rival, thread, clock)))
    }

    /// Takes the events after `rival` that it does not precede, and then a step of `last` that has
    /// `clock`. Returns the threads whose first event among those follows no other.
    fn starters(&self, rival: usize, last: usize, clock: Clock) -> u8 {
        let later = self.events.iter().zip(0..).skip(rival + 1);
        let free = later.filter(|(event, _)| !self.precedes(rival, event.clock));
        let free = free.map(|(event, place)| (event.thread, event.clock, place));
        let mut firsts = [u32::MAX; MAX_THREADS];
        let mut starters = 0;
        for (thread, clock, place) in free.chain([(last, clock, self.events.len() as u32)]) {
            if firsts[thread] == u32::MAX {
                let is_first = firsts.iter().zip(clock.0).all(|(&first, end)| end <= first);
                starters |= u8::from(is_first) << thread;
                firsts[thread] = place;
            }
        }
        starters
    }

    fn precedes(&self, place: usize, clock: Clock) -> bool {
        clock.0[self.events[place].thread] as usize > place
    }

    fn object(&self, object: usize) -> Object {
        self.objects.get(&object).copied().unwrap_or_default()
    }
}
