//! Other cores that run closures for the first, so that a check on many cores reads in order.

#![allow(unsafe_code)]

use core::ptr::null_mut;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};

use bartizan_guest::cores;

use crate::check::wait_until;
use crate::gic;

type Work<'a> = &'a mut (dyn FnMut() + Send);

struct Inbox {
    /// Points to a [`Work`] until that is done.
    work: AtomicPtr<()>,
    employed: AtomicBool,
}

static INBOXES: [Inbox; cores::MAX] = [const {
    Inbox {
        work: AtomicPtr::new(null_mut()),
        employed: AtomicBool::new(false),
    }
}; cores::MAX];

/// A core that is on, with its GIC interface set up and interrupts masked, until this is dropped.
/// It polls for work, so it is kept for moments only.
pub struct Helper {
    pub core: usize,
}

impl Helper {
    pub fn start(core: usize) -> Self {
        INBOXES[core].employed.store(true, SeqCst);
        cores::start(core, serve).expect("CPU_ON failed");
        let mut helper = Self { core };
        helper.run(gic::start_core_afresh);
        helper
    }

    /// Runs `work` on the helper and waits for its result.
    pub fn run<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        self.beside(work, || ()).0
    }

    /// Runs `there` on the helper while `here` runs on this core.
    pub fn beside<T: Send, U>(
        &mut self,
        there: impl FnOnce() -> T + Send,
        here: impl FnOnce() -> U,
    ) -> (T, U) {
        let mut there = Some(there);
        let mut theirs = None;
        let mut work: Work = &mut || theirs = there.take().map(|there| there());
        let inbox = &INBOXES[self.core];
        inbox.work.store((&raw mut work).cast(), SeqCst);
        let ours = here();
        while !inbox.work.load(SeqCst).is_null() {}
        (theirs.expect("the helper did the work"), ours)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        INBOXES[self.core].employed.store(false, SeqCst);
        let stopped = wait_until("a core to turn off", || cores::is_off(self.core));
        assert!(stopped.is_ok());
    }
}

/// Turns `core` on just for `work`.
pub fn run_and_wait(core: usize, work: impl FnOnce() + Send) {
    Helper::start(core).run(work);
}

fn serve() {
    let inbox = &INBOXES[cores::current()];
    while inbox.employed.load(SeqCst) {
        let work = inbox.work.load(SeqCst).cast::<Work>();
        // SAFETY: `beside` keeps the closure alive and untouched until the pointer is cleared.
        if let Some(work) = unsafe { work.as_mut() } {
            work();
            inbox.work.store(null_mut(), SeqCst);
        }
    }
    gic::stop_timers();
}
