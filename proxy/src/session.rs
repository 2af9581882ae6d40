//! One monitor's authenticated connection: its heartbeats, its scheduled runs and its updates.
//!
//! Each of the three has at most one request open, and they go on side by side.

#![expect(
    clippy::result_large_err,
    reason = "an offence is `Copy`, and a session has one at most"
)]

use std::io;
use std::time::Instant;

use bartizan_abi::policy::AUDIT_REPORT;
use bartizan_abi::wire::{Introduction, Nonce, Report, Request, Status};
use bartizan_link::Channel;
use tokio::time::sleep_until;

use crate::framing::End;
use crate::gate::{Event, Offence};
use crate::heartbeat::{Connection, framed, send};
use crate::random;
use crate::service::{Shared, lock, log};
use crate::updates::Upload;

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
    fn answered_by(self, nonce: Nonce) -> Result<Instant, Offence> {
        match self {
            Self::Open(sent, asked) if sent == nonce => Ok(asked),
            _ => Err(Offence::WrongNonce),
        }
    }
}

/// A connection whose peer holds the device's key.
pub struct Session {
    connection: Connection,
    channel: Channel,
    monitor: Introduction,
    heartbeat: Exchange,
    /// Only a scheduled monitor has runs.
    run: Option<Exchange>,
    /// The open run's STARTED has come.
    has_started: bool,
    upload: Upload,
}

impl Session {
    pub fn new(connection: Connection, channel: Channel, monitor: Introduction) -> Self {
        let now = Exchange::Due(Instant::now());
        Self {
            connection,
            channel,
            monitor,
            heartbeat: now,
            run: monitor.every().map(|_| now),
            has_started: false,
            upload: Upload::new(monitor),
        }
    }

    /// Which of the device's monitors this is.
    pub fn index(&self) -> usize {
        self.monitor.index.into()
    }

    /// Runs until the connection ends, and returns the offence that ended it, if one did.
    pub async fn run(mut self, shared: &Shared) -> io::Result<Option<Offence>> {
        loop {
            let due = [Some(self.heartbeat), self.run].into_iter().flatten();
            let due = due
                .filter_map(Exchange::due)
                .chain(self.upload.is_ready().then(Instant::now))
                .min();
            let frame = tokio::select! {
                biased;
                frame = self.connection.next() => frame,
                () = sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                    let mut message = [0; _];
                    let message = self.next_request()?.encode(&mut message);
                    match send(&mut self.connection, self.channel.seal(message, &mut [0; _])).await {
                        Ok(()) => continue,
                        Err(end) => Err(end),
                    }
                }
            };
            let read = match frame {
                Ok(frame) => self.read(&frame, shared),
                Err(End::BadLength) => Err(Offence::Malformed),
                Err(End::Closed) => return Ok(None),
            };
            if let Err(offence) = read {
                return Ok(Some(offence));
            }
        }
    }

    /// The most urgent of the requests that are due. There is one.
    fn next_request(&mut self) -> io::Result<Request<'_>> {
        let (nonce, now) = (random()?, Instant::now());
        let is_due = |exchange: Exchange| exchange.due().is_some_and(|due| due <= now);
        Ok(if is_due(self.heartbeat) {
            self.heartbeat = Exchange::Open(nonce, now);
            Request::Challenge(nonce)
        } else if self.run.is_some_and(is_due) {
            (self.run, self.has_started) = (Some(Exchange::Open(nonce, now)), false);
            Request::Start(nonce)
        } else {
            Request::Payload(self.upload.next_piece())
        })
    }

    /// Acts on `frame`. An error ends the session.
    fn read(&mut self, frame: &[u8], shared: &Shared) -> Result<(), Offence> {
        let mut message = [0; _];
        let message = self.channel.open(framed(frame), &mut message);
        let message = message.or(Err(Offence::Forged))?;
        if let [AUDIT_REPORT, lines @ ..] = message {
            let lines = lines
                .split(|&byte| byte == b'\n')
                .filter(|line| !line.is_empty());
            lines.for_each(|line| log(line.escape_ascii()));
            return Ok(());
        }
        let from = self.monitor;
        let heed = |status: Status| {
            let offence = Offence::found_in(&status);
            offence
                .into_iter()
                .for_each(|offence| shared.apply(Event::Offence(offence)));
        };
        match Report::decode(message).ok_or(Offence::Malformed)? {
            Report::Reply(nonce, status) => {
                let asked = self.heartbeat.answered_by(nonce)?;
                self.heartbeat = Exchange::Due(asked + shared.interval);
                shared.apply(Event::Reply {
                    from,
                    asked,
                    status,
                });
                self.upload
                    .consider(&mut lock(&shared.offers), status.payload_version);
            }
            Report::Started(nonce, status) => {
                heed(status);
                self.open_run(nonce, false)?;
                self.has_started = true;
            }
            Report::End(nonce, status) => {
                heed(status);
                let asked = self.open_run(nonce, true)?;
                self.run = from
                    .every()
                    .map(|every| Exchange::Due(Instant::now() + every));
                shared.apply(Event::Run { from, asked });
                if shared.log_runs {
                    let (index, took) = (from.index, asked.elapsed().as_millis());
                    log(format_args!("a run of monitor {index} took {took} ms"));
                }
            }
            Report::Payload(outcome, status) => {
                heed(status);
                self.upload.answered(outcome).ok_or(Offence::WrongNonce)?;
            }
            Report::Alert(status) | Report::Unsupported(_, status) => heed(status),
            Report::Rejected(status) => {
                return Err(Offence::found_in(&status).unwrap_or(Offence::Rejected));
            }
            Report::Notice(detail) => log(format_args!("notice: {detail}")),
            Report::Unknown(_) => {}
        }
        Ok(())
    }

    /// When the run with that `nonce` was asked for, if it is open and has or has not `started`.
    fn open_run(&self, nonce: Nonce, started: bool) -> Result<Instant, Offence> {
        let run = self.run.filter(|_| self.has_started == started);
        run.ok_or(Offence::WrongNonce)?.answered_by(nonce)
    }
}
