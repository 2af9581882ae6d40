//! The relay: carries frames, unread, between a monitor's mailbox and a TCP connection to the proxy.
//!
//! It sleeps in `poll` until one side speaks. Trouble with the connection is routine and leads to
//! a new one; trouble with the mailbox ends the relay.

use std::convert::Infallible;
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bartizan_abi::mailbox::{Buffer, Frame, ToAgent, ToMonitor};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::dial::{Connection, Dialler};
use crate::mailbox::{Mailbox, fresh_tag};
use crate::{oom, say};

/// The pause between connections doubles from this, for as long as they fail or end at once.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// A connection that has lasted so long starts the pauses afresh.
const LASTING: Duration = Duration::from_secs(2);
/// The user is told once, when this many attempts in a row have failed.
const FAILURES_BEFORE_WARNING: u32 = 5;

/// The `relay` command. Returns only when a mailbox fails.
pub fn run(proxy: Option<SocketAddr>, monitors: &[String]) -> Result<()> {
    oom::exempt().unwrap_or_else(|error| say!("the relay {error:#}"));
    let (failed, failure) = mpsc::channel();
    for mut mailbox in Mailbox::open_all(monitors)? {
        if let Err(error) = mailbox.share() {
            say!("no policy can be loaded while this relay runs: {error}");
        }
        let failed = failed.clone();
        thread::spawn(move || {
            let Err(error) = serve(mailbox, Dialler::new(proxy));
            failed.send(error)
        });
    }
    drop(failed);
    Err(failure.recv()?)
}

/// Keeps one monitor connected.
fn serve(mut mailbox: Mailbox, mut dialler: Dialler) -> Result<Infallible> {
    let mut tag = fresh_tag();
    let mut pause = SHORTEST_PAUSE;
    let mut failures = 0u32;
    loop {
        dialler.learn_route(&mut mailbox)?;
        match dialler.connect() {
            Ok(connection) => {
                failures = 0;
                tag = tag.wrapping_add(1);
                let opened = Instant::now();
                mailbox.send(ToMonitor::Opened(tag))?;
                carry(&mut mailbox, connection, tag)?;
                mailbox.send(ToMonitor::Closed(tag))?;
                if opened.elapsed() > LASTING {
                    pause = SHORTEST_PAUSE;
                }
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures == FAILURES_BEFORE_WARNING {
                    say!("cannot reach the proxy {dialler}, still trying: {error:#}");
                }
            }
        }
        thread::sleep(pause);
        pause = (pause * 2).min(dialler.longest_pause());
    }
}

/// Has init reboot in its own way. The relay goes on meanwhile, since the shutdown notice needs it.
fn reboot() {
    thread::spawn(|| match Command::new("reboot").status() {
        Ok(status) if status.success() => {}
        Ok(status) => say!("cannot reboot for an update: `reboot` failed ({status})"),
        Err(error) => say!("cannot reboot for an update: {error}"),
    });
}

