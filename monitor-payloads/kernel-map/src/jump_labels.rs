//! The jump table, which lists every instruction that a static key switches between a NOP and a
//! branch.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, NOP, Site};

use crate::code::References;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::{Error, Kernel};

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
        if symbols.agrees("__start___jump_table", table.span.start)
            && symbols.agrees("__stop___jump_table", table.span.end())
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

    /// The entries that lie in the kernel's code. The rest are in code that is freed after boot.
    pub fn sites(&self, kernel: &Kernel) -> Vec<Site> {
        let site = |entry: &Entry| {
            let (offset, rule) = (kernel.in_code(entry.at)?, entry.branch);
            Some(Site { offset, rule })
        };
        self.entries.iter().filter_map(site).collect()
    }
}

impl Entry {
    /// Reads an entry, if the instruction that it names holds one of its two values.
    fn read(image: Image, entry: u64) -> Option<Self> {
        let at = image.relative(entry).filter(|at| at.is_multiple_of(4))?;
        let branch = integrity::branch(at as i64, image.relative(entry + 4)? as i64)?;
        [NOP, branch]
            .contains(&image.u32(at)?)
            .then_some(Self { at, branch })
    }
}
