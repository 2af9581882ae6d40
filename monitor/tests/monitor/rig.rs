//! A monitor on a scripted platform, with the agent's and the proxy's ends of a real link.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use bartizan_abi::bundle::CHUNK;
use bartizan_abi::call::Error;
use bartizan_abi::detail::Detail;
use bartizan_abi::identity::{self, Identity, Key};
use bartizan_abi::image::{PAGE, Span};
use bartizan_abi::mailbox::{BaselineOutcome, Buffer, Frame, ToAgent, ToMonitor};
use bartizan_abi::measure::{Digest, State};
use bartizan_abi::monitor::{Config, PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, PayloadHeader};
use bartizan_abi::payload::{self, FleetKey};
use bartizan_abi::policy::{MAX_FILE, MAX_LINE, Outcome};
use bartizan_abi::wire::{Finding, Introduction, Report, Request, Status};
use bartizan_link::{Channel, Responder, public_key};
use bartizan_monitor_runtime::{Exit, Instant, Job, Machine, Monitor, Platform, StartError};
use ed25519_dalek::SigningKey;
use zerocopy::IntoBytes;

use crate::card::Card;

pub const PERIOD: Duration = Duration::from_millis(500);
/// How long the payload takes over a job: several slices.
pub const JOB: Duration = Duration::from_millis(35);
pub const TIME_LIMIT: Duration = Duration::from_secs(30);
pub const FLEET_KEY: FleetKey = [8; 32];
const PROXY_SECRET: Key = [7; 32];
pub const CONNECTION: u32 = 0x1234;

pub fn config() -> Config {
    let mut config = Config::new(0, 0).unwrap();
    config.introduction = Introduction::SOLE;
    config.period_ms = PERIOD.as_millis() as u64;
    config.time_limit_ms = TIME_LIMIT.as_millis() as u64;
    config.signers[1] = signer().verifying_key().to_bytes();
    config.signers[0] = SigningKey::from_bytes(&[6; 32]).verifying_key().to_bytes();
    let identity = Identity {
        device_secret: [9; 32],
        proxy_public: public_key(&PROXY_SECRET),
        fleet_key: FLEET_KEY,
        route: bartizan_abi::route::Route::LINK,
    };
    config.identity[..identity::LENGTH].copy_from_slice(&identity.encode());
    config.seed = std::array::from_fn(|index| index as u8);
    config
}

pub fn signer() -> SigningKey {
    SigningKey::from_bytes(&[5; 32])
}

/// A payload's memory: two pages, after `edit` to its header.
pub fn image(edit: impl FnOnce(&mut PayloadHeader)) -> Vec<u8> {
    let [code, data] = [1, 2].map(|pages| PAYLOAD.start + pages * PAGE);
    let mut header = PayloadHeader {
        magic: PAYLOAD_MAGIC,
        version: PAYLOAD_VERSION,
        code,
        entry: code,
        data,
        end: data,
        name: [b'p'; _],
        reference_format: 1,
    };
    edit(&mut header);
    let mut image = header.as_bytes().to_vec();
    image.resize(2 * PAGE as usize, 0xC0);
    image
}

pub fn sealed(version: u64) -> Vec<u8> {
    bartizan_loader::seal(&image(|_| ()), version, &signer(), &FLEET_KEY).unwrap()
}

/// Starts a monitor whose boot image has version 5 of the payload.
pub fn monitor(config: &mut Config, platform: &mut FakePlatform) -> Result<Monitor, StartError> {
    let mut staging = sealed(5);
    config.payload_length = staging.len() as u64;
    staging.resize(payload::MAX_FILE, 0);
    let policy = vec![0; MAX_FILE].leak().try_into().unwrap();
    let is_release = platform.card.is_some();
    let chunk = is_release.then(|| vec![0; CHUNK].leak().try_into().unwrap());
    Monitor::new(
        config,
        policy,
        staging.leak().try_into().unwrap(),
        chunk,
        platform,
    )
}

