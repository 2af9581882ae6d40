//! `bartizan-agent measure FILE`: hands an open file to the measurer, which knows what it has listed.

use std::fs::{self, DirBuilder, File};
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_abi::measure::Digest;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, recvmsg, sendmsg, sendto,
};

use crate::{print, switchboard};

/// An answer is this byte and the digest, or else the words of an error.
const MEASURED: u8 = 0;

/// The measurer's socket, in a folder that only root can enter.
fn socket() -> PathBuf {
    Path::new(switchboard::FOLDER).join("measurer")
}

pub struct Requests(UnixDatagram);

impl Requests {
    pub fn listen() -> Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(switchboard::FOLDER)?;
        let _ = fs::remove_file(socket());
        Ok(Self(UnixDatagram::bind(socket())?))
    }

    /// Answers one request, if it is sound and its sender is still there.
    #[expect(unsafe_code)]
    pub fn serve(&self, measure: impl FnOnce(&File) -> Result<Digest>) {
        let (mut byte, mut room) = ([0], nix::cmsg_space!(std::os::fd::RawFd));
        let (fd, parts) = (self.0.as_raw_fd(), &mut [IoSliceMut::new(&mut byte)]);
        let Ok(message) = recvmsg::<UnixAddr>(fd, parts, Some(&mut room), MsgFlags::MSG_DONTWAIT)
        else {
            return;
        };
        let passed = message
            .cmsgs()
            .into_iter()
            .flatten()
            .flat_map(|passed| match passed {
                ControlMessageOwned::ScmRights(fds) => fds,
                _ => Vec::new(),
            });
        // SAFETY: the kernel has just made each descriptor, and nothing else knows of it.
        let files = Vec::from_iter(passed.map(|fd| unsafe { File::from_raw_fd(fd) }));
        if let ([file], Some(sender)) = (&files[..], message.address) {
            let answer = measure(file).map_or_else(
                |error| format!("{error:#}").into_bytes(),
                |digest| [&[MEASURED], &digest[..]].concat(),
            );
            let _ = sendto(fd, &answer, &sender, MsgFlags::MSG_DONTWAIT);
        }
    }
}

impl AsFd for Requests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Has each of `paths` listed, and prints its digest.
pub fn measure(paths: &[PathBuf]) -> Result<()> {
    let line = switchboard::dial(&socket())
        .context("no measurer is running: does the system file have [measurement]?")?;
    for path in paths {
        let digest =
            ask(&line, path).with_context(|| format!("cannot measure {}", path.display()))?;
        let digits = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
        print(&format!("{digits}  {}", path.display()))?;
    }
    Ok(())
}

fn ask(line: &UnixDatagram, path: &Path) -> Result<Digest> {
    // Opening a pipe would otherwise wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    let passed = [file.as_raw_fd()];
    let passed = [ControlMessage::ScmRights(&passed)];
    sendmsg::<UnixAddr>(
        line.as_raw_fd(),
        &[IoSlice::new(&[0])],
        &passed,
        MsgFlags::empty(),
        None,
    )?;
    let mut answer = [0; 512];
    let length = line.recv(&mut answer)?;
    match &answer[..length] {
        [MEASURED, digest @ ..] => Ok(digest.try_into()?),
        words => Err(anyhow!("{}", String::from_utf8_lossy(words))),
    }
}
