//! Which page has which frame, and which gives its frame up.
//!
//! The hardware keeps neither a used bit nor a dirty bit, so faults stand in for both. A clean page
//! is mapped read-only. A few of the longest-settled pages are *idle*: unmapped but still resident,
//! so that their next use shows. The page that has been idle longest is the least recently used one,
//! as nearly as can be told, and [`Policy::Lru`] evicts it.
//!
//! [`Policy::ScanResistant`] follows LIRS (Jiang and Zhang, 2002). A page comes in on *trial*, and
//! only takes the frame of the oldest page on trial. It displaces the longest-idle page instead if
//! that has gone unused since the newcomer was last seen. In a loop over more pages than there are
//! frames that never happens, so the settled pages stay.
//!
//! No access is starved. Each try at it uses the pages that it has got so far, which keeps those
//! from staying idle, while every other settled page becomes idle and so gives way.
//!
//! Every step takes constant time, since the hypervisor takes no interrupt during one.

mod queues;

use bartizan_abi::pager::{FRAME_ENTRY_BYTES, MIN_FRAMES, PAGE_ENTRY_BYTES, Policy};
use zerocopy::{FromBytes, IntoBytes, KnownLayout};

pub use self::queues::FrameEntry;
use self::queues::{Queue, Queues, Tenant};
use crate::{Frame, Job, Page};

const _: () = assert!(size_of::<PageEntry>() as u64 == PAGE_ENTRY_BYTES);
const _: () = assert!(size_of::<FrameEntry>() as u64 == FRAME_ENTRY_BYTES);

/// The most pages that are made idle for each page that comes in.
const AGEING_STEP: u8 = 3;
/// How many pages' entries are cleared between two pauses.
const CLEARING_STEP: usize = 512;

/// What the guest wants of a page, or may do to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Read or execute.
    Read,
    /// Those, and write.
    Write,
}

/// The guest's view of its memory.
pub trait Mmu {
    /// Shows `frame` as `page`, which is not mapped.
    fn map(&mut self, page: Page, frame: Frame, access: Access);
    /// Takes `page` away. The guest cannot reach its frame once this returns.
    fn unmap(&mut self, page: Page);
}

/// What a fault calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing more: the page is mapped, in this frame.
    Mapped(Frame),
    /// Another try at the access. The fault went on making a page idle, and a second one would have
    /// kept an interrupt waiting too long.
    Again,
    /// This job, and then [`Residency::finish`].
    Start(Job),
    /// The rest of the job that an earlier fault started, and then [`Residency::finish`].
    Resume,
}

/// What has happened since the last [`Residency::clear`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Pages brought in.
    pub faults: u64,
    /// Faults on resident pages.
    pub minor_faults: u64,
    /// Pages that gave up their frames.
    pub evictions: u64,
    /// Those of them that were dirty.
    pub write_backs: u64,
}

/// What the pager knows about one page.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct PageEntry {
    /// [`BLANK`], [`STORED`], or [`RESIDENT`] plus its frame.
    place: u32,
    /// The time at which it came in or became idle, whichever was later. Zero for never.
    seen: u32,
}

/// The page is all zeros, and nothing is kept for it.
const BLANK: u32 = 0;
const STORED: u32 = 1;
const RESIDENT: u32 = 2;

/// The pages and frames of one domain with one core.
pub struct Residency<'a> {
    pages: &'a mut [PageEntry],
    queues: Queues<'a>,
    policy: Policy,
    /// The frame of the job that is under way. Its page is not mapped yet.
    arriving: Option<Frame>,
    /// How many faults in a row have ended in [`Step::Again`].
    retries: u8,
    /// Counts faults. When it wraps, a few pages are misjudged and no more.
    time: u32,
    /// For the caller to read and reset.
    pub counts: Counts,
}

impl<'a> Residency<'a> {
    /// `None` if there are too few `frames`. Call [`Self::clear`] next, unless `pages` are zeros.
    pub fn new(
        pages: &'a mut [PageEntry],
        frames: &'a mut [FrameEntry],
        policy: Policy,
    ) -> Option<Self> {
        (frames.len() as u64 >= MIN_FRAMES).then(|| Self {
            pages,
            queues: Queues::new(frames),
            policy,
            arriving: None,
            retries: 0,
            time: 0,
            counts: Counts::default(),
        })
    }

    /// Makes every page blank, abandoning any job. Calls `pause` after each short step.
    pub fn clear(&mut self, mmu: &mut impl Mmu, mut pause: impl FnMut()) {
        self.arriving = None;
        while self.evict_any(mmu).is_some() {
            pause();
        }
        for entries in self.pages.chunks_mut(CLEARING_STEP) {
            entries.fill(PageEntry::default());
            pause();
        }
        self.counts = Counts::default();
    }

    /// Frees some frame, if any is in use. No other job may be under way, and this one needs no
    /// [`Self::finish`].
    pub fn evict_any(&mut self, mmu: &mut impl Mmu) -> Option<Job> {
        let used = [Queue::Trial, Queue::Idle, Queue::Active];
        let frame = used.into_iter().find_map(|q| self.queues.front(q))?;
        let write_back = self.evict(frame, mmu);
        self.queues.send(frame, Queue::Free);
        Some(Job {
            frame,
            write_back,
            load: None,
        })
    }

