//! `bartizan-agent serve`: gives the ports stable names, carries the channels, and keeps a Linux
//! sandbox on as many CPUs as it has cores.
//!
//! A port admits one process at a time, and drops unread input when it is closed. A shell opens
//! and closes for each command, so a channel is shown as a raw pseudo-terminal, which does neither.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail};
use bartizan_abi::control::{CALLER, Status};
use nix::pty::openpty;
use nix::sys::termios::{self, SetArg};
use nix::unistd::ttyname;

use crate::control::{Control, LINK_DIR};
use crate::domain::{hotplug, is_sandbox};
use crate::{oom, port, print, say};

/// Printed once every name is in place.
const READY: &str = "ready";

type Reader = fn(&File, &mut [u8]) -> io::Result<usize>;

/// Serves until it is killed, or returns at once if the names are all that is needed.
pub fn run() -> Result<()> {
    oom::exempt().unwrap_or_else(|error| say!("the server {error:#}"));
    fs::create_dir_all(LINK_DIR).context(LINK_DIR)?;
    let mut carriers = Vec::new();
    for (name, device) in port::all()? {
        let named = if name.starts_with("channel.") {
            carry(&name, &device).map(|threads| carriers.extend(threads))
        } else {
            link(&name, &device)
        };
        named.with_context(|| format!("cannot serve {name}"))?;
    }
    let own = Control::open()?.status(CALLER)?;
    print(READY)?;
    if is_sandbox(&own) {
        return follow_cores();
    }
    let mut outcomes = carriers.into_iter().map(JoinHandle::join);
    outcomes.try_for_each(|outcome| outcome.map_err(|_| anyhow!("a channel has failed")))
}

fn link(name: &str, device: &Path) -> Result<()> {
    let path = Path::new(LINK_DIR).join(name);
    // An earlier server may have left one.
    let _ = fs::remove_file(&path);
    Ok(symlink(device, &path)?)
}

/// Joins a channel's port to a new pseudo-terminal, with a thread for each direction.
fn carry(name: &str, device: &Path) -> Result<[JoinHandle<()>; 2]> {
    let port = match port::open(device) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            bail!("its port is in use: is a server running?")
        }
        opened => opened?,
    };
    let pair = openpty(None, None)?;
    let mut settings = termios::tcgetattr(&pair.slave)?;
    termios::cfmakeraw(&mut settings);
    termios::tcsetattr(&pair.slave, SetArg::TCSANOW, &settings)?;
    link(name, &ttyname(&pair.slave)?)?;

    let master = File::from(pair.master);
    let slave = File::from(pair.slave);
    let pump = |from: &File, read: Reader, to: &File| -> io::Result<_> {
        let name = name.to_owned();
        let from = from.try_clone()?;
        let mut to = to.try_clone()?;
        // While one process has the terminal open, it keeps its settings and its unread input.
        let held = slave.try_clone()?;
        Ok(thread::spawn(move || {
            let Err(error) = copy(&from, read, &mut to);
            say!("{name} has failed: {error}");
            drop(held);
        }))
    };
    let plain: Reader = |mut file, buffer| file.read(buffer);
    Ok([
        pump(&port, port::read, &master)?,
        pump(&master, plain, &port)?,
    ])
}

/// Passes each read on as it comes, for ever.
fn copy(from: &File, read: Reader, to: &mut File) -> io::Result<std::convert::Infallible> {
    let mut buffer = [0; 4096];
    loop {
        match read(from, &mut buffer)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}

fn follow_cores() -> Result<()> {
    loop {
        let mut control = Control::open()?;
        // If the cores change meanwhile, that is announced and ends the wait below.
        if let Err(error) = match_cores(&control.status(CALLER)?) {
            say!("{error:#}");
        }
        control.listen()?;
    }
}

/// Keeps the first CPUs online, one for each core, and the rest offline.
fn match_cores(own: &Status) -> Result<()> {
    let cores = own.cores.count_ones().max(1);
    (cores..own.vcpus)
        .rev()
        .try_for_each(|cpu| hotplug::set_online(cpu, false))?;
    (1..cores).try_for_each(|cpu| hotplug::set_online(cpu, true))
}
