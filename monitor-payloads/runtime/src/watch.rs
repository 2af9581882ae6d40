//! What is known about the watched domain, and what the payload should do about it next.

use core::time::Duration;

use bartizan_abi::mailbox::Reference as Answer;
use bartizan_abi::wire::{Finding, Source, Status};

use crate::{Exit, Instant, Job, Machine};

/// The state of one boot's reference. It only ever moves down this list.
#[derive(Clone, Copy)]
enum Reference {
    Absent,
    /// Asked for under this tag.
    Requested(u32),
    Taken {
        /// When the last job that ran to its end began.
        checked: Instant,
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

pub struct Watch {
    period: Duration,
    /// The verdict. Nothing clears or replaces it.
    finding: Option<Finding>,
    /// One bit for each source that has had its line on the console.
    logged: u64,
    payload: Payload,
    generation: u64,
    reference: Reference,
    /// Owed to the agent that asked for this boot's reference.
    answer: Option<(u32, Answer)>,
}

impl Watch {
    pub fn new(period: Duration) -> Self {
        Self {
            period,
            finding: None,
            logged: 0,
            payload: Payload::Disregarded,
            generation: 0,
            reference: Reference::Absent,
            answer: None,
        }
    }

    pub fn status(&self, now: Instant) -> Status {
        let age = match self.reference {
            Reference::Taken { checked, .. } => Some(now.saturating_sub(checked)),
            _ => None,
        };
        Status {
            finding: self.finding,
            reference: age.is_some(),
            check_age_ms: age.map(|age| age.as_millis().try_into().unwrap_or(u32::MAX)),
            generation: self.generation,
        }
    }

    /// Notes the watched domain's generation. If it is new, forgets all but the verdict and
    /// returns true.
    pub fn observe(&mut self, generation: u64) -> bool {
        if generation == self.generation {
            return false;
        }
        self.generation = generation;
        self.reference = Reference::Absent;
        self.answer = None;
        if let Payload::Working { .. } = self.payload {
            self.payload = Payload::Disregarded;
        }
        true
    }

    /// Makes `finding` the verdict unless there is one. Each source is logged once, so that the
    /// watched domain cannot fill the console.
    pub fn latch(&mut self, finding: Finding, machine: &mut impl Machine) {
        self.finding.get_or_insert(finding);
        let source = 1 << finding.source.0.min(63);
        if self.logged & source == 0 {
            self.logged |= source;
            machine.log(format_args!("finding: {finding}"));
        }
    }

    /// Takes up a request for the reference, or returns the answer that turns it down.
    pub fn request_reference(&mut self, tag: u32, machine: &mut impl Machine) -> Option<Answer> {
        let running = self.generation % 2 == 1;
        match (self.reference, self.payload) {
            _ if !running => Some(Answer::Failed),
            (Reference::Absent, Payload::Dead) => {
                self.reference = Reference::Failed;
                Some(Answer::Failed)
            }
            (Reference::Absent, _) => {
                self.reference = Reference::Requested(tag);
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
        let job = match (self.payload, self.reference) {
            (Payload::Working { .. } | Payload::Disregarded, _) => return true,
            (Payload::Idle, Reference::Requested(_)) => Job::TakeReference,
            _ if self.next_check().is_some_and(|due| due <= began) => Job::Check,
            _ => return false,
        };
        machine.assign(job);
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
            (Exit::Failed, _) => {
                self.payload = Payload::Dead;
                self.latch(without_address(Source::PAYLOAD), machine);
                self.fail_request();
            }
            (Exit::Found(finding), Payload::Working { job, .. }) => {
                self.payload = Payload::Disregarded;
                self.latch(finding, machine);
                match (job, &mut self.reference) {
                    (Job::Check, Reference::Taken { next_check, .. }) => {
                        *next_check = machine.now().saturating_add(self.period);
                    }
                    _ => self.fail_request(),
                }
            }
            (Exit::Finished, Payload::Working { began, .. }) => {
                self.payload = Payload::Idle;
                self.complete(began, machine);
            }
            (Exit::Finished, _) => self.payload = Payload::Idle,
            (Exit::Found(_) | Exit::Preempted, _) => {}
        }
    }

    fn complete(&mut self, began: Instant, machine: &mut impl Machine) {
        let now = machine.now();
        if let Reference::Requested(tag) = self.reference {
            self.answer = Some((tag, Answer::Taken));
            let took = now.saturating_sub(began).as_millis();
            machine.log(format_args!("reference taken in {took} ms"));
        }
        self.reference = Reference::Taken {
            checked: began,
            next_check: now.saturating_add(self.period),
        };
    }

    fn fail_request(&mut self) {
        if let Reference::Requested(tag) = self.reference {
            self.reference = Reference::Failed;
            self.answer = Some((tag, Answer::Failed));
        }
    }
}

fn without_address(source: Source) -> Finding {
    Finding { source, address: 0 }
}
