//! Ends a run whose system can only crash, with the crash's own words.
//!
//! The hypervisor restarts a Linux that panics, as a device needs. At a desk that is an endless loop,
//! in which the cause scrolls by.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bartizan_abi::crash;
use bartizan_abi::detail::Detail;
use bartizan_pack::{Role, System};

/// This many failed boots in a row, with nobody typing, are taken to go on for ever.
pub const LOOP: u32 = 3;
/// The last line of a halted kernel counts after this much silence, since a program may be showing a log.
const HALT_SILENCE: Duration = Duration::from_secs(5);
/// The most of a line that is kept.
const LONGEST_LINE: usize = 4096;
const SILENT: &str = "it restarted without a word on its console";

/// Reads the console for crashes.
pub struct Crashes {
    domains: Vec<Boots>,
    /// How many crashes in a row end the run.
    limit: u32,
    line: Vec<u8>,
    verdict: Option<String>,
    notices: Vec<String>,
    /// What to say of the last domain that has ended, unless it powered off.
    last_stop: Option<String>,
}

/// What one domain has been doing.
#[derive(Default)]
struct Boots {
    name: String,
    is_base: bool,
    is_linux: bool,
    /// The run is of no use without it. A bare-metal guest is left to its `max_restarts`.
    is_vital: bool,
    /// How many boots in a row have failed.
    failures: u32,
    this: Boot,
}

#[derive(Default)]
struct Boot {
    last_line: Option<Vec<u8>>,
    cause: Option<Detail>,
    halted: Option<Instant>,
    /// Somebody has typed, and so may have asked for the crash.
    is_attended: bool,
}

impl Crashes {
    /// Ends the run when `limit` boots in a row have crashed.
    pub fn new(system: &System, limit: u32) -> Self {
        let domains = system.domains().iter().map(|domain| Boots {
            name: domain.name.clone(),
            is_base: domain.role == Role::Base,
            is_linux: domain.is_linux(),
            is_vital: domain.role == Role::Base || system.base().is_none() && domain.is_linux(),
            ..Boots::default()
        });
        Self {
            domains: domains.collect(),
            limit,
            line: Vec::new(),
            verdict: None,
            notices: Vec::new(),
            last_stop: None,
        }
    }

    /// Takes bytes from the console.
    pub fn console(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte == b'\n' {
                let line = std::mem::take(&mut self.line);
                self.read(line.trim_ascii_end());
            } else if self.line.len() < LONGEST_LINE {
                self.line.push(byte);
            }
        }
    }

    /// Notes that somebody has typed on the console.
    pub fn attend(&mut self) {
        let vital = self.domains.iter_mut().filter(|domain| domain.is_vital);
        vital.for_each(|domain| domain.this.is_attended = true);
    }

    /// Fails if the run should end. Otherwise returns what there is to say of other domains.
    pub fn judge(&mut self, now: Instant) -> Result<Vec<String>> {
        if let Some(verdict) = &self.verdict {
            bail!("{verdict}");
        }
        for domain in self.domains.iter().filter(|domain| domain.is_vital) {
            if let (Some(since), Some(cause)) = (domain.this.halted, domain.this.cause)
                && now >= since + HALT_SILENCE
                && self.line.is_empty()
            {
                bail!("`{}` has crashed and halted: {cause}", domain.name);
            }
        }
        Ok(std::mem::take(&mut self.notices))
    }

    /// Fails if the run has ended because its last domain stopped on a fault.
    pub fn judge_end(&self) -> Result<()> {
        self.last_stop.iter().try_for_each(|stop| bail!("{stop}"))
    }

    fn read(&mut self, line: &[u8]) {
        if let Some(message) = line.strip_prefix(b"[hv] ") {
            return self.read_log(&String::from_utf8_lossy(message));
        }
        let tagged = self.domains.iter_mut().find_map(|domain| {
            let text = line.strip_prefix(format!("[{}] ", domain.name).as_bytes())?;
            Some((domain, text))
        });
        if let Some((domain, text)) = tagged {
            domain.read(text);
        } else if let Some(base) = self.domains.iter_mut().find(|domain| domain.is_base) {
            base.read(line);
        }
    }

    fn read_log(&mut self, message: &str) {
        for domain in &mut self.domains {
            if message.starts_with(&format!("fault in {} on ", domain.name)) {
                domain.this.cause = Some(Detail::new(message));
            } else if message.strip_suffix(" powered off") == Some(&domain.name) {
                self.last_stop = None;
            } else if message.strip_suffix(" stopped") == Some(&domain.name) {
                let cause = domain.this.cause.take();
                self.last_stop =
                    cause.map(|cause| format!("`{}` has stopped: {cause}", domain.name));
            } else if message.strip_suffix(" restarting") == Some(&domain.name) {
                match (domain.restart(self.limit), domain.is_vital) {
                    (Some(news), true) => _ = self.verdict.get_or_insert(news),
                    (news, _) => self.notices.extend(news),
                }
            }
        }
    }
}

