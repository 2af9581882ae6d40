//! A running system under a program's control, for tests, benchmarks and the demo.

mod framing;
mod gdb;
mod report;
mod shell;
mod transcript;

use std::collections::BTreeSet;
use std::io::{PipeWriter, Write};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use bartizan_emulator::session::{Event, PANIC, POWER_CUT, Session};
use bartizan_pack::{Image, System};

use crate::turn::Turn;
use gdb::Stub;
pub use gdb::{Paused, Trap};
pub use shell::Output;
use shell::Shell;
pub use transcript::Transcript;
use transcript::line_with;

/// A session, with a record of what it has printed. QEMU ends when it is dropped.
///
/// Every wait fails when [`timeout`](Self::timeout) runs out, when QEMU ends, or when the
/// hypervisor panics.
pub struct Machine {
    /// How long one wait may take.
    pub timeout: Duration,
    /// Whether lines are printed as waits come across them.
    pub echo: bool,
    session: Session,
    keyboard: Option<PipeWriter>,
    transcript: Transcript,
    ended: Option<ExitStatus>,
    may_panic: bool,
    last_failure: Option<String>,
    deadline: Option<Instant>,
    /// How much of the console and of the proxy's log `expect` has passed.
    console_read: usize,
    proxy_read: usize,
    shell: Shell,
    stub: Option<Stub>,
    stopped_cores: BTreeSet<u32>,
    /// Whether it prints the end of its transcript when it is dropped.
    pub(crate) reports: bool,
    /// Last, so that QEMU has ended before the next machine starts.
    pub(crate) turn: Option<Turn>,
}

impl Machine {
    /// Takes control of `session`.
    pub fn new(mut session: Session) -> Self {
        Self {
            timeout: Duration::from_secs(120),
            deadline: None,
            echo: false,
            keyboard: session.take_keyboard().ok(),
            session,
            transcript: Transcript::default(),
            ended: None,
            may_panic: false,
            last_failure: None,
            console_read: 0,
            proxy_read: 0,
            shell: Shell::default(),
            stub: None,
            stopped_cores: BTreeSet::new(),
            reports: false,
            turn: None,
        }
    }

    /// Has QEMU killed after `time`, whether or not anything is being waited for.
    pub fn set_deadline(&mut self, time: Duration) {
        self.deadline = Some(Instant::now() + time);
        self.session.set_deadline(time);
    }

    /// The processes and their network.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The system that is running, and so its layout.
    pub fn system(&self) -> &System {
        self.session.system()
    }

    /// The image that was booted.
    pub fn image(&self) -> &Image {
        self.session.image()
    }

    /// Everything printed so far.
    pub fn transcript(&mut self) -> &Transcript {
        while let Ok(true) = self.receive(Duration::ZERO) {}
        &self.transcript
    }

    /// The console so far.
    pub fn console(&mut self) -> &str {
        self.transcript().console()
    }

    /// The proxy's log so far.
    pub fn proxy_log(&mut self) -> &str {
        self.transcript().proxy()
    }

    /// Records one event, and returns whether there was any output.
    fn receive(&mut self, timeout: Duration) -> Result<bool> {
        let before = self.transcript.merged().len();
        match self.session.next_event(timeout)? {
            Event::Console(bytes) => self.transcript.add_console(&bytes),
            Event::Proxy(line) => self.transcript.add_proxy(&line),
            Event::Qemu(line) => self.transcript.add_qemu(&line),
            Event::Quiet => return Ok(false),
            Event::Ended(status) => {
                self.ended = Some(status);
                return Ok(false);
            }
        }
        if self.echo {
            print!("{}", &self.transcript.merged()[before..]);
        }
        Ok(true)
    }

