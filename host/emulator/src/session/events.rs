//! What a session's processes report.
//!
//! A thread for each stream sends [`Message`]s. Sending fails only once the session has been dropped,
//! when nobody wants them, so the threads ignore that.

use std::io::{BufRead, BufReader, PipeReader};
use std::process::ExitStatus;

/// Something that a session's processes did.
#[derive(Debug)]
pub enum Event {
    /// Bytes from the board's console.
    Console(Vec<u8>),
    /// A line of the proxy's log.
    Proxy(String),
    /// A line from QEMU itself.
    Qemu(String),
    /// Nothing happened in the time allowed.
    Quiet,
    /// QEMU has ended, and all output has been delivered.
    Ended(ExitStatus),
}

/// What the threads that read the processes' output send.
pub(super) enum Message {
    Event(Event),
    ConsoleEnded,
    /// Some proxy's log has ended, though perhaps that of one which has been replaced.
    ProxyEnded,
}

/// The lines of a process's log, until the process ends.
pub(super) fn lines(log: PipeReader) -> impl Iterator<Item = String> {
    let lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).into_owned())
}
