//! Sharing one serial line between domains, so that none of them waits for another.
//!
//! Each domain writes to a [`TxQueue`] of its own. One core moves whole lines from the queues to
//! the [`Multiplexer`], in turn.

mod multiplexer;
#[cfg(test)]
mod tests;
mod tx_queue;

pub use self::multiplexer::{Multiplexer, Progress, Source};
pub use self::tx_queue::TxQueue;

/// Who wrote a byte. The hypervisor's log lines on a domain share that domain's queue, which keeps
/// the two in order and lets a noisy domain crowd out only itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Author {
    Guest,
    Hypervisor,
}
