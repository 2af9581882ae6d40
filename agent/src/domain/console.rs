//! `domain console`: joins this terminal to another domain's console.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{self, OutputFlags, SetArg, Termios};

use super::manager;
use crate::control::named;
use crate::{port, say};

/// Ctrl-].
const DETACH: u8 = 0x1D;
/// How long output is still shown once piped input has ended.
const LINGER: Duration = Duration::from_secs(1);
/// How many reads may wait for a domain that takes no input, before even [`DETACH`] goes unseen.
const TYPE_AHEAD: usize = 4096;

/// Passes every key on, until it is dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Result<Self> {
        let usual = termios::tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        termios::cfmakeraw(&mut raw);
        // A bare-metal program may end its lines with a line feed alone.
        raw.output_flags |= OutputFlags::OPOST | OutputFlags::ONLCR;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}

/// Shows the console of the domain `name` and types on it, until the user detaches.
pub fn attach(name: &str) -> Result<()> {
    let Some(device) = port::all()?.remove(&format!("console.{name}")) else {
        named(manager()?.domains(), name)?;
        bail!(
            "`{name}` has no console here: the base attaches to domains with `attachable = true`"
        );
    };
    let output = match port::open(&device) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            bail!("another process is attached to `{name}`")
        }
        opened => opened.with_context(|| format!("cannot open {}", device.display()))?,
    };
    let mut input = output.try_clone()?;

    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let terminal = io::stdin()
        .is_terminal()
        .then(RawTerminal::enter)
        .transpose()?;
    let is_terminal = terminal.is_some();
    if is_terminal {
        say!("attached to `{name}`; Ctrl-] detaches");
    }

    let (end, ended) = mpsc::channel();
    let (keys, typed) = mpsc::sync_channel::<Vec<u8>>(TYPE_AHEAD);
    spawn(&end, move || Ok(signals.wait().map(drop)?));
    spawn(&end, move || show(&output));
    spawn(&end, move || {
        typed.iter().try_for_each(|keys| input.write_all(&keys))?;
        thread::sleep(LINGER);
        Ok(())
    });
    thread::spawn(move || {
        if let Some(outcome) = read_keys(&keys, is_terminal).transpose() {
            let _ = end.send(outcome);
        }
    });
    let outcome = ended.recv()?;
    if is_terminal {
        io::stderr().write_all(b"\n")?;
    }
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.with_context(|| format!("the console of `{name}` has failed")),
    }
}

/// Runs `work` in a thread. The first of them to finish ends the attachment.
fn spawn(end: &Sender<io::Result<()>>, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
    let end = end.clone();
    thread::spawn(move || end.send(work()));
}

fn show(console: &File) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        match port::read(console, &mut buffer)? {
            0 => return Err(ErrorKind::NotConnected.into()),
            length => io::stdout().write_all(&buffer[..length])?,
        }
        io::stdout().flush()?;
    }
}

/// Returns `Some` if the user detaches, and `None` at the end of the input.
fn read_keys(keys: &SyncSender<Vec<u8>>, is_terminal: bool) -> io::Result<Option<()>> {
    let mut buffer = [0; 256];
    loop {
        let length = io::stdin().read(&mut buffer)?;
        let typed = &buffer[..length];
        if is_terminal && typed.contains(&DETACH) {
            return Ok(Some(()));
        }
        if typed.is_empty() || keys.send(typed.to_vec()).is_err() {
            return Ok(None);
        }
    }
}
