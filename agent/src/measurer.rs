//! `bartizan-agent measurer`: holds up each program, library, script and module until the hypervisor
//! has its digest.
//!
//! Every open on the system waits for this one thread, so it must never open a file that is watched.

mod cache;
mod mounts;
mod requests;

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use bartizan_abi::control::{CALLER, Refusal, Request};
use bartizan_abi::measure::{self, Digest, EXTEND, JUDGE, MAX_NAME};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{EventFFlags, Fanotify, FanotifyResponse, InitFlags, MaskFlags, Response};
use regex_lite::Regex;

use self::cache::Cache;
use self::mounts::{Mounts, Own};
use self::requests::Requests;
pub use self::requests::measure;
use crate::control::{self, Control};
use crate::{print, say};

/// The most digests that are remembered as listed. Past it, some are listed again.
const MAX_LISTED: usize = 1 << 16;
/// How the names of modules end. A compressed one cannot be told by its first bytes.
const MODULES: [&[u8]; 4] = [b".ko", b".ko.xz", b".ko.zst", b".ko.gz"];

/// Lists files, each with a given content once.
struct Measurer {
    control: Control,
    own: Own,
    cache: Cache,
    excludes: Vec<Regex>,
    /// Each digest that has been listed, and whether it was judged then.
    listed: HashSet<(Digest, bool)>,
    refused: HashSet<Digest>,
}

/// Measures until it is killed.
pub fn run(excludes: &[String]) -> Result<()> {
    let compile = |pattern: &String| {
        Regex::new(pattern).with_context(|| format!("cannot use the exclude {pattern:?}"))
    };
    let excludes = excludes.iter().map(compile).collect::<Result<_>>()?;
    // A full queue would let opens through, and the kernel's killer of large processes would too.
    let flags =
        InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_UNLIMITED_QUEUE;
    let opens = EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK;
    let events = Fanotify::init(flags, opens).context("cannot use fanotify")?;
    fs::write("/proc/self/oom_score_adj", "-1000").context("cannot escape the OOM killer")?;

    let mut measurer = Measurer {
        control: Control::dedicated(measure::PORT)
            .context("does the system file have [measurement]?")?,
        own: Own::open()?,
        cache: Cache::new()?,
        excludes,
        listed: HashSet::new(),
        refused: HashSet::new(),
    };
    measurer
        .list(&File::open("/proc/self/exe")?, true)
        .context("cannot measure itself")?;
    let requests = Requests::listen()?;
    let mut mounts = Mounts::watch(&measurer.own, &events)?;
    print("ready")?;

    loop {
        let mut sources = [
            PollFd::new(mounts.as_fd(), PollFlags::POLLPRI),
            PollFd::new(events.as_fd(), PollFlags::POLLIN),
            PollFd::new(requests.as_fd(), PollFlags::POLLIN),
        ];
        match poll(&mut sources, PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            polled => polled?,
        };
        let [mounted, opened, asked] = sources.map(|source| source.any() == Some(true));
        if mounted {
            measurer.cache.clear();
            mounts = Mounts::watch(&measurer.own, &events)?;
        }
        if opened {
            measurer.answer(&events);
        }
        if asked {
            requests.serve(|file| measurer.list(file, false));
        }
    }
}

impl Measurer {
    /// Lets each waiting open go on, or refuses it.
    fn answer(&mut self, events: &Fanotify) {
        // The kernel refuses an open whose event it cannot deliver.
        for event in events.read_events().unwrap_or_default() {
            let Some(fd) = event.fd() else { continue };
            let is_executed = event.mask().contains(MaskFlags::FAN_OPEN_EXEC_PERM);
            let checked = (fd.try_clone_to_owned().map_err(anyhow::Error::from))
                .and_then(|file| self.check(&file.into(), is_executed));
            let response = match checked {
                Ok(()) => Response::FAN_ALLOW,
                Err(error) => {
                    if control::refusal(&error) != Some(Refusal::NotAllowed) {
                        say!("refused a file that cannot be measured: {error:#}");
                    }
                    Response::FAN_DENY
                }
            };
            // It fails if the opener has been killed meanwhile.
            let _ = events.write_response(FanotifyResponse::new(fd, response));
        }
    }

    fn check(&mut self, file: &File, is_executed: bool) -> Result<()> {
        if !file.metadata()?.is_file() {
            return Ok(());
        }
        // No event tells a library that is opened to be mapped from one that is only read.
        let mut start = [0; 4];
        file.read_at(&mut start, 0)?;
        let is_code = is_executed
            || matches!(&start, b"\x7FELF" | [b'#', b'!', ..])
            || matches!(
                start,
                [0xFD, b'7', ..] | [0x28, 0xB5, ..] | [0x1F, 0x8B, ..]
            ) && path_of(&self.own, file)
                .is_ok_and(|path| MODULES.iter().any(|end| path.ends_with(end)));
        match is_code {
            true => self.list(file, true).map(drop),
            false => Ok(()),
        }
    }

    /// Has the hypervisor list `file`, unless it has already, and judge it if it `is_code`.
    fn list(&mut self, file: &File, is_code: bool) -> Result<Digest> {
        let digest = self.cache.digest(file)?;
        if self.listed.contains(&(digest, true)) {
            return Ok(digest);
        }
        let path = path_of(&self.own, file)?;
        let text = String::from_utf8_lossy(&path);
        let matches = |exclude: &Regex| exclude.find(&text).is_some_and(|found| found.start() == 0);
        let is_excluded = self.excludes.iter().any(matches);
        let is_judged = is_code && !is_excluded;
        if is_judged && self.refused.contains(&digest) {
            return Err(Refusal::NotAllowed.into());
        }
        if self.listed.contains(&(digest, is_judged)) {
            return Ok(digest);
        }
        if self.listed.len() + self.refused.len() >= MAX_LISTED {
            self.listed.clear();
            self.refused.clear();
        }
        let extended = extend(&mut self.control, &digest, &path, is_judged);
        match extended.as_ref().map_err(control::refusal) {
            Ok(()) => _ = self.listed.insert((digest, is_judged)),
            Err(Some(Refusal::NotAllowed)) => {
                say!("refused {}: {}", path.escape_ascii(), Refusal::NotAllowed);
                self.refused.insert(digest);
            }
            Err(_) => {}
        }
        extended.map(|()| digest)
    }
}

/// An open file's name in the list.
fn path_of(own: &Own, file: &File) -> nix::Result<Vec<u8>> {
    let mut path = own.path_of(file)?.into_vec();
    if !path.starts_with(b"/") {
        path.insert(0, b'/');
    }
    path.truncate(MAX_NAME);
    Ok(path)
}

fn extend(control: &mut Control, digest: &Digest, path: &[u8], is_judged: bool) -> Result<()> {
    let argument = if is_judged { JUDGE } else { 0 };
    let request = Request {
        argument,
        ..control::request(EXTEND, CALLER)
    };
    control.request(request, &[digest, path].concat()).map(drop)
}
