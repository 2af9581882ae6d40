//! Whose turn it is on the serial line. Times are in milliseconds.
//!
//! Domains take turns a line at a time, and every line but the base's starts with its author's name.
//! A flood or an unfinished line holds the others up only for a bounded time.

use bartizan_abi::image::MAX_DOMAINS;
use heapless::Deque;

use super::{Author, TxQueue};
use crate::lock::Lock;

/// The most bytes taken from a queue under one hold of its lock.
const PIECE: usize = 64;
/// An unfinished line keeps the serial port through a silence this long.
const PAUSE: u64 = 500;
/// No unfinished line waits for the serial port, or keeps it from others, for longer.
const TIMEOUT: u64 = 2000;
/// A tagged line this long counts as finished.
const LONG_LINE: usize = 512;

/// A domain, as the serial port sees it.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// Its output.
    pub tx_queue: &'a Lock<TxQueue>,
    /// Its name.
    pub name: &'a str,
    /// Its lines start with its name.
    pub tagged: bool,
    /// Someone may be typing to it, so its unfinished lines are shown at once.
    pub interactive: bool,
}

/// What a call of [`Multiplexer::pump`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It sent bytes, or the UART was full.
    Busy,
    /// What is left must wait for the end of a line.
    Waiting,
    /// There was nothing to send.
    Idle,
}

/// The unfinished line on the serial port.
#[derive(Clone, Copy)]
struct Line {
    author: Author,
    length: usize,
    started: u64,
    extended: u64,
}

/// The serial line.
#[derive(Default)]
pub struct Multiplexer {
    /// Has room for a piece, a tag and two line ends.
    staged: Deque<u8, { 2 * PIECE }>,
    /// The source that wrote last.
    owner: usize,
    line: Option<Line>,
    waiting_since: [Option<u64>; MAX_DOMAINS],
}

impl Multiplexer {
    /// Passes at most `budget` bytes to `send`, which refuses one when the UART is full.
    pub fn pump(
        &mut self,
        sources: &[Source],
        now: u64,
        budget: usize,
        mut send: impl FnMut(u8) -> bool,
    ) -> Progress {
        for sent in 0..budget {
            if self.staged.is_empty()
                && let Some(next) = self.choose(sources, now)
            {
                self.stage(next, &sources[next], now);
            }
            if self.staged.is_empty() && sent == 0 {
                let idle = sources
                    .iter()
                    .all(|source| source.tx_queue.lock().is_empty());
                return if idle {
                    Progress::Idle
                } else {
                    Progress::Waiting
                };
            }
            if self.staged.pop_front_if(|byte| send(*byte)).is_none() {
                break;
            }
        }
        Progress::Busy
    }

    /// Sends what is queued and ends the line, however long that takes.
    pub fn flush(&mut self, sources: &[Source], mut send: impl FnMut(u8)) {
        let mut drain = |multiplexer: &mut Self| {
            core::iter::from_fn(|| multiplexer.staged.pop_front()).for_each(&mut send);
        };
        drain(self);
        for (index, source) in sources.iter().enumerate() {
            // A domain that is still writing gets no more than it had queued.
            let mut left = source.tx_queue.lock().len();
            while left != 0 {
                left = left.saturating_sub(self.stage(index, source, 0));
                drain(self);
            }
        }
        self.end_line();
        drain(self);
    }

    fn choose(&mut self, sources: &[Source], now: u64) -> Option<usize> {
        if let Some(line) = self.line {
            let owner = &sources[self.owner];
            let overdue = now - line.started > TIMEOUT || owner.tagged && line.length >= LONG_LINE;
            if !overdue && !owner.tx_queue.lock().is_empty() {
                return Some(self.owner);
            }
            if !overdue && now - line.extended < PAUSE {
                return None;
            }
        }
        let owner = self.owner;
        let mut turns = (1..=sources.len()).map(|step| (owner + step) % sources.len());
        turns.find(|&index| self.is_ready(index, &sources[index], now))
    }

    fn is_ready(&mut self, index: usize, source: &Source, now: u64) -> bool {
        let tx_queue = source.tx_queue.lock();
        if tx_queue.is_empty() {
            return false;
        }
        let since = *self.waiting_since[index].get_or_insert(now);
        let continues = self.line.is_some() && self.owner == index;
        let finished = tx_queue.has_line() || tx_queue.len() >= LONG_LINE;
        finished || continues || source.interactive || now - since > TIMEOUT
    }

    /// Stages a piece of one line, and returns how many bytes it took.
    fn stage(&mut self, index: usize, source: &Source, now: u64) -> usize {
        let mut tx_queue = source.tx_queue.lock();
        let Some(author) = tx_queue.next_author() else {
            return 0;
        };
        if self.owner != index || self.line.is_some_and(|line| line.author != author) {
            self.end_line();
        }
        self.owner = index;
        self.waiting_since[index] = None;

        let tag = match author {
            Author::Hypervisor => Some("hv"),
            Author::Guest => source.tagged.then_some(source.name),
        };
        if let (None, Some(tag)) = (self.line, tag) {
            ["[", tag, "] "]
                .iter()
                .for_each(|part| self.push(part.as_bytes()));
        }
        let (started, length) = self
            .line
            .map_or((now, 0), |line| (line.started, line.length));
        let mut taken = 0;
        while taken < PIECE
            && let Some(byte) = tx_queue.take(author, source.name)
        {
            taken += 1;
            if byte == b'\n' {
                self.push(if tag.is_some() { b"\r\n" } else { b"\n" });
                self.line = None;
                return taken;
            }
            self.push(&[byte]);
        }
        self.line = Some(Line {
            author,
            length: length + taken,
            started,
            extended: now,
        });
        taken
    }

    fn end_line(&mut self) {
        if self.line.take().is_some() {
            self.push(b"\r\n");
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.staged.extend(bytes);
    }
}
