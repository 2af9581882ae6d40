//! The report's lines, each `NAME: ok`, `FAILED` or `absent` and then the details, and its verdict.

use core::fmt::Arguments;

use bartizan_guest::println;

use crate::board;

/// What has been printed so far.
#[derive(Default)]
pub struct Report {
    ok: usize,
    failed: usize,
    absent: usize,
}

impl Report {
    pub fn begin() -> Self {
        println!("----- paste from here -----");
        let version = env!("CARGO_PKG_VERSION");
        let kind = if board::is_real() {
            "a real board"
        } else {
            "an emulator"
        };
        println!(
            "Bartizan {version}, self-test of {} on {kind}",
            board::name()
        );
        Self::default()
    }

    /// A check that was made.
    pub fn check(&mut self, name: &str, is_good: bool, details: Arguments) {
        if is_good {
            self.ok += 1;
            println!("{name}: ok: {details}");
        } else {
            self.failed += 1;
            println!("{name}: FAILED: {details}");
        }
    }

    /// A check that cannot be made here.
    pub fn absent(&mut self, name: &str, why: Arguments) {
        self.absent += 1;
        println!("{name}: absent: {why}");
    }

    /// A check that runs anywhere, but whose success means something only on silicon.
    pub fn check_silicon(&mut self, name: &str, is_good: bool, details: Arguments) {
        if is_good && !board::is_real() {
            self.absent(name, format_args!("an emulator proves nothing; {details}"));
        } else {
            self.check(name, is_good, details);
        }
    }

    /// A line of the hypervisor's, which may be a check in the same form.
    pub fn repeat(&mut self, line: &str) {
        match line.split(": ").nth(1) {
            Some("ok") => self.ok += 1,
            Some("FAILED") => self.failed += 1,
            Some("absent") => self.absent += 1,
            _ => {}
        }
        println!("{line}");
    }

    pub fn end(self) {
        let Self { ok, failed, absent } = self;
        let verdict = match (failed, absent) {
            (0, 0) => "passed",
            (0, _) => "passed in part",
            _ => "FAILED",
        };
        println!("{verdict}: {ok} ok, {failed} failed, {absent} absent");
        println!("----- to here -----");
    }
}
