//! The port multiplexer: shares a monitor's port, which only one process can open, between the relay
//! and other commands.
//!
//! The relay listens on a [local socket](crate::local_socket). Pieces of policies, offers of programs
//! and shutdown notices go from there to the monitor, and each response goes back to whoever used its
//! tag. Nothing else gets through, so no command can disturb the relay's session.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use bartizan_abi::mailbox::{Buffer, ToAgent, ToMonitor};
use bartizan_abi::policy::{Outcome, Piece};
use bartizan_abi::program::{Answer, Offer};

use crate::local_socket;

/// How many senders are remembered.
const CALLERS: usize = 16;

fn socket(folder: &Path, monitor: &str) -> PathBuf {
    folder.join(format!("monitor.{monitor}"))
}

fn bind(path: &Path) -> io::Result<UnixDatagram> {
    // Whoever had it before is dead.
    let _ = fs::remove_file(path);
    UnixDatagram::bind(path)
}

/// Takes over the reading of `port`, and returns where its other datagrams can be read.
pub fn share(port: &File, folder: &Path, monitor: &str) -> io::Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let listener = Arc::new(bind(&socket(folder, monitor))?);
    listener.set_write_timeout(Some(Duration::from_secs(1)))?;
    let callers = Arc::new(Mutex::new(VecDeque::<(u32, SocketAddr)>::new()));
    let (to_relay, relay) = UnixDatagram::pair()?;

    let mut to_monitor = port.try_clone()?;
    let pieces = listener.clone();
    let known = callers.clone();
    thread::spawn(move || -> io::Result<()> {
        let mut buffer: Buffer = [0; _];
        loop {
            let (length, caller) = pieces.recv_from(&mut buffer)?;
            let datagram = &buffer[..length];
            let (tag, is_first) = match (
                Piece::decode(datagram),
                Offer::decode(datagram),
                ToMonitor::decode(datagram),
            ) {
                (Some(piece), ..) => (piece.tag, piece.offset == 0),
                (_, Some(Offer { tag, .. }), _) | (.., Some(ToMonitor::ShuttingDown(tag))) => {
                    (tag, true)
                }
                _ => continue,
            };
            if is_first && let Ok(mut known) = known.lock() {
                known.truncate(CALLERS - 1);
                known.push_front((tag, caller));
            }
            to_monitor.write_all(datagram)?;
        }
    });

    let from_monitor = port.try_clone()?;
    thread::spawn(move || {
        let mut buffer: Buffer = [0; _];
        while let Ok(length @ 1..) = crate::port::read(&from_monitor, &mut buffer) {
            let datagram = &buffer[..length];
            let caller = |tag| Some(callers.lock().ok()?.iter().find(|c| c.0 == tag)?.1.clone());
            let tag = match ToAgent::decode(datagram) {
                Some(ToAgent::ShutdownStored(tag, _)) => Some(tag),
                _ if let Some(answer) = Answer::decode(datagram) => Some(answer.tag),
                _ => Outcome::decode(datagram).map(|(tag, _)| tag),
            };
            // A reader that has gone loses its datagram.
            let _ = match tag.and_then(caller) {
                Some(caller) => listener.send_to_addr(datagram, &caller),
                None => to_relay.send(datagram),
            };
        }
        // An empty datagram is how a port hangs up.
        to_relay.send(&[])
    });
    Ok(OwnedFd::from(relay).into())
}

/// Connects to `monitor` through its relay, if one is running.
pub fn connect(folder: &Path, monitor: &str) -> io::Result<File> {
    Ok(OwnedFd::from(local_socket::connect(&socket(folder, monitor))?).into())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn each_outcome_goes_to_its_sender_and_the_rest_to_the_relay() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let (port, monitor) = UnixDatagram::pair()?;
        let mut relay = share(&OwnedFd::from(port).into(), folder.path(), "kernel")?;
        let mut clients = [
            connect(folder.path(), "kernel")?,
            connect(folder.path(), "kernel")?,
        ];
        let buffer: &mut Buffer = &mut [0; _];
        clients[0].write_all(b"not a piece, so it must not reach the monitor")?;
        for (client, tag) in clients.iter_mut().zip(1..) {
            let piece = Piece::all(tag, b"policy").next().unwrap();
            client.write_all(piece.encode(buffer))?;
            let length = monitor.recv(buffer)?;
            assert_eq!(Piece::decode(&buffer[..length]), Some(piece));
        }
        monitor.send(Outcome::LOADED.encode(2, buffer))?;
        monitor.send(b"frame")?;
        monitor.send(Outcome::INTERRUPTED.encode(1, buffer))?;
        for (client, outcome) in clients
            .iter_mut()
            .zip([(1, Outcome::INTERRUPTED), (2, Outcome::LOADED)])
        {
            let length = client.read(buffer)?;
            assert_eq!(Outcome::decode(&buffer[..length]), Some(outcome));
        }
        monitor.send(&[])?;
        assert_eq!([relay.read(buffer)?, relay.read(buffer)?], [5, 0]);
        Ok(())
    }
}
