//! What is known about the watched domain, and what the payload should do about it next.
//!
//! This state machine makes four promises:
//!
//! - The first finding is latched as the verdict, and only an operator's release clears it.
//! - Each boot of the watched domain gets one baseline. A request for a second is a finding.
//! - A job counts only if the domain's generation was the same at its start and its end.
//! - Earlier checks tell the watched domain neither when the next begins nor in what order it reads.
//!
//! It assumes that the caller reports each new generation before the payload's exit.

use core::time::Duration;

use bartizan_abi::detail::Detail;
use bartizan_abi::image::Span;
use bartizan_abi::mailbox::BaselineOutcome;
use bartizan_abi::monitor::{Config, flag};
use bartizan_abi::wire::{Finding, Nonce, Source, Status};

use crate::crashes::{CrashLog, Progress};
use crate::drbg::Drbg;
use crate::journal::Journal;
use crate::shutdown::Shutdown;
use crate::{Exit, Instant, Job, Platform};

/// The state of one boot's baseline. It only ever moves down this list.
#[derive(Clone, Copy)]
enum Baseline {
    Absent,
    /// Asked for under this tag, if by the agent.
    Requested(Option<u32>),
    Taken {
        /// When the last job that ran to its end began.
        checked: Instant,
        /// When the next one begins unasked.
        next_check: Instant,
    },
    Failed,
}

#[derive(Clone, Copy)]
enum PayloadState {
    Idle,
    Working {
        job: Job,
        began: Instant,
    },
    /// Starting up, or ending a job whose result no longer counts.
    Disregarded,
    Dead,
}

/// The run that the proxy has asked for.
#[derive(Clone, Copy, PartialEq)]
enum Run {
    Asked,
    /// The job in hand began after the request.
    Checking,
    Ended,
}

pub struct Watch {
    period: Duration,
    /// Whether the proxy's runs bound the time to a finding, so that `period` need not.
    is_scheduled: bool,
    takes_baseline_unasked: bool,
    /// The settings for the hypervisor to enforce.
    enforced: Option<Span>,
    time_limit: Duration,
    drbg: Drbg,
    run: Option<(Nonce, Run)>,
    /// The version that is loaded, and the one that the verdict is from.
    loaded_version: u64,
    payload_version: u64,
    /// How long the payload has run since it was last idle.
    worked: Duration,
    /// The verdict. Nothing replaces it, and only a release clears it.
    verdict: Option<(Finding, Detail)>,
    journal: Journal,
    payload: PayloadState,
    generation: u64,
    baseline: Baseline,
    /// Owed to the agent that asked for this boot's baseline.
    baseline_outcome: Option<(u32, BaselineOutcome)>,
    /// A check that began before this says nothing of the time since the last release.
    released: Instant,
    pub shutdown: Shutdown,
    /// The last generation whose agent announced a shutdown.
    announced_shutdown: Option<u64>,
    pub crashes: CrashLog,
}

impl Watch {
    pub fn new(config: &Config, seed: &[u8; 32], payload_version: u64) -> Self {
        Self {
            period: Duration::from_millis(config.period_ms),
            is_scheduled: config.introduction.every().is_some(),
            takes_baseline_unasked: config.flags & flag::REFERENCE_UNASKED != 0,
            enforced: (config.flags & flag::ENFORCE != 0).then_some(config.settings),
            time_limit: Duration::from_millis(config.time_limit_ms),
            drbg: Drbg::new(seed),
            run: None,
            loaded_version: payload_version,
            payload_version,
            worked: Duration::ZERO,
            verdict: None,
            journal: Journal::default(),
            payload: PayloadState::Disregarded,
            generation: 0,
            baseline: Baseline::Absent,
            baseline_outcome: None,
            released: Instant::ZERO,
            shutdown: Shutdown::default(),
            announced_shutdown: None,
            crashes: CrashLog::default(),
        }
    }

    pub fn verdict(&self) -> Option<(Finding, Detail)> {
        self.verdict
    }

