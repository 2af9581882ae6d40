//! One monitor's authenticated connection: its heartbeats, scheduled runs, payloads, updates and other
//! requests.
//!
//! They go on side by side, and each but an update has at most one request open.

#![expect(clippy::result_large_err, reason = "a session fails once at most")]

use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::management::ManagementResponse;
use bartizan_abi::policy::AUDIT_REPORT;
use bartizan_abi::wire::{Introduction, Nonce, Report, Request};
use bartizan_attestation::printable;
use bartizan_bundle::Bundle;
use bartizan_link::Channel;
use bartizan_proxy_api::{Kind, State};
use tokio::sync::Notify;
use tokio::time::sleep_until;

use super::connection::{Connection, framed, prefixed, send};
use super::delivery::{self, Delivery};
use super::upload::Upload;
use crate::base::RateLimiter;
use crate::base::framing::End;
use crate::device::{Device, LinkId, LinkRole, OpenRequest, QuarantineReason, Unexpected};
use crate::fleet::{Fleet, Member};
use crate::gate::Event;
use crate::log::log;

/// How many frames a peer may send, beside [`PER_REQUEST`] for each that it is sent.
const FRAME_RATE: RateLimiter = RateLimiter::new(256, Duration::from_millis(20));
const PER_REQUEST: u32 = 4;
/// How much longer than the timeout a challenge may stay open before its connection is dropped.
const EXTRA_TIMEOUT: Duration = Duration::from_secs(30);

/// The longest interval for a device that is on its way to admission, whose steps each take a heartbeat.
const WAITING_INTERVAL: Duration = Duration::from_secs(5);

/// A question that is asked over and over.
#[derive(Clone, Copy)]
enum Exchange {
    Due(Instant),
    /// Asked at that time.
    Open(Nonce, Instant),
}

impl Exchange {
    fn due(self) -> Option<Instant> {
        match self {
            Self::Due(when) => Some(when),
            Self::Open(..) => None,
        }
    }

    /// When the question that `nonce` answers was asked.
    fn answered_by(self, nonce: Nonce) -> Option<Instant> {
        match self {
            Self::Open(sent, asked) if sent == nonce => Some(asked),
            _ => None,
        }
    }
}

/// A connection whose peer holds a device's key.
pub struct Session {
    fleet: Arc<Fleet>,
    member: Arc<Member>,
    connection: Connection,
    /// When its greeting was answered.
    greeted: Instant,
    dialogue: Dialogue,
}

/// What has been said on it.
struct Dialogue {
    channel: Channel,
    from: Introduction,
    heartbeat: Exchange,
    /// Only a scheduled monitor has runs.
    run: Option<Exchange>,
    /// The open run's STARTED has come.
    has_started: bool,
    upload: Upload,
    /// Only a release's monitor has one.
    delivery: Option<Box<Delivery>>,
    /// The payload's version, from a reply that the offers have yet to be compared with.
    running: Option<u64>,
    request: Option<OpenRequest>,
    frames: RateLimiter,
}

/// What a session does next.
enum Step {
    Send(Vec<u8>),
    /// Reads until then.
    Listen(Instant),
    /// Reads a chunk of an update from the disk.
    Read(Arc<Bundle>, usize),
    /// Waits to be woken, and reads nothing.
    Wait,
    End,
}

impl Session {
    pub fn new(
        fleet: Arc<Fleet>,
        member: Arc<Member>,
        connection: Connection,
        channel: Channel,
        from: Introduction,
        greeted: Instant,
    ) -> Self {
        let now = Exchange::Due(Instant::now());
        let dialogue = Dialogue {
            channel,
            from,
            heartbeat: now,
            run: from.every().map(|_| now),
            has_started: false,
            upload: Upload::new(from),
            delivery: from
                .has(Introduction::TAKES_UPDATES)
                .then(|| Box::new(Delivery::new())),
            running: None,
            request: None,
            frames: FRAME_RATE,
        };
        Self {
            fleet,
            member,
            connection,
            greeted,
            dialogue,
        }
    }

    /// Runs until the connection ends. Unboxed, it would be in the future twice.
    pub async fn run(mut self: Box<Self>) {
        let wake = Arc::new(Notify::new());
        let from = self.dialogue.from;
        let link = self.fleet.with(&self.member, |device, now| {
            device.connect(from, self.greeted, wake.clone(), now)
        });
        let ended = if self.member.is_removed() {
            Ok(())
        } else {
            self.converse(link, &wake).await
        };
        if let Err(QuarantineReason::Unexpected(fault)) = &ended {
            let name = &self.member.name;
            log(format_args!(
                "ignored a message from {name}, and hung up: {fault}"
            ));
        }
        self.fleet.with(&self.member, |device, now| {
            if let Err(reason) = ended {
                device.quarantine_for(&reason);
            }
            if let Some(line) = self.dialogue.upload.unfinished() {
                device.note(Kind::Payload, line, now);
            }
            if self.dialogue.delivery.is_some() {
                device.transfer_broke(now);
            }
            device.disconnect(link);
        });
    }

