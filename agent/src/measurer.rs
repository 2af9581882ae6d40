//! `bartizan-agent measurer`: holds up each program, library, script and module until the hypervisor
//! has its digest.
//!
//! Every open on the system waits for this one thread, so it must never open a file that is watched.
//! It hashes in slices, and turns to the shortest file first, so a long one holds up only its opener.

mod cache;
mod log;
mod mounts;
mod opens;
mod proc_self;
mod requests;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use bartizan_abi::control::Refusal;
use bartizan_abi::measure::{Digest, MAX_NAME};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{Fanotify, Response};
use nix::sys::signal::kill;

use self::cache::{Cache, Hashing};
use self::log::MeasurementLog;
use self::mounts::Mounts;
use self::opens::Open;
use self::proc_self::ProcSelf;
pub use self::requests::measure;
use self::requests::{Requests, Sender};
use crate::{control, oom, print, say};

/// How the names of modules end. A compressed one cannot be told by its first bytes.
const MODULES: [&[u8]; 4] = [b".ko", b".ko.xz", b".ko.zst", b".ko.gz"];

/// Who waits for a file to be listed.
enum Waiter {
    Open(Open),
    Request(Sender),
}

impl Waiter {
    fn has_ended(&self) -> bool {
        let process = match self {
            Self::Open(open) => open.process(),
            Self::Request(sender) => sender.process,
        };
        kill(process, None) == Err(Errno::ESRCH)
    }
}

/// A file that is being hashed.
struct Job {
    file: File,
    hashing: Hashing,
    waiter: Waiter,
}

struct Measurer {
    events: Fanotify,
    requests: Requests,
    log: MeasurementLog,
    proc_self: ProcSelf,
    cache: Cache,
    /// Those that take more than one slice, oldest first.
    jobs: Vec<Job>,
}

/// Measures until it is killed.
pub fn run(excludes: &[String]) -> Result<()> {
    oom::exempt()?;
    let mut measurer = Measurer {
        events: opens::queue()?,
        log: MeasurementLog::open(excludes)?,
        requests: Requests::listen()?,
        proc_self: ProcSelf::find()?,
        cache: Cache::new()?,
        jobs: Vec::new(),
    };
    measurer.list_itself().context("cannot measure itself")?;
    let mut mounts = measurer.watch_mounts()?;
    print("ready")?;

    loop {
        let mut sources = [
            PollFd::new(mounts.as_fd(), PollFlags::POLLPRI),
            PollFd::new(measurer.events.as_fd(), PollFlags::POLLIN),
            PollFd::new(measurer.requests.as_fd(), PollFlags::POLLIN),
        ];
        let timeout = if measurer.jobs.is_empty() {
            PollTimeout::NONE
        } else {
            PollTimeout::ZERO
        };
        match poll(&mut sources, timeout) {
            Err(Errno::EINTR) => continue,
            polled => polled?,
        };
        let [mounted, opened, asked] = sources.map(|source| source.any() == Some(true));
        // These are taken first, so that none is answered before what preceded it has been seen:
        // whoever has run a program since a mount can rely on that being watched.
        let opens = opened.then(|| Open::take(&measurer.events));
        measurer.drop_abandoned_jobs();
        if mounted || opened && mounts.have_changed()? {
            mounts = measurer.watch_mounts()?;
        }
        for open in opens.into_iter().flatten() {
            measurer.consider(open);
        }
        if asked && let Some((file, sender)) = measurer.requests.take() {
            measurer.take_request(file, sender);
        }
        measurer.advance_shortest_job();
    }
}

impl Measurer {
    fn list_itself(&mut self) -> Result<Digest> {
        let program = File::open("/proc/self/exe")?;
        let digest = self.cache.digest(&program)?;
        self.log
            .list(digest, || path_of(&self.proc_self, &program), true)
    }

    fn watch_mounts(&mut self) -> Result<Mounts> {
        let mounts = Mounts::watch(&self.proc_self, &self.events)?;
        if mounts.has_new {
            self.cache.clear();
        }
        // Better no measurer, which is a finding, than a blind spot that is on no record.
        self.log.list_unwatched(&mounts.unwatched)?;
        Ok(mounts)
    }

