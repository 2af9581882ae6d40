//! This process's folder in `/proc`. It stays in reach while an initramfs moves that to the real root.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::Mode;

pub struct ProcSelf(File);

impl ProcSelf {
    pub fn find() -> Result<Self> {
        Ok(Self(File::open("/proc/self").context("is /proc mounted?")?))
    }

    pub fn open(&self, name: &str) -> nix::Result<File> {
        openat(&self.0, name, OFlag::O_CLOEXEC, Mode::empty()).map(File::from)
    }

    /// The name in this folder of a link that leads to `file`, whatever has become of its path.
    pub fn link_to(file: impl AsFd) -> String {
        format!("fd/{}", file.as_fd().as_raw_fd())
    }

    /// The path by which `file` was opened.
    pub fn path_of(&self, file: &File) -> nix::Result<OsString> {
        readlinkat(&self.0, Self::link_to(file).as_str())
    }

    /// Linux's lines about an open file.
    pub fn describe(&self, file: impl AsFd) -> io::Result<String> {
        let name = format!("fdinfo/{}", file.as_fd().as_raw_fd());
        let mut text = String::new();
        self.open(&name)?.read_to_string(&mut text)?;
        Ok(text)
    }
}

impl AsFd for ProcSelf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
