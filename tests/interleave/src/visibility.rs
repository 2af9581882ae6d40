//! What each thread is sure to see, by the rules of release and acquire, and the check that no access to
//! data counts on more than that.

use std::ops::Range;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Release, SeqCst};

use crate::history::{Clock, Objects};
use crate::thread::{Access, MAX_THREADS, Step};

/// Each clock counts the threads' accesses to data.
#[derive(Clone, Copy, Default)]
struct View {
    seen: Clock,
    /// What it had seen at its last fence that released.
    fenced: Clock,
    /// What its next fence that acquires will have it see.
    loaded: Clock,
}

struct DataAccess {
    objects: Range<usize>,
    is_store: bool,
    thread: usize,
    count: u32,
}

#[derive(Default)]
pub struct Visibility {
    views: [View; MAX_THREADS],
    /// What was released with each object's value.
    released: Objects<Clock>,
    accesses: Vec<DataAccess>,
}

pub fn acquires(order: Ordering) -> bool {
    matches!(order, Acquire | AcqRel | SeqCst)
}

fn releases(order: Ordering) -> bool {
    matches!(order, Release | AcqRel | SeqCst)
}

impl Visibility {
    pub fn step(&mut self, thread: usize, step: Step) {
        let view = &mut self.views[thread];
        let released = self.released.entry(step.object).or_default();
        if matches!(step.access, Access::Store | Access::Unlock) {
            *released = Clock::default();
        }
        view.loaded.join(*released);
        if acquires(step.order) {
            view.seen.join(*released);
        }
        if step.writes() {
            released.join(match releases(step.order) {
                true => view.seen,
                false => view.fenced,
            });
        }
    }

    pub fn fence(&mut self, thread: usize, order: Ordering) {
        let view = &mut self.views[thread];
        if acquires(order) {
            view.seen.join(view.loaded);
        }
        if releases(order) {
            view.fenced = view.seen;
        }
    }

    pub fn data(&mut self, thread: usize, objects: Range<usize>, access: Access) {
        let is_store = access != Access::Load;
        let seen = &mut self.views[thread].seen.0;
        for earlier in &self.accesses {
            let overlaps =
                earlier.objects.start.max(objects.start) < earlier.objects.end.min(objects.end);
            let conflicts = overlaps && (is_store || earlier.is_store);
            assert!(
                !conflicts || earlier.count <= seen[earlier.thread],
                "a data race between threads {} and {thread}, at {objects:#x?}",
                earlier.thread
            );
        }
        seen[thread] += 1;
        self.accesses.push(DataAccess {
            objects,
            is_store,
            thread,
            count: seen[thread],
        });
    }
}
