//! A folder outside the checkout, and a release that can build nothing.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bartizan_fetch::host;
use bartizan_harness::{INTERLEAVED, Result, Turn};
use bartizan_pack::Board;
use bartizan_parts::Sources;
use bartizan_process::cleanup::Group;
use bartizan_process::command;
use bartizan_workspace::{self as workspace, release};

/// Names an unpacked release archive, to test in place of one that is laid out from this build.
const ARCHIVE: &str = "BARTIZAN_TEST_ARCHIVE";
const SYSTEM: &str = "bartizan.toml";

pub struct Desk {
    group: Group,
    release: PathBuf,
    /// The keys of the system file that come before its tables.
    top: String,
}

impl Desk {
    /// With a release that has the hypervisor for `board` and `gic`.
    pub fn new(board: &str, gic: u32) -> Result<Self> {
        let group = Group::new()?;
        let given = std::env::var_os(ARCHIVE).map(PathBuf::from);
        let desk = Self {
            release: given.unwrap_or_else(|| group.folder().join("release")),
            top: format!("board = '{board}'\ngic = {gic}\n"),
            group,
        };
        let sources = Sources::default();
        let tool = sources.program("bartizan", "bartizan")?;
        desk.ship(&tool, &Path::new(release::PROGRAMS).join("bartizan"))?;
        desk.ship_firmware(&sources.hypervisor(Board::find(board)?, gic)?)?;
        Ok(desk)
    }

    /// Adds a program to the release, under its own name.
    pub fn ship_firmware(&self, built: &Path) -> Result<()> {
        let name = built.file_name().context("a program has a name")?;
        self.ship(built, &Path::new(release::FIRMWARE).join(name))
    }

    /// Adds a file to the release, at the `place` that `cargo xtask dist` gives it.
    pub fn ship(&self, built: &Path, place: &Path) -> Result<()> {
        if self.release.starts_with(self.group.folder()) {
            let path = self.release.join(place);
            fs::create_dir_all(path.parent().context("a file has a folder")?)?;
            // Another thread's child could inherit a file that this process writes, and keep it from running.
            command::output(Command::new("cp").arg(built).arg(path))?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.group.folder().join(name)
    }

    pub fn write_system(&self, tables: &str) -> Result<()> {
        Ok(fs::write(
            self.path(SYSTEM),
            format!("{}{tables}", self.top),
        )?)
    }

    fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut tool = Command::new(self.release.join(release::PROGRAMS).join("bartizan"));
        tool.current_dir(self.group.folder()).args(arguments);
        tool.env("CARGO", "/bin/false");
        // QEMU and gdb need not be fetched again.
        tool.env("BARTIZAN_CACHE", workspace::cache_dir()?);
        Ok(tool)
    }

    /// Runs a command that boots nothing.
    pub fn tool(&self, arguments: &[&str]) -> Result<String> {
        command::output(&mut self.command(arguments)?)
    }

    /// Writes the kit of `domain` and builds it, with `main` in place of its own if that is given.
    pub fn build(&self, domain: &str, main: Option<&str>) -> Result<()> {
        self.tool(&["kit", domain])?;
        let kit = self.path(&format!("{domain}.kit"));
        if let Some(text) = main {
            fs::write(kit.join("main.c"), text)?;
        }
        let gcc = host::tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")?;
        let prefix = gcc
            .get_program()
            .to_str()
            .and_then(|it| it.strip_suffix("gcc"));
        let mut make = host::tool("make", "make")?;
        make.envs(
            gcc.get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        make.env("CROSS_COMPILE", prefix.context("GCC has a plain name")?);
        make.env(
            "CFLAGS",
            "-O2 -g -std=c99 -Wall -Wextra -Wpedantic -Wconversion -Werror",
        );
        command::output(make.current_dir(kit)).map(drop)
    }

    /// Starts `bartizan run`.
    pub fn run(&self, arguments: &[&str]) -> Result<Run> {
        let mut tool = self.command(&[&["run"], arguments].concat())?;
        if !arguments.contains(&"--") {
            tool.arg("--");
        }
        let output = self.path("output");
        let file = File::create(&output)?;
        tool.args(INTERLEAVED).stdin(Stdio::piped());
        tool.stdout(file.try_clone()?).stderr(file);
        Ok(Run {
            _turn: Turn::wait_interleaved(),
            tool: self.group.spawn(&mut tool)?,
            output,
            seen: 0,
        })
    }
}

pub struct Run {
    tool: Child,
    output: PathBuf,
    seen: usize,
    _turn: Turn,
}

impl Run {
    pub fn send(&mut self, keys: &str) -> Result<()> {
        let input = self.tool.stdin.as_mut().context("its input is closed")?;
        Ok(input.write_all(keys.as_bytes())?)
    }

    fn until<T>(&mut self, what: &str, found: impl Fn(&str, bool) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            let has_ended = self.tool.try_wait()?.is_some();
            let output = String::from_utf8_lossy(&fs::read(&self.output)?).into_owned();
            if let Some(value) = found(&output, has_ended) {
                return Ok(value);
            }
            let may_come = !has_ended && start.elapsed() < Duration::from_secs(300);
            ensure!(may_come, "{what:?} did not come:\n{output}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits for `text`, and returns all from the last such text up to the end of this one.
    pub fn expect(&mut self, text: &str) -> Result<String> {
        let seen = self.seen;
        let since = self.until(text, |output, _| {
            let rest = output.get(seen..)?;
            Some(rest[..rest.find(text)? + text.len()].to_owned())
        })?;
        self.seen += since.len();
        Ok(since)
    }

    /// Closes its input, waits for it to succeed, and returns all that it printed.
    pub fn finish(mut self) -> Result<String> {
        self.tool.stdin = None;
        let output = self.until("the end", |output, has_ended| {
            has_ended.then(|| output.to_owned())
        })?;
        ensure!(self.tool.wait()?.success(), "the run failed:\n{output}");
        Ok(output)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.tool.kill();
        let _ = self.tool.wait();
    }
}