    fn wait<T>(&mut self, what: &str, mut found: impl FnMut(&Self) -> Option<T>) -> Result<T> {
        /// How often a condition that is not about the transcript gets another look.
        const POLL: Duration = Duration::from_millis(50);
        let start = Instant::now();
        let failure = loop {
            if let Some((line, _)) = line_with(self.transcript.console(), PANIC)
                && !self.may_panic
            {
                break format!("the hypervisor died ({line})");
            }
            if let Some(value) = found(self) {
                return Ok(value);
            }
            if let Some(status) = self.ended {
                break match self.deadline {
                    Some(end) if end <= Instant::now() => "the run's deadline passed".to_owned(),
                    _ => format!("QEMU ended ({status})"),
                };
            }
            if start.elapsed() > self.timeout {
                break format!("{:?} passed", self.timeout);
            }
            // Output comes a few bytes at a time, so take a batch of it between looks.
            let mut timeout = POLL;
            for _ in 0..1000 {
                if !self.receive(std::mem::take(&mut timeout))? {
                    break;
                }
            }
        };
        Err(self.fail(&failure, what))
    }

    /// The error of a wait for `what`.
    fn fail(&mut self, failure: &str, what: &str) -> Error {
        let tail = self.transcript().tail(30);
        let cause = format!("{failure} while waiting for {what}");
        let cause = self.last_failure.insert(cause);
        anyhow!("{cause}. The last lines were:\n{tail}")
    }

    /// Why the latest wait or [`run`](Self::run) that failed did so.
    pub fn last_failure(&self) -> Option<&str> {
        self.last_failure.as_deref()
    }

    /// Waits until `found` returns something. `what` describes that in an error.
    pub fn wait_until<T>(
        &mut self,
        what: &str,
        mut found: impl FnMut(&Transcript) -> Option<T>,
    ) -> Result<T> {
        self.wait(what, |machine| found(&machine.transcript))
    }

