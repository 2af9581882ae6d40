//! Whose turn it is on the serial line. Times are in milliseconds.

use bartizan_abi::image::MAX_DOMAINS;
use heapless::Deque;

use super::{Outbox, Voice};
use crate::Lock;

/// The most bytes taken from an outbox under one hold of its lock.
const PIECE: usize = 64;
/// An unfinished line keeps the wire through a silence this long.
const PAUSE: u64 = 500;
/// No unfinished line waits for the wire, or keeps it from others, for longer.
const PATIENCE: u64 = 2000;
/// A tagged line this long counts as finished.
const LONG_LINE: usize = 512;

/// A domain, as the wire sees it.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// Its output.
    pub outbox: &'a Lock<Outbox>,
    /// Its name.
    pub name: &'a str,
    /// Its lines start with its name.
    pub tagged: bool,
    /// Someone may be typing to it, so its unfinished lines are shown at once.
    pub interactive: bool,
}

/// What a call of [`Wire::pump`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It sent bytes, or the UART was full.
    Busy,
    /// What is left must wait for the end of a line.
    Waiting,
    /// There was nothing to send.
    Idle,
}

/// The unfinished line on the wire.
#[derive(Clone, Copy)]
struct Line {
    voice: Voice,
    length: usize,
    started: u64,
    extended: u64,
}

/// The serial line.
#[derive(Default)]
pub struct Wire {
    /// Has room for a piece, a tag and two line ends.
    staged: Deque<u8, { 2 * PIECE }>,
    /// The source that wrote last.
    owner: usize,
    line: Option<Line>,
    waiting_since: [Option<u64>; MAX_DOMAINS],
}

impl Wire {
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
                let idle = sources.iter().all(|source| source.outbox.lock().is_empty());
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
        let mut drain = |wire: &mut Self| {
            core::iter::from_fn(|| wire.staged.pop_front()).for_each(&mut send);
        };
        drain(self);
        for (index, source) in sources.iter().enumerate() {
            // A domain that is still writing gets no more than it had queued.
            let mut left = source.outbox.lock().len();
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
            let overdue = now - line.started > PATIENCE || owner.tagged && line.length >= LONG_LINE;
            if !overdue && !owner.outbox.lock().is_empty() {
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
        let outbox = source.outbox.lock();
        if outbox.is_empty() {
            return false;
        }
        let since = *self.waiting_since[index].get_or_insert(now);
        let continues = self.line.is_some() && self.owner == index;
        let finished = outbox.has_line() || outbox.len() >= LONG_LINE;
        finished || continues || source.interactive || now - since > PATIENCE
    }

    /// Stages a piece of one line, and returns how many bytes it took.
    fn stage(&mut self, index: usize, source: &Source, now: u64) -> usize {
        let mut outbox = source.outbox.lock();
        let Some(voice) = outbox.next_voice() else {
            return 0;
        };
        if self.owner != index || self.line.is_some_and(|line| line.voice != voice) {
            self.end_line();
        }
        (self.owner, self.waiting_since[index]) = (index, None);

        let tag = match voice {
            Voice::Hypervisor => Some("hv"),
            Voice::Guest => source.tagged.then_some(source.name),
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
            && let Some(byte) = outbox.take(voice, source.name)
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
            voice,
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