    /// Lets an open go on at once, unless it is of code.
    fn consider(&mut self, open: Open) {
        match self.code_in(&open) {
            Ok(None) => open.answer(&self.events, Response::FAN_ALLOW),
            Ok(Some((file, hashing))) => self.begin(file, hashing, Waiter::Open(open)),
            Err(error) => self.answer(Waiter::Open(open), Err(error)),
        }
    }

    fn code_in(&self, open: &Open) -> Result<Option<(File, Hashing)>> {
        let file = open.file()?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Ok(None);
        }
        // No event tells a library that is opened to be mapped from one that is only read.
        let mut start = [0; 4];
        file.read_at(&mut start, 0)?;
        let is_code = open.is_exec()
            || matches!(&start, b"\x7FELF" | [b'#', b'!', ..])
            || matches!(
                start,
                [0xFD, b'7', ..] | [0x28, 0xB5, ..] | [0x1F, 0x8B, ..]
            ) && path_of(&self.proc_self, &file)
                .is_ok_and(|path| MODULES.iter().any(|end| path.ends_with(end)));
        Ok(is_code.then(|| (file, Hashing::new(&metadata))))
    }

    fn take_request(&mut self, file: File, sender: Sender) {
        match file.metadata() {
            Ok(metadata) => self.begin(file, Hashing::new(&metadata), Waiter::Request(sender)),
            Err(error) => self.requests.answer(&sender, Err(error.into())),
        }
    }

    fn begin(&mut self, file: File, hashing: Hashing, waiter: Waiter) {
        self.jobs.push(Job {
            file,
            hashing,
            waiter,
        });
        self.advance(self.jobs.len() - 1);
    }

    fn advance_shortest_job(&mut self) {
        let remaining = |&index: &usize| self.jobs[index].hashing.remaining();
        if let Some(index) = (0..self.jobs.len()).min_by_key(remaining) {
            self.advance(index);
        }
    }

    /// Hashes one slice, and ends the job if that was its last.
    fn advance(&mut self, index: usize) {
        let job = &mut self.jobs[index];
        let Some(hashed) = self.cache.advance(&job.file, &mut job.hashing).transpose() else {
            return;
        };
        let Job { file, waiter, .. } = self.jobs.remove(index);
        let is_code = matches!(waiter, Waiter::Open(_));
        let listed = (hashed.map_err(anyhow::Error::from)).and_then(|digest| {
            self.log
                .list(digest, || path_of(&self.proc_self, &file), is_code)
        });
        drop(file);
        self.answer(waiter, listed);
    }

    /// A file that nobody waits for any more would keep a core and its mount busy.
    fn drop_abandoned_jobs(&mut self) {
        for job in self.jobs.extract_if(.., |job| job.waiter.has_ended()) {
            if let Waiter::Open(open) = job.waiter {
                open.answer(&self.events, Response::FAN_DENY);
            }
        }
    }

    fn answer(&self, waiter: Waiter, listed: Result<Digest>) {
        match (waiter, listed) {
            (Waiter::Request(sender), listed) => self.requests.answer(&sender, listed),
            (Waiter::Open(open), Ok(_)) => open.answer(&self.events, Response::FAN_ALLOW),
            (Waiter::Open(open), Err(error)) => {
                if control::refusal(&error) != Some(Refusal::NotAllowed) {
                    say!("refused a file that cannot be measured: {error:#}");
                }
                open.answer(&self.events, Response::FAN_DENY);
            }
        }
    }
}

/// An open file's name in the list.
fn path_of(proc_self: &ProcSelf, file: &File) -> nix::Result<Vec<u8>> {
    let mut path = match proc_self.path_of(file) {
        // Linux spells out no path that is longer than a page.
        Err(Errno::ENAMETOOLONG) => b"/(a path that is too long)".into(),
        path => path?.into_vec(),
    };
    if !path.starts_with(b"/") {
        path.insert(0, b'/');
    }
    path.truncate(MAX_NAME);
    Ok(path)
}
