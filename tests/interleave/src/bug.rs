//! Seeded bugs, which show that a search can fail. One changes what the atomics of a source file do, so
//! that the file itself needs no switch.

use std::cell::Cell;
use std::panic::Location;

/// A mistake that a source file could have made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Each of its atomic accesses and fences is relaxed.
    Unordered,
    /// Each of its read-modify-writes is a load and then a store.
    Torn,
    /// Its stores are left out.
    NoStores,
}

thread_local! {
    /// The bug in force, and the end of its file's path.
    pub static SEEDED: Cell<Option<(Bug, &'static str)>> = const { Cell::new(None) };
}

impl Bug {
    /// Whether the caller's file has it.
    #[track_caller]
    pub(crate) fn is_here(self) -> bool {
        let here = Location::caller().file();
        (SEEDED.get()).is_some_and(|(bug, file)| bug == self && here.ends_with(file))
    }
}
