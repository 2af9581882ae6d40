//! Sharing one serial line between domains, so that none of them waits for another.
//!
//! Each domain writes to an [`Outbox`] of its own. One core moves whole lines from the outboxes to
//! the [`Wire`], in turn.

#[path = "tx_queue.rs"]
mod outbox;
#[cfg(test)]
mod tests;
#[path = "multiplexer.rs"]
mod wire;

pub use self::outbox::Outbox;
pub use self::wire::{Progress, Source, Wire};

/// Who wrote a byte. The hypervisor's remarks on a domain share that domain's outbox, which keeps
/// the two in order and lets a noisy domain crowd out only itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Voice {
    Guest,
    Hypervisor,
}
