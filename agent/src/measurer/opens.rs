//! The opens that Linux holds up until the measurer has answered.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::fanotify::{EventFFlags, Fanotify, FanotifyEvent, InitFlags, MaskFlags, Response};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Pid, write};

/// Each open that waits for a long file takes two, and Linux refuses those that find none.
const MAX_DESCRIPTORS: u64 = 1 << 16;

/// Makes the queue on which opens arrive, once their file systems are marked.
pub fn queue() -> Result<Fanotify> {
    setrlimit(Resource::RLIMIT_NOFILE, MAX_DESCRIPTORS, MAX_DESCRIPTORS)
        .context("cannot raise the limit on open files")?;
    // A full queue would let opens through.
    let unlimited = InitFlags::FAN_UNLIMITED_QUEUE | InitFlags::FAN_UNLIMITED_MARKS;
    // An open that was polled is withdrawn if its process is killed, so a read must not wait for it.
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
    let opens = EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK;
    Fanotify::init(flags | unlimited, opens).context("cannot use fanotify")
}

pub struct Open(FanotifyEvent);

impl Open {
    /// Takes some of those that wait. Linux refuses an open that it cannot deliver.
    pub fn take(queue: &Fanotify) -> impl Iterator<Item = Self> + use<> {
        (queue.read_events().unwrap_or_default().into_iter()).map(Self)
    }

    pub fn file(&self) -> io::Result<File> {
        let fd = self.0.fd().ok_or(io::ErrorKind::NotFound)?;
        fd.try_clone_to_owned().map(File::from)
    }

    pub fn is_exec(&self) -> bool {
        self.0.mask().contains(MaskFlags::FAN_OPEN_EXEC_PERM)
    }

    pub fn process(&self) -> Pid {
        Pid::from_raw(self.0.pid())
    }

    /// Lets the open go on, or refuses it.
    pub fn answer(self, queue: &Fanotify, response: Response) {
        let Some(number) = self.0.fd().map(|fd| fd.as_raw_fd()) else {
            return;
        };
        // The opener's next act may be to unmount the file system, so the file is closed first.
        // Linux knows the event by the bare number.
        drop(self);
        let answer = [number.to_ne_bytes(), response.bits().to_ne_bytes()];
        // It fails only if Linux has no such event, and so nobody waits.
        let _ = write(queue, answer.as_flattened());
    }
}
