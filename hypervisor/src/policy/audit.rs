//! The audit log, which goes to the console and, through a monitor, to the proxy.
//!
//! Each domain has its own limit and its own queue, apart from its alarms, so its flood hides neither
//! another's denial nor a finding. What is dropped is counted, and the count is logged.

use core::fmt::{self, Display, Write};
use core::mem;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bartizan_abi::call::{AlarmSource, Error};
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_abi::policy::MAX_LINE;
use bartizan_havc::audit::{Limiter, Record};
use heapless::{Deque, String};

use super::domain::Domain;
use super::runner::Runner;
use super::{Board, Kernel};
use crate::Lock;
use crate::access::{Event, Permit, may};
use crate::arch::cpu;
use crate::ids::GuestAddr;
use crate::memory::locate;
use crate::vgic::Gic;

const _: () = assert!(Record::MAX <= MAX_LINE);

static LOGS: [Lock<Log>; MAX_DOMAINS] = [const { Lock::new(Log::EMPTY) }; _];
/// The console has yet to be told of dropped records.
static COUNTS_WAIT: AtomicBool = AtomicBool::new(false);

struct Log {
    limiter: Limiter,
    for_proxy: Deque<Record, { Limiter::BURST as usize }>,
    /// How many records the console and the proxy have missed, since each was last told.
    unshown: u64,
    unsent: u64,
    /// One of its denials has become a finding.
    reported: bool,
}

impl Log {
    const EMPTY: Self = Self {
        limiter: Limiter::new(),
        for_proxy: Deque::new(),
        unshown: 0,
        unsent: 0,
        reported: false,
    };
}

struct Dropped<'a>(&'a Domain, u64);

impl Display for Dropped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "audit: records of {} dropped: {}",
            self.0.config.name(),
            self.1
        )
    }
}

/// Logs something that `subject` did or asked.
#[cold]
#[inline(never)]
pub fn log(kernel: &Kernel, gic: &impl Gic, subject: &Domain, event: Event) {
    let mut log = LOGS[subject.id.index()].lock();
    let quarantines = kernel.system().policy.quarantine >> subject.id.index() & 1 != 0;
    if quarantines && event.is_offence && !mem::replace(&mut log.reported, true) {
        kernel.report(gic, AlarmSource::Denial, GuestAddr(0));
    }
    let record = || kernel.policy.record(event);
    let record = log.limiter.admit(cpu::now()).then(record).flatten();
    let queued = record.is_some_and(|record| log.for_proxy.push_back(record).is_ok());
    log.unsent += u64::from(!queued);
    if !record.is_some_and(|record| show(kernel, gic, subject, record)) {
        log.unshown += 1;
        if !COUNTS_WAIT.swap(true, Ordering::AcqRel) {
            gic.kick(kernel.service_core);
        }
    }
}

/// Prints a line, unless that would take the room that is kept for reports of faults.
fn show(kernel: &Kernel, gic: &impl Gic, domain: &Domain, line: impl Display) -> bool {
    let has_room = domain.outbox.lock().has_room();
    if has_room {
        domain.remark(kernel, gic, format_args!("{line}"));
    }
    has_room
}

/// Lets each domain's next denial become a finding again.
pub fn rearm(kernel: &Kernel, _: Permit<may::ReadAudit>) {
    for domain in kernel.domains() {
        LOGS[domain.id.index()].lock().reported = false;
    }
}

/// Whether [`show_counts`] has work to do.
pub fn counts_wait() -> bool {
    COUNTS_WAIT.load(Ordering::Acquire)
}

/// Tells the console how many records it has missed.
pub fn show_counts(kernel: &Kernel, gic: &impl Gic) {
    COUNTS_WAIT.swap(false, Ordering::AcqRel);
    for domain in kernel.domains() {
        let mut log = LOGS[domain.id.index()].lock();
        if log.unshown == 0 || show(kernel, gic, domain, Dropped(domain, log.unshown)) {
            log.unshown = 0;
        } else {
            COUNTS_WAIT.store(true, Ordering::Release);
        }
    }
}

/// The next line for the proxy. The domains take turns.
fn take_line(kernel: &Kernel, _: Permit<may::ReadAudit>) -> Option<String<MAX_LINE>> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let later = kernel.domains().skip(NEXT.load(Ordering::Relaxed));
    for domain in later.chain(kernel.domains()) {
        let (mut log, mut line) = (LOGS[domain.id.index()].lock(), String::new());
        let written = match log.for_proxy.pop_front() {
            Some(record) => write!(line, "{record}"),
            None if log.unsent == 0 => continue,
            None => write!(line, "{}", Dropped(domain, mem::take(&mut log.unsent))),
        };
        written.expect("every line fits");
        NEXT.store(domain.id.index() + 1, Ordering::Relaxed);
        return Some(line);
    }
    None
}

impl<B: Board> Runner<'_, B> {
    /// [`TAKE_AUDIT`](bartizan_abi::policy::TAKE_AUDIT).
    #[inline(never)]
    pub fn take_audit(&self, to: GuestAddr) -> Result<u64, Error> {
        let (permit, own) = (
            self.may(may::ReadAudit).ok_or(Error::Denied)?,
            self.domain.ram(),
        );
        // Checked first, so that a bad buffer loses no line.
        locate(own.banks, to, MAX_LINE as u64)?;
        let line = take_line(self.core.kernel, permit).ok_or(Error::Again)?;
        own.write(to, line.as_bytes())?;
        Ok(line.len() as u64)
    }
}
