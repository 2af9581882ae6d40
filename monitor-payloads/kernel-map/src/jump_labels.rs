//! The jump table, which lists every instruction that a static key switches between a NOP and a
//! branch.

use bartizan_abi::image::Span;
use bartizan_abi::monitor::integrity::Site;

use crate::Error;
use crate::code::{self, NOP, References};
use crate::image::Image;
use crate::kallsyms::Symbols;

/// An entry holds the distances to the instruction, to its target and to its key.
const ENTRY_SIZE: u64 = 16;
const UNRECOGNISED: Error = Error::Unrecognised("jump table");

pub struct Table {
    pub span: Span,
    entries: Vec<Entry>,
}

struct Entry {
    at: u64,
    branch: u32,
}

impl Table {
    /// Finds the table, or `None` in a kernel built without `CONFIG_JUMP_LABEL`.
    ///
    /// It is the longest run of sound entries whose two ends `jump_label_init` refers to.
    pub fn find(image: Image, symbols: &Symbols, sealed: Span) -> Result<Option<Self>, Error> {
        let Some(init) = symbols.extent("jump_label_init") else {
            return Ok(None);
        };
        let mut bounds = References::of(image, init).addresses;
        bounds.retain(|&at| sealed.contains(Span::new(at, 0)));
        bounds.sort_unstable();
        bounds.dedup();

        let mut searched = 0;
        let mut longest: Option<Self> = None;
        for &start in &bounds {
            if start < searched {
                continue;
            }
            let run = Self::run_at(image, start);
            searched = run.span.end();
            let to_beat = longest.as_ref().map_or(0, |table| table.span.size);
            if run.span.size > to_beat && bounds.contains(&run.span.end()) {
                longest = Some(run);
            }
        }
        let table = longest.ok_or(UNRECOGNISED)?;
        let agrees = |name, at| symbols.get(name).is_none_or(|listed| listed == at);
        if agrees("__start___jump_table", table.span.start)
            && agrees("__stop___jump_table", table.span.end())
        {
            Ok(Some(table))
        } else {
            Err(UNRECOGNISED)
        }
    }

    fn run_at(image: Image, start: u64) -> Self {
        let entries: Vec<_> = (start..)
            .step_by(ENTRY_SIZE as usize)
            .map_while(|at| Entry::read(image, at))
            .collect();
        Self {
            span: Span::new(start, entries.len() as u64 * ENTRY_SIZE),
            entries,
        }
    }

    /// The entries that lie in `watched`. The rest are in code that is freed after boot.
    pub fn sites(&self, watched: Span) -> Result<Vec<Site>, Error> {
        let inside = |entry: &&Entry| watched.contains(Span::new(entry.at, 4));
        let site = |entry: &Entry| Site {
            offset: (entry.at - watched.start) as u32,
            legal: [NOP, entry.branch],
        };
        let mut sites: Vec<_> = self.entries.iter().filter(inside).map(site).collect();
        sites.sort_unstable_by_key(|site| site.offset);
        if sites.is_sorted_by(|a, b| a.offset < b.offset) {
            Ok(sites)
        } else {
            Err(UNRECOGNISED)
        }
    }
}

impl Entry {
    /// Reads an entry, if the instruction that it names holds one of its two values.
    fn read(image: Image, entry: u64) -> Option<Self> {
        let at = image.relative(entry).filter(|at| at.is_multiple_of(4))?;
        let branch = code::branch(at, image.relative(entry + 4)?)?;
        [NOP, branch]
            .contains(&image.u32(at)?)
            .then_some(Self { at, branch })
    }
}
