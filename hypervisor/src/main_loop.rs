//! What a physical core does for ever, with its interrupts masked: take a work item, carry it out,
//! and report how it ended. [`sched`](crate::sched) makes the decisions.

use bartizan_domain_scaler::WorkItem;

use crate::domain::LockedScaler;
use crate::platform::Platform;
use crate::sched::Core;
use crate::{lifecycle, vcpu};

/// Runs the calling core.
pub fn run<P: Platform>(mut core: Core<P>) -> ! {
    core.start();
    let mut scaler = core.hv.scaler.lock();
    loop {
        scaler = turn(&mut core, scaler);
    }
}

/// Carries out one work item, or sleeps until an interrupt. The scaler stays locked from the end of
/// one item to the start of the next, which saves a lock in every hand-over.
#[inline(always)]
pub fn turn<P: Platform>(
    core: &mut Core<P>,
    scaler: LockedScaler<'static>,
) -> LockedScaler<'static> {
    let Some(work) = core.begin_work(scaler) else {
        return core.idle();
    };
    let outcome = match work.item {
        WorkItem::Run(id) => vcpu::enter(core, work.domain, id, &work.start),
        WorkItem::Finish(halt) => lifecycle::finish_halt(core, work.domain, halt),
    };
    core.end_work(work, outcome)
}