    pub fn status(&self, now: Instant) -> Status {
        let checked = match self.baseline {
            Baseline::Taken { checked, .. } if !self.shutdown.is_checked() => Some(checked),
            _ => None,
        };
        let age = (checked.filter(|&checked| checked >= self.released))
            .map(|checked| now.saturating_sub(checked));
        Status {
            finding: self.verdict.map(|(finding, _)| finding),
            detail: self.verdict.map_or(Detail::NONE, |(_, detail)| detail),
            reference: checked.is_some(),
            check_age_ms: age.map(|age| age.as_millis().try_into().unwrap_or(u32::MAX)),
            generation: self.generation,
            payload_version: self.payload_version,
        }
    }

    /// Notes the watched domain's generation. If it is new, forgets all but the verdict and
    /// returns true.
    pub fn observe_generation(&mut self, platform: &mut impl Platform) -> bool {
        let generation = platform.generation();
        if generation == self.generation {
            return false;
        }
        // It rises by one as a boot starts, and by one as it ends.
        if generation / 2 > self.generation / 2 {
            let progress = match self.baseline {
                _ if self.takes_baseline_unasked => Progress::Running,
                _ if self.announced_shutdown == Some(self.generation) => Progress::ShuttingDown,
                Baseline::Absent => Progress::Starting,
                _ => Progress::Running,
            };
            self.crashes.boot_ended(generation / 2, progress, platform);
        }
        self.generation = generation;
        self.baseline = if self.takes_baseline_unasked && generation % 2 == 1 {
            Baseline::Requested(None)
        } else {
            Baseline::Absent
        };
        self.baseline_outcome = None;
        self.run = None;
        self.shutdown = Shutdown::default();
        if let PayloadState::Working { .. } = self.payload {
            self.payload = PayloadState::Disregarded;
        }
        true
    }

    /// Notes that a new payload is starting up. It does over again whatever job was in hand, or
    /// else checks at once.
    pub fn payload_replaced(&mut self, version: u64) {
        self.advance_run(Run::Checking, Run::Asked);
        self.payload = PayloadState::Disregarded;
        self.loaded_version = version;
        if let Baseline::Taken { next_check, .. } = &mut self.baseline {
            *next_check = Instant::ZERO;
        }
        self.worked = Duration::ZERO;
    }

    /// Clears the verdict, and checks afresh.
    pub fn release(&mut self, platform: &mut impl Platform) {
        self.verdict = None;
        self.journal = Journal::default();
        self.released = platform.now();
        platform.log(format_args!("released by the operator"));
        if let PayloadState::Dead = self.payload {
            self.latch(without_address(Source::PAYLOAD), platform);
        }
        self.advance_run(Run::Checking, Run::Asked);
        if let PayloadState::Working {
            job: Job::Check(_), ..
        } = self.payload
        {
            self.payload = PayloadState::Disregarded;
        }
        if let Baseline::Taken { next_check, .. } = &mut self.baseline {
            *next_check = Instant::ZERO;
        }
    }

    /// Takes up the agent's shutdown notice.
    pub fn begin_shutdown(&mut self, tag: u32, now: Instant) {
        self.shutdown.begin(tag, now);
        if !matches!(
            self.baseline,
            Baseline::Taken { .. } | Baseline::Requested(_)
        ) {
            self.shutdown.checked(now);
        }
        self.announced_shutdown = Some(self.generation);
    }

    /// Acts on an alarm from the hypervisor. A domain that is shutting down may end its measurer.
    pub fn alarm(&mut self, finding: Finding, detail: Detail, platform: &mut impl Platform) {
        match finding.source {
            Source::MEASURER if self.announced_shutdown == Some(finding.address) => {}
            Source::MEASURER => self.latch(without_address(Source::MEASURER), platform),
            _ => self.latch_with(finding, detail, platform),
        }
    }

    pub fn start_run(&mut self, nonce: Nonce) {
        self.run = Some((nonce, Run::Asked));
    }

    /// A run belongs to the session that asked for it.
    pub fn forget_run(&mut self) {
        self.run = None;
    }