    async fn converse(&mut self, link: LinkId, wake: &Notify) -> Result<(), QuarantineReason> {
        let Self {
            fleet,
            member,
            connection,
            dialogue,
            ..
        } = self;
        loop {
            if let Some(running) = dialogue.running.take() {
                let settings = member.look(|device, _| device.settings.clone());
                dialogue.upload.consider(
                    &settings.payloads,
                    &mut fleet.roster().offers,
                    &fleet.journal,
                    running,
                );
            }
            let frame = match fleet.with(member, |device, now| dialogue.next(device, link, now)) {
                Step::Send(bytes) => match send(connection, &bytes).await {
                    Ok(()) => continue,
                    Err(end) => Err(end),
                },
                Step::Listen(until) => tokio::select! {
                    biased;
                    frame = connection.next() => frame,
                    () = wake.notified() => continue,
                    () = sleep_until(until.into()) => continue,
                },
                Step::Read(bundle, index) => {
                    let read = tokio::task::spawn_blocking(move || bundle.chunk(index)).await;
                    match (
                        read.expect("a panic ends the proxy"),
                        &mut dialogue.delivery,
                    ) {
                        (Ok(bytes), Some(delivery)) => delivery.take_chunk(bytes),
                        (Ok(_), None) => {}
                        (Err(error), _) => fleet.with(member, |device, _| {
                            device.refuse_update(format_args!(
                                "the proxy cannot use its bundle: {error}"
                            ))
                        }),
                    }
                    continue;
                }
                Step::Wait => {
                    wake.notified().await;
                    continue;
                }
                Step::End => return Ok(()),
            };
            let frame = match frame {
                Ok(frame) => frame,
                Err(End::BadLength) => return Err(QuarantineReason::Malformed),
                Err(End::Closed) => return Ok(()),
            };
            connection.shrink();
            let goes_on = fleet.with(member, |device, now| {
                let is_within_rate = dialogue.frames.try_acquire(now);
                if !is_within_rate {
                    device.note(Kind::Notice, "dropped a connection that sent too much", now);
                }
                dialogue
                    .read(&frame, device, link, now)
                    .map(|()| is_within_rate)
            })?;
            if !goes_on {
                return Ok(());
            }
        }
    }
}

impl Dialogue {
    /// Sends the most urgent of the requests that are due, or says how long there is none.
    fn next(&mut self, device: &mut Device, link: LinkId, now: Instant) -> Step {
        let spare = (device.settings.timing.interval).saturating_sub(WAITING_INTERVAL);
        let heartbeat = match self.heartbeat {
            Exchange::Due(due) if !spare.is_zero() && device.standing() == State::Waiting => {
                Exchange::Due(due.checked_sub(spare).unwrap_or(now))
            }
            heartbeat => heartbeat,
        };
        let is_due = |exchange: Exchange| exchange.due().is_some_and(|due| due <= now);
        let limit = match heartbeat {
            Exchange::Due(due) => due,
            Exchange::Open(_, asked) => asked + device.settings.timing.timeout + EXTRA_TIMEOUT,
        };
        let run = self.run.and_then(Exchange::due);
        let listen = |until: Option<Instant>| {
            Step::Listen([run, until].into_iter().flatten().fold(limit, Instant::min))
        };
        let role = device.role(link, now);
        let request = match (role, heartbeat) {
            (LinkRole::Gone, _) => return Step::End,
            (LinkRole::Queued, _) => return Step::Wait,
            (LinkRole::Suspect(_, end), Exchange::Open(..)) => return Step::Listen(end),
            (_, Exchange::Open(..)) if limit <= now => return Step::End,
            _ if role != LinkRole::Current || is_due(heartbeat) => {
                let nonce = crate::base::random();
                self.heartbeat = Exchange::Open(nonce, now);
                Request::Challenge(nonce)
            }
            _ if self.run.is_some_and(is_due) => {
                let nonce = crate::base::random();
                self.run = Some(Exchange::Open(nonce, now));
                self.has_started = false;
                Request::Start(nonce)
            }
            // A fall-back can bring a quarantine back, so no attestation may pass before that is known.
            _ if self.request.is_none()
                && self.delivery.as_deref().is_none_or(Delivery::has_begun)
                && let Some(request) = device.next_request(self.from.index, now) =>
            {
                self.request = Some(request);
                Request::Management(request.message)
            }
            _ if self.upload.is_ready() => Request::Payload(self.upload.next_piece()),
            _ => match self.delivery.as_mut().map(|it| it.next(device, now)) {
                Some(delivery::Next::Send(step)) => Request::Update(step),
                Some(delivery::Next::Read(bundle, index)) => return Step::Read(bundle, index),
                Some(delivery::Next::Wait(until)) => return listen(until),
                None => return listen(None),
            },
        };
        self.frames.refund(PER_REQUEST);
        Step::Send(prefixed(
            self.channel.seal(request.encode(&mut [0; _]), &mut [0; _]),
        ))
    }

