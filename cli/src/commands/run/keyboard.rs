//! Carries standard input to the console.
//!
//! A terminal is put in raw mode, so that Ctrl-C reaches the guest, and Ctrl-A X quits. Any other
//! input is held back until it is released, since a booting guest would lose it.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use anyhow::{Context, Result, ensure};
use bartizan_process::cleanup::CleanupGuard;
use bartizan_process::progress;

const CTRL_A: u8 = 1;

/// The link from standard input to the console. Dropping it restores the terminal.
pub struct Keyboard {
    released: Arc<OnceLock<()>>,
    quit: Arc<AtomicBool>,
    typing: Arc<AtomicBool>,
    _restorer: Option<CleanupGuard>,
}

/// The console's input, which notes that it is used.
struct Input {
    console: io::PipeWriter,
    typing: Arc<AtomicBool>,
}

impl Write for Input {
    fn write(&mut self, keys: &[u8]) -> io::Result<usize> {
        self.typing.store(true, Ordering::Relaxed);
        self.console.write(keys)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.console.flush()
    }
}

impl Keyboard {
    pub fn attach(console: io::PipeWriter) -> Result<Self> {
        let is_terminal = io::stdin().is_terminal();
        let keyboard = Self {
            released: Arc::default(),
            quit: Arc::default(),
            typing: Arc::default(),
            _restorer: is_terminal.then(make_raw).transpose()?,
        };
        let typing = keyboard.typing.clone();
        let mut console = Input { console, typing };
        if is_terminal {
            progress("Running", "in QEMU; Ctrl-A then X quits");
            let quit = keyboard.quit.clone();
            thread::spawn(move || quit.store(relay_keys(console), Ordering::Relaxed));
        } else {
            let released = keyboard.released.clone();
            thread::spawn(move || {
                released.wait();
                io::copy(&mut io::stdin(), &mut console)
            });
        }
        Ok(keyboard)
    }

    /// Lets through input that does not come from a terminal.
    pub fn release(&self) {
        self.released.get_or_init(|| ());
    }

    /// Whether anything has been typed since the last call.
    pub fn take_typing(&self) -> bool {
        self.typing.swap(false, Ordering::Relaxed)
    }

    /// Whether the user has typed Ctrl-A X.
    pub fn wants_to_quit(&self) -> bool {
        self.quit.load(Ordering::Relaxed)
    }
}

/// Returns whether it stopped because the user wants to quit.
fn relay_keys(mut console: Input) -> bool {
    // Writing has its own thread so that quitting works when the guest has stopped reading.
    let (sender, keys) = mpsc::channel();
    thread::spawn(move || keys.iter().try_for_each(|key| console.write_all(&[key])));
    let mut typed = io::stdin().lock().bytes().map_while(Result::ok);
    while let Some(key) = typed.next() {
        let escaped = if key == CTRL_A { typed.next() } else { None };
        if let Some(b'x' | b'X') = escaped {
            return true;
        }
        // This fails once QEMU has ended, which the run notices by itself.
        let _ = sender.send(escaped.unwrap_or(key));
    }
    false
}

/// Makes the terminal's input raw, and returns what puts it back.
fn make_raw() -> Result<CleanupGuard> {
    let stty = |arguments: &str| -> Result<String> {
        let mut stty = Command::new("stty");
        let stty = stty.args(arguments.split(' ')).stdin(Stdio::inherit());
        let output = stty.output().context("cannot run stty")?;
        ensure!(output.status.success(), "cannot set up the terminal");
        Ok(String::from_utf8(output.stdout)?)
    };
    let terminal = io::stdin().as_fd().try_clone_to_owned()?;
    let saved = stty("-g")?;
    let restorer = CleanupGuard::new(r#"stty "$1" <&1"#, saved.trim().as_ref(), terminal.into())?;
    stty("-icanon -echo -isig -iexten -ixon -icrnl min 1 time 0")?;
    Ok(restorer)
}