    pub fn take_ended_run(&mut self) -> Option<Nonce> {
        Some(self.run.take_if(|(_, run)| *run == Run::Ended)?.0)
    }

    fn advance_run(&mut self, from: Run, to: Run) {
        if let Some((_, run)) = self.run.as_mut().filter(|(_, run)| *run == from) {
            *run = to;
        }
    }

    /// Counts time towards the payload's limit.
    pub fn charge(&mut self, time: Duration) {
        self.worked += time;
    }

    /// Makes `finding` the verdict unless there is one.
    fn latch(&mut self, finding: Finding, platform: &mut impl Platform) {
        self.latch_with(finding, Detail::NONE, platform);
    }

    /// Likewise, with a detail.
    pub fn latch_with(&mut self, finding: Finding, detail: Detail, platform: &mut impl Platform) {
        self.verdict.get_or_insert((finding, detail));
        self.journal.finding(finding, detail, platform);
    }

    /// The oldest notice that the proxy has not been sent.
    pub fn take_notice(&mut self) -> Option<Detail> {
        self.journal.take_notice()
    }

    /// Takes up a request for the baseline, or returns the outcome that turns it down.
    pub fn request_baseline(
        &mut self,
        tag: u32,
        platform: &mut impl Platform,
    ) -> Option<BaselineOutcome> {
        let running = self.generation % 2 == 1;
        match (self.baseline, self.payload) {
            // The agent speaks for its own domain alone, which has booted again.
            _ if self.takes_baseline_unasked => {
                self.shutdown = Shutdown::default();
                Some(BaselineOutcome::Taken)
            }
            _ if !running => Some(BaselineOutcome::Failed),
            (Baseline::Absent, PayloadState::Dead) => {
                self.baseline = Baseline::Failed;
                Some(BaselineOutcome::Failed)
            }
            (Baseline::Absent, _) => {
                self.baseline = Baseline::Requested(Some(tag));
                None
            }
            _ => {
                self.latch(without_address(Source::SECOND_REFERENCE), platform);
                Some(BaselineOutcome::Refused)
            }
        }
    }

    /// The outcome of a request that was taken up, once there is one.
    pub fn take_baseline_outcome(&mut self) -> Option<(u32, BaselineOutcome)> {
        self.baseline_outcome.take()
    }

    /// Gives an idle payload its next job if that is due. Returns whether the payload should run.
    pub fn schedule(&mut self, platform: &mut impl Platform) -> bool {
        let began = platform.now();
        if !matches!(
            self.baseline,
            Baseline::Taken { .. } | Baseline::Requested(_)
        ) {
            self.shutdown.checked(began);
        }
        let job = match (self.payload, self.baseline) {
            (PayloadState::Working { .. } | PayloadState::Disregarded, _) => return true,
            (PayloadState::Idle, Baseline::Requested(_)) => Job::TakeBaseline,
            (PayloadState::Idle, Baseline::Taken { next_check, .. })
                if next_check <= began
                    || self.shutdown.needs_check()
                    || matches!(self.run, Some((_, Run::Asked))) =>
            {
                self.advance_run(Run::Asked, Run::Checking);
                // The watched domain can tell that a check has begun, since its mailbox is served
                // more slowly. In a known order it would have until a page's turn to restore it.
                Job::Check(self.drbg.next_u64() | 1)
            }
            _ => return false,
        };
        platform.assign(job);
        self.journal.job_began();
        self.worked = Duration::ZERO;
        self.payload = PayloadState::Working { job, began };
        true
    }

    /// When an idle payload is next needed, if nothing else happens first.
    pub fn next_check(&self) -> Option<Instant> {
        match (self.payload, self.baseline) {
            (PayloadState::Idle, Baseline::Taken { next_check, .. }) => Some(next_check),
            _ => None,
        }
    }