    /// Acts on `frame`. An error ends the session.
    fn read(
        &mut self,
        frame: &[u8],
        device: &mut Device,
        link: LinkId,
        now: Instant,
    ) -> Result<(), QuarantineReason> {
        let mut message = [0; _];
        let message = self
            .channel
            .open(framed(frame), &mut message)
            .or(Err(QuarantineReason::Forged))?;
        let role = device.role(link, now);
        match *message {
            [AUDIT_REPORT, ref lines @ ..] => {
                let lines = lines
                    .split(|&byte| byte == b'\n')
                    .filter(|line| !line.is_empty());
                for line in lines {
                    device.note(Kind::Denial, printable(line), now);
                }
                Ok(())
            }
            [kind, ..] if ManagementResponse::has_kind(kind) => {
                let response =
                    ManagementResponse::decode(message).ok_or(QuarantineReason::Malformed)?;
                self.take_response(response, device, role, now)
            }
            _ => self.take_report(
                Report::decode(message).ok_or(QuarantineReason::Malformed)?,
                device,
                role,
                now,
            ),
        }
    }

    fn take_response(
        &mut self,
        response: ManagementResponse<'_>,
        device: &mut Device,
        role: LinkRole,
        now: Instant,
    ) -> Result<(), QuarantineReason> {
        match response {
            _ if role != LinkRole::Current => {}
            ManagementResponse::ShutdownNotice => device.take_shutdown_notice(self.from, now),
            ManagementResponse::ListGrew => device.take_growth_notice(),
            ManagementResponse::Failure(bytes) => {
                device.domain_failed(&zerocopy::transmute!(*bytes), now)
            }
            _ => {
                let request = self.request.take().ok_or(Unexpected::Response)?;
                device.take_response(self.from, request, response, now)?;
            }
        }
        Ok(())
    }

    fn take_report(
        &mut self,
        report: Report,
        device: &mut Device,
        role: LinkRole,
        now: Instant,
    ) -> Result<(), QuarantineReason> {
        let from = self.from;
        if let Some(status) = report.status() {
            device.take_finding(&from, status);
        }
        match report {
            Report::Reply(nonce, status) => {
                let asked = self.heartbeat.answered_by(nonce).ok_or(Unexpected::Reply)?;
                self.heartbeat = Exchange::Due(asked + device.settings.timing.interval);
                match role {
                    LinkRole::Current => device.reply(from, asked, status, now),
                    LinkRole::Suspect(since, _) if asked >= since => {
                        return Err(QuarantineReason::Clone);
                    }
                    _ => {}
                }
                self.running =
                    (!device.settings.payloads.is_empty()).then_some(status.payload_version);
            }
            Report::Started(nonce, _) => {
                self.open_run(nonce, false)?;
                self.has_started = true;
            }
            Report::End(nonce, _) => {
                let asked = self.open_run(nonce, true)?;
                self.run = from.every().map(|every| Exchange::Due(now + every));
                if role == LinkRole::Current {
                    device.apply(Event::Run { from, asked }, now);
                }
                if device.settings.log_runs {
                    let index = from.index;
                    let took = (now - asked).as_millis();
                    device.note(
                        Kind::Notice,
                        format_args!("a run of monitor {index} took {took} ms"),
                        now,
                    );
                }
            }
            Report::Payload(outcome, _) => {
                let line = self
                    .upload
                    .answered(outcome)
                    .ok_or(Unexpected::PayloadOutcome)?;
                if let Some(line) = line {
                    device.note(Kind::Payload, line, now);
                }
            }
            Report::Unsupported(kind, _)
                if self
                    .request
                    .is_some_and(|request| request.message.kind() == kind) =>
            {
                self.take_response(ManagementResponse::Denied(kind), device, role, now)?;
            }
            Report::Update(standing) if role == LinkRole::Current => {
                let answered = self
                    .delivery
                    .as_mut()
                    .and_then(|it| it.answered(standing, device, now));
                answered.ok_or(Unexpected::Response)?;
            }
            Report::Rejected(_) => return Err(QuarantineReason::Rejected),
            Report::Notice(detail) => {
                device.note(Kind::Notice, format_args!("notice: {detail}"), now)
            }
            Report::Crashes(crashes) => device.crashed(crashes, now),
            Report::Alert(_) | Report::Unsupported(..) | Report::Update(_) | Report::Unknown(_) => {
            }
        }
        Ok(())
    }

    /// When the run with that `nonce` was asked for, if it is open and has or has not `started`.
    fn open_run(&self, nonce: Nonce, started: bool) -> Result<Instant, Unexpected> {
        let run = self.run.filter(|_| self.has_started == started);
        run.and_then(|run| run.answered_by(nonce))
            .ok_or(Unexpected::RunReport)
    }
}
