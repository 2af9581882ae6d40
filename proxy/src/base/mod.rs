//! Plumbing that knows nothing of devices or gates.

pub mod framing;
mod rate_limit;
pub mod tcp;

use std::sync::{LazyLock, Mutex, MutexGuard};

use tokio::runtime::{Builder, Handle};

pub use self::rate_limit::RateLimiter;

/// Random bytes. The proxy has seen the source work before anything calls this.
pub fn random<const N: usize>() -> [u8; N] {
    bartizan_keys::random().expect("a source that has given entropy goes on doing so")
}

/// A second thread, for tasks whose public-key arithmetic must not hold up heartbeats.
pub fn aside() -> &'static Handle {
    static ASIDE: LazyLock<Handle> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the first runtime has been made in the same way");
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    });
    &ASIDE
}

/// Locks state that tasks share.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the proxy")
}
