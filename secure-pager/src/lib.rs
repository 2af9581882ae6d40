//! The Secure Pager: runs a domain from a small pool of trusted frames, and keeps the rest of it in
//! a store that anyone may read and change.
//!
//! It has two halves, which run at different privilege. [`Residency`], in the hypervisor, decides
//! which page has which frame, and hands out [`Job`]s. The `PageSealer` carries them out, and
//! alone touches the store. It runs in the worker, a small program in `secure-pager/worker`.

#![no_std]
#![forbid(unsafe_code)]

mod residency;
#[cfg(feature = "sealer")]
mod sealer;

pub use residency::{Access, Counts, FrameEntry, Mmu, PageEntry, Residency, Step};
#[cfg(feature = "sealer")]
pub use sealer::{PageBytes, PageSealer, Record, Store, Tampered};

/// One of a domain's pages, counted from the start of its RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page(pub u32);

/// One of the places in the pool that can hold a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame(pub u32);

/// The slow part of a fault: a change of what one frame holds. The guest cannot reach the frame
/// until the job is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    /// The frame.
    pub frame: Frame,
    /// The page that is in it, if that has to be saved first.
    pub write_back: Option<Page>,
    /// The page to fetch from the store. With none, the frame is filled with zeros.
    pub load: Option<Page>,
}