/// Carries frames both ways until the connection is of no more use.
fn carry(mailbox: &mut Mailbox, mut connection: Connection, tag: u32) -> Result<()> {
    let mut buffer: Buffer = [0; _];
    // Bytes from the proxy that do not yet make a whole frame.
    let mut pending = Vec::new();
    loop {
        let timeout = PollTimeout::try_from(connection.time_left())?;
        let mut stream = &connection.stream;
        let mut sides =
            [mailbox.as_fd(), stream.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut sides, timeout) {
            Ok(0) => return Ok(()),
            Err(Errno::EINTR) => continue,
            polled => polled.context("cannot wait for frames")?,
        };
        let [from_monitor, from_proxy] = sides.map(|side| side.any() != Some(false));

        if from_monitor {
            match mailbox.receive(&mut buffer)? {
                Some(ToAgent::Frame(addressed, frame)) if addressed == tag => {
                    let bytes = [&frame.prefix(), frame.bytes()].concat();
                    if stream.write_all(&bytes).is_err() {
                        return Ok(());
                    }
                }
                Some(ToAgent::Close(addressed)) if addressed == tag => return Ok(()),
                Some(ToAgent::Reboot) => reboot(),
                _ => {}
            }
        }
        if from_proxy {
            match stream.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return Ok(()),
                Ok(length) => pending.extend_from_slice(&buffer[..length]),
            }
            while let Some((&prefix, rest)) = pending.split_first_chunk() {
                let Some(length) = Frame::length(prefix) else {
                    return Ok(());
                };
                let Some(frame) = rest.get(..length).and_then(Frame::new) else {
                    break;
                };
                mailbox.send(ToMonitor::Frame(tag, frame))?;
                pending.drain(..prefix.len() + length);
                connection.heard()?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use bartizan_abi::wire::MAX_FRAME;

    use super::*;
    use crate::mailbox::fake::{self, DEADLINE, Monitor};

    /// A relay between a fake monitor and a loopback listener.
    struct Bench {
        monitor: Monitor,
        listener: TcpListener,
        relay: thread::JoinHandle<Result<Infallible>>,
    }

    impl Bench {
        fn start(silence: Duration) -> Self {
            let (mailbox, monitor) = fake::pair();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let proxy = listener.local_addr().unwrap();
            let relay = thread::spawn(move || serve(mailbox, Dialler::nearby(proxy, silence)));
            Self {
                monitor,
                listener,
                relay,
            }
        }

        fn accept(&mut self) -> (u32, TcpStream) {
            let ToMonitor::Opened(tag) = self.monitor.receive() else {
                panic!("the monitor was not told of the connection");
            };
            let (stream, _) = self.listener.accept().unwrap();
            stream.set_read_timeout(Some(DEADLINE)).unwrap();
            stream.set_nodelay(true).unwrap();
            (tag, stream)
        }

        fn expect_new_connection(&mut self, old: u32) -> (u32, TcpStream) {
            assert_eq!(self.monitor.receive(), ToMonitor::Closed(old));
            let (tag, stream) = self.accept();
            assert_ne!(tag, old);
            (tag, stream)
        }
    }

    const NEVER: Duration = Duration::from_secs(3600);

    fn frame(bytes: &[u8]) -> Frame<'_> {
        Frame::new(bytes).unwrap()
    }

    #[test]
    fn frames_reach_the_monitor_whole_however_tcp_cuts_them() {
        let mut bench = Bench::start(NEVER);
        let (tag, mut stream) = bench.accept();
        let frames = [&b"a"[..], &[7; MAX_FRAME], b"bc", &[8; 300]].map(frame);
        let bytes = frames.map(|frame| [&frame.prefix(), frame.bytes()].concat());
        for piece in [1, 3, 4096, usize::MAX] {
            for chunk in bytes.concat().chunks(piece) {
                stream.write_all(chunk).unwrap();
            }
            for frame in frames {
                assert_eq!(bench.monitor.receive(), ToMonitor::Frame(tag, frame));
            }
        }
    }

    #[test]
    fn nothing_of_an_old_connection_reaches_the_new_one() {
        let mut bench = Bench::start(NEVER);
        let (old, mut stream) = bench.accept();
        stream.write_all(b"\x05\0cut").unwrap();
        drop(stream);
        let (tag, mut stream) = bench.expect_new_connection(old);

        bench.monitor.send(ToAgent::Frame(old, frame(b"stale")));
        bench.monitor.send(ToAgent::Close(old));
        bench.monitor.0.send(b"noise").unwrap();
        bench.monitor.send(ToAgent::Frame(tag, frame(b"new")));
        let mut received = [0; 5];
        stream.read_exact(&mut received).unwrap();
        assert_eq!(&received, b"\x03\0new");

        stream.write_all(b"\x02\0hi").unwrap();
        assert_eq!(bench.monitor.receive(), ToMonitor::Frame(tag, frame(b"hi")));
    }

    #[test]
    fn the_monitor_can_ask_for_a_new_connection() {
        let mut bench = Bench::start(NEVER);
        let (tag, mut stream) = bench.accept();
        bench.monitor.send(ToAgent::Close(tag));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        bench.expect_new_connection(tag);
    }

    #[test]
    fn an_impossible_length_ends_the_connection_and_not_the_relay() {
        let mut bench = Bench::start(NEVER);
        let (mut tag, mut stream) = bench.accept();
        for prefix in [[0, 0], [0xFF, 0xFF]] {
            stream.write_all(&prefix).unwrap();
            (tag, stream) = bench.expect_new_connection(tag);
        }
    }

    #[test]
    fn a_silent_proxy_is_dialled_again() {
        let mut bench = Bench::start(Duration::from_millis(20));
        let (tag, _stream) = bench.accept();
        bench.expect_new_connection(tag);
    }

    #[test]
    fn a_mailbox_that_hangs_up_ends_the_relay() {
        let mut bench = Bench::start(NEVER);
        let _connection = bench.accept();
        bench.monitor.0.send(&[]).unwrap();
        let Err(error) = bench.relay.join().unwrap();
        assert_eq!(error.to_string(), "monitor `kernel` has hung up");
    }
}
