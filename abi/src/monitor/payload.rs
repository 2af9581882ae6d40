//! The interface between the runtime and a payload: the payload's header, its argument and its calls.
//!
//! Payloads are built apart from the runtime, so this interface has a version of its own. No call
//! takes a pointer, so the runtime never follows an address that a payload chose.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::config::PAYLOAD;
use crate::base::{PAGE, Span};
use crate::boot::image::Banks;
use crate::files::payload::Name;

/// The version of [`PayloadHeader`], [`Environment`] and [`call`].
pub const PAYLOAD_VERSION: u64 = 1;
/// Opens a [`PayloadHeader`].
pub const PAYLOAD_MAGIC: [u8; 8] = *b"BZPAYLOD";

/// The first bytes of a payload. Its fields are addresses, in rising order and inside [`PAYLOAD`].
///
/// Read-only data runs from the header to `code`, code from there to `data`, and writable data
/// from there to `end`. The runtime puts the stack at the top of [`PAYLOAD`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PayloadHeader {
    /// [`PAYLOAD_MAGIC`].
    pub magic: [u8; 8],
    /// [`PAYLOAD_VERSION`].
    pub version: u64,
    /// The first page of code.
    pub code: u64,
    /// Where the payload starts, at EL0, with the address of its [`Environment`] in `x0`.
    pub entry: u64,
    /// The first page of writable data.
    pub data: u64,
    /// The first page after the payload.
    pub end: u64,
    /// The payload's name, which signing copies into its [`Manifest`](crate::payload::Manifest).
    pub name: Name,
    /// The format of its baseline, which signing copies too.
    pub reference_format: u64,
}

/// The payload's stack. The page below it is never mapped.
pub const PAYLOAD_STACK: Span = Span::new(PAYLOAD.end() - (64 << 10), 64 << 10);

impl PayloadHeader {
    /// The header of a payload whose memory starts with `image`, if the runtime can run that.
    pub fn of(image: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(image).ok()?;
        let Self {
            code, data, end, ..
        } = header;
        let header_end = PAYLOAD.start + PAGE;
        let stack_guard = PAYLOAD_STACK.start - PAGE;
        let is_sound = header.magic == PAYLOAD_MAGIC
            && header.version == PAYLOAD_VERSION
            && [header_end, code, data, end, stack_guard].is_sorted()
            && (code | data | end).is_multiple_of(PAGE)
            && (code..data).contains(&header.entry)
            && image.len() as u64 <= end - PAYLOAD.start;
        is_sound.then_some(header)
    }
}

/// What a payload is told as it starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Environment {
    /// Its settings.
    pub settings: Span,
    /// Its workspace: zeros, or else as the payload that it replaces left it.
    pub workspace: Span,
    /// The watched domain's RAM in that domain's own addresses, then empty spans. It is mapped at
    /// [`WATCH_WINDOW`](crate::machine::WATCH_WINDOW).
    pub watched: [Span; Banks::CAPACITY],
    /// How many cores the watched domain has.
    pub cores: u64,
}

/// Calls from a payload to the runtime: `SVC #0`, with the function in `x0` and arguments from
/// `x1`. Results are in `x0` and `x1`, and every other register is kept. An unknown call is a finding.
pub mod call {
    /// Ends the job in hand, if any, and sleeps until there is another. Returns one of
    /// [`job`](super::job), and a secret random number to shuffle the work by, or 0 for none.
    pub const NEXT_JOB: u64 = 1;
    /// Reports a finding that ends the job: the watched domain's address in `x1`, and a
    /// [`Source`](crate::wire::Source) in `x2`.
    pub const REPORT: u64 = 2;
    /// Gives up, which is a finding. `x1` holds the line of source that panicked.
    pub const ABORT: u64 = 3;
    /// Returns 1 and the control register with index `x2` of the watched domain's core `x1`, or 0
    /// if that core is off. A core is sampled once in a job. Without the right, this is a finding.
    pub const REGISTER: u64 = 4;
    /// Adds the bytes of `x1` and `x2`, up to the first zero, to the [`Detail`](crate::detail::Detail)
    /// that the next [`FINDING`] or [`NOTICE`] takes.
    pub const DETAIL: u64 = 5;
    /// As [`REPORT`], with the detail. The job goes on.
    pub const FINDING: u64 = 6;
    /// Has the detail logged here and at the proxy. It is no finding.
    pub const NOTICE: u64 = 7;
    /// Returns the microseconds since some fixed moment.
    pub const TIME: u64 = 8;
}

/// Results of [`call::NEXT_JOB`].
pub mod job {
    /// The watched domain has booted afresh and is still trusted: record what it should hold.
    pub const TAKE_BASELINE: u64 = 1;
    /// Check all of it against the baseline.
    pub const CHECK: u64 = 2;
}
