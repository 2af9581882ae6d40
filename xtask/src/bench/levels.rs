//! The instructions at each exception level between a guest's marks, as `tests/counter` counts them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bartizan_process::command;
use bartizan_workspace as workspace;
use cargo_metadata::Message;

use crate::peers::escaped;

/// What all cores executed between two marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Executed {
    pub all: u64,
    pub el2: u64,
}

/// The arguments with which QEMU counts, and logs the counts to `log`.
pub fn counted_to(log: &Path) -> Result<Vec<String>> {
    plugged_in(log, "")
}

/// Likewise, to time interrupts.
pub fn timed_to(log: &Path) -> Result<Vec<String>> {
    plugged_in(log, ",latency=on")
}

fn plugged_in(log: &Path, argument: &str) -> Result<Vec<String>> {
    let plugin = format!("file={}{argument}", escaped(&plugin()?));
    let log = log.to_str().context("QEMU needs a UTF-8 path")?;
    let arguments = ["-plugin", &plugin, "-d", "plugin", "-D", log];
    Ok(arguments.map(String::from).into())
}

fn plugin() -> Result<PathBuf> {
    let mut cargo = workspace::cargo("build");
    cargo.arg("--package=bartizan-counter");
    cargo.arg("--message-format=json-render-diagnostics");
    let messages = command::output(cargo.stderr(Stdio::inherit()))?;
    let mut files = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message? {
            files = artifact.filenames;
        }
    }
    Ok(files.first().context("cargo built no plugin")?.into())
}

/// What lies within each pair of marks in `log`, which must have `N` pairs.
pub fn read<const N: usize>(log: &Path) -> Result<[Executed; N]> {
    between_marks(&fs::read_to_string(log)?)
}

fn between_marks<const N: usize>(log: &str) -> Result<[Executed; N]> {
    let mut marks = Vec::new();
    for line in log.lines().filter_map(|line| line.strip_prefix("counts ")) {
        let counts: Vec<u64> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        let el2 = *counts.get(2).context("the log has no count for EL2")?;
        let all = counts.iter().sum();
        marks.push(Executed { all, el2 });
    }
    let found = marks.len();
    ensure!(found == 2 * N, "Linux made {found} marks of {}", 2 * N);
    Ok(std::array::from_fn(|pair| Executed {
        all: marks[2 * pair + 1].all - marks[2 * pair].all,
        el2: marks[2 * pair + 1].el2 - marks[2 * pair].el2,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_within_a_pair_of_marks_counts_and_none_may_be_missing() {
        let log = "counts 1 2 3 0\ncounts 11 22 8 0\ncounts 90 90 90 0\ncounts 91 92 93 0\n";
        let expected = [(35, 5), (6, 3)].map(|(all, el2)| Executed { all, el2 });
        assert_eq!(between_marks(log).unwrap(), expected);
        assert!(between_marks::<3>(log).is_err());
    }
}
