//! Keeps a watch on every file system that can hold a program, as they are mounted.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat};
use nix::sys::fanotify::{Fanotify, MarkFlags, MaskFlags};
use nix::sys::stat::Mode;
use nix::unistd::{chdir, chroot};

/// The file systems whose files only the kernel makes.
const PSEUDO: &str = "autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts efivarfs fusectl \
                      mqueue nsfs proc pstore rpc_pipefs securityfs selinuxfs sysfs tracefs";

/// This process's folder in `/proc`. It stays in reach while an initramfs moves that to the real root.
pub struct Own(File);

impl Own {
    pub fn open() -> Result<Self> {
        Ok(Self(File::open("/proc/self").context("is /proc mounted?")?))
    }

    /// The path by which `file` was opened.
    pub fn path_of(&self, file: &File) -> nix::Result<OsString> {
        readlinkat(&self.0, format!("fd/{}", file.as_raw_fd()).as_str())
    }

    fn table(&self) -> nix::Result<File> {
        openat(&self.0, "mounts", OFlag::O_CLOEXEC, Mode::empty()).map(File::from)
    }
}

/// The table of mounts, which polls as urgent when it has changed.
pub struct Mounts(File);

impl Mounts {
    /// Watches all that is mounted now.
    pub fn watch(own: &Own, events: &Fanotify) -> Result<Self> {
        // A table shows what lies below the root that it was opened under. This path leads to a file
        // system that has been moved over that root, which is how an initramfs ends, or else nowhere.
        let follow = || chroot("/..").and_then(|()| chdir("/"));
        // This is opened first, so that a move which comes too late to be followed is polled.
        let mounts = Self(own.table()?);
        follow().context("cannot follow the root")?;
        let mut table = Vec::new();
        own.table()?.read_to_end(&mut table)?;
        let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM;
        let mask = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_OPEN_EXEC_PERM;
        for path in real_mounts(&table) {
            match events.mark(flags, mask, AT_FDCWD, Some(&path)) {
                // It has been unmounted, or another covers it.
                Ok(()) | Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                // Better no measurer, which is a finding, than one with a blind spot.
                Err(error) => {
                    return Err(error).with_context(|| format!("cannot watch {}", path.display()));
                }
            }
        }
        Ok(mounts)
    }
}

impl AsFd for Mounts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn real_mounts(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        let (path, kind) = (fields.next()?, fields.next()?);
        let is_real = PSEUDO.split(' ').all(|pseudo| pseudo.as_bytes() != kind);
        // A FUSE server's own opens would wait for the measurer, while that waited for the server.
        (is_real && !kind.starts_with(b"fuse")).then(|| OsString::from_vec(unescape(path)).into())
    })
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
        let table =
            b"rootfs / rootfs rw 0 0\nproc /proc proc rw 0 0\nme /m fuse.sshfs rw 0 0\n/dev/vda /a\\040b\\134 ext4 ro 0 0\n";
        assert_eq!(
            Vec::from_iter(real_mounts(table)),
            ["/", "/a b\\"].map(PathBuf::from)
        );
    }
}