    /// The first whole line on the console that contains `text`, however long ago it came.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        Ok(self.line(Transcript::console, 0, text)?.0)
    }

    /// As [`wait_for`](Self::wait_for), but later than the line that this last returned.
    pub fn expect(&mut self, text: &str) -> Result<String> {
        let (line, end) = self.line(Transcript::console, self.console_read, text)?;
        self.console_read = end;
        Ok(line)
    }

    /// As [`wait_for`](Self::wait_for), in the proxy's log.
    pub fn wait_for_proxy(&mut self, text: &str) -> Result<String> {
        Ok(self.line(Transcript::proxy, 0, text)?.0)
    }

    /// As [`expect`](Self::expect), in the proxy's log.
    pub fn expect_proxy(&mut self, text: &str) -> Result<String> {
        let (line, end) = self.line(Transcript::proxy, self.proxy_read, text)?;
        self.proxy_read = end;
        Ok(line)
    }

    fn line(
        &mut self,
        stream: fn(&Transcript) -> &str,
        from: usize,
        text: &str,
    ) -> Result<(String, usize)> {
        self.wait_until(&format!("{text:?}"), |transcript| {
            let (line, end) = line_with(&stream(transcript)[from..], text)?;
            Some((line.to_owned(), from + end))
        })
    }

    /// Lets the machine run for a `time`.
    pub fn idle(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        self.wait("time to pass", |_| (Instant::now() >= end).then_some(()))
    }

    /// Waits for QEMU to end.
    pub fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        self.wait("QEMU to end", |machine| machine.ended)
    }

    /// Waits for the hypervisor to panic, and returns its whole report. That then fails no wait.
    pub fn last_words(&mut self) -> Result<String> {
        self.may_panic = true;
        self.wait_until("the report of a panic", |transcript| {
            let report = &transcript.console()[transcript.console().find(PANIC)?..];
            Some(report[..line_with(report, "backtrace:")?.1].to_owned())
        })
    }

    /// Types on the console.
    pub fn send(&mut self, keys: impl AsRef<[u8]>) -> Result<()> {
        self.shell = Shell::Busy(self.console().len());
        let keyboard = self.keyboard.as_mut().context("the keyboard is in use")?;
        (keyboard.write_all(keys.as_ref())).context("cannot type, as QEMU has ended")
    }

    /// Cuts a release's power, and waits until its board is booting again.
    pub fn cut_power(&mut self) -> Result<()> {
        self.stub = None;
        self.session.cut_power()?;
        self.expect(POWER_CUT)?;
        self.proxy_read = self.transcript.proxy().len();
        Ok(())
    }

    /// Kills the proxy, giving it no chance to tidy up.
    pub fn kill_proxy(&mut self) -> Result<()> {
        self.session.kill_proxy()
    }

    /// Starts a proxy with the same keys and arguments, after killing any that is running.
    pub fn restart_proxy(&mut self) -> Result<()> {
        self.session.restart_proxy()
    }

    /// Stops every core until the result is dropped.
    pub fn pause(&mut self) -> Result<Paused<'_>> {
        let stub = match self.stub.take() {
            Some(stub) => stub,
            None => {
                let socket = self.session.debug_socket();
                let stream = self.wait("QEMU's gdb stub", |_| {
                    std::os::unix::net::UnixStream::connect(&socket).ok()
                })?;
                Stub::attach(stream, self.timeout)?
            }
        };
        let cores = 0..self.session.system().cores();
        let running = cores.filter(|core| !self.stopped_cores.contains(core));
        self.stub.insert(stub).pause(running.collect())
    }

    /// Reads physical memory.
    pub fn read_memory(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.pause()?.read_memory(address, length)
    }

    /// Writes physical memory behind every core's back, as a stray DMA would.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.pause()?.write_memory(address, bytes)
    }

    /// Flips one bit, from 0 to 7, of the byte at a physical address.
    pub fn flip_bit(&mut self, address: u64, bit: u32) -> Result<()> {
        let mask = 1u8.checked_shl(bit).context("a byte has bits 0 to 7")?;
        let mut paused = self.pause()?;
        let byte = paused.read_memory(address, 1)?[0];
        paused.write_memory(address, &[byte ^ mask])
    }

    /// Freezes a physical core while the others run on.
    ///
    /// A core at work in the hypervisor may hold a lock that the others need, so it gets five
    /// seconds to return to its guest or fall asleep.
    pub fn stop_core(&mut self, core: u32) -> Result<()> {
        let limit = Instant::now() + Duration::from_secs(5);
        while !self.stopped_cores.contains(&core) {
            let mut paused = self.pause()?;
            if limit < Instant::now() || !paused.is_at_work_in_hypervisor(core)? {
                paused.leave_stopped(core);
                drop(paused);
                self.stopped_cores.insert(core);
            } else {
                drop(paused);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Undoes [`stop_core`](Self::stop_core).
    pub fn resume_core(&mut self, core: u32) -> Result<()> {
        self.stopped_cores.remove(&core);
        self.pause().map(drop)
    }

    /// Waits for the sample RTOS's next report, and checks that it has yet to miss a period.
    pub fn assert_rtos_on_time(&mut self) -> Result<()> {
        let from = self.console().len();
        let report = self.wait_until("a report", |transcript| {
            let (_, rest) = transcript.console()[from..].split_once("[rtos] periods")?;
            Some(rest.split_once('\n')?.0.to_owned())
        })?;
        assert!(report.contains("missed 0,"), "{report}");
        Ok(())
    }

    /// Runs `bartizan` or `bartizan-proxy` in the session's folder, as its proxy's operator.
    pub fn operate(&mut self, program: &str, words: &str) -> Result<(Option<i32>, String)> {
        let log = self.proxy_log().to_owned();
        let address = log
            .rsplit("http://")
            .next()
            .and_then(|rest| rest.split('/').next());
        let mut command = std::process::Command::new(bartizan_workspace::build(program, program)?);
        command
            .current_dir(self.session().folder())
            .args(words.split(' '));
        command
            .env("BARTIZAN_ADMIN", address.unwrap_or_default())
            .env("BARTIZAN_TOKEN_FILE", bartizan_emulator::session::TOKEN);
        let output = command.output()?;
        Ok((
            output.status.code(),
            String::from_utf8([output.stdout, output.stderr].concat())?,
        ))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.reports {
            let failure = self.last_failure.take();
            // The test runner shows this only if the test fails.
            println!("{}", report::of(failure.as_deref(), self.transcript()));
        }
    }
}
