//! One end of a connection in gdb's remote protocol. A socket loses nothing, so nothing is sent twice.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const CTRL_C: u8 = 3;

pub struct Link {
    stream: UnixStream,
    unread: Vec<u8>,
}

pub enum Received {
    /// What is between `$` and `#`, still escaped.
    Packet(Vec<u8>),
    Interrupt,
    Nothing,
    Closed,
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        let unread = Vec::new();
        Self { stream, unread }
    }

    pub fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        let sum = packet.iter().copied().fold(0, u8::wrapping_add);
        let end = format!("#{sum:02x}");
        self.stream
            .write_all(&[b"$", packet, end.as_bytes()].concat())
    }

    pub fn interrupt(&mut self) -> io::Result<()> {
        self.stream.write_all(&[CTRL_C])
    }

    /// Waits for what comes next, for ever if there is no `timeout`.
    pub fn receive(&mut self, timeout: Option<Duration>) -> io::Result<Received> {
        let shortest = Duration::from_micros(1);
        self.stream
            .set_read_timeout(timeout.map(|it| it.max(shortest)))?;
        loop {
            if let Some(received) = self.take() {
                if matches!(received, Received::Packet(_)) {
                    // If the other end has gone after its last packet, the next read says so.
                    let _ = self.stream.write_all(b"+");
                }
                return Ok(received);
            }
            let mut buffer = [0; 4096];
            match self.stream.read(&mut buffer) {
                Ok(0) => return Ok(Received::Closed),
                Ok(count) => self.unread.extend(&buffer[..count]),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => return Ok(Received::Nothing),
                    ErrorKind::ConnectionReset => return Ok(Received::Closed),
                    ErrorKind::Interrupted => {}
                    _ => return Err(error),
                },
            }
        }
    }

    /// Takes the first whole packet or interrupt, and the acknowledgements before it.
    fn take(&mut self) -> Option<Received> {
        let start = self
            .unread
            .iter()
            .position(|&it| it == b'$' || it == CTRL_C)?;
        self.unread.drain(..start);
        if self.unread[0] == CTRL_C {
            self.unread.remove(0);
            return Some(Received::Interrupt);
        }
        let end = self.unread.iter().position(|&it| it == b'#')?;
        let packet = self.unread.get(..end + 3)?[1..end].to_vec();
        self.unread.drain(..end + 3);
        Some(Received::Packet(packet))
    }
}
