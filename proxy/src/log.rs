//! The log on standard output, a line to an event. A thread writes it, so a reader that stalls
//! holds up no heartbeat.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{LazyLock, Mutex};
use std::thread;

use bartizan_proxy_api::{Event, Kind};

use crate::base::lock;
use crate::config::LogFormat;

/// The most lines that wait. Further ones are counted.
const MAX_WAITING: usize = 100_000;

static FORMAT: Mutex<LogFormat> = Mutex::new(LogFormat::Plain);
static WAITING: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);
static LINES: LazyLock<Sender<String>> = LazyLock::new(|| {
    let (lines, waiting) = channel();
    thread::spawn(move || {
        for line in waiting {
            // A log that nobody reads any more does not stop the proxy.
            let _ = writeln!(io::stdout(), "{line}");
            if WAITING.fetch_sub(1, Ordering::Relaxed) == 1
                && let count @ 1.. = DROPPED.swap(0, Ordering::Relaxed)
            {
                log(format_args!("{count} lines are missing from this log"));
            }
        }
    });
    lines
});

pub fn set_format(format: LogFormat) {
    *lock(&FORMAT) = format;
}

pub fn print(event: &Event) {
    if WAITING.load(Ordering::Relaxed) >= MAX_WAITING {
        DROPPED.fetch_add(1, Ordering::Relaxed);
        return;
    }
    let line = match (*lock(&FORMAT), &event.device) {
        (LogFormat::Json, _) => {
            serde_json::to_string(event).expect("it has only strings and numbers")
        }
        (LogFormat::Text, Some(device)) => format!("{device}: {event}"),
        (LogFormat::Text | LogFormat::Plain, _) => event.to_string(),
    };
    WAITING.fetch_add(1, Ordering::Relaxed);
    let _ = LINES.send(line);
}

/// Logs something that the journal does not keep.
pub fn log(message: impl Display) {
    print(&Event::new(None, Kind::Service, message));
}

/// Waits until every line has been written.
pub async fn drain() {
    while WAITING.load(Ordering::Relaxed) > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
}