#[derive(Default)]
pub struct FakePlatform {
    pub now: Instant,
    pub generation: u64,
    pub alarms: VecDeque<Finding>,
    pub inbox: VecDeque<Vec<u8>>,
    /// Received whenever `inbox` is empty.
    pub flood: Option<Vec<u8>>,
    pub sent: VecDeque<Vec<u8>>,
    pub mailbox_full: bool,
    /// The domain has resumed from a suspend, and the runtime has yet to learn of it.
    pub has_resumed: bool,
    pub jobs: Vec<(Instant, Job)>,
    /// What is left of the job in hand.
    pub work: Duration,
    /// How the payload's next runs end, in place of working.
    pub exits: VecDeque<Exit>,
    /// The generation that the payload's next run ends in.
    pub reset_under_payload: Option<u64>,
    pub asleep: Duration,
    pub log: Vec<String>,
    /// The tables that the hypervisor was given, with their versions.
    pub policies: Vec<(Vec<u8>, u64)>,
    /// What the hypervisor says to the next one, in place of loading it.
    pub refusal: Option<Result<Outcome, Error>>,
    /// A line that the audit log never runs out of.
    pub audit: Option<String>,
    /// The policy forbids new payloads.
    pub denies_payloads: bool,
    /// Each payload that has been installed.
    pub installed: Vec<Vec<u8>>,
    pub is_erased: bool,
    /// Each generation whose code was to be protected.
    pub enforced: Vec<u64>,
    /// The digest of each payload that was admitted.
    pub measured: Vec<Digest>,
    /// The argument of each request to list everything anew.
    pub relistings: Vec<bool>,
    /// For each release, whether it was to restart the relay.
    pub releases: Vec<bool>,
    /// All that the watched domain has printed.
    pub console: String,
    /// A release has one.
    pub card: Option<Card>,
    /// The measurement list, and how many entries found no room in it.
    pub list: Vec<u8>,
    pub lost: u64,
}

impl Platform for FakePlatform {
    fn now(&self) -> Instant {
        self.now
            + self
                .card
                .as_ref()
                .map_or(Duration::ZERO, |card| card.waited)
    }

    fn generation(&mut self) -> u64 {
        self.generation
    }

    fn take_alarm(&mut self) -> Option<(Finding, Detail)> {
        Some((self.alarms.pop_front()?, Detail::NONE))
    }

    fn take_failure(&mut self, _: u64) -> Option<(u64, bartizan_abi::supervision::Failure)> {
        None
    }

    fn enforce(&mut self, _: Span, generation: u64) -> Result<(), Error> {
        self.enforced.push(generation);
        self.refusal
            .take()
            .map_or(Ok(()), |refusal| refusal.map(drop))
    }

    fn receive(&mut self, buffer: &mut Buffer) -> Result<usize, Error> {
        if std::mem::take(&mut self.has_resumed) {
            return Err(Error::Lost);
        }
        let datagram = self.inbox.pop_front().or_else(|| self.flood.clone());
        let datagram = datagram.ok_or(Error::Again)?;
        self.now += Duration::from_micros(500);
        assert!(self.now.as_secs() < 60, "it is stuck in the mailbox");
        let room = buffer.get_mut(..datagram.len()).ok_or(Error::Invalid)?;
        room.copy_from_slice(&datagram);
        Ok(datagram.len())
    }

    fn send(&mut self, datagram: &[u8]) -> Result<(), Error> {
        if std::mem::take(&mut self.has_resumed) {
            return Err(Error::Lost);
        }
        if self.mailbox_full {
            return Err(Error::Again);
        }
        self.sent.push_back(datagram.to_vec());
        Ok(())
    }

    fn load_policy(&mut self, table: &[u8], version: u64) -> Result<Outcome, Error> {
        self.refusal.take().unwrap_or_else(|| {
            self.policies.push((table.to_vec(), version));
            Ok(Outcome::LOADED)
        })
    }

