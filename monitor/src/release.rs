//! What a release's monitor does beside watching: it keeps its verdict and its backlog on the card, takes
//! updates, and ends a trial that has failed. `bartizan-update` decides what is written, and this module when.

use core::time::Duration;
use core::{fmt, mem};

use bartizan_abi::detail::Detail;
use bartizan_abi::identity::Identity;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::monitor::Config;
use bartizan_abi::update::{Outcome, Standing, Step};
use bartizan_abi::wire::MAX_MESSAGE;
use bartizan_update::{Buffer, Updater, identity};

use crate::backlog::Copier;
use crate::watch::Watch;
use crate::{Instant, Machine, Platform};

/// How long Linux gets to shut down before the board resets under it. systemd gives a unit half of this.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(180);
/// How often it is asked meanwhile, since its relay may be between two connections.
const ASK_PERIOD: Duration = Duration::from_secs(10);
/// How long a card that has failed is left alone.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Why a release's monitor will not start.
#[derive(Debug)]
pub enum StartError {
    /// The card or the counter stands in the way.
    Card(bartizan_update::StartError),
    /// There is no identity for this board.
    Identity(identity::Error),
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card(error) => error.fmt(f),
            Self::Identity(error) => error.fmt(f),
        }
    }
}

pub struct Release {
    updater: Updater,
    /// How long a trial lasts, and when this one ends.
    allowed: Duration,
    deadline: Instant,
    restart: Option<Restart>,
    /// The card has failed, and is tried again then.
    retry_at: Option<Instant>,
    copier: Copier,
    is_resetting: bool,
}

/// The wait for Linux to shut down.
struct Restart {
    /// The boot that is to end.
    generation: u64,
    ask_at: Instant,
    deadline: Instant,
}

pub(crate) fn machine(platform: &mut impl Platform) -> &mut dyn Machine {
    platform.machine().expect("a release has a card")
}

/// Repeats `work` while Linux has the card. The machine takes it by force in the end.
fn insist<T>(mut work: impl FnMut() -> Result<T, Outcome>) -> Result<T, Outcome> {
    loop {
        match work() {
            Err(Outcome::BUSY) => {}
            done => return done,
        }
    }
}

impl Release {
    /// Reads the card, and unseals the identity.
    pub fn start(
        config: &Config,
        seed: &[u8; 32],
        buffer: &'static mut Buffer,
        platform: &mut impl Platform,
    ) -> Result<(Self, Identity), StartError> {
        let allowed = Duration::from_millis(config.release.deadline_ms);
        let deadline = platform.now() + allowed;
        let board = machine(platform);
        let booted = board.booted();
        insist(|| board.claim_card()).map_err(|error| StartError::Card(error.into()))?;
        let started = Updater::start(&config.release, config.signers, booted, buffer, board);
        let started = started.map(|mut updater| (updater.identity(seed, board), updater));
        board.release_card();

        let (identity, updater) = started.map_err(StartError::Card)?;
        let mut release = Self {
            updater,
            allowed,
            deadline,
            restart: None,
            retry_at: None,
            copier: Copier::new(platform.now()),
            is_resetting: false,
        };
        let identity = identity.map_err(StartError::Identity);
        let identity = identity.inspect_err(|why| release.fail_trial(why, platform))?;
        let version = config.release.version;
        let trial = if booted.is_trial { ", on trial" } else { "" };
        platform.log(format_args!("release {version}{trial}"));
        Ok((release, identity))
    }

    /// Latches the verdict that the last boot left.
    pub fn restore_verdict(&self, watch: &mut Watch, platform: &mut impl Platform) {
        if let Some((finding, detail)) = self.updater.verdict() {
            platform.log(format_args!("the card holds an earlier boot's finding"));
            watch.latch_with(finding, detail, platform);
        }
    }

    /// What the proxy is told of the card, as each session starts.
    pub fn flags(&mut self) -> u8 {
        self.updater.backlog().flags()
    }

    /// Whether the verdict or the backlog waits for Linux to give up the card. The proxy's requests then
    /// stand back. Linux chooses when they arrive, and could have one take each claim that is forced.
    fn awaits_card(&self) -> bool {
        self.retry_at == Some(Instant::ZERO) || self.copier.awaits_card()
    }

    /// Encodes the response to `request` and returns its length, if it is about the backlog alone.
    pub fn respond_of_backlog(
        &mut self,
        request: ManagementRequest,
        platform: &mut impl Platform,
        out: &mut [u8; MAX_MESSAGE],
    ) -> Option<usize> {
        let entries = &mut [0; _];
        let response = match request {
            ManagementRequest::Backlog(from) if self.awaits_card() => {
                ManagementResponse::Backlog(Some(from), &[])
            }
            _ => (self.updater.backlog()).respond(request, entries, machine(platform))?,
        };
        Some(response.encode(out).len())
    }

