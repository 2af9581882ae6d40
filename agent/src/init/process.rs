//! What init does for processes: starting them, reaping them, and ending them at shutdown.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_agent::PROMPT;
use nix::errno::Errno;
use nix::libc;
use nix::sys::reboot::RebootMode;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, setsid};

use super::services::Services;
use crate::wait::within;

/// How long processes have to act on each signal at shutdown.
const GRACE: Duration = Duration::from_secs(2);

/// Stands for every process but init.
const EVERYONE: Pid = Pid::from_raw(-1);

/// A shell adds this to the number of the signal that killed a process, to make its status.
pub const SIGNALLED: u8 = 128;

/// What ends a wait for a process.
pub enum Event {
    /// It ended, with this status as a shell would give it.
    Exited(u8),
    /// Someone ran `halt`, `poweroff` or `reboot`.
    Shutdown(RebootMode),
}

/// Holds init's signals back until it is ready for them. Linux drops those that init neither
/// blocks nor handles.
pub struct Supervisor {
    signals: SigSet,
    pub services: Services,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        use Signal::{SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2};
        let signals = SigSet::from_iter([SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2]);
        signals.thread_block().context("cannot block signals")?;
        let services = Services::default();
        Ok(Self { signals, services })
    }

    /// Sleeps until `child` ends or a shutdown is asked for, and meanwhile reaps orphans and
    /// restarts services.
    pub fn wait_for(&mut self, child: Pid) -> Result<Event> {
        loop {
            match self.signals.wait()? {
                Signal::SIGCHLD => {}
                Signal::SIGTERM => return Ok(Event::Shutdown(RebootMode::RB_AUTOBOOT)),
                // A halted domain would only hold on to its cores, so `halt` powers off too.
                _ => return Ok(Event::Shutdown(RebootMode::RB_POWER_OFF)),
            }
            let mut status = None;
            while let Some((pid, code)) = reap() {
                if pid == child {
                    status = Some(code);
                }
                self.services.ended(pid, code).unwrap_or_else(super::warn);
            }
            if let Some(status) = status {
                return Ok(Event::Exited(status));
            }
        }
    }
}

/// Collects one child that has ended.
///
/// This does not use `nix`, whose `waitpid` loses a child that a real-time signal killed.
#[expect(unsafe_code)]
fn reap() -> Option<(Pid, u8)> {
    let mut status = 0;
    // SAFETY: `status` is a live integer, and the only memory that the call writes.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let code = if libc::WIFSIGNALED(status) {
        i32::from(SIGNALLED) + libc::WTERMSIG(status)
    } else {
        libc::WEXITSTATUS(status)
    };
    (pid > 0).then_some((Pid::from_raw(pid), code as u8))
}

/// Asks every process to end, and kills those that do not.
pub fn end_all() {
    // An interactive shell ignores SIGTERM but not SIGHUP.
    for signals in [&[Signal::SIGTERM, Signal::SIGHUP][..], &[Signal::SIGKILL]] {
        for &signal in signals {
            // The only failure is that nobody is left.
            let _ = kill(EVERYONE, signal);
        }
        let all_gone = || {
            while reap().is_some() {}
            let left = waitpid(None, Some(WaitPidFlag::WNOHANG));
            (left == Err(Errno::ECHILD)).then_some(())
        };
        if within(GRACE, all_gone).is_some() {
            return;
        }
    }
}

/// Where programs are looked for.
pub const PATH: &str = "/sbin:/usr/sbin:/bin:/usr/bin";

/// Starts `command` in a session of its own, with no input.
pub fn spawn(command: &mut Command) -> Result<Pid> {
    start(command.stdin(Stdio::null()), false)
}

/// Starts `command` with the console as its controlling terminal, which job control needs.
pub fn spawn_on_console(command: &mut Command) -> Result<Pid> {
    // `/dev/console` cannot be a controlling terminal. The device behind it is listed last.
    let active = fs::read_to_string("/sys/class/tty/console/active").unwrap_or_default();
    let name = active.split_whitespace().last().unwrap_or("console");
    let path = format!("/dev/{name}");
    let terminal = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(&path)
        .with_context(|| format!("cannot open {path}"))?;
    command
        .env("PS1", PROMPT)
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal);
    start(command, true)
}

#[expect(unsafe_code)]
fn start(command: &mut Command, take_terminal: bool) -> Result<Pid> {
    let detach = move || {
        SigSet::empty().thread_set_mask()?;
        setsid()?;
        if take_terminal {
            // SAFETY: TIOCSCTTY takes a plain integer and touches no memory. If it fails, the
            // shell says that it has no job control, and runs.
            unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) };
        }
        Ok(())
    };
    // SAFETY: `detach` makes only system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
    let child = (command.env("PATH", PATH))
        .env("HOME", "/root")
        .spawn()
        .with_context(|| format!("cannot start {}", command.get_program().display()))?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}
