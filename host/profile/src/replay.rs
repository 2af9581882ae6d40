//! Plays a trace through the pager's own `Residency`, with a table in place of stage 2.

use bartizan_abi::pager::Policy;
use bartizan_secure_pager::{Access, Frame, FrameEntry, Mmu, Page, PageEntry, Residency, Step};
use zerocopy::FromZeros;

use crate::trace::Event;

/// What a trace costs in a pool of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The pool's unpinned pages.
    pub frames: u64,
    pub faults: u64,
    /// Those of them on a page that had been resident before, and that a larger pool would have kept.
    pub repeats: u64,
    pub write_backs: u64,
}

/// What the guest may do to each page.
struct Rights(Vec<Option<Access>>);

impl Mmu for Rights {
    fn map(&mut self, page: Page, _: Frame, access: Access) {
        self.0[page.0 as usize] = Some(access);
    }

    fn unmap(&mut self, page: Page) {
        self.0[page.0 as usize] = None;
    }
}

/// The cost of `events`, which name only unpinned pages below `pages`, with enough `frames` for a pager.
pub fn replay(events: &[Event], pages: usize, frames: u64, policy: Policy) -> Cost {
    let mut cost = Cost {
        frames,
        ..Cost::default()
    };
    let mut page_entries = vec![PageEntry::default(); pages];
    let mut frame_entries = Vec::from_iter((0..frames).map(|_| FrameEntry::new_zeroed()));
    let mut pager =
        Residency::new(&mut page_entries, &mut frame_entries, policy).expect("enough frames");
    let mut rights = Rights(vec![None; pages]);
    let mut was_resident = vec![false; pages];
    for event in events {
        let (page, access) = match *event {
            Event::Read(page) => (page as usize, Access::Read),
            Event::Write(page) => (page as usize, Access::Write),
            Event::Boot => {
                pager.clear(&mut rights, || {});
                was_resident.fill(false);
                continue;
            }
            Event::Urgent(_) | Event::Table(_) | Event::Full => continue,
        };
        while rights.0[page] < Some(access) {
            if let Step::Start(job) = pager.fault(Page(page as u32), access, &mut rights) {
                pager.finish(&mut rights);
                cost.faults += 1;
                cost.repeats += u64::from(std::mem::replace(&mut was_resident[page], true));
                cost.write_backs += u64::from(job.write_back.is_some());
            }
        }
    }
    cost
}
