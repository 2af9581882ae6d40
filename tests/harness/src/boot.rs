//! Describes a system for a test, and boots it when the host has a core to spare.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bartizan_emulator::session::{Options, Session};
use bartizan_initramfs::Initramfs;
use bartizan_pack::{Board, System};
use bartizan_workspace as workspace;

use crate::machine::Machine;
use crate::turn::Turn;

/// Arguments with which QEMU runs all cores on one thread. See [`Boot::interleaved`].
pub const INTERLEAVED: [&str; 2] = ["-accel", "tcg,thread=single"];

/// Without this Linux keeps a core busy with testing its ciphers, for longer than most tests last.
pub const NO_CIPHER_TESTS: &str = "cryptomgr.notests";

/// A system to boot, and how.
#[derive(Clone)]
#[must_use]
pub struct Boot {
    text: String,
    board: String,
    boards: &'static [Board],
    gic: Option<u32>,
    deadline: Duration,
    is_interleaved: bool,
    is_quiet: bool,
    options: Options,
}

impl Boot {
    /// A system file without its `board` and `gic` keys. Paths are relative to `tests/`.
    pub fn new(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            board: "qemu-virt".to_owned(),
            boards: Board::all(),
            gic: None,
            deadline: Duration::from_secs(300),
            is_interleaved: false,
            is_quiet: false,
            options: Options::default(),
        }
    }

    /// Adds tables to the system file.
    pub fn tables(mut self, text: &str) -> Self {
        self.text += text;
        self
    }

    /// Chooses a board other than `qemu-virt`.
    pub fn board(mut self, name: &str) -> Self {
        self.board = name.to_owned();
        self
    }

    /// Chooses a board that is not built in.
    pub fn own_board(mut self, board: &'static Board) -> Self {
        self.boards = std::slice::from_ref(board);
        self.board(board.name)
    }

    /// Chooses a GIC version other than the board's default.
    pub fn gic(mut self, version: u32) -> Self {
        self.gic = Some(version);
        self
    }

    /// Chooses one of QEMU's CPU models.
    pub fn cpu(self, model: &str) -> Self {
        self.qemu(["-cpu", model])
    }

    /// Has the cores take turns on one host thread, which needs only half a [`Turn`]. They never
    /// run at the same instant, so this is not for a test of races.
    pub fn interleaved(mut self) -> Self {
        self.is_interleaved = true;
        self
    }

    /// Prints no transcript at the end, for a program that is not a test.
    pub fn quiet(mut self) -> Self {
        self.is_quiet = true;
        self
    }

    /// Adds arguments for QEMU.
    pub fn qemu(self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let arguments = arguments.into_iter().map(Into::into);
        self.options(|options| options.qemu_arguments.extend(arguments))
    }

    /// Adds arguments for the proxy.
    pub fn proxy(self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let arguments = arguments.into_iter().map(Into::into);
        self.options(|options| options.proxy_arguments.extend(arguments))
    }

    /// Has the proxy wait ten minutes for anything, so that a busy host cannot shut the gate.
    pub fn long_timeouts(self) -> Self {
        self.proxy(["timeout", "max-check-age", "run-timeout"].map(|it| format!("--{it}=10min")))
    }

    /// Sets how many seconds QEMU may run.
    pub fn deadline(mut self, seconds: u64) -> Self {
        self.deadline = Duration::from_secs(seconds);
        self
    }

    /// Changes the generated initramfs.
    pub fn initramfs(self, edit: impl Fn(&mut Initramfs) + Send + Sync + 'static) -> Self {
        self.options(|options| options.sources.edits.push(Arc::new(edit)))
    }

    /// Changes anything else.
    pub fn options(mut self, edit: impl FnOnce(&mut Options)) -> Self {
        edit(&mut self.options);
        self
    }

    /// The system, and so its layout, without booting it.
    pub fn system(&self) -> Result<System> {
        let gic = self.gic.map(|version| format!("gic = {version}\n"));
        let board = &self.board;
        let gic = gic.unwrap_or_default();
        let text = format!("board = {board:?}\n{gic}{}", self.text);
        let path = workspace::root().join("tests/system.toml");
        Ok(System::parse_among(self.boards, &text, path)?)
    }

    /// Boots the system, once it is this test's turn. A test runs one machine at a time.
    pub fn start(mut self) -> Result<Machine> {
        let mut system = self.system()?;
        let linuxes = system.domains().iter().filter(|domain| domain.is_linux());
        for name in Vec::from_iter(linuxes.map(|domain| domain.name.clone())) {
            system.append_cmdline(&name, NO_CIPHER_TESTS)?;
        }
        let turn = if self.is_interleaved {
            self = self.qemu(INTERLEAVED);
            Turn::wait_interleaved()
        } else {
            Turn::wait()
        };
        let mut machine = Machine::new(Session::start(system, &self.options)?);
        machine.set_deadline(self.deadline);
        machine.reports = !self.is_quiet;
        machine.turn = Some(turn);
        Ok(machine)
    }
}
