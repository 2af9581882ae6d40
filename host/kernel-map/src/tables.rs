//! Finds the ends of a table that the linker gathered, such as that of jump labels.

use bartizan_abi::image::Span;

use crate::error::Error;
use crate::kernel::Kernel;

/// Bounds the time spent on addresses that only look like the start of a table.
const MAX_CANDIDATES: usize = 64;

/// How to find one such table.
pub struct Table {
    /// What an error calls it.
    pub title: &'static str,
    /// The symbols at its ends.
    pub bounds: [&'static str; 2],
    /// The function that goes through it while Linux boots.
    pub reader: &'static str,
    pub entry_size: u64,
}

impl Table {
    /// Where it lies, or `None` if the kernel lacks the feature.
    ///
    /// Where its ends are not listed, they are the two addresses in the reader that have the most
    /// entries between them and nothing else. `is_entry` need only tell an entry from other data.
    /// What the entries say is for the caller to prove, so that it can name the one that is wrong.
    pub fn find(
        &self,
        kernel: &Kernel,
        is_entry: impl Fn(u64) -> bool,
    ) -> Result<Option<Span>, Error> {
        if !kernel.symbols.has_function(self.reader) {
            return Ok(None);
        }
        let mut bounds = kernel.xrefs(&[self.reader]).addresses;
        bounds.sort_unstable();
        bounds.dedup();
        let [first, last] = self.bounds;
        let longest_from = |&start: &u64| {
            let slots = (start..kernel.image.len()).step_by(self.entry_size as usize);
            let run = slots.take_while(|&at| is_entry(at)).count() as u64;
            let sizes = bounds.iter().filter_map(|end| end.checked_sub(start));
            sizes
                .filter(|size| size.is_multiple_of(self.entry_size))
                .filter(|size| (1..=run).contains(&(size / self.entry_size)))
                .map(|size| Span::new(start, size))
                .rfind(|table| kernel.symbols.agrees(last, table.end()))
        };
        // Zeros may pass for entries, but a buffer full of them is no table.
        let weight = |table: &Span| {
            let words = (table.start..table.end()).step_by(8);
            words.filter(|&at| !kernel.pointers.is_null(at)).count()
        };
        let starts = bounds
            .iter()
            .filter(|&&at| kernel.symbols.agrees(first, at));
        let table = (starts.take(MAX_CANDIDATES).filter_map(longest_from))
            .map(|table| (weight(&table), table))
            .filter(|&(weight, _)| weight > 0)
            .max_by_key(|&(weight, _)| weight);
        let (_, table) = table.ok_or(Error::Unrecognised(self.title))?;
        Ok(Some(table))
    }
}
