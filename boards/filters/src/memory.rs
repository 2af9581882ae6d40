//! The memory that a bus master may be aimed at.

use bartizan_abi::image::{Banks, Span};

/// A domain's RAM by physical address, and the part of it that no device may write.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The start and end of each bank. Those that are not used are empty.
    banks: [(u64, u64); Banks::CAPACITY],
    code: (u64, u64),
}

impl Memory {
    /// `banks` are in rising order, and no more than a domain can have. Those that touch count as
    /// one, as they do for their owner.
    ///
    /// `code` is what a monitor may have write-protected at any time in this boot. Keeping devices
    /// off it from the start leaves no transfer to recall when the protection begins.
    pub fn new(banks: impl IntoIterator<Item = Span>, code: Span) -> Self {
        let mut joined = [(u64::MAX, 0); Banks::CAPACITY];
        let mut count = 0;
        for bank in banks {
            match joined[..count].last_mut() {
                Some((_, end)) if *end == bank.start => *end = bank.end(),
                _ => {
                    joined[count] = (bank.start, bank.end());
                    count += 1;
                }
            }
        }
        Self {
            banks: joined,
            code: match code.size {
                0 => (0, 0),
                _ => (code.start, code.end()),
            },
        }
    }

    /// Whether a device may read all of `span`.
    #[inline(always)]
    pub fn may_read(&self, span: Span) -> bool {
        let holds = |&(start, end): &(u64, u64)| start <= span.start && span.end() <= end;
        self.banks.iter().any(holds)
    }

    /// Whether a device may write all of `span`.
    #[inline(always)]
    pub fn may_write(&self, span: Span) -> bool {
        let (start, end) = self.code;
        self.may_read(span) && (end <= span.start || span.end() <= start)
    }

    /// Its banks.
    pub fn banks(&self) -> impl Iterator<Item = Span> {
        let used = self.banks.iter().filter(|(start, end)| start < end);
        used.map(|&(start, end)| Span::new(start, end - start))
    }

    /// The parts of those that a device may write.
    pub fn writable(&self) -> impl Iterator<Item = Span> {
        let (code_start, code_end) = self.code;
        let parts = self.banks().flat_map(move |bank| {
            let below = (bank.start, bank.end().min(code_start));
            [below, (bank.start.max(code_end), bank.end())]
        });
        let parts = parts.filter(|(start, end)| start < end);
        parts.map(|(start, end)| Span::new(start, end - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_lies_in_banks_that_touch_and_is_written_only_clear_of_the_code() {
        let banks = [(0x1000, 0x2000), (0x3000, 0x1000), (0x8000, 0x1000)];
        let banks = banks.map(|(start, size)| Span::new(start, size));
        let memory = Memory::new(banks, Span::new(0x1800, 0x800));
        let writable = [(0x1000, 0x800), (0x2000, 0x2000), (0x8000, 0x1000)];
        assert!((memory.writable().map(|it| (it.start, it.size))).eq(writable));
        for (start, size, expected) in [
            (0x1000, 0x800, (true, true)),
            (0x1000, 0x801, (true, false)),
            (0x1FFF, 1, (true, false)),
            (0x2000, 0x2000, (true, true)),
            (0x2000, 0x2001, (false, false)),
            (0xFFF, 2, (false, false)),
            (0x3FFF, 0x4002, (false, false)),
            (0x8000, 0x1000, (true, true)),
            (0x8000, u64::MAX, (false, false)),
            (u64::MAX, 2, (false, false)),
            (0, 0, (false, false)),
        ] {
            let span = Span::new(start, size);
            let allowed = (memory.may_read(span), memory.may_write(span));
            assert_eq!(allowed, expected, "{span:x?}");
        }
    }
}
