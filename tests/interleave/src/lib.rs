//! Runs threads under every interleaving of their atomic accesses and locks.
//!
//! This crate stands in for both `core` and `spin`. A crate whose tests give it those two names needs no
//! other change: each access to an atomic or a lock becomes a *step*, before which a [`Search`] may turn
//! to another thread. Outside a search they behave as the real ones do.
//!
//! A search runs a program again and again, once for each order of the steps that conflict. Each run is
//! sequentially consistent. Orderings and fences count only for the accesses that [`thread::data`]
//! reports, of which any two that conflict have to be ordered by a release and an acquire.

mod bug;
mod history;
pub mod mutex;
mod search;
mod snapshot;
pub mod sync;
#[cfg(test)]
mod tests;
pub mod thread;
mod visibility;

pub use core::*;

pub use spin::{RelaxStrategy, once};

pub use self::bug::Bug;
pub use self::search::Search;
pub use self::snapshot::Snapshot;
