//! What a test prints about a machine that has ended.
//!
//! The test runner prints a test's error after this, and CI shows only the start of it all. So the
//! report opens with the cause and is short, and the whole transcript goes into a file.

use std::cell::Cell;
use std::path::PathBuf;
use std::{fs, thread};

use anyhow::Result;
use bartizan_workspace as workspace;

use super::transcript::Transcript;

/// How many of its last lines are shown for a machine that is known to have failed.
const LINES: usize = 60;
/// Likewise for any other, which may be one of several before the one that fails.
const FEWER_LINES: usize = 25;

thread_local! {
    /// How many machines this test has had.
    static MACHINES: Cell<u32> = const { Cell::new(0) };
}

/// The report on a machine that printed `transcript`, and whose last wait failed for this reason.
pub(super) fn of(failure: Option<&str>, transcript: &Transcript) -> String {
    let (heading, lines) = match failure {
        Some(cause) => (format!("The machine's last failure: {cause}\n"), LINES),
        // The panic's message has been printed.
        None if thread::panicking() => (String::new(), LINES),
        None => (String::new(), FEWER_LINES),
    };
    let whole = match save(&transcript.whole()) {
        Ok(path) => format!("is in {}", path.display()),
        Err(error) => format!("cannot be saved ({error:#})"),
    };
    let tail = transcript.tail(lines);
    format!("{heading}The whole transcript {whole}. It ends:\n{tail}")
}

/// The file has the test's name, so the next run replaces it.
fn save(transcript: &str) -> Result<PathBuf> {
    let folder = workspace::target_dir().join("transcripts");
    fs::create_dir_all(&folder)?;
    MACHINES.set(MACHINES.get() + 1);
    let thread = thread::current();
    let test = thread.name().unwrap_or("unnamed").replace("::", ".");
    let path = folder.join(format!("{test}.{}.log", MACHINES.get()));
    fs::write(&path, transcript)?;
    Ok(path)
}
