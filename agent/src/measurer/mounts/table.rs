//! Linux's table of mounts, `mountinfo`.

use std::fs::File;
use std::io::Read;
use std::iter;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::gettid;

use crate::measurer::proc_self::ProcSelf;

/// The file systems whose files only the kernel makes.
const PSEUDO: &str = "autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts efivarfs fusectl \
                      mqueue nsfs nullfs pidfs proc pstore rpc_pipefs securityfs selinuxfs sysfs tracefs";

/// The number of a file system, as the kernel keeps it. It is used again once that has gone.
pub type DeviceNumber = u32;

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// It is used again once the mount has gone.
    pub id: u32,
    parent: u32,
    pub device: DeviceNumber,
    pub path: Vec<u8>,
    /// Whether it can hold a program, and can safely be watched.
    pub needs_watch: bool,
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u32>().ok();
        let mut fields = line.split(|&byte| byte == b' ');
        let id = number(fields.next()?)?;
        let parent = number(fields.next()?)?;
        let mut halves = fields.next()?.split(|&byte| byte == b':');
        let device = number(halves.next()?)? << 20 | number(halves.next()?)?;
        let path = unescape(fields.nth(1)?);
        let kind = fields.skip_while(|&field| field != b"-").nth(1)?;
        let is_real = PSEUDO.split(' ').all(|pseudo| pseudo.as_bytes() != kind);
        Some(Self {
            id,
            parent,
            device,
            path,
            // A FUSE server's own opens would wait for the measurer, while that waited for the server.
            needs_watch: is_real && !kind.starts_with(b"fuse"),
        })
    }
}

/// The mounts below the calling thread's root, when it was read.
pub struct MountTable {
    file: File,
    pub mounts: Vec<Mount>,
}

impl MountTable {
    /// The table as a file, which polls as urgent once after it has changed.
    pub fn open(proc_self: &ProcSelf) -> Result<File> {
        let name = format!("task/{}/mountinfo", gettid());
        proc_self
            .open(&name)
            .context("cannot open the table of mounts")
    }

    pub fn read(proc_self: &ProcSelf) -> Result<Self> {
        let mut file = Self::open(proc_self)?;
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        let lines = text.split(|&byte| byte == b'\n');
        let mounts = lines.filter(|line| !line.is_empty()).map(|line| {
            Mount::parse(line).with_context(|| format!("cannot read `{}`", line.escape_ascii()))
        });
        let mounts = mounts.collect::<Result<_>>()?;
        Ok(Self { file, mounts })
    }

    /// The mounts of a file system that has to be watched.
    pub fn of(&self, device: DeviceNumber) -> impl Iterator<Item = &Mount> + Clone {
        (self.mounts.iter()).filter(move |mount| mount.device == device && mount.needs_watch)
    }

    /// Whether `mount`, which is from this table, is still mounted.
    pub fn still_has(&self, proc_self: &ProcSelf, mount: &Mount) -> Result<bool> {
        let changes = PollFd::new(self.file.as_fd(), PollFlags::POLLPRI);
        Ok(poll(&mut [changes], PollTimeout::ZERO)? == 0
            || Self::read(proc_self)?.mounts.contains(mount))
    }

    /// The IDs of `mount` and of all that lie between it and the root.
    pub fn lineage(&self, mount: &Mount) -> Vec<u32> {
        let parent = |&id: &u32| Some(self.mounts.iter().find(|mount| mount.id == id)?.parent);
        // The first mount of all is its own parent.
        Vec::from_iter(iter::successors(Some(mount.id), parent).take(self.mounts.len() + 1))
    }
}

/// The table writes spaces, line breaks and backslashes in octal.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        let octal = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok();
        let escaped = rest.get(..3).filter(|_| *first == b'\\').and_then(octal);
        bytes.push(escaped.unwrap_or(*first));
        text = &rest[escaped.map_or(0, |_| 3)..];
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mount_that_can_hold_a_program_is_found_by_its_real_name() {
        let lines = [
            "1 1 0:2 / / rw - rootfs rootfs rw",
            "20 1 0:19 / /proc rw shared:1 - proc proc rw",
            "21 1 0:30 / /m rw - fuse.sshfs me rw",
            r"22 1 254:1 /sub /a\040b\134 ro shared:2 master:1 - ext4 proc ro",
            "23 22 0:31 / /- rw - tmpfs  rw",
        ];
        let mounts = lines.map(|line| Mount::parse(line.as_bytes()).unwrap());
        let real = mounts.iter().filter(|mount| mount.needs_watch);
        assert_eq!(
            Vec::from_iter(real.map(|mount| (mount.device, &mount.path[..]))),
            [(2, &b"/"[..]), (0xFE0_0001, br"/a b\"), (31, b"/-")]
        );
    }
}
