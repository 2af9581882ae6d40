//! The runtime's loop, which shares one core between the mailbox and the payload.
//!
//! Each gets a bounded slice in turn. So a payload that hangs cannot delay a heartbeat by more than
//! a slice, and a flood of messages cannot keep the payload from running.

use core::time::Duration;
use core::{fmt, mem};

use bartizan_abi::call::Error;
use bartizan_abi::identity::{self, Identity};
use bartizan_abi::mailbox::{Buffer, ToAgent, ToMonitor};
use bartizan_abi::management::ManagementResponse;
use bartizan_abi::monitor::{Config, MAX_SIGNERS, flag};
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, Outcome};
use bartizan_abi::policy::Piece;
use bartizan_abi::program::{Answer, Offer};
use bartizan_abi::signed::PublicKey;
use bartizan_abi::wire::{Introduction, MAX_MESSAGE, Report, Request};
use bartizan_link::{DeviceLink, Respond};
use zeroize::Zeroize;

use crate::loader::{PayloadLoader, Staging};
use crate::management::Management;
use crate::policy::{PolicyBuffer, PolicyLoader, audit_report};
use crate::release::{self, Release};
use crate::watch::Watch;
use crate::{Instant, Platform, program};

const PAYLOAD_SLICE: Duration = Duration::from_millis(10);
/// The message in hand is always finished, so a handshake may overrun this.
const MAILBOX_SLICE: Duration = Duration::from_millis(2);
/// How long a shutdown notice waits for the relay to replace a connection that has ended, as it has to
/// after a suspend. If the notice never reached the proxy, the next boot would be quarantined.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the runtime will not start.
#[derive(Debug)]
pub enum StartError {
    /// The device has no usable keys.
    Identity(identity::Error),
    /// The link cannot be made safely.
    Link(bartizan_link::Error),
    /// The image is a release, and the identity is not.
    DevelopmentIdentity,
    /// The boot image's payload does not load.
    Payload(Outcome),
    /// The system is a release, and cannot run from this card or on this board.
    Release(release::StartError),
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity(error) => error.fmt(f),
            Self::Link(error) => error.fmt(f),
            Self::Release(error) => error.fmt(f),
            Self::DevelopmentIdentity => {
                f.write_str("a release image takes no development identity")
            }
            Self::Payload(why) => write!(f, "the payload is refused: {why}"),
        }
    }
}

/// A running monitor.
pub struct Monitor {
    watch: Watch,
    link: DeviceLink,
    loader: PayloadLoader,
    policies: PolicyLoader,
    signers: [PublicKey; MAX_SIGNERS],
    management: Management,
    release: Option<Release>,
    /// A challenge has come since the proxy was last sent the audit log, so those pace the log.
    audit_due: bool,
    /// A challenge has come since the runtime last looked for new entries in the measurement list.
    growth_due: bool,
    /// The next domain to look at for a failure. Each challenge has the first monitor go through them
    /// once, so that none can crowd out another's.
    failures_from: Option<u64>,
    transmit_buffer: Buffer,
    /// The length of a datagram in `transmit_buffer` that has yet to go. The proxy takes a gap for
    /// tampering, so no other is made until it has.
    unsent: Option<usize>,
    /// Datagrams may have been lost, and the agent has yet to be told to connect again.
    must_hang_up: bool,
    /// Until then, a session that has ended may soon be followed by another.
    reconnects_by: Instant,
}

impl Monitor {
    /// Takes the keys and the seed out of `config`, leaving zeros, and loads the payload that is in
    /// `staging`. A release has room for a `chunk`, and has its keys on the card.
    pub fn new(
        config: &mut Config,
        policy: &'static mut PolicyBuffer,
        staging: &'static mut Staging,
        chunk: Option<&'static mut bartizan_update::Buffer>,
        platform: &mut impl Platform,
    ) -> Result<Self, StartError> {
        let identity = Identity::decode(&config.identity);
        let seed = config.seed;
        config.identity.zeroize();
        config.seed.zeroize();
        let Some(chunk) = chunk else {
            let identity = identity.map_err(StartError::Identity)?;
            return Self::with_keys(config, &identity, &seed, policy, staging, platform);
        };
        let started = Release::start(config, &seed, chunk, platform);
        let (mut release, identity) = started.map_err(StartError::Release)?;
        let mut monitor = Self::with_keys(config, &identity, &seed, policy, staging, platform)
            .inspect_err(|why| release.fail_trial(why, platform))?;
        release.restore_verdict(&mut monitor.watch, platform);
        monitor.link.introduction.flags |= release.flags();
        monitor.release = Some(release);
        Ok(monitor)
    }

