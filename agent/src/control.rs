//! The client of the hypervisor's [control protocol](bartizan_abi::control).
//!
//! Linux lets one process at a time open the port, so clients queue on a lock file. Whoever holds
//! a [`Control`] is the only one that talks to the hypervisor until it is dropped.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bartizan_abi::control::{self, MESSAGE_MAX, Refusal, Reply, Request, Status, operation};
use bartizan_abi::image::{MAX_DOMAINS, unpadded};
use bartizan_abi::measure::EXTEND;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::{FromBytes, IntoBytes};

use crate::mailbox::fresh_tag;
use crate::port;
use crate::wait::within;

/// Holds what the agent's processes share during one boot.
pub const RUN_DIR: &str = "/run/bartizan";
/// Has a link to each port, under the port's name.
pub const LINK_DIR: &str = "/dev/bartizan";
/// The most data that one request carries.
pub const DATA_MAX: usize = MESSAGE_MAX - size_of::<Request>();

/// A datagram here asks a [listener](Control::listen) to give up the port.
const YIELD_SOCKET: &str = "/run/bartizan/knock";
const LOCK: &str = "/run/bartizan/lock";
/// How long a process that is outside the queue may keep the port.
const BUSY_WAIT: Duration = Duration::from_secs(30);
/// The hypervisor has replied by the time that a write returns, but a suspend throws away a reply
/// that has yet to be read. One that has not come in so many milliseconds is taken for lost.
const REPLY_WAIT_MS: u16 = 2000;
/// The operations that do no harm if they are carried out twice, and how often they are tried.
const REPEATABLE: [u16; 3] = [operation::STATUS, operation::PAGING, EXTEND];
const ATTEMPTS: usize = 3;

/// The open control port.
pub struct Control {
    // The lock is taken before the port is opened, and released after it is closed, since fields
    // drop in order. Otherwise the next client would find the port busy.
    port: File,
    lock: Option<File>,
    tag: u32,
}

impl Control {
    /// Waits for its turn, however long the queue is, and opens the port.
    pub fn open() -> Result<Self> {
        let device = device()?;
        let lock = (fs::create_dir_all(RUN_DIR).and_then(|()| File::create(LOCK)))
            .and_then(|file| file.lock().map(|()| file))
            .with_context(|| format!("cannot lock {LOCK}"))?;
        let port = within(BUSY_WAIT, || match port::open(&device) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                // It fails if nobody listens, as when a killed client has yet to close the port.
                let _ = ask_listener_to_yield();
                None
            }
            opened => Some(opened),
        });
        let port = port.with_context(|| format!("another program keeps {}", device.display()))?;
        let port = port.with_context(|| format!("cannot open {}", device.display()))?;
        Self::new(port, Some(lock))
    }

    /// Opens another port that takes control requests, and keeps it.
    pub fn dedicated(name: &str) -> Result<Self> {
        let device = port::all()?
            .remove(name)
            .with_context(|| format!("this domain has no port `{name}`"))?;
        let port = port::open(&device).with_context(|| format!("cannot open the port `{name}`"))?;
        Self::new(port, None)
    }

    fn new(port: File, lock: Option<File>) -> Result<Self> {
        // Otherwise a suspend between a poll and its read would leave that waiting for ever.
        fcntl(&port, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let tag = fresh_tag();
        Ok(Self { port, lock, tag })
    }

    /// Sends `request`, with its version and tag filled in, and returns the reply's data. If the
    /// hypervisor refuses, [`refusal`] finds the reason in the error.
    pub fn request(&mut self, request: Request, data: &[u8]) -> Result<Vec<u8>> {
        ensure!(data.len() <= DATA_MAX, "the request is too long");
        let is_repeatable = REPEATABLE.contains(&request.operation);
        for _ in 0..if is_repeatable { ATTEMPTS } else { 1 } {
            if let Some(reply) = self.exchange(request, data)? {
                return Ok(reply);
            }
        }
        bail!(
            "the hypervisor's reply was lost, as in a suspend: see whether the request took effect"
        )
    }

    /// Returns `None` if no reply comes.
    fn exchange(&mut self, request: Request, data: &[u8]) -> Result<Option<Vec<u8>>> {
        self.tag = self.tag.wrapping_add(1);
        let request = Request {
            version: control::VERSION,
            tag: self.tag,
            ..request
        };
        self.send(&[request.as_bytes(), data].concat())?;
        while let Some(message) = self.receive()? {
            let (reply, data) = Reply::read_from_prefix(&message)
                .map_err(|_| anyhow!("the hypervisor's reply is cut short"))?;
            // Anything else is an announcement, or answers a client that has died.
            if (reply.tag, reply.operation) == (request.tag, request.operation) {
                return match (reply.refusal, Refusal::from_code(reply.refusal)) {
                    (0, _) => Ok(Some(data.to_vec())),
                    (_, Some(refusal)) => Err(refusal.into()),
                    (code, None) => bail!("the hypervisor refuses, for reason {code}"),
                };
            }
        }
        Ok(None)
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        // A port has no room for a moment after a suspend.
        let written = within(port::WAIT, || match self.port.write_all(message) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            written => Some(written),
        });
        (written.context("the control port stays full")?)
            .context("cannot write to the control port")
    }

    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let mut message = vec![0; MESSAGE_MAX];
        let length = loop {
            match port::read(&self.port, &mut message) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => break read.context("cannot read the control port")?,
            }
            let readable = PollFd::new(self.port.as_fd(), PollFlags::POLLIN);
            if poll(&mut [readable], REPLY_WAIT_MS)? == 0 {
                return Ok(None);
            }
        };
        ensure!(length > 0, "the control port has hung up");
        message.truncate(length);
        Ok(Some(message))
    }

    /// The status of the domain with this index, or of [`control::CALLER`].
    pub fn status(&mut self, domain: u32) -> Result<Status> {
        let data = self.request(request(operation::STATUS, domain), &[])?;
        let (status, _) = Status::read_from_prefix(&data)
            .map_err(|_| anyhow!("the hypervisor's status is cut short"))?;
        Ok(status)
    }

    /// The status of every domain that this one may see.
    pub fn domains(&mut self) -> Result<Vec<Status>> {
        let mut domains = Vec::new();
        for index in 0..MAX_DOMAINS as u32 {
            match self.status(index) {
                Ok(status) => domains.push(status),
                Err(error) => match refusal(&error) {
                    Some(Refusal::NoSuchDomain) => break,
                    Some(Refusal::Denied) => {}
                    _ => return Err(error),
                },
            }
        }
        Ok(domains)
    }

    /// Leaves the queue but keeps the port, until the hypervisor announces something or another
    /// client wants the port. Either way, the caller opens it again and looks at what has changed.
    pub fn listen(mut self) -> Result<()> {
        let _ = fs::remove_file(YIELD_SOCKET);
        let requests = UnixDatagram::bind(YIELD_SOCKET)
            .with_context(|| format!("cannot bind {YIELD_SOCKET}"))?;
        self.lock = None;
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let watched: [BorrowedFd<'_>; 2] = [self.port.as_fd(), requests.as_fd()];
        poll(&mut watched.map(readable), PollTimeout::NONE)?;
        Ok(())
    }
}

