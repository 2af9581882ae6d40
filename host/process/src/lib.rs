//! How the host's tools run other programs, and tell the user what they are doing meanwhile.
//!
//! [`command`] runs a program to completion. [`cleanup`] is for programs that keep running, and ends
//! them even if this process is killed.

#![forbid(unsafe_code)]

pub mod cleanup;
pub mod command;

use std::fmt::Display;
use std::io::{self, Write};

/// Tells the user of a step, on standard error and lined up with Cargo's messages.
pub fn progress(verb: &str, what: impl Display) {
    // Unlike `eprintln!`, this gets past the test harness, which would hide a long download. A
    // closed standard error is no reason to stop the work, and leaves nowhere to say so.
    let _ = writeln!(io::stderr(), "{verb:>12} {what}");
}
