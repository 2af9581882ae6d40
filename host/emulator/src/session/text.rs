//! What the host recognises in the console's text.

use bartizan_pack::System;

/// The tags that open console lines which are not the base domain's.
#[derive(Clone, Debug)]
pub struct Tags(Vec<String>);

impl Tags {
    /// The tags of the hypervisor and of the other domains of `system`.
    pub fn of(system: &System) -> Self {
        let base = system.base().map(|base| &base.name);
        let names = system.domains().iter().map(|domain| &domain.name);
        Self::new(names.filter(|&name| Some(name) != base).map(String::as_str))
    }

    /// The tags of the hypervisor and of `domains`.
    pub fn new<'a>(domains: impl IntoIterator<Item = &'a str>) -> Self {
        let names = domains.into_iter().chain(["hv"]);
        Self(names.map(|name| format!("[{name}] ")).collect())
    }

    /// Whether `line` opens with one of them.
    pub fn open(&self, line: &[u8]) -> bool {
        self.0.iter().any(|tag| line.starts_with(tag.as_bytes()))
    }
}

/// Opens the line that the hypervisor prints when it dies.
pub const PANIC: &str = "[hv] panic";
/// Opens the line that it prints when the system does not fit the board.
pub const REFUSAL: &str = "[hv] cannot start";

/// Removes requests for the cursor's position, which BusyBox makes at every prompt.
#[derive(Default)]
pub(super) struct QueryFilter {
    /// What may be the start of one.
    held: Vec<u8>,
}

impl QueryFilter {
    const QUERY: &[u8] = b"\x1b[6n";

    pub(super) fn apply(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut kept = Vec::new();
        for &byte in bytes {
            self.held.push(byte);
            while !Self::QUERY.starts_with(&self.held) {
                kept.push(self.held.remove(0));
            }
            if self.held == Self::QUERY {
                self.held.clear();
            }
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cursor_queries_alone_are_removed_however_they_arrive() {
        for size in 1..8 {
            let mut filter = QueryFilter::default();
            let pieces = b"# \x1b[6n\x1b[6m\x1b\x1b[6nls".chunks(size);
            let kept: Vec<_> = pieces.flat_map(|piece| filter.apply(piece)).collect();
            assert_eq!(kept, b"# \x1b[6m\x1bls");
        }
    }
}
