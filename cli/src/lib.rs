//! The host tool that checks, packs and runs systems.

pub mod attest;
pub mod cache;
pub mod card;
pub mod command;
pub mod debian;
pub mod home;
pub mod host;
pub mod init;
pub mod initramfs;
pub mod install;
pub mod keeper;
pub mod keys;
pub mod linux;
pub mod lock;
pub mod machine;
pub mod network;
pub mod output;
pub mod pack;
pub mod parts;
pub mod payload;
pub mod policy;
pub mod qemu;
pub mod run;
pub mod session;
pub mod signing;
mod sums;
pub mod toolchain;
pub mod workspace;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Ends a program's `main`, reporting an error unless it is only that the reader has gone.
pub fn exit_code(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            let _ = writeln!(io::stderr(), "error: {error:#}");
        }
        ExitCode::FAILURE
    })
}

/// Tells the user of a slow step, on standard error and lined up with Cargo's messages.
pub fn progress(verb: &str, what: impl Display) {
    // Unlike `eprintln!`, this gets past the test harness, which would hide a long download.
    let _ = writeln!(io::stderr(), "{verb:>12} {what}");
}
