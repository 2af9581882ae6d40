//! Holds new devices back while the proxy is busy, so that they cannot starve the admitted ones.
//!
//! A handshake and the attestation after it cost many heartbeats' work. When a fleet's power returns,
//! they would queue ahead of the replies that renew other devices' leases.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::task::yield_now;

/// The proxy is busy if the tasks that are ready take longer than this.
const BUSY: Duration = Duration::from_millis(2);
/// The longest that one turn is put off, so that a flood of other work cannot keep every device out.
const PATIENCE: Duration = Duration::from_millis(100);

/// Every listener's first in line.
static SHARED: LazyLock<Arc<Mutex<()>>> = LazyLock::new(Arc::default);
/// So many of them are a fraction of a second's work.
const CROWD: usize = 256;

/// Whether so many listeners wait for a turn that a further connection would only cost time and memory.
pub fn is_crowded() -> bool {
    Arc::strong_count(&SHARED) > CROWD
}

/// The handshakes that wait on one listener. Listeners take turns, however long their queues are.
#[derive(Default)]
pub struct Queue(Mutex<()>);

impl Queue {
    /// Returns when one more handshake may start.
    pub async fn turn(&self) {
        let _first = self.0.lock().await;
        let _turn = SHARED.clone().lock_owned().await;
        lull(PATIENCE).await;
    }
}

async fn lull(patience: Duration) {
    let start = Instant::now();
    while start.elapsed() < patience {
        let yielded = Instant::now();
        // Tasks that yield together resume in any order, so once would not let them all run.
        yield_now().await;
        yield_now().await;
        if yielded.elapsed() < BUSY {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A task that keeps the thread busy for so many rounds.
    fn work(rounds: usize) -> tokio::task::JoinHandle<()> {
        tokio::spawn(async move {
            for _ in 0..rounds {
                std::thread::sleep(BUSY);
                yield_now().await;
            }
        })
    }

    #[tokio::test]
    async fn a_turn_comes_after_other_work_unless_that_never_ends() {
        let brief = work(20);
        tokio::spawn(lull(Duration::MAX)).await.unwrap();
        assert!(brief.is_finished());

        let endless = work(usize::MAX);
        Queue::default().turn().await;
        assert!(!endless.is_finished());
    }
}
