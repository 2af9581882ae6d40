//! Everything that the runtime's logic needs from outside: [`Platform`], and the types that cross it.
//!
//! The firmware implements the trait with hypercalls and an exception return to EL0. The tests
//! implement it with a script. The logic trusts the platform, but not the datagrams, console text or
//! payload exits that it passes on.

use core::fmt;
use core::time::Duration;

use bartizan_abi::call;
use bartizan_abi::detail::Detail;
use bartizan_abi::image::Span;
use bartizan_abi::mailbox::Buffer;
use bartizan_abi::measure::{Digest, State};
use bartizan_abi::monitor::PayloadHeader;
use bartizan_abi::policy::{MAX_LINE, Outcome};
use bartizan_abi::supervision::Failure;
use bartizan_abi::wire::Finding;
use bartizan_update::{Board, Booted};

/// The most of the watched domain's console that the hypervisor keeps.
pub(crate) const CONSOLE: usize = 2048;

/// The time since some fixed moment.
pub type Instant = Duration;

/// Work for the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Record what the watched domain holds.
    TakeBaseline,
    /// Check it against that record, in the order that this number shuffles. It is never 0.
    Check(u64),
}

/// Why the payload stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Its time was up.
    Preempted,
    /// It wants another job.
    Finished,
    /// It has found something that ends its job.
    Found(Finding),
    /// It has found something, and goes on with its job.
    Reported(Finding, Detail),
    /// It has something to say that is no finding.
    Noticed(Detail),
    /// It faulted or gave up, and cannot go on.
    Failed,
}

/// A [`Board`] whose claims nest, and the [calls](bartizan_abi::board) that begin and end its boots.
pub trait Machine: Board {
    /// How this boot was chosen.
    fn booted(&mut self) -> Booted;
    /// Lifts the hypervisor's deadline.
    fn end_trial(&mut self);
    /// Resets the board. It may return before that has happened.
    fn reset(&mut self);
    /// Turns it off, likewise.
    fn power_off(&mut self);
}

/// The hypervisor, the clock, the console and the payload.
pub trait Platform {
    /// The time, which never goes back.
    fn now(&self) -> Instant;
    /// [`call::WATCH_GENERATION`], ordered after everything that the payload has read.
    fn generation(&mut self) -> u64;
    /// [`call::TAKE_ALARM`].
    fn take_alarm(&mut self) -> Option<(Finding, Detail)>;
    /// [`call::ENFORCE`].
    fn enforce(&mut self, settings: Span, generation: u64) -> Result<(), call::Error>;
    /// [`call::MAILBOX_RECEIVE`].
    fn receive(&mut self, buffer: &mut Buffer) -> Result<usize, call::Error>;
    /// [`call::MAILBOX_SEND`].
    fn send(&mut self, datagram: &[u8]) -> Result<(), call::Error>;
    /// [`LOAD`](bartizan_abi::policy::LOAD).
    fn load_policy(&mut self, table: &[u8], version: u64) -> Result<Outcome, call::Error>;
    /// [`TAKE_AUDIT`](bartizan_abi::policy::TAKE_AUDIT).
    fn take_audit(&mut self, line: &mut [u8; MAX_LINE]) -> Option<usize>;
    /// [`TAKE_FAILURE`](bartizan_abi::supervision::TAKE_FAILURE).
    fn take_failure(&mut self, from: u64) -> Option<(u64, Failure)>;
    /// [`ADMIT_PAYLOAD`](bartizan_abi::measure::ADMIT_PAYLOAD).
    fn admit_payload(&mut self, file: &Digest) -> bool;
    /// [`READ_STATE`](bartizan_abi::measure::READ_STATE).
    fn read_state(&mut self) -> Option<State>;
    /// [`READ_LIST`](bartizan_abi::measure::READ_LIST).
    fn read_list(&mut self, offset: u64, into: &mut [u8]) -> Option<usize>;
    /// [`RETIRE`](bartizan_abi::measure::RETIRE).
    fn retire(&mut self, digest: &Digest) -> Option<()>;
    /// [`LIST_ANEW`](bartizan_abi::measure::LIST_ANEW).
    fn list_anew(&mut self, each_path: bool) -> Option<u64>;
    /// [`call::CONTROL`], with a request of `length` bytes at the start of `buffer`.
    fn control(&mut self, buffer: &mut [u8], length: usize) -> Option<usize>;
    /// [`call::WATCH_CONSOLE`].
    fn read_console(&mut self, into: &mut [u8]) -> Option<(usize, u64)>;
    /// [`call::RELEASE`].
    fn release(&mut self, restart: bool) -> Result<(), call::Error>;
    /// Erases the payload's registers and all its memory but the workspace, and puts this one there.
    fn install(&mut self, header: &PayloadHeader, image: &[u8]);
    /// Erases the payload's registers and all its memory. It is not run again.
    fn erase(&mut self);
    /// Gives a payload that has finished its next job.
    fn assign(&mut self, job: Job);
    /// Runs the payload, until `deadline` at the latest. The doorbell does not interrupt it.
    fn run_payload(&mut self, deadline: Instant) -> Exit;
    /// Sleeps until `deadline`, or until the doorbell has rung since the last sleep ended.
    fn sleep(&mut self, deadline: Option<Instant>);
    /// The card and the fuses, if the system is a release.
    fn machine(&mut self) -> Option<&mut dyn Machine> {
        None
    }
    /// Writes one line to the console.
    fn log(&mut self, line: fmt::Arguments);
}