    fn with_keys(
        config: &Config,
        identity: &Identity,
        seed: &[u8; 32],
        policy: &'static mut PolicyBuffer,
        staging: &'static mut Staging,
        platform: &mut impl Platform,
    ) -> Result<Self, StartError> {
        if config.flags & flag::RELEASE != 0 && identity.fleet_key == DEVELOPMENT_FLEET_KEY {
            return Err(StartError::DevelopmentIdentity);
        }
        let mut link = DeviceLink::new(identity, seed).map_err(StartError::Link)?;
        link.introduction = Introduction {
            boot: link.introduction.boot,
            ..config.introduction
        };
        let loader = PayloadLoader::boot(config, identity.fleet_key, staging, platform);
        let loader = loader.map_err(StartError::Payload)?;
        Ok(Self {
            watch: Watch::new(config, seed, loader.version()),
            link,
            loader,
            policies: PolicyLoader::new(config, policy),
            management: Management::new(&identity.device_secret),
            release: None,
            audit_due: false,
            growth_due: false,
            failures_from: None,
            signers: config.signers,
            transmit_buffer: [0; _],
            unsent: None,
            must_hang_up: false,
            reconnects_by: Instant::ZERO,
        })
    }

    /// Serves the mailbox, then runs the payload or sleeps. To be called for ever.
    pub fn turn(&mut self, platform: &mut impl Platform) {
        let alarm = platform.take_alarm();
        if let Some((finding, detail)) = alarm {
            self.watch.alarm(finding, detail, platform);
        }
        self.observe_generation(platform);

        let began = platform.now();
        let mut backlog = self.serve_mailbox(platform);
        while backlog && platform.now() < began + MAILBOX_SLICE {
            backlog = self.serve_mailbox(platform);
        }
        let mut slice = PAYLOAD_SLICE;
        if let Some(release) = &mut self.release {
            release.tend(&self.watch, platform);
            // One chunk of an update can take far longer than a slice, and must not slow the checks
            // by more than half.
            slice = slice.max(platform.now() - began);
        }

        if self.watch.schedule(platform) {
            self.run_payload(slice, platform);
        } else if !backlog && alarm.is_none() {
            let can_send = self.unsent.is_none();
            let gives_up = Some(self.reconnects_by)
                .filter(|_| self.watch.shutdown.is_awaited() && !self.link.is_open() && can_send);
            let tends = self.release.as_ref().and_then(|it| it.next_due(can_send));
            platform.sleep(
                [self.watch.next_check(), gives_up, tends]
                    .into_iter()
                    .flatten()
                    .min(),
            );
            // The watched domain can see its queue move, so a check that is due begins first.
            self.observe_generation(platform);
            if self.watch.schedule(platform) {
                self.run_payload(PAYLOAD_SLICE, platform);
            }
        }
    }

    fn run_payload(&mut self, slice: Duration, platform: &mut impl Platform) {
        let began = platform.now();
        let exit = platform.run_payload(began + slice);
        // A machine that stalls, or a core that is away for long, is not the payload's doing.
        self.watch
            .charge((platform.now() - began).min(PAYLOAD_SLICE));
        self.observe_generation(platform);
        self.watch.payload_exited(exit, platform);
    }

    fn observe_generation(&mut self, platform: &mut impl Platform) {
        if self.watch.observe_generation(platform) {
            self.link.disconnect();
            self.unsent = None;
            self.reconnects_by = Instant::ZERO;
        }
    }

    /// Ends the session after a suspend, before either end can take a lost frame for tampering.
    fn abandon_session(&mut self, now: Instant) {
        self.note_session(now);
        self.link.disconnect();
        self.must_hang_up = true;
        let transmit_buffer = &self.transmit_buffer;
        self.unsent.take_if(|&mut length| {
            matches!(
                ToAgent::decode(&transmit_buffer[..length]),
                Some(ToAgent::Frame(..))
            )
        });
    }

    fn note_session(&mut self, now: Instant) {
        if self.link.is_open() {
            self.reconnects_by = now + RECONNECT_TIMEOUT;
        }
    }

    /// Moves at most one datagram each way. Returns false when only the doorbell can bring more.
    fn serve_mailbox(&mut self, platform: &mut impl Platform) -> bool {
        if !self.flush(platform) {
            return false;
        }
        self.unsent = self.next_unsolicited(platform);
        if self.unsent.is_none() {
            let mut received = [0; _];
            match platform.receive(&mut received) {
                Ok(length) => self.handle(&received[..length], platform),
                Err(Error::Invalid) => {}
                Err(Error::Lost) => self.abandon_session(platform.now()),
                Err(_) => return false,
            }
        }
        self.flush(platform)
    }

