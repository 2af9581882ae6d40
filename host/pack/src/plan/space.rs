//! The free parts of an address space, handed out from the top down.

use bartizan_abi::image::Span;

/// Free ranges, in rising order, none empty.
#[derive(Clone, Debug)]
pub(crate) struct Space(Vec<Span>);

impl Space {
    /// Starts with all of `ranges` free. They must be in rising order.
    pub fn new(ranges: impl IntoIterator<Item = Span>) -> Self {
        Self(ranges.into_iter().collect())
    }

    pub fn ranges(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    /// How many bytes are free.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|free| free.size).sum()
    }

    /// Whether `span` lies within one free range.
    pub fn is_free(&self, span: Span) -> bool {
        self.0.iter().any(|free| free.contains(span))
    }

    /// Marks whatever is free of `span` as taken.
    pub fn remove(&mut self, span: Span) {
        let around = |free: &Span| {
            let below = span.start.min(free.end());
            let above = span.end().max(free.start);
            [between(free.start, below), between(above, free.end())]
        };
        self.0 = self.0.iter().flat_map(around).flatten().collect();
    }

    /// Takes the highest `size` bytes that start at a multiple of `align` and end by `limit`.
    pub fn take(&mut self, size: u64, align: u64, limit: u64) -> Option<Span> {
        let span = self.0.iter().rev().find_map(|free| {
            let start = free.end().min(limit).checked_sub(size)? / align * align;
            (start >= free.start).then_some(Span::new(start, size))
        })?;
        self.remove(span);
        Some(span)
    }

    /// Takes as many whole, aligned `unit`s as lie together below `limit`, up to `most` bytes.
    pub fn take_most(&mut self, most: u64, unit: u64, limit: u64) -> Option<Span> {
        let whole = |free: &Span| {
            let end = free.end().min(limit) / unit * unit;
            between(free.start.next_multiple_of(unit), end)
        };
        let largest = self
            .0
            .iter()
            .filter_map(whole)
            .map(|span| span.size)
            .max()?;
        let size = largest.min(most / unit * unit);
        (size > 0).then(|| self.take(size, unit, limit))?
    }
}

/// The bytes from `start` up to `end`, if there are any.
fn between(start: u64, end: u64) -> Option<Span> {
    (start < end).then(|| Span::new(start, end - start))
}
