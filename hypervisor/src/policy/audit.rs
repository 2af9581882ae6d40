//! The audit log, which goes to the console and, through a monitor, to the proxy.
//!
//! Each domain has its own limit and its own queue, apart from its alarms, so its flood hides neither
//! another's denial nor a finding. What is dropped is counted, and the count is logged.

use core::fmt::{self, Display, Write};
use core::mem;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bartizan_abi::call::{AlarmSource, Error};
use bartizan_abi::image::{self, MAX_DOMAINS};
use bartizan_abi::policy::MAX_LINE;
use bartizan_havc::audit::{RateLimiter, Record};
use heapless::{Deque, String};

use super::Caller;
use crate::access::{Permit, may};
use crate::domain::{Domain, Domains};
use crate::ids::GuestAddr;
use crate::lock::Lock;
use crate::memory::locate;
use crate::platform::{Clock, Platform};
use crate::vgic::Gic;

const _: () = assert!(Record::MAX <= MAX_LINE);

/// Every domain's records.
pub struct AuditLog {
    /// The console has yet to be told of dropped records.
    counts_wait: AtomicBool,
    /// The domain whose turn it is to give the proxy a line.
    next: AtomicUsize,
    queues: [Lock<Queue>; MAX_DOMAINS],
}

struct Queue {
    limiter: RateLimiter,
    for_proxy: Deque<Record, { RateLimiter::BURST as usize }>,
    /// How many records the console has missed since it was last told.
    unshown: u64,
    /// Likewise the proxy.
    unsent: u64,
    /// One of its denials has become a finding.
    reported: bool,
}

impl Queue {
    const EMPTY: Self = Self {
        limiter: RateLimiter::new(),
        for_proxy: Deque::new(),
        unshown: 0,
        unsent: 0,
        reported: false,
    };
}

struct Dropped<'a>(&'a image::Domain, u64);

impl Display for Dropped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "audit: records of {} dropped: {}", self.0.name(), self.1)
    }
}

impl AuditLog {
    pub(super) const fn empty() -> Self {
        Self {
            counts_wait: AtomicBool::new(false),
            next: AtomicUsize::new(0),
            queues: [const { Lock::new(Queue::EMPTY) }; _],
        }
    }

    /// Logs something that `subject` did or asked. `record` is called only within the limit, since
    /// it takes the policy's lock. The first event that `is_finding` also alarms the monitors.
    pub(super) fn log<P: Platform>(
        &self,
        domains: &Domains<P>,
        subject: &Domain<P>,
        is_finding: bool,
        record: impl FnOnce() -> Option<Record>,
    ) {
        let mut queue = self.queues[subject.id.index()].lock();
        if is_finding && !mem::replace(&mut queue.reported, true) {
            domains.alarm_every_monitor(AlarmSource::Denial, GuestAddr(0));
        }
        let record = queue.limiter.admit(P::Cpu::now()).then(record).flatten();
        let queued = record.is_some_and(|record| queue.for_proxy.push_back(record).is_ok());
        queue.unsent += u64::from(!queued);
        if !record.is_some_and(|record| show(subject, record)) {
            queue.unshown += 1;
            if !self.counts_wait.swap(true, Ordering::AcqRel) {
                P::GIC.kick(subject.service.id);
            }
        }
    }

    /// Lets each domain's next denial become a finding again.
    pub fn rearm<P: Platform>(&self, domains: &Domains<P>, _: Permit<may::ReadAudit>) {
        for domain in domains.iter() {
            self.queues[domain.id.index()].lock().reported = false;
        }
    }

    /// Whether [`Self::show_counts`] has work to do.
    pub fn counts_wait(&self) -> bool {
        self.counts_wait.load(Ordering::Acquire)
    }

    /// Tells the console how many records it has missed.
    pub fn show_counts<P: Platform>(&self, domains: &Domains<P>) {
        // Cleared first, so that a record that is dropped from now on kicks again.
        self.counts_wait.swap(false, Ordering::AcqRel);
        for domain in domains.iter() {
            let mut queue = self.queues[domain.id.index()].lock();
            if queue.unshown == 0 || show(domain, Dropped(domain.config, queue.unshown)) {
                queue.unshown = 0;
            } else {
                self.counts_wait.store(true, Ordering::Release);
            }
        }
    }

    /// The next line for the proxy. The domains take turns.
    fn take_line<P: Platform>(
        &self,
        domains: &Domains<P>,
        _: Permit<may::ReadAudit>,
    ) -> Option<String<MAX_LINE>> {
        let later = domains.iter().skip(self.next.load(Ordering::Relaxed));
        for domain in later.chain(domains.iter()) {
            let mut queue = self.queues[domain.id.index()].lock();
            let mut line = String::new();
            let written = match queue.for_proxy.pop_front() {
                Some(record) => write!(line, "{record}"),
                None if queue.unsent == 0 => continue,
                None => write!(
                    line,
                    "{}",
                    Dropped(domain.config, mem::take(&mut queue.unsent))
                ),
            };
            written.expect("every line fits");
            self.next.store(domain.id.index() + 1, Ordering::Relaxed);
            return Some(line);
        }
        None
    }
}

/// Prints a line, unless that would take the room that is kept for reports of faults.
fn show<P: Platform>(domain: &Domain<P>, line: impl Display) -> bool {
    let has_room = domain.has_output_room();
    if has_room {
        domain.log(format_args!("{line}"));
    }
    has_room
}

/// [`TAKE_AUDIT`](bartizan_abi::policy::TAKE_AUDIT).
#[inline(never)]
pub fn take<P: Platform>(caller: Caller<P>, to: GuestAddr) -> Result<u64, Error> {
    let permit = caller.may(may::ReadAudit).ok_or(Error::Denied)?;
    let own = caller.domain.ram();
    // Checked first, so that a bad buffer loses no line.
    locate(own.banks, to, MAX_LINE as u64)?;
    let line = caller.policy.audit.take_line(caller.policy.domains, permit);
    let line = line.ok_or(Error::Again)?;
    own.write(to, line.as_bytes())?;
    Ok(line.len() as u64)
}
