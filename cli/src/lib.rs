//! The host tool that checks, packs and runs systems.

pub mod cache;
pub mod command;
pub mod debian;
pub mod initramfs;
pub mod linux;
pub mod qemu;
pub mod toolchain;
pub mod workspace;

/// Tells the user of a slow step, on standard error and lined up with Cargo's messages.
pub fn progress(verb: &str, what: impl std::fmt::Display) {
    use std::io::Write;
    // Unlike `eprintln!`, this gets past the test harness, which would hide a long download.
    let _ = writeln!(std::io::stderr(), "{verb:>12} {what}");
}