/// A request about a domain, with no core and no argument.
pub fn request(operation: u16, domain: u32) -> Request {
    Request {
        operation,
        domain,
        ..Request::default()
    }
}

/// The hypervisor's reason, if `error` is a refusal.
pub fn refusal(error: &anyhow::Error) -> Option<Refusal> {
    error.downcast_ref().copied()
}

/// A domain's name.
pub fn name_of(domain: &Status) -> &str {
    unpadded(&domain.name)
}

/// The domain called `name`.
pub fn named<'a>(domains: &'a [Status], name: &str) -> Result<&'a Status> {
    let found = domains.iter().find(|domain| name_of(domain) == name);
    found.with_context(|| {
        let names: Vec<_> = domains.iter().map(name_of).collect();
        format!("there is no domain `{name}`, only `{}`", names.join("`, `"))
    })
}

fn device() -> Result<PathBuf> {
    let link = Path::new(LINK_DIR).join(control::PORT);
    if link.exists() {
        Ok(link)
    } else {
        (port::all()?.remove(control::PORT)).context("there is no control port")
    }
}

fn ask_listener_to_yield() -> std::io::Result<usize> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to(&[0], YIELD_SOCKET)
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    /// Makes a request with tag 8, to which `replies` (tag, refusal, data) are already waiting.
    fn ask(replies: &[(u32, u64, &[u8])]) -> Result<Vec<u8>> {
        let (near, far) = UnixDatagram::pair()?;
        for &(tag, refusal, data) in replies {
            let reply = Reply {
                version: control::VERSION,
                operation: operation::STATUS,
                tag,
                refusal,
            };
            far.send(&[reply.as_bytes(), data].concat())?;
        }
        let port = OwnedFd::from(near).into();
        let lock = None;
        let tag = 7;
        Control { port, lock, tag }.request(request(operation::STATUS, 0), &[])
    }

    #[test]
    fn a_dead_clients_reply_is_passed_over() {
        assert_eq!(ask(&[(3, 0, b"old"), (8, 0, b"new")]).unwrap(), b"new");
    }

    #[test]
    fn a_request_whose_reply_is_lost_is_repeated_only_if_that_is_harmless() {
        let lose_one = |operation| -> Result<Vec<u8>> {
            let (near, far) = UnixDatagram::pair()?;
            std::thread::spawn(move || -> std::io::Result<usize> {
                let mut asked = Request::default();
                far.recv(asked.as_mut_bytes())?;
                far.recv(asked.as_mut_bytes())?;
                let reply = Reply {
                    operation,
                    tag: asked.tag,
                    ..Reply::default()
                };
                far.send(&[reply.as_bytes(), b"again"].concat())
            });
            Control::new(OwnedFd::from(near).into(), None)?.request(request(operation, 0), &[])
        };
        assert_eq!(lose_one(EXTEND).unwrap(), b"again");
        let error = lose_one(operation::DOWNLOAD).unwrap_err();
        assert!(error.to_string().contains("reply was lost"), "{error}");
    }

    #[test]
    fn every_refusal_is_an_error_even_one_from_a_later_version() {
        let known = ask(&[(8, Refusal::LastCore as u64, b"")]).unwrap_err();
        assert_eq!(refusal(&known), Some(Refusal::LastCore));
        let unknown = ask(&[(8, 9999, b"")]).unwrap_err();
        assert!(unknown.to_string().contains("9999"));
    }
}