    /// Puts in the transmit buffer the most urgent datagram that answers nothing just received.
    fn next_unsolicited(&mut self, platform: &mut impl Platform) -> Option<usize> {
        if mem::take(&mut self.must_hang_up) {
            return Some(self.link.hang_up(&mut self.transmit_buffer).len());
        }
        let now = platform.now();
        self.note_session(now);
        let status = self.watch.status(now);
        if let Some((tag, outcome)) = self.watch.take_baseline_outcome() {
            return Some(
                ToAgent::Baseline(tag, outcome)
                    .encode(&mut self.transmit_buffer)
                    .len(),
            );
        }
        if let Some(alert) = self.link.alert(&status, &mut self.transmit_buffer) {
            return Some(alert.len());
        }
        let cannot_notify = self.reconnects_by <= now || status.finding.is_some();
        if let Some((tag, is_stored)) = self.watch.shutdown.take_response(cannot_notify) {
            return Some(
                ToAgent::ShutdownStored(tag, is_stored)
                    .encode(&mut self.transmit_buffer)
                    .len(),
            );
        }
        if self
            .release
            .as_mut()
            .is_some_and(|it| it.take_reboot_request(now))
        {
            return Some(ToAgent::Reboot.encode(&mut self.transmit_buffer).len());
        }
        if !self.link.is_open() {
            return None;
        }
        let out = &mut [0; _];
        let report = if let Some(nonce) = self.watch.take_ended_run() {
            Report::End(nonce, status).encode(out)
        } else if let Some(crashes) = self.watch.crashes.take_news() {
            Report::Crashes(crashes).encode(out)
        } else if let Some(notice) = self.watch.take_notice() {
            Report::Notice(notice).encode(out)
        } else if !cannot_notify && self.watch.shutdown.take_notice_due() {
            ManagementResponse::ShutdownNotice.encode(out)
        } else if mem::take(&mut self.growth_due) && self.management.take_growth(platform) {
            ManagementResponse::ListGrew.encode(out)
        } else if let Some(from) = self.failures_from.take()
            && let Some((domain, failure)) = platform.take_failure(from)
        {
            self.failures_from = Some(domain + 1);
            ManagementResponse::Failure(zerocopy::transmute_ref!(&failure)).encode(out)
        } else if mem::take(&mut self.audit_due) {
            audit_report(platform, out)?
        } else {
            return None;
        };
        self.link
            .tell(report, &mut self.transmit_buffer)
            .map(<[u8]>::len)
    }

    fn handle(&mut self, datagram: &[u8], platform: &mut impl Platform) {
        // The sender may belong to a boot that began a moment ago.
        self.observe_generation(platform);
        let reply = match ToMonitor::decode(datagram) {
            Some(ToMonitor::TakeBaseline(tag)) => {
                let outcome = self.watch.request_baseline(tag, platform);
                outcome.map(|outcome| {
                    ToAgent::Baseline(tag, outcome).encode(&mut self.transmit_buffer)
                })
            }
            Some(ToMonitor::ShuttingDown(tag)) => {
                self.watch.begin_shutdown(tag, platform.now());
                None
            }
            Some(message) => {
                if let ToMonitor::Opened(_) = message {
                    self.watch.forget_run();
                    self.watch.shutdown.reconnected();
                }
                let is_first = self.link.introduction.index == 0;
                let respond = |request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]| {
                    let watch = &mut self.watch;
                    let is_challenge = matches!(request, Some(Request::Challenge(_)));
                    self.audit_due |= is_challenge;
                    self.growth_due |= is_challenge;
                    if is_challenge && is_first {
                        self.failures_from.get_or_insert(0);
                    }
                    match (request, &mut self.release) {
                        (Some(Request::Management(request)), release) => {
                            let of_card = release.as_mut().and_then(|release| {
                                release.respond_of_backlog(request, platform, out)
                            });
                            of_card.unwrap_or_else(|| {
                                self.management.respond(request, watch, platform, out)
                            })
                        }
                        (Some(Request::Update(step)), Some(release)) => {
                            let standing = release.respond(step, watch, platform);
                            Report::Update(standing).encode(out).len()
                        }
                        (other, _) => respond(other, watch, &mut self.loader, platform, out),
                    }
                };
                self.link
                    .handle(message, respond, &mut self.transmit_buffer)
            }
            None if let Some(offer) = Offer::decode(datagram) => {
                let outcome = program::install(&self.signers, &offer, platform);
                Some(
                    Answer {
                        tag: offer.tag,
                        outcome,
                    }
                    .encode(&mut self.transmit_buffer),
                )
            }
            None => Piece::decode(datagram).and_then(|piece| {
                let outcome = self.policies.receive(piece, platform)?;
                Some(outcome.encode(piece.tag, &mut self.transmit_buffer))
            }),
        };
        self.unsent = reply.map(<[u8]>::len);
    }

    /// Tries to empty the transmit buffer, and returns whether it is empty.
    fn flush(&mut self, platform: &mut impl Platform) -> bool {
        while let Some(length) = self.unsent {
            match platform.send(&self.transmit_buffer[..length]) {
                Err(Error::Again) => return false,
                Err(Error::Lost) => self.abandon_session(platform.now()),
                _ => self.unsent = None,
            }
        }
        true
    }
}

fn respond(
    request: Option<Request<'_>>,
    watch: &mut Watch,
    loader: &mut PayloadLoader,
    platform: &mut impl Platform,
    out: &mut [u8; MAX_MESSAGE],
) -> usize {
    let report = match request {
        Some(Request::Start(nonce)) => {
            watch.start_run(nonce);
            Report::Started(nonce, watch.status(platform.now()))
        }
        Some(Request::Payload(piece)) => {
            let outcome = loader.receive(piece, platform);
            if outcome == Outcome::LOADED {
                watch.payload_replaced(loader.version());
            }
            Report::Payload(outcome, watch.status(platform.now()))
        }
        other => return watch.status(platform.now()).respond(other, out),
    };
    report.encode(out).len()
}
