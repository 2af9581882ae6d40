//! The file that a recorder writes: a word for each event. It lasts only as long as one run.

/// How finely a trace locates what has to be pinned. It is enough to tell sections apart.
pub const GRANULE: u64 = 16;

const VALUE_BITS: u32 = 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The domain ran its first instruction.
    Boot,
    /// It read or executed this page.
    Read(u32),
    /// It wrote this page.
    Write(u32),
    /// It used this granule in an interrupt's handler, or with interrupts masked.
    Urgent(u32),
    /// This granule has an entry of its translation tables.
    Table(u32),
    /// No more reads and writes follow, since there were too many.
    Full,
}

impl Event {
    pub fn encode(self) -> [u8; 4] {
        let (kind, value) = match self {
            Self::Boot => (0, 0),
            Self::Read(page) => (1, page),
            Self::Write(page) => (2, page),
            Self::Urgent(granule) => (3, granule),
            Self::Table(granule) => (4, granule),
            Self::Full => (5, 0),
        };
        (kind << VALUE_BITS | value).to_le_bytes()
    }

    fn decode(word: &[u8; 4]) -> Self {
        let word = u32::from_le_bytes(*word);
        let value = word & ((1 << VALUE_BITS) - 1);
        match word >> VALUE_BITS {
            0 => Self::Boot,
            1 => Self::Read(value),
            2 => Self::Write(value),
            3 => Self::Urgent(value),
            4 => Self::Table(value),
            _ => Self::Full,
        }
    }
}

/// The events of a trace, whose writer may have been killed within the last one.
pub fn events(trace: &[u8]) -> impl Iterator<Item = Event> {
    trace.as_chunks().0.iter().map(Event::decode)
}
