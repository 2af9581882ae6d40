//! The relay: carries frames, unread, between a monitor's mailbox and a TCP connection to the proxy.
//!
//! It sleeps in `poll` until one side speaks. Trouble with the connection is routine and leads to
//! a new one; trouble with the mailbox ends the relay.

use std::convert::Infallible;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bartizan_abi::mailbox::{Buffer, Frame, ToAgent, ToMonitor};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

use crate::mailbox::{Mailbox, fresh_tag};
use crate::{oom, say};

/// A proxy that has said nothing for this long may have gone without closing the connection.
const SILENCE: Duration = Duration::from_secs(10);
/// After this many seconds of silence TCP probes the proxy, and again as often. One that has been
/// restarted answers with a reset, long before [`SILENCE`] is over.
const PROBE_SECONDS: u32 = 2;
/// Short, because TCP's own retries soon come too far apart.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between connections doubles from the first of these to the second, for as long as
/// connections fail or end at once.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The user is told once, when this many attempts in a row have failed.
const FAILURES_BEFORE_WARNING: u32 = 5;

/// The `relay` command. Returns only when a mailbox fails.
pub fn run(proxy: SocketAddr, monitors: &[String]) -> Result<()> {
    oom::exempt().unwrap_or_else(|error| say!("the relay {error:#}"));
    let (failed, failure) = mpsc::channel();
    for mut mailbox in Mailbox::open_all(monitors)? {
        if let Err(error) = mailbox.share() {
            say!("no policy can be loaded while this relay runs: {error}");
        }
        let failed = failed.clone();
        thread::spawn(move || {
            let Err(error) = serve(mailbox, proxy, SILENCE);
            failed.send(error)
        });
    }
    drop(failed);
    Err(failure.recv()?)
}

/// Keeps one monitor connected.
fn serve(mut mailbox: Mailbox, proxy: SocketAddr, silence: Duration) -> Result<Infallible> {
    let mut tag = fresh_tag();
    let mut pause = SHORTEST_PAUSE;
    let mut failures = 0u32;
    loop {
        match connect(proxy, silence) {
            Ok(stream) => {
                failures = 0;
                tag = tag.wrapping_add(1);
                let opened = Instant::now();
                mailbox.send(ToMonitor::Opened(tag))?;
                carry(&mut mailbox, stream, tag, silence)?;
                mailbox.send(ToMonitor::Closed(tag))?;
                if opened.elapsed() > LONGEST_PAUSE {
                    pause = SHORTEST_PAUSE;
                }
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures == FAILURES_BEFORE_WARNING {
                    say!("cannot reach the proxy at {proxy}, still trying: {error}");
                }
            }
        }
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

fn connect(proxy: SocketAddr, silence: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&proxy, CONNECT_TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(silence))?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &PROBE_SECONDS)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &PROBE_SECONDS)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    Ok(stream)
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
fn carry(mailbox: &mut Mailbox, mut stream: TcpStream, tag: u32, silence: Duration) -> Result<()> {
    let mut buffer: Buffer = [0; _];
    // Bytes from the proxy that do not yet make a whole frame.
    let mut pending = Vec::new();
    let mut last_heard = Instant::now();
    loop {
        let timeout = silence.saturating_sub(last_heard.elapsed());
        let mut sides =
            [mailbox.as_fd(), stream.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut sides, PollTimeout::try_from(timeout)?) {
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
                last_heard = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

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
            let relay = thread::spawn(move || serve(mailbox, proxy, silence));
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
