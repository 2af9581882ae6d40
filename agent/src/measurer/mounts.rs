//! Keeps a watch on every file system that can hold a program, as they are mounted.
//!
//! A path says little: by the time that it is followed, the mount may have gone or been covered. So
//! a mount is opened, known by its ID, and marked through that descriptor. A mark covers the whole
//! file system and lasts as long, so each is opened only once, and for a moment. Opening it again at
//! each change would have `umount` find it busy.

mod table;

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;

use anyhow::{Context, Error, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::fanotify::{Fanotify, MarkFlags, MaskFlags};
use nix::sys::stat::Mode;
use nix::unistd::{chdir, chroot, fchdir};

use self::table::{DeviceNumber, Mount, MountTable};
use super::proc_self::ProcSelf;

/// A mount can move, or a folder above it be renamed, while the way to it is being followed.
const ATTEMPTS: usize = 8;

/// What one look at the mounts found. It polls as urgent when they have changed since.
pub struct Mounts {
    changes: File,
    /// Whether any file system was not watched before.
    pub has_new: bool,
    /// The path of each that cannot be watched, and why.
    pub unwatched: Vec<(Vec<u8>, Error)>,
}

impl Mounts {
    /// Watches all that is mounted now.
    pub fn watch(proc_self: &ProcSelf, events: &Fanotify) -> Result<Self> {
        // This is opened first, so that a move which comes too late to be followed is polled.
        let mut found = Self {
            changes: MountTable::open(proc_self)?,
            has_new: false,
            unwatched: Vec::new(),
        };
        // A table shows what lies below the root that it was opened under. This path leads to a file
        // system that has been moved over that root, which is how an initramfs ends, or else nowhere.
        let followed = chroot("/..").and_then(|()| chdir("/"));
        followed.context("cannot follow the root")?;

        let marker = Marker { proc_self, events };
        let mounts = MountTable::read(proc_self)?.mounts;
        let mut seen = marker.marked()?;
        for mount in mounts {
            if mount.needs_watch && seen.insert(mount.device) {
                found.has_new = true;
                if let Err(error) = marker.watch(mount.device) {
                    found.unwatched.push((mount.path, error));
                }
            }
        }
        Ok(found)
    }

    /// Whether they have changed since they were last polled.
    pub fn have_changed(&self) -> Result<bool> {
        loop {
            let changes = PollFd::new(self.as_fd(), PollFlags::POLLPRI);
            match poll(&mut [changes], PollTimeout::ZERO) {
                Err(Errno::EINTR) => {}
                ready => return Ok(ready.context("cannot poll the mounts")? != 0),
            }
        }
    }
}

impl AsFd for Mounts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

/// Where the path of a mount leads.
enum Reached {
    Mount(OwnedFd),
    /// Another mount, which lies on top of it or of a folder on the way.
    Cover(OwnedFd),
}

struct Marker<'a> {
    proc_self: &'a ProcSelf,
    events: &'a Fanotify,
}

impl Marker<'_> {
    /// The file systems that have a mark. Only Linux can tell, since a number may pass from one that
    /// had to a new one between two looks at the table.
    fn marked(&self) -> Result<HashSet<DeviceNumber>> {
        let text = self.proc_self.describe(self.events)?;
        let devices = text.lines().filter_map(|line| {
            let (digits, _) = line.strip_prefix("fanotify sdev:")?.split_once(' ')?;
            DeviceNumber::from_str_radix(digits, 16).ok()
        });
        Ok(devices.collect())
    }

    /// Marks a file system, unless it has gone.
    fn watch(&self, device: DeviceNumber) -> Result<()> {
        (1..ATTEMPTS).fold(self.attempt(device, 0), |outcome, attempt| {
            outcome.or_else(|_| self.attempt(device, attempt))
        })
    }

    /// Each attempt goes by another of the file system's mounts, if it has several.
    fn attempt(&self, device: DeviceNumber, attempt: usize) -> Result<()> {
        let table = MountTable::read(self.proc_self)?;
        let Some(mount) = table.of(device).cycle().nth(attempt) else {
            return Ok(());
        };
        if let Reached::Mount(root) = self.reach(&table, mount)? {
            // No other mount can take its ID while it is open, but one may have before.
            ensure!(table.still_has(self.proc_self, mount)?, "it keeps moving");
            return self.mark(&root);
        }
        thread::scope(|scope| {
            let uncovering = thread::Builder::new().spawn_scoped(scope, || self.uncover(device))?;
            uncovering.join().map_err(|_| anyhow!("a thread failed"))?
        })
    }

    /// Marks a file system that is covered, whose programs a process that is already in it can still
    /// run. The calling thread gets a private copy of all mounts, and unmounts the covers in that.
    fn uncover(&self, device: DeviceNumber) -> Result<()> {
        unshare(CloneFlags::CLONE_NEWNS).context("cannot copy the mounts")?;
        let none = None::<&str>;
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(none, "/", none, private, none).context("cannot make the copy private")?;
        fchdir(self.proc_self)?;
        let table = MountTable::read(self.proc_self)?;
        let Some(mount) = table.of(device).next() else {
            return Ok(());
        };
        loop {
            match self.reach(&table, mount)? {
                Reached::Mount(root) => return self.mark(&root),
                Reached::Cover(cover) => {
                    umount2(ProcSelf::link_to(&cover).as_str(), MntFlags::MNT_DETACH)
                        .context("cannot look under the mount that covers it")?;
                }
            }
        }
    }

    /// Goes one name at a time, so that no path is too long and nothing is looked up in a cover.
    fn reach(&self, table: &MountTable, mount: &Mount) -> Result<Reached> {
        // Such an open causes no event, and does not set off an automount.
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let lineage = table.lineage(mount);
        let mut place = open("/", flags, Mode::empty())?;
        let names = mount.path.split(|&byte| byte == b'/');
        for name in names.filter(|name| !name.is_empty()) {
            place = openat(&place, name, flags, Mode::empty())?;
            if !lineage.contains(&self.mount_id(&place)?) {
                return Ok(Reached::Cover(place));
            }
        }
        let has_arrived = self.mount_id(&place)? == mount.id;
        ensure!(has_arrived, "its path does not lead to it");
        Ok(Reached::Mount(place))
    }

    fn mount_id(&self, place: &OwnedFd) -> Result<u32> {
        let text = self.proc_self.describe(place)?;
        let id = text.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        Ok(id.context("Linux names no mount")?.trim().parse()?)
    }

    fn mark(&self, root: &OwnedFd) -> Result<()> {
        let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM;
        let mask = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_OPEN_EXEC_PERM;
        // The call takes no descriptor that was opened with `O_PATH`, but follows a link to one.
        let link = ProcSelf::link_to(root);
        Ok((self.events).mark(flags, mask, self.proc_self, Some(link.as_str()))?)
    }
}
