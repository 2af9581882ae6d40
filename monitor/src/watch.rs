//! What is known about the watched domain, and what the payload should do about it next.

use core::time::Duration;

use bartizan_abi::detail::Detail;
use bartizan_abi::image::Span;
use bartizan_abi::mailbox::Reference as Answer;
use bartizan_abi::monitor::{Config, flag};
use bartizan_abi::wire::{Finding, Nonce, Source, Status};

use crate::crashes::{CrashLog, Progress};
use crate::dice::Dice;
use crate::farewell::Farewell;
use crate::journal::Journal;
use crate::{Exit, Instant, Job, Machine};

/// The state of one boot's reference. It only ever moves down this list.
#[derive(Clone, Copy)]
enum Reference {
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
enum Payload {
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
    /// Whether the watched domain can tell when the proxy's checks begin. If so, the monitor's own
    /// come at random times, and all go in random order.
    is_scheduled: bool,
    takes_reference_unasked: bool,
    /// The settings for the hypervisor to enforce.
    enforced: Option<Span>,
    time_limit: Duration,
    dice: Dice,
    run: Option<(Nonce, Run)>,
    /// The version that is loaded, and the one that the verdict is from.
    loaded_version: u64,
    payload_version: u64,
    /// How long the payload has run since it was last idle.
    worked: Duration,
    /// The verdict. Nothing replaces it, and only a release clears it.
    verdict: Option<(Finding, Detail)>,
    journal: Journal,
    payload: Payload,
    generation: u64,
    reference: Reference,
    /// Owed to the agent that asked for this boot's reference.
    answer: Option<(u32, Answer)>,
    /// A check that began before this says nothing of the time since the last release.
    released: Instant,
    pub farewell: Farewell,
    /// The last generation that took its leave.
    left: Option<u64>,
    pub crashes: CrashLog,
}

impl Watch {
    pub fn new(config: &Config, seed: &[u8; 32], payload_version: u64) -> Self {
        Self {
            period: Duration::from_millis(config.period_ms),
            is_scheduled: config.introduction.every().is_some(),
            takes_reference_unasked: config.flags & flag::REFERENCE_UNASKED != 0,
            enforced: (config.flags & flag::ENFORCE != 0).then_some(config.settings),
            time_limit: Duration::from_millis(config.time_limit_ms),
            dice: Dice::new(seed),
            run: None,
            loaded_version: payload_version,
            payload_version,
            worked: Duration::ZERO,
            verdict: None,
            journal: Journal::default(),
            payload: Payload::Disregarded,
            generation: 0,
            reference: Reference::Absent,
            answer: None,
            released: Instant::ZERO,
            farewell: Farewell::default(),
            left: None,
            crashes: CrashLog::default(),
        }
    }