    fn take_audit(&mut self, line: &mut [u8; MAX_LINE]) -> Option<usize> {
        let text = self.audit.as_ref()?;
        line[..text.len()].copy_from_slice(text.as_bytes());
        Some(text.len())
    }

    fn admit_payload(&mut self, file: &Digest) -> bool {
        self.measured
            .extend((!self.denies_payloads).then_some(file));
        !self.denies_payloads
    }

    fn read_state(&mut self) -> Option<State> {
        let entries = self.measured.len() as u64;
        Some(State {
            entries,
            bytes: self.list.len() as u64,
            lost: self.lost,
            ..State::default()
        })
    }

    fn retire(&mut self, digest: &Digest) -> Option<()> {
        self.measured.push(*digest);
        Some(())
    }

    fn list_anew(&mut self, each_path: bool) -> Option<u64> {
        self.relistings.push(each_path);
        Some(self.measured.len() as u64)
    }

    fn read_list(&mut self, offset: u64, into: &mut [u8]) -> Option<usize> {
        let rest = self
            .list
            .get(offset as usize..)
            .filter(|it| !it.is_empty())?;
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        Some(length)
    }

    fn control(&mut self, _: &mut [u8], _: usize) -> Option<usize> {
        None
    }

    fn read_console(&mut self, into: &mut [u8]) -> Option<(usize, u64)> {
        let length = self.console.len();
        into[..length].copy_from_slice(self.console.as_bytes());
        Some((length, length as u64))
    }

    fn release(&mut self, restart: bool) -> Result<(), Error> {
        self.releases.push(restart);
        Ok(())
    }

    fn install(&mut self, _: &PayloadHeader, image: &[u8]) {
        self.installed.push(image.to_vec());
        self.work = Duration::ZERO;
    }

    fn erase(&mut self) {
        self.is_erased = true;
    }

    fn assign(&mut self, job: Job) {
        assert_eq!(self.work, Duration::ZERO, "the payload is still busy");
        self.jobs.push((self.now, job));
        self.work = JOB;
    }

    fn run_payload(&mut self, deadline: Instant) -> Exit {
        self.generation = self.reset_under_payload.take().unwrap_or(self.generation);
        self.exits.pop_front().unwrap_or_else(|| {
            let worked = self.work.min(deadline - self.now);
            self.now += worked;
            self.work -= worked;
            match self.work {
                Duration::ZERO => Exit::Finished,
                _ => Exit::Preempted,
            }
        })
    }

    fn sleep(&mut self, deadline: Option<Instant>) {
        let waiting = !self.inbox.is_empty() && !self.mailbox_full || !self.alarms.is_empty();
        assert!(!waiting, "the doorbell will not ring again");
        // Waking early is always allowed, and lets a test act at any time.
        let slept = deadline.map_or(JOB, |deadline| JOB.min(deadline.saturating_sub(self.now)));
        self.now += slept;
        self.asleep += slept;
    }

    fn machine(&mut self) -> Option<&mut dyn Machine> {
        Some(self.card.as_mut()?)
    }

    fn log(&mut self, line: fmt::Arguments) {
        self.log.push(line.to_string());
    }
}

pub struct Rig {
    pub platform: FakePlatform,
    monitor: Monitor,
    channel: Option<Channel>,
}

impl Rig {
    /// Linux has booted and connected, but has not asked for a baseline.
    pub fn booted() -> Self {
        Self::configured(config())
    }

    pub fn configured(config: Config) -> Self {
        Self::on(FakePlatform::default(), config)
    }

    pub fn on(mut platform: FakePlatform, mut config: Config) -> Self {
        let monitor = monitor(&mut config, &mut platform).unwrap();
        platform.log.clear();
        let mut rig = Self {
            platform,
            monitor,
            channel: None,
        };
        rig.reboot();
        rig
    }

    pub fn watching() -> Self {
        let mut rig = Self::booted();
        assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
        rig
    }