    /// Carries out a step of the proxy's.
    pub fn respond(
        &mut self,
        step: Step<'_>,
        watch: &Watch,
        platform: &mut impl Platform,
    ) -> Standing {
        let was_trial = self.updater.is_trial();
        // The old release is coming back, so this one must not replace it.
        let step = if self.is_resetting { Step::Query } else { step };
        let needs_card = matches!(step, Step::Begin { .. } | Step::Chunk { .. } | Step::Commit);
        if needs_card && self.awaits_card() {
            return Standing {
                outcome: Outcome::BUSY,
                ..self.updater.respond(Step::Query, machine(platform))
            };
        }
        let standing = self.updater.respond(step, machine(platform));
        if was_trial && !self.updater.is_trial() {
            machine(platform).end_trial();
            platform.log(format_args!("release {} is committed", standing.running));
        }
        if self.updater.is_restarting() && self.restart.is_none() {
            let now = platform.now();
            platform.log(format_args!(
                "restarting, to try release {}",
                standing.version
            ));
            self.restart = Some(Restart {
                generation: watch.status(now).generation,
                ask_at: now,
                deadline: now + SHUTDOWN_TIMEOUT,
            });
        }
        standing
    }

    /// Whether to ask Linux to reboot now.
    pub fn take_reboot_request(&mut self, now: Instant) -> bool {
        let due = self
            .restart
            .as_mut()
            .filter(|restart| restart.ask_at <= now);
        due.map(|restart| restart.ask_at = now + ASK_PERIOD)
            .is_some()
    }

    /// Does whatever is due.
    pub fn tend(&mut self, watch: &Watch, platform: &mut impl Platform) {
        let now = platform.now();
        if self.is_resetting {
            return;
        }
        if self.retry_at.is_none_or(|at| at <= now) {
            let stored = self.store_verdict(watch, platform);
            let had_failed = self.retry_at.take().is_some_and(|at| at != Instant::ZERO);
            self.retry_at = stored.err().map(|error| match error {
                Outcome::BUSY => Instant::ZERO,
                _ => now + RETRY_PERIOD,
            });
            if let Some(error) = stored
                .err()
                .filter(|&it| it != Outcome::BUSY && !had_failed)
            {
                platform.log(format_args!("cannot store the verdict: {error}"));
            }
            // No reset may lose a finding that can still be stored.
            if stored == Err(Outcome::BUSY) {
                return;
            }
        }
        self.copier.tend(&mut self.updater.backlog(), platform);
        if let Some(cause) = watch.crashes.last_cause() {
            self.fail_trial(&format_args!("Linux failed: {cause}"), platform);
        }
        if self.deadline <= now {
            let seconds = self.allowed.as_secs();
            self.fail_trial(
                &format_args!("it was not admitted within {seconds} s"),
                platform,
            );
        }
        let generation = watch.status(now).generation;
        let is_due = |it: &mut Restart| it.generation != generation || it.deadline <= now;
        if let Some(restart) = self.restart.take_if(is_due) {
            match self.updater.prepare_trial(machine(platform)) {
                Ok(()) => self.reset(platform),
                // Whatever Linux does meanwhile has to reach the verdict first.
                Err(Outcome::BUSY) => {
                    self.restart = Some(Restart {
                        deadline: now,
                        ..restart
                    })
                }
                Err(error) => platform.log(format_args!("cannot try the new release: {error}")),
            }
        }
    }

    fn store_verdict(
        &mut self,
        watch: &Watch,
        platform: &mut impl Platform,
    ) -> Result<(), Outcome> {
        let verdict = watch.verdict();
        if verdict == self.updater.verdict() {
            return Ok(());
        }
        self.updater.store_verdict(verdict, machine(platform))
    }

    /// Brings the old release back, if this one is on trial.
    pub fn fail_trial(&mut self, cause: &dyn fmt::Display, platform: &mut impl Platform) {
        if !self.updater.is_trial() || self.is_resetting {
            return;
        }
        platform.log(format_args!("falling back: {cause}"));
        let cause = Detail::new(cause);
        if let Err(error) = insist(|| self.updater.give_up(cause, machine(platform))) {
            platform.log(format_args!("cannot store the cause: {error}"));
        }
        self.reset(platform);
    }

    fn reset(&mut self, platform: &mut impl Platform) {
        if !mem::replace(&mut self.is_resetting, true) {
            self.copier.finish(&mut self.updater.backlog(), platform);
            machine(platform).reset();
        }
    }

    /// When [`Self::tend`] or [`Self::take_reboot_request`] next has something to do by itself.
    pub fn next_due(&self, can_send: bool) -> Option<Instant> {
        let restart = self.restart.as_ref();
        let times = [
            self.retry_at,
            Some(self.copier.due()),
            self.updater.is_trial().then_some(self.deadline),
            restart.map(|it| it.deadline),
            restart.map(|it| it.ask_at).filter(|_| can_send),
        ];
        times
            .into_iter()
            .flatten()
            .min()
            .filter(|_| !self.is_resetting)
    }
}