impl Boots {
    fn read(&mut self, line: &[u8]) {
        if !self.is_linux || line.is_empty() {
            return;
        }
        let previous = self.this.last_line.replace(line.to_vec());
        self.this.cause = crash::cause(&previous.unwrap_or_default(), line).or(self.this.cause);
        self.this.halted = crash::is_halt(line).then(Instant::now);
    }

    /// Ends a boot. If that makes `limit` failures in a row, returns what to say.
    fn restart(&mut self, limit: u32) -> Option<String> {
        let boot = std::mem::take(&mut self.this);
        let is_silent = self.is_linux && self.is_vital && boot.last_line.is_none();
        let (cause, limit) = match boot.cause {
            Some(cause) if !boot.is_attended => (cause, limit),
            // Once may be an operator's restart.
            None if is_silent => (Detail::new(SILENT), LOOP),
            _ => {
                self.failures = 0;
                return None;
            }
        };
        self.failures = self.failures.saturating_add(1);
        let name = &self.name;
        let count = self.failures;
        (count == limit || count > limit && self.is_vital).then(|| match count {
            1 => format!("`{name}` has crashed: {cause}"),
            _ => format!("`{name}` has crashed in {count} boots in a row: {cause}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PANIC: &str = "[ 1.5] Kernel panic - not syncing: no root\r\n[ 1.6] Call trace:\r\n";
    const RESTART: &str = "[hv] linux restarting\r\n[hv] linux started\r\n";

    fn crashes() -> Crashes {
        let text = "board = 'qemu-virt'
            domain.linux = { role = 'base', kernel = 'debian:6.1', memory = '128MiB', cores = [0] }
            domain.other = { kernel = 'debian:6.1', memory = '128MiB', cores = [1] }";
        Crashes::new(&System::parse(text, "system.toml").unwrap(), LOOP)
    }

    fn play(crashes: &mut Crashes, console: &str) -> Result<Vec<String>, String> {
        crashes.console(console.as_bytes());
        let later = Instant::now() + HALT_SILENCE;
        crashes.judge(later).map_err(|error| error.to_string())
    }

    #[test]
    fn only_crashes_in_a_row_that_nobody_asked_for_end_a_run() {
        let mut crashes = crashes();
        let boot = format!("{PANIC}{RESTART}");
        let twice = boot.repeat(2);
        let broken = format!("{twice}reboot: Restarting system\r\n{RESTART}{twice}");
        assert_eq!(play(&mut crashes, &broken), Ok(vec![]));
        crashes.attend();
        assert_eq!(play(&mut crashes, &boot.repeat(3)), Ok(vec![]));
        let told = "`linux` has crashed in 3 boots in a row: Kernel panic - not syncing: no root";
        assert_eq!(play(&mut crashes, &boot), Err(told.into()));
    }

    #[test]
    fn faults_and_silent_restarts_are_crashes_too() {
        let fault = "fault in linux on core 0: bus error, address 0x0, pc 0x4";
        for (boot, cause) in [(&*format!("[hv] {fault}\r\n"), fault), ("", SILENT)] {
            let error = play(&mut crashes(), &format!("{boot}{RESTART}").repeat(3));
            assert!(error.unwrap_err().ends_with(cause));
        }
    }

    #[test]
    fn another_domains_loop_is_told_of_once_and_the_run_goes_on() {
        let boot = format!("[other] {PANIC}[hv] other restarting\r\n");
        let notices = play(&mut crashes(), &boot.repeat(5)).unwrap();
        assert!(matches!(&notices[..], [only] if only.starts_with("`other` has crashed in 3")));
    }

    #[test]
    fn a_fault_fails_a_run_only_if_no_domain_powers_off_after_it() {
        let mut crashes = crashes();
        crashes.console(b"[hv] fault in other on core 1: bus error\r\n[hv] other stopped\r\n");
        assert!(crashes.judge_end().is_err());
        crashes.console(b"[hv] linux powered off\r\n");
        assert!(crashes.judge_end().is_ok());
    }

    #[test]
    fn a_halted_kernel_ends_a_run_but_a_log_of_one_does_not() {
        let last = "[ 2.0] ---[ end Kernel panic - not syncing: no root ]---\r\n";
        assert!(play(&mut crashes(), &format!("{last}linux# ")).is_ok());
        assert!(play(&mut crashes(), &format!("{last}more\r\n")).is_ok());
        let told = "`linux` has crashed and halted: Kernel panic - not syncing: no root";
        let console = format!("{last}[other] tick\r\n");
        assert_eq!(play(&mut crashes(), &console), Err(told.into()));
    }
}
