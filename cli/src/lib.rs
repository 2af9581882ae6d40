//! `bartizan`, the host tool that checks, packs and runs systems.
//!
//! This crate has the flags and the messages, and the rule for what a command may replace. The
//! mechanisms are in the crates of `host/`. It is a library too, because `cargo xtask` offers some of
//! the same commands.

#![forbid(unsafe_code)]

pub mod commands;
pub mod defaults;
mod disk;
pub mod output;
mod trust;

use std::io::{self, Write};
use std::process::ExitCode;

/// Ends a program's `main`, reporting an error unless it is only that the reader has gone.
pub fn exit_code(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            // If standard error is closed, the exit status is all that is left to say it with.
            let _ = writeln!(io::stderr(), "error: {error:#}");
        }
        ExitCode::FAILURE
    })
}