    pub fn reboot(&mut self) {
        self.platform.generation = (self.platform.generation + 1) | 1;
        self.platform.sent.clear();
        self.connect();
    }

    pub fn connect(&mut self) {
        let mut out = [0; _];
        self.post(ToMonitor::Opened(CONNECTION));
        let first = self.next_frame();
        let first = Frame::new(&first).unwrap();
        let (responder, answer) =
            Responder::start(&PROXY_SECRET, [3; 32], first, &mut out).unwrap();
        self.post(ToMonitor::Frame(CONNECTION, answer));
        let last = self.next_frame();
        self.channel = Some(responder.finish(Frame::new(&last).unwrap()).unwrap().0);
    }

    pub fn run_until(&mut self, done: impl Fn(&FakePlatform) -> bool) {
        for _ in 0..100_000 {
            if done(&self.platform) {
                return;
            }
            self.monitor.turn(&mut self.platform);
            if let Some(card) = &mut self.platform.card {
                self.platform.now += std::mem::take(&mut card.waited);
            }
        }
        panic!("it never happened; the log is {:?}", self.platform.log);
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.platform.now + time;
        self.run_until(|platform| platform.now >= end);
    }

    /// Runs until the payload is part of the way through a job.
    pub fn run_into_job(&mut self) {
        self.run_until(|platform| !platform.work.is_zero());
    }

    pub fn post(&mut self, message: ToMonitor) {
        let datagram = message.encode(&mut [0; _]).to_vec();
        self.platform.inbox.push_back(datagram);
    }

    pub fn next_datagram(&mut self) -> Vec<u8> {
        self.run_until(|platform| !platform.sent.is_empty());
        self.platform.sent.pop_front().unwrap()
    }

    fn next_frame(&mut self) -> Vec<u8> {
        match ToAgent::decode(&self.next_datagram()) {
            Some(ToAgent::Frame(CONNECTION, frame)) => frame.bytes().to_vec(),
            other => panic!("expected a frame, not {other:?}"),
        }
    }

    /// Alerts that come first go through the channel, and are passed over.
    pub fn request_baseline(&mut self) -> BaselineOutcome {
        self.post(ToMonitor::TakeBaseline(77));
        loop {
            match ToAgent::decode(&self.next_datagram()) {
                Some(ToAgent::Baseline(77, answer)) => return answer,
                Some(ToAgent::Frame(_, frame)) => _ = self.open(frame.bytes()),
                other => panic!("expected an answer, not {other:?}"),
            }
        }
    }

    pub fn challenge(&mut self, nonce: u8) {
        self.ask(Request::Challenge([nonce; 32]));
    }

    pub fn ask(&mut self, request: Request<'_>) {
        let mut message = [0; _];
        let mut out = [0; _];
        let message = request.encode(&mut message);
        let frame = self.channel.as_mut().unwrap().seal(message, &mut out);
        self.post(ToMonitor::Frame(CONNECTION, frame));
    }

    fn decrypt(&mut self, frame: &[u8]) -> Vec<u8> {
        let channel = self.channel.as_mut().unwrap();
        let mut out = [0; _];
        channel
            .open(Frame::new(frame).unwrap(), &mut out)
            .unwrap()
            .to_vec()
    }

    fn open(&mut self, frame: &[u8]) -> Report {
        Report::decode(&self.decrypt(frame)).unwrap()
    }

    /// The next message for the proxy, still encoded.
    pub fn next_message(&mut self) -> Vec<u8> {
        let frame = self.next_frame();
        self.decrypt(&frame)
    }

    pub fn next_report(&mut self) -> Report {
        let frame = self.next_frame();
        self.open(&frame)
    }

    /// The status in the reply to a fresh challenge.
    pub fn heartbeat(&mut self) -> Status {
        self.challenge(0);
        loop {
            if let Report::Reply(_, status) = self.next_report() {
                return status;
            }
        }
    }
}
