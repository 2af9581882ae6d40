//! The frames, each of which waits in one of four first-in, first-out queues.
//!
//! The queues are rings linked through the frames' entries, so every operation takes constant time.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use crate::{Frame, Page};

/// What a frame is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// It holds nothing.
    Free,
    /// Its page is mapped, and is a newcomer.
    Trial,
    /// Its page is mapped, and has settled.
    Active,
    /// Its page has settled, and is unmapped to see whether it is still used.
    Idle,
}

/// What the pager knows about one frame.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct FrameEntry {
    previous: u32,
    next: u32,
    page: u32,
    queue: u16,
    dirty: u8,
    stored: u8,
}

/// The page in a frame.
#[derive(Clone, Copy)]
pub struct Tenant {
    pub page: Page,
    /// Whether it may have been written since it came.
    pub dirty: bool,
    /// Whether it came from the store, and not as zeros.
    pub stored: bool,
}

pub struct Queues<'a> {
    entries: &'a mut [FrameEntry],
    fronts: [u32; 4],
    lengths: [usize; 4],
}

impl<'a> Queues<'a> {
    /// With every frame free.
    pub fn new(entries: &'a mut [FrameEntry]) -> Self {
        let mut queues = Self {
            entries,
            fronts: [0; _],
            lengths: [0; _],
        };
        for frame in 0..queues.frames() as u32 {
            queues.link(Frame(frame), Queue::Free);
        }
        queues
    }

    pub fn frames(&self) -> usize {
        self.entries.len()
    }

    pub fn len(&self, queue: Queue) -> usize {
        self.lengths[queue as usize]
    }

    /// The frame that has been in `queue` longest.
    pub fn front(&self, queue: Queue) -> Option<Frame> {
        (self.len(queue) != 0).then_some(Frame(self.fronts[queue as usize]))
    }

    pub fn is_in(&self, frame: Frame, queue: Queue) -> bool {
        self.entries[frame.0 as usize].queue == queue as u16
    }

    /// The page in a frame that is not free.
    pub fn tenant(&self, frame: Frame) -> Tenant {
        let entry = &self.entries[frame.0 as usize];
        Tenant {
            page: Page(entry.page),
            dirty: entry.dirty != 0,
            stored: entry.stored != 0,
        }
    }

    pub fn set_tenant(&mut self, frame: Frame, tenant: Tenant) {
        let entry = &mut self.entries[frame.0 as usize];
        entry.page = tenant.page.0;
        entry.dirty = tenant.dirty.into();
        entry.stored = tenant.stored.into();
    }

    /// Takes a frame from its queue, and puts it at the back of `queue`.
    pub fn send(&mut self, frame: Frame, queue: Queue) {
        let old = self.entries[frame.0 as usize];
        self.entries[old.previous as usize].next = old.next;
        self.entries[old.next as usize].previous = old.previous;
        self.lengths[usize::from(old.queue)] -= 1;
        if self.fronts[usize::from(old.queue)] == frame.0 {
            self.fronts[usize::from(old.queue)] = old.next;
        }
        self.link(frame, queue);
    }

    #[inline(always)]
    fn link(&mut self, Frame(frame): Frame, queue: Queue) {
        let (previous, next) = match self.front(queue) {
            Some(Frame(front)) => (self.entries[front as usize].previous, front),
            None => (frame, frame),
        };
        let entry = &mut self.entries[frame as usize];
        entry.previous = previous;
        entry.next = next;
        entry.queue = queue as u16;
        self.entries[previous as usize].next = frame;
        self.entries[next as usize].previous = frame;
        self.fronts[queue as usize] = next;
        self.lengths[queue as usize] += 1;
    }
}
