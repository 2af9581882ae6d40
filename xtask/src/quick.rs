//! `cargo xtask quick`: the tests that need no QEMU, no root and no network.
//!
//! Those are the tests of every crate but `tests/suites`, other than any in a module called `in_qemu`.
//! Leaving that package out with Cargo's own flags would change the features of shared dependencies,
//! and so compile them again. This therefore makes the same build as `cargo test`, and runs the chosen
//! programs itself, one for each core.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;
use cargo_metadata::Message;

/// The package whose tests boot systems, make namespaces or fetch from Debian.
const SUITES: &str = "tests/suites";

/// Which tests to run.
#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

/// A command that runs some tests, and what to call them.
struct Job {
    name: String,
    command: Command,
}

/// Runs every job, even after one has failed. Only the output of those that fail is shown.
pub fn run(args: &Args) -> Result<()> {
    let mut jobs = vec![examples()];
    jobs.extend(programs()?);
    for job in &mut jobs {
        job.command.args(["--skip", "in_qemu::"]).args(&args.filter);
    }
    let start = Instant::now();
    let jobs = Mutex::new(jobs.into_iter());
    let next = || jobs.lock().expect("no holder panics").next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(Job::run));
    let cores = thread::available_parallelism()?.get();
    let outcomes = thread::scope(|scope| {
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        let outcomes = workers.into_iter().map(|worker| worker.join());
        Vec::from_iter(outcomes.flat_map(|outcomes| outcomes.expect("no job panics")))
    });

    let mut passed = 0;
    let mut failed = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(count) => passed += count,
            Err(error) => failed.push(format!("{error:#}")),
        }
    }
    ensure!(failed.is_empty(), "tests failed\n{}", failed.join("\n"));
    ensure!(passed > 0, "no test has such a name");
    let seconds = start.elapsed().as_secs();
    progress("Finished", format_args!("{passed} tests in {seconds} s"));
    Ok(())
}

/// The examples in the documentation, which only Cargo can run.
fn examples() -> Job {
    let mut command = workspace::cargo("test");
    command.args(["--doc", "--no-fail-fast", "--"]);
    Job {
        name: "the documentation's examples".to_owned(),
        command,
    }
}

/// Builds every test, and returns the programs that are not suites.
fn programs() -> Result<Vec<Job>> {
    let mut cargo = workspace::cargo("test");
    cargo.args(["--no-run", "--message-format=json-render-diagnostics"]);
    let messages = command::output(cargo.stderr(Stdio::inherit()))?;
    let root = &workspace::metadata()?.workspace_root;
    let mut jobs = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        let Message::CompilerArtifact(artifact) = message? else {
            continue;
        };
        let Some(program) = artifact.executable.filter(|_| artifact.profile.test) else {
            continue;
        };
        let name = artifact.target.src_path.strip_prefix(root)?;
        if name.starts_with(SUITES) {
            continue;
        }
        // Cargo runs a test in its package's folder.
        let folder = artifact
            .manifest_path
            .parent()
            .context("a manifest is in a folder")?;
        let mut command = Command::new(PathBuf::from(program));
        command
            .current_dir(folder)
            .env("CARGO_MANIFEST_DIR", folder);
        jobs.push(Job {
            name: name.to_string(),
            command,
        });
    }
    Ok(jobs)
}

impl Job {
    /// Returns how many tests passed.
    fn run(mut self) -> Result<usize> {
        let name = self.name;
        let start = Instant::now();
        let output = self.command.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {name}"))?;
        if !output.status.success() {
            io::stderr().write_all(&[&*output.stdout, &output.stderr].concat())?;
        }
        ensure!(output.status.success(), "{name} ({})", output.status);
        let count = passed(&String::from_utf8_lossy(&output.stdout))?;
        if count > 0 {
            let seconds = start.elapsed().as_secs_f32();
            progress(
                "Passed",
                format_args!("{count:3} in {seconds:4.1} s  {name}"),
            );
        }
        Ok(count)
    }
}

/// Adds up the test harness's summaries in `output`.
fn passed(output: &str) -> Result<usize> {
    let summaries = output
        .lines()
        .filter_map(|line| line.strip_prefix("test result: ok. "));
    let count = |summary: &str| {
        let number = summary
            .split_once(" passed")
            .and_then(|(number, _)| number.parse::<usize>().ok());
        number.with_context(|| format!("{summary:?} is no summary of tests"))
    };
    summaries.map(count).sum()
}