    pub fn status(&self, now: Instant) -> Status {
        let checked = match self.reference {
            Reference::Taken { checked, .. } if !self.farewell.has_left() => Some(checked),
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
    pub fn observe(&mut self, machine: &mut impl Machine) -> bool {
        let generation = machine.generation();
        if generation == self.generation {
            return false;
        }
        // It rises by one as a boot starts, and by one as it ends.
        if generation / 2 > self.generation / 2 {
            let progress = match self.reference {
                _ if self.takes_reference_unasked => Progress::Running,
                _ if self.left == Some(self.generation) => Progress::Leaving,
                Reference::Absent => Progress::Starting,
                _ => Progress::Running,
            };
            self.crashes.boot_ended(generation / 2, progress, machine);
        }
        self.generation = generation;
        self.reference = match self.takes_reference_unasked && generation % 2 == 1 {
            true => Reference::Requested(None),
            false => Reference::Absent,
        };
        (self.answer, self.run, self.farewell) = (None, None, Farewell::default());
        if let Payload::Working { .. } = self.payload {
            self.payload = Payload::Disregarded;
        }
        true
    }

    /// Notes that a new payload is starting up. It does over again whatever job was in hand, or
    /// else checks at once.
    pub fn payload_replaced(&mut self, version: u64) {
        self.advance_run(Run::Checking, Run::Asked);
        (self.payload, self.loaded_version) = (Payload::Disregarded, version);
        if let Reference::Taken { next_check, .. } = &mut self.reference {
            *next_check = Instant::ZERO;
        }
        self.worked = Duration::ZERO;
    }

    /// Clears the verdict, and checks afresh.
    pub fn release(&mut self, machine: &mut impl Machine) {
        (self.verdict, self.journal) = (None, Journal::default());
        self.released = machine.now();
        machine.log(format_args!("released by the operator"));
        if let Payload::Dead = self.payload {
            self.latch(without_address(Source::PAYLOAD), machine);
        }
        self.advance_run(Run::Checking, Run::Asked);
        if let Payload::Working {
            job: Job::Check(_), ..
        } = self.payload
        {
            self.payload = Payload::Disregarded;
        }
        if let Reference::Taken { next_check, .. } = &mut self.reference {
            *next_check = Instant::ZERO;
        }
    }

    /// Takes up the agent's farewell.
    pub fn take_leave(&mut self, tag: u32, now: Instant) {
        self.farewell.begin(tag, now);
        if !matches!(
            self.reference,
            Reference::Taken { .. } | Reference::Requested(_)
        ) {
            self.farewell.checked(now);
        }
        self.left = Some(self.generation);
    }

    /// Acts on an alarm from the hypervisor. A domain that is shutting down may end its measurer.
    pub fn alarm(&mut self, finding: Finding, detail: Detail, machine: &mut impl Machine) {
        match finding.source {
            Source::MEASURER if self.left == Some(finding.address) => {}
            Source::MEASURER => self.latch(without_address(Source::MEASURER), machine),
            _ => self.latch_with(finding, detail, machine),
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
    fn latch(&mut self, finding: Finding, machine: &mut impl Machine) {
        self.latch_with(finding, Detail::NONE, machine);
    }

    fn latch_with(&mut self, finding: Finding, detail: Detail, machine: &mut impl Machine) {
        self.verdict.get_or_insert((finding, detail));
        self.journal.finding(finding, detail, machine);
    }

    /// The oldest notice that the proxy has not been sent.
    pub fn take_notice(&mut self) -> Option<Detail> {
        self.journal.take_notice()
    }

    /// Takes up a request for the reference, or returns the answer that turns it down.
    pub fn request_reference(&mut self, tag: u32, machine: &mut impl Machine) -> Option<Answer> {
        let running = self.generation % 2 == 1;
        match (self.reference, self.payload) {
            // The agent speaks for its own domain alone, which has booted again.
            _ if self.takes_reference_unasked => {
                self.farewell = Farewell::default();
                Some(Answer::Taken)
            }
            _ if !running => Some(Answer::Failed),
            (Reference::Absent, Payload::Dead) => {
                self.reference = Reference::Failed;
                Some(Answer::Failed)
            }
            (Reference::Absent, _) => {
                self.reference = Reference::Requested(Some(tag));
                None
            }
            _ => {
                self.latch(without_address(Source::SECOND_REFERENCE), machine);
                Some(Answer::Refused)
            }
        }
    }

    /// The answer to a request that was taken up, once there is one.
    pub fn take_answer(&mut self) -> Option<(u32, Answer)> {
        self.answer.take()
    }

    /// Gives an idle payload its next job if that is due. Returns whether the payload should run.
    pub fn schedule(&mut self, machine: &mut impl Machine) -> bool {
        let began = machine.now();
        if !matches!(
            self.reference,
            Reference::Taken { .. } | Reference::Requested(_)
        ) {
            self.farewell.checked(began);
        }
        let job = match (self.payload, self.reference) {
            (Payload::Working { .. } | Payload::Disregarded, _) => return true,
            (Payload::Idle, Reference::Requested(_)) => Job::TakeReference,
            (Payload::Idle, Reference::Taken { next_check, .. })
                if next_check <= began
                    || self.farewell.needs_check()
                    || matches!(self.run, Some((_, Run::Asked))) =>
            {
                self.advance_run(Run::Asked, Run::Checking);
                Job::Check(if self.is_scheduled {
                    self.dice.throw() | 1
                } else {
                    0
                })
            }
            _ => return false,
        };
        machine.assign(job);
        self.journal.job_began();
        self.worked = Duration::ZERO;
        self.payload = Payload::Working { job, began };
        true
    }

    /// When an idle payload is next needed, if nothing else happens first.
    pub fn next_check(&self) -> Option<Instant> {
        match (self.payload, self.reference) {
            (Payload::Idle, Reference::Taken { next_check, .. }) => Some(next_check),
            _ => None,
        }
    }

    /// Acts on the payload's exit. The generation must have been observed since, because what the
    /// payload read during a reset says nothing about either boot.
    pub fn payload_exited(&mut self, exit: Exit, machine: &mut impl Machine) {
        match (exit, self.payload) {
            (Exit::Failed, _) => self.bury(Source::PAYLOAD, machine),
            (Exit::Found(finding), Payload::Working { job, began }) => {
                self.payload = Payload::Disregarded;
                self.latch(finding, machine);
                match job {
                    Job::Check(_) => self.end_check(began, machine.now()),
                    Job::TakeReference => self.fail_request(),
                }
            }
            (Exit::Finished, Payload::Working { began, .. }) => {
                self.payload = Payload::Idle;
                self.complete(began, machine);
            }
            (Exit::Finished, _) => self.payload = Payload::Idle,
            _ if self.worked > self.time_limit => self.bury(Source::HUNG, machine),
            (Exit::Reported(finding, detail), Payload::Working { .. }) => {
                self.latch_with(finding, detail, machine);
            }
            (Exit::Noticed(detail), Payload::Working { .. }) => {
                self.journal.notice(detail, machine)
            }
            (Exit::Found(_) | Exit::Reported(..) | Exit::Noticed(_) | Exit::Preempted, _) => {}
        }
    }

    /// Ends the payload. Its reference goes with the rest of its memory.
    fn bury(&mut self, cause: Source, machine: &mut impl Machine) {
        machine.erase();
        self.payload = Payload::Dead;
        self.latch(without_address(cause), machine);
        self.fail_request();
        if let Reference::Taken { .. } = self.reference {
            self.reference = Reference::Failed;
        }
    }

    fn complete(&mut self, began: Instant, machine: &mut impl Machine) {
        let (now, mut next_check) = (machine.now(), began);
        match self.reference {
            Reference::Requested(tag) => {
                if let Some(settings) = self.enforced
                    && let Err(error) = machine.enforce(settings, self.generation)
                {
                    machine.log(format_args!(
                        "the kernel's code cannot be protected: {error:?}"
                    ));
                    return self.fail_request();
                }
                self.answer = tag.map(|tag| (tag, Answer::Taken));
                let took = now.saturating_sub(began).as_millis();
                machine.log(format_args!("reference taken in {took} ms"));
            }
            Reference::Taken {
                next_check: due, ..
            } => next_check = due,
            Reference::Absent | Reference::Failed => {}
        }
        let checked = began;
        self.reference = Reference::Taken {
            checked,
            next_check,
        };
        self.end_check(began, now);
    }

    /// Plans the next check, unless this one was early. So the proxy's runs, which the watched domain
    /// can hurry along by reconnecting, never put off one of the monitor's own.
    fn end_check(&mut self, began: Instant, now: Instant) {
        self.advance_run(Run::Checking, Run::Ended);
        self.farewell.checked(began);
        self.payload_version = self.loaded_version;
        if let Reference::Taken { next_check, .. } = &mut self.reference
            && *next_check <= began
        {
            let longest = 2 * self.period.as_micros() as u64;
            *next_check = now.saturating_add(match self.is_scheduled {
                true => Duration::from_micros(self.dice.throw() % (longest + 1)),
                false => self.period,
            });
        }
    }

    fn fail_request(&mut self) {
        if let Reference::Requested(tag) = self.reference {
            self.reference = Reference::Failed;
            self.answer = tag.map(|tag| (tag, Answer::Failed));
        }
    }
}

fn without_address(source: Source) -> Finding {
    Finding { source, address: 0 }
}
