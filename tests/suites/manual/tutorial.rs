//! Follows `docs/tutorial.md` as its reader would, with one boot.
//!
//! In a `console` block, a line that starts with `$ ` is a command for the host, and one that starts
//! with `linux# ` is typed into the running system. Each other line must appear in the output after
//! its command was given, and `…` in it stands for any text. Any other block is added to the file that
//! the page names just before it.
//!
//! The test departs from the page in two ways. It builds `bartizan` where the reader installs it, and
//! it gives `bartizan run` arguments that suit a slow and shared host.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bartizan_harness::{INTERLEAVED, LONG_PROXY_TIMEOUTS, Turn, binary};
use bartizan_process::cleanup::Group;

use crate::page::{Page, root};

const INSTALL: &str = "cargo install --locked --path cli";
const RUN: &str = "bartizan run";

/// Long enough for the first run of all, which may have to build the firmware.
const DEADLINE: Duration = Duration::from_secs(600);

/// The reader's terminal, in an empty folder.
struct Terminal {
    group: Group,
    /// The host's latest command.
    command: Option<Child>,
    /// How many bytes of output there were when the latest command was given.
    seen: usize,
}

impl Terminal {
    fn open() -> Result<Self> {
        let group = Group::new()?;
        fs::create_dir(group.folder().join("home"))?;
        File::create(group.folder().join("output"))?;
        Ok(Self {
            group,
            command: None,
            seen: 0,
        })
    }

    fn append(&self, name: &str, text: &str) -> Result<()> {
        let path = self.group.folder().join("home").join(name);
        let mut file = File::options().create(true).append(true).open(path)?;
        Ok(file.write_all(text.as_bytes())?)
    }

    fn output(&self) -> Result<Vec<u8>> {
        Ok(fs::read(self.group.folder().join("output"))?)
    }

    /// Starts a command on the host, once the last one has succeeded.
    fn start(&mut self, line: &str) -> Result<()> {
        self.finish()?;
        self.seen = self.output()?.len();
        let arguments = line.strip_prefix("bartizan ");
        let arguments = arguments.context("the test runs only `bartizan` on the host")?;
        let folder = self.group.folder();
        let output = File::options().append(true).open(folder.join("output"))?;
        let mut command = Command::new(binary("bartizan", "bartizan")?);
        command.args(arguments.split(' '));
        if line == RUN {
            command
                .args(LONG_PROXY_TIMEOUTS)
                .arg("--proxy=--run-timeout=120s");
            command.arg("--").args(INTERLEAVED);
        }
        command.current_dir(folder.join("home"));
        command.stdin(Stdio::piped());
        command.stdout(output.try_clone()?).stderr(output);
        self.command = Some(self.group.spawn(&mut command)?);
        Ok(())
    }

    /// Types a line into Linux, whose terminal holds it until the shell is ready.
    fn type_line(&mut self, line: &str) -> Result<()> {
        self.seen = self.output()?.len();
        let keyboard = self.command.as_mut().and_then(|it| it.stdin.as_mut());
        Ok(writeln!(keyboard.context("nothing is running")?, "{line}")?)
    }

    /// Waits until the latest command has printed `line`.
    fn expect(&mut self, line: &str) -> Result<()> {
        wait_until(|| {
            let command = self
                .command
                .as_mut()
                .context("no command comes before it")?;
            let has_ended = command.try_wait()?.is_some();
            let output = self.output()?;
            let is_shown = shows(&String::from_utf8_lossy(&output[self.seen..]), line);
            ensure!(is_shown || !has_ended, "the command ended without it");
            Ok(is_shown)
        })
    }

    /// Waits for the host's latest command, which must succeed.
    fn finish(&mut self) -> Result<()> {
        let Some(mut command) = self.command.take() else {
            return Ok(());
        };
        wait_until(|| Ok(command.try_wait()?.is_some()))?;
        let status = command.wait()?;
        ensure!(status.success(), "the last command failed ({status})");
        Ok(())
    }

    /// Does what one line of a `console` block says.
    fn follow(&mut self, line: &str) -> Result<()> {
        if let Some(command) = line.strip_prefix("$ ") {
            if command == INSTALL {
                return binary("bartizan", "bartizan").map(drop);
            }
            self.start(command)
        } else if let Some(command) = line.strip_prefix("linux# ") {
            self.type_line(command)
        } else {
            self.expect(line)
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // The test runner shows this only if the test fails.
        match self.output() {
            Ok(output) => println!("{}", String::from_utf8_lossy(&output)),
            Err(error) => println!("cannot read the output: {error}"),
        }
    }
}

fn wait_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        if start.elapsed() > DEADLINE {
            bail!("timed out");
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// Whether `output` has the line that the page shows as `expected`.
fn shows(output: &str, expected: &str) -> bool {
    let is_tagged = |line: &&str| line.starts_with('[');
    let matches = |text: &str| {
        let mut pieces = expected.split('…');
        let rest = pieces.try_fold(text, |rest, piece| Some(rest.split_once(piece)?.1));
        rest.is_some()
    };
    if is_tagged(&expected) {
        return output.lines().any(matches);
    }
    // A tagged line can cut one of Linux's anywhere, so Linux's are joined up again.
    let untagged = output.lines().filter(|line| !is_tagged(line));
    matches(&String::from_iter(untagged))
}

#[test]
fn the_tutorial_does_what_it_shows() -> Result<()> {
    let page = Page::read(&root().join("docs/tutorial.md"))?;
    let _turn = Turn::wait_interleaved();
    let mut terminal = Terminal::open()?;
    for block in &page.code_blocks {
        if block.language == "console" {
            for line in block.text.lines().filter(|line| !line.is_empty()) {
                let outcome = terminal.follow(line);
                outcome.with_context(|| format!("at the tutorial's line {line:?}"))?;
            }
        } else {
            terminal.finish()?;
            let name = block.caption.as_ref().context("a block names no file")?;
            terminal.append(name, &block.text)?;
        }
    }
    terminal.finish()?;
    let output = String::from_utf8_lossy(&terminal.output()?).into_owned();
    assert!(output.contains("[proxy] quarantined"));
    Ok(())
}

#[test]
fn a_line_is_found_even_if_another_cuts_it() {
    let output = "core 1: li\r\n[hv] app started\r\nnux -> app\r\n";
    assert!(shows(output, "core 1: linux -> app"));
    assert!(shows(output, "[hv] … started"));
    assert!(!shows(output, "[hv] … stopped"));
    assert!(!shows(output, "app started"));
}
