//! Plumbing that knows nothing of devices or gates.

pub mod framing;
mod rate_limit;
pub mod tcp;

use std::sync::{Mutex, MutexGuard};

pub use self::rate_limit::RateLimiter;

/// Random bytes. The proxy has seen the source work before anything calls this.
pub fn random<const N: usize>() -> [u8; N] {
    bartizan_keys::random().expect("a source that has given entropy goes on doing so")
}

/// Locks state that tasks share.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the proxy")
}