    /// Acts on the payload's exit. The generation must have been observed since, because what the
    /// payload read during a reset says nothing about either boot.
    pub fn payload_exited(&mut self, exit: Exit, platform: &mut impl Platform) {
        match (exit, self.payload) {
            (Exit::Failed, _) => self.kill_payload(Source::PAYLOAD, platform),
            (Exit::Found(finding), PayloadState::Working { job, began }) => {
                self.payload = PayloadState::Disregarded;
                self.latch(finding, platform);
                match job {
                    Job::Check(_) => self.end_check(began, platform.now()),
                    Job::TakeBaseline => self.fail_request(),
                }
            }
            (Exit::Finished, PayloadState::Working { began, .. }) => {
                self.payload = PayloadState::Idle;
                self.complete(began, platform);
            }
            (Exit::Finished, _) => self.payload = PayloadState::Idle,
            _ if self.worked > self.time_limit => self.kill_payload(Source::HUNG, platform),
            (Exit::Reported(finding, _), _)
                if finding.source == Source::MEASURER
                    && self.announced_shutdown == Some(self.generation) => {}
            (Exit::Reported(finding, detail), PayloadState::Working { .. }) => {
                self.latch_with(finding, detail, platform);
            }
            (Exit::Noticed(detail), PayloadState::Working { .. }) => {
                self.journal.notice(detail, platform)
            }
            (Exit::Found(_) | Exit::Reported(..) | Exit::Noticed(_) | Exit::Preempted, _) => {}
        }
    }

    /// Ends the payload. Its baseline goes with the rest of its memory.
    fn kill_payload(&mut self, cause: Source, platform: &mut impl Platform) {
        platform.erase();
        self.payload = PayloadState::Dead;
        self.latch(without_address(cause), platform);
        self.fail_request();
        if let Baseline::Taken { .. } = self.baseline {
            self.baseline = Baseline::Failed;
        }
    }

    fn complete(&mut self, began: Instant, platform: &mut impl Platform) {
        let now = platform.now();
        let mut next_check = began;
        match self.baseline {
            Baseline::Requested(tag) => {
                if let Some(settings) = self.enforced
                    && let Err(error) = platform.enforce(settings, self.generation)
                {
                    platform.log(format_args!(
                        "the kernel's code cannot be protected: {error:?}"
                    ));
                    return self.fail_request();
                }
                self.baseline_outcome = tag.map(|tag| (tag, BaselineOutcome::Taken));
                let took = now.saturating_sub(began).as_millis();
                platform.log(format_args!("reference taken in {took} ms"));
            }
            Baseline::Taken {
                next_check: due, ..
            } => next_check = due,
            Baseline::Absent | Baseline::Failed => {}
        }
        let checked = began;
        self.baseline = Baseline::Taken {
            checked,
            next_check,
        };
        self.end_check(began, now);
    }

    /// Plans the next check, unless this one was early. So the proxy's runs, which the watched domain
    /// can hurry along by reconnecting, never put off one of the monitor's own.
    fn end_check(&mut self, began: Instant, now: Instant) {
        self.advance_run(Run::Checking, Run::Ended);
        self.shutdown.checked(began);
        self.payload_version = self.loaded_version;
        if let Baseline::Taken { next_check, .. } = &mut self.baseline
            && *next_check <= began
        {
            // A page can be the first of one check and the last of the next. A dedicated monitor
            // takes that further check out of its pause, though never more than half of it.
            let longest = if self.is_scheduled {
                2 * self.period
            } else {
                self.period - now.saturating_sub(began).min(self.period / 2)
            };
            // There is no least pause. The watched domain can see a check end, and would know that
            // it was safe for so long.
            let pause = self.drbg.next_u64() % (longest.as_micros() as u64 + 1);
            *next_check = now.saturating_add(Duration::from_micros(pause));
        }
    }

    fn fail_request(&mut self) {
        if let Baseline::Requested(tag) = self.baseline {
            self.baseline = Baseline::Failed;
            self.baseline_outcome = tag.map(|tag| (tag, BaselineOutcome::Failed));
        }
    }
}

fn without_address(source: Source) -> Finding {
    Finding { source, address: 0 }
}