    /// Handles an `access` to `page` that the MMU refused.
    pub fn fault(&mut self, page: Page, access: Access, mmu: &mut impl Mmu) -> Step {
        let entry = self.pages[page.0 as usize];
        match entry.place.checked_sub(RESIDENT).map(Frame) {
            Some(frame) if self.arriving != Some(frame) => {
                self.remap(frame, access, mmu);
                Step::Mapped(frame)
            }
            _ if self.arriving.is_some() => Step::Resume,
            _ => {
                if self.age(mmu) && self.retries + 1 < AGEING_STEP {
                    self.retries += 1;
                    return Step::Again;
                }
                self.retries = 0;
                Step::Start(self.admit(page, entry, access, mmu))
            }
        }
    }

    /// Maps the page that a job has brought in and verified. After a job that failed, the only way
    /// on is [`Self::clear`].
    pub fn finish(&mut self, mmu: &mut impl Mmu) {
        if let Some(frame) = self.arriving.take() {
            self.map(frame, mmu);
        }
    }

    fn map(&self, frame: Frame, mmu: &mut impl Mmu) {
        let Tenant { page, dirty, .. } = self.queues.tenant(frame);
        let access = if dirty { Access::Write } else { Access::Read };
        mmu.map(page, frame, access);
    }

    /// Handles a use of an idle page, or the first write to a clean one.
    fn remap(&mut self, frame: Frame, access: Access, mmu: &mut impl Mmu) {
        self.counts.minor_faults += 1;
        let mut tenant = self.queues.tenant(frame);
        tenant.dirty |= access == Access::Write;
        self.queues.set_tenant(frame, tenant);
        if self.queues.is_in(frame, Queue::Idle) {
            self.queues.send(frame, Queue::Active);
        } else {
            mmu.unmap(tenant.page);
        }
        self.map(frame, mmu);
    }

    fn admit(&mut self, page: Page, entry: PageEntry, access: Access, mmu: &mut impl Mmu) -> Job {
        self.counts.faults += 1;
        self.time = self.time.wrapping_add(1);
        let (frame, queue) = self.choose(entry);
        let write_back = if self.queues.is_in(frame, Queue::Free) {
            None
        } else {
            self.evict(frame, mmu)
        };

        let dirty = access == Access::Write;
        let stored = entry.place == STORED;
        let tenant = Tenant {
            page,
            dirty,
            stored,
        };
        self.queues.set_tenant(frame, tenant);
        self.queues.send(frame, queue);
        self.pages[page.0 as usize] = PageEntry {
            place: RESIDENT + frame.0,
            seen: self.time,
        };
        self.arriving = Some(frame);
        Job {
            frame,
            write_back,
            load: stored.then_some(page),
        }
    }

    /// Takes a step towards a quarter of the frames being idle or free. True if more are needed.
    fn age(&mut self, mmu: &mut impl Mmu) -> bool {
        let spare = self.queues.len(Queue::Idle) + self.queues.len(Queue::Free);
        let wanted = (self.queues.frames() / 4).saturating_sub(spare);
        if let Some(frame) = self.queues.front(Queue::Active).filter(|_| wanted > 0) {
            let page = self.queues.tenant(frame).page;
            mmu.unmap(page);
            // The time of the page that is about to come in.
            self.pages[page.0 as usize].seen = self.time.wrapping_add(1);
            self.queues.send(frame, Queue::Idle);
        }
        wanted > 1
    }

    /// The frame for a page that is coming in, and the queue that it then joins.
    fn choose(&self, newcomer: PageEntry) -> (Frame, Queue) {
        let trial_frames = match self.policy {
            Policy::Lru => 0,
            Policy::ScanResistant => (self.queues.frames() / 16).max(2),
        };
        if let Some(frame) = self.queues.front(Queue::Free) {
            let settles = self.queues.len(Queue::Free) > trial_frames;
            return (frame, if settles { Queue::Active } else { Queue::Trial });
        }

        let idle = self.queues.front(Queue::Idle).expect("ageing left one");
        let age = |entry: PageEntry| self.time.wrapping_sub(entry.seen);
        let rival = self.pages[self.queues.tenant(idle).page.0 as usize];
        let displaces = newcomer.seen != 0 && age(newcomer) < age(rival);
        match self.queues.front(Queue::Trial) {
            Some(frame) if !displaces => (frame, Queue::Trial),
            _ => (idle, Queue::Active),
        }
    }

    /// Takes the page out of a frame, and returns it if it has to be written back. The caller gives
    /// the frame its next queue.
    fn evict(&mut self, frame: Frame, mmu: &mut impl Mmu) -> Option<Page> {
        let tenant = self.queues.tenant(frame);
        if !self.queues.is_in(frame, Queue::Idle) {
            mmu.unmap(tenant.page);
        }
        let has_content = tenant.dirty || tenant.stored;
        self.pages[tenant.page.0 as usize].place = if has_content { STORED } else { BLANK };
        self.counts.evictions += 1;
        self.counts.write_backs += u64::from(tenant.dirty);
        tenant.dirty.then_some(tenant.page)
    }
}
