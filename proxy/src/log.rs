//! The log on standard output, a line to an event.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;

use crate::admin::view::{Event, Kind};
use crate::config::LogFormat;
use crate::lock;

static FORMAT: Mutex<LogFormat> = Mutex::new(LogFormat::Plain);

pub fn set_format(format: LogFormat) {
    *lock(&FORMAT) = format;
}

/// A log that nobody reads any more does not stop the proxy.
pub fn print(event: &Event) {
    let line = match (*lock(&FORMAT), &event.device) {
        (LogFormat::Json, _) => {
            serde_json::to_string(event).expect("it has only strings and numbers")
        }
        (LogFormat::Text, Some(device)) => format!("{device}: {}", event.message),
        (LogFormat::Text | LogFormat::Plain, _) => event.message.clone(),
    };
    let _ = writeln!(io::stdout(), "{line}");
}

/// Logs something that the journal does not keep.
pub fn log(message: impl Display) {
    print(&Event::new(None, Kind::Service, message));
}
