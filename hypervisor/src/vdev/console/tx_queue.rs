//! One domain's output, on its way to the serial port. Adding to it never waits: what does not fit is
//! counted, and the count is printed.

use core::fmt::{self, Write};

use heapless::{Deque, String};

use super::Author;

const CAPACITY: usize = 8192;
/// Kept free for the hypervisor's log lines, so that a flood cannot hide a fault report.
const RESERVE: usize = 1024;
const MAX_LOG_LINE: usize = 240;
/// How much a driver may write once it has been told that there is room.
const BURST: usize = 64;

/// How much of a terminal's escape sequence has gone by.
#[derive(Clone, Copy)]
enum Escape {
    Outside,
    Opened,
    Parameters,
    /// The byte that opens UTF-8's encoding of the C1 controls.
    MaybeControl,
}

/// A bounded queue of output.
pub struct TxQueue {
    bytes: Deque<(Author, u8), CAPACITY>,
    lines: usize,
    lost: usize,
    escape: Escape,
}

impl Default for TxQueue {
    fn default() -> Self {
        Self::new()
    }
}

impl TxQueue {
    /// An empty one.
    pub const fn new() -> Self {
        Self {
            bytes: Deque::new(),
            lines: 0,
            lost: 0,
            escape: Escape::Outside,
        }
    }

    /// Whether a driver can write a FIFO's worth without loss.
    pub fn has_room(&self) -> bool {
        self.bytes.len() + BURST <= CAPACITY - RESERVE
    }

    /// Queues a guest's byte as it is, or counts it as lost. Once one is lost, so are the rest
    /// until the queue has emptied: one gap is easier to read than many.
    pub fn put(&mut self, byte: u8) {
        if self.lost == 0 && self.bytes.len() < CAPACITY - RESERVE {
            self.push(Author::Guest, byte);
        } else {
            self.lost = self.lost.saturating_add(1);
        }
    }

    /// Like [`Self::put`], but leaves out whatever could move a terminal's cursor over the tag.
    pub fn put_tagged(&mut self, byte: u8) {
        let (escape, shown) = match (self.escape, byte) {
            (_, b'\n' | b'\t') => (Escape::Outside, Some(byte)),
            (_, 0x1B) => (Escape::Opened, None),
            (Escape::Opened, b'[') | (Escape::Parameters, b' '..=b'?') => {
                (Escape::Parameters, None)
            }
            (Escape::Opened | Escape::Parameters, _) | (_, ..b' ' | 0x7F) => {
                (Escape::Outside, None)
            }
            (Escape::MaybeControl, 0xA0..=0xBF) => {
                self.put(0xC2);
                (Escape::Outside, Some(byte))
            }
            (Escape::MaybeControl, _) => (Escape::Outside, Some(b'?')),
            (_, 0xC2) => (Escape::MaybeControl, None),
            _ => (Escape::Outside, Some(byte)),
        };
        self.escape = escape;
        if let Some(byte) = shown {
            self.put(byte);
        }
    }

    /// Queues a line from the hypervisor, whole or not at all.
    pub fn log(&mut self, text: fmt::Arguments) {
        let mut line = String::<MAX_LOG_LINE>::new();
        // An overlong log line is cut short.
        let _ = line.write_fmt(text);
        self.escape = Escape::Outside;
        if self.bytes.len() + line.len() < CAPACITY {
            for byte in line.bytes().chain([b'\n']) {
                self.push(Author::Hypervisor, byte);
            }
        } else {
            self.lost = self.lost.saturating_add(line.len());
        }
    }

    /// How many bytes wait.
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn has_line(&self) -> bool {
        self.lines != 0
    }

    pub(super) fn next_author(&self) -> Option<Author> {
        self.bytes.front().map(|&(author, _)| author)
    }

    /// Takes the next byte, if `author` wrote it. `name` is the domain's.
    pub(super) fn take(&mut self, author: Author, name: &str) -> Option<u8> {
        let (_, byte) = self.bytes.pop_front_if(|next| next.0 == author)?;
        self.lines -= usize::from(byte == b'\n');
        if self.bytes.is_empty() && self.lost != 0 {
            let lost = core::mem::take(&mut self.lost);
            self.log(format_args!("{name} lost {lost} bytes of output"));
        }
        Some(byte)
    }

    fn push(&mut self, author: Author, byte: u8) {
        if self.bytes.push_back((author, byte)).is_ok() {
            self.lines += usize::from(byte == b'\n');
        }
    }
}
