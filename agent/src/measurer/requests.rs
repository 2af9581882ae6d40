//! `bartizan-agent measure FILE`: hands an open file to the measurer, which knows what it has listed.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_abi::measure::Digest;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, recvmsg, sendmsg,
    sendto, setsockopt, sockopt,
};
use nix::unistd::Pid;

use crate::{local_socket, print};

/// An answer is this byte and the digest, or else the words of an error.
const MEASURED: u8 = 0;

/// The measurer's socket, in a folder that only root can enter.
fn socket() -> PathBuf {
    Path::new(local_socket::FOLDER).join("measurer")
}

/// Who has made a request.
pub struct Sender {
    address: UnixAddr,
    pub process: Pid,
}

pub struct Requests(UnixDatagram);

impl Requests {
    pub fn listen() -> Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(local_socket::FOLDER)?;
        let _ = fs::remove_file(socket());
        let socket = UnixDatagram::bind(socket())?;
        setsockopt(&socket, sockopt::PassCred, &true)?;
        Ok(Self(socket))
    }

    /// Takes one request, if it is sound.
    #[expect(unsafe_code)]
    pub fn take(&self) -> Option<(File, Sender)> {
        let mut byte = [0];
        let mut control_buffer = nix::cmsg_space!(RawFd, UnixCredentials);
        let fd = self.0.as_raw_fd();
        let parts = &mut [IoSliceMut::new(&mut byte)];
        let message = recvmsg(fd, parts, Some(&mut control_buffer), MsgFlags::MSG_DONTWAIT).ok()?;
        let mut files = Vec::new();
        let mut process = None;
        for passed in message.cmsgs().ok()? {
            match passed {
                ControlMessageOwned::ScmRights(fds) => {
                    // SAFETY: the kernel has just made each descriptor, and nothing else knows of it.
                    files.extend(fds.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }));
                }
                ControlMessageOwned::ScmCredentials(sender) => process = Some(sender.pid()),
                _ => {}
            }
        }
        let [file] = files.try_into().ok()?;
        let address = message.address?;
        let process = Pid::from_raw(process?);
        Some((file, Sender { address, process }))
    }

    /// Answers a request, if its sender is still there.
    pub fn answer(&self, sender: &Sender, outcome: Result<Digest>) {
        let answer = outcome.map_or_else(
            |error| format!("{error:#}").into_bytes(),
            |digest| [&[MEASURED], &digest[..]].concat(),
        );
        let _ = sendto(
            self.0.as_raw_fd(),
            &answer,
            &sender.address,
            MsgFlags::MSG_DONTWAIT,
        );
    }
}

impl AsFd for Requests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Has each of `paths` listed, and prints its digest.
pub fn measure(paths: &[PathBuf]) -> Result<()> {
    let connection = local_socket::connect(&socket())
        .context("no measurer is running: does the system file have [measurement]?")?;
    for path in paths {
        let digest =
            ask(&connection, path).with_context(|| format!("cannot measure {}", path.display()))?;
        let digits = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
        print(&format!("{digits}  {}", path.display()))?;
    }
    Ok(())
}

fn ask(connection: &UnixDatagram, path: &Path) -> Result<Digest> {
    // Opening a pipe would otherwise wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    let passed = [file.as_raw_fd()];
    let passed = [ControlMessage::ScmRights(&passed)];
    sendmsg::<UnixAddr>(
        connection.as_raw_fd(),
        &[IoSlice::new(&[0])],
        &passed,
        MsgFlags::empty(),
        None,
    )?;
    let mut answer = [0; 512];
    let length = loop {
        match connection.recv(&mut answer) {
            // A long file takes as long as it takes. The measurer ignores a message with no file.
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                connection.send(&[0]).context("the measurer has ended")?;
            }
            received => break received?,
        }
    };
    match &answer[..length] {
        [MEASURED, digest @ ..] => Ok(digest.try_into()?),
        words => Err(anyhow!("{}", String::from_utf8_lossy(words))),
    }
}
