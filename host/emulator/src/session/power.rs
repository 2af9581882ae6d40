//! Launches a session's QEMU, and for a release launches it again after each reset or cut in the power.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter};
use std::mem;
use std::process::ExitStatus;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_process::cleanup::Group;

use super::board::{Board, Boot};
use super::events::{Event, Message};
use super::options::Options;
use super::qemu::{QemuProcess, Streams};
use super::replug::Replug;
use super::text::QueryFilter;
use crate::qemu::Qemu;

/// The console's line after a cut in the power.
pub const POWER_CUT: &str = "[loader] the power has been cut";

pub(super) struct Power {
    process: Option<QemuProcess>,
    qemu: Qemu,
    arguments: Vec<OsString>,
    board: Option<Board>,
    boot: Option<Boot>,
    /// Each QEMU reads the same pipe. It is closed once none will follow, so that typing then fails.
    input: Option<PipeReader>,
    keyboard: Option<PipeWriter>,
    keeps_queries: bool,
    replug: Option<Replug>,
    deadline: Option<Instant>,
    is_cut: bool,
}

impl Power {
    pub fn new(
        qemu: Qemu,
        arguments: Vec<OsString>,
        board: Option<Board>,
        replug: Option<Replug>,
        options: &Options,
    ) -> Result<Self> {
        let (input, keyboard) = io::pipe()?;
        Ok(Self {
            process: None,
            qemu,
            arguments,
            board,
            boot: None,
            input: Some(input),
            keyboard: Some(keyboard),
            keeps_queries: options.keep_cursor_queries,
            replug,
            deadline: None,
            is_cut: false,
        })
    }

    pub fn launch(&mut self, tryboot: bool, group: &Group, sender: &Sender<Message>) -> Result<()> {
        let mut command = self.qemu.command();
        command.args(&self.arguments);
        let mut keyboard = self.input.take().context("the session has ended")?;
        if let Some(board) = &self.board {
            let mut lines = Vec::new();
            let boot = board.power_on(tryboot, &mut |line| lines.push(line));
            let boot = boot.with_context(|| lines.join("; "))?;
            lines
                .iter()
                .for_each(|line| say(sender, &format!("[loader] {line}")));
            command.args(&boot.arguments);
            self.boot = Some(boot);
            keyboard = self.input.insert(keyboard).try_clone()?;
        }
        let streams = Streams {
            keyboard,
            filter: (!self.keeps_queries).then(QueryFilter::default),
            replug: self.replug.clone(),
            mailbox: self.boot.as_ref().map(Boot::mailbox),
        };
        self.process = Some(QemuProcess::start(group, command, streams, sender.clone())?);
        if let Some(deadline) = self.deadline {
            self.set_deadline(deadline.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }

    /// Once QEMU's output has ended: launches another if the board boots again, and returns whether it does.
    pub fn launch_again(&mut self, group: &Group, sender: &Sender<Message>) -> Result<bool> {
        let Some((board, boot)) = self.board.as_ref().zip(self.boot.take()) else {
            return Ok(false);
        };
        let ended = board.ended(boot);
        // The last boot may have ended in the middle of a line.
        let tryboot = if mem::take(&mut self.is_cut) {
            say(sender, &format!("\r\n{POWER_CUT}"));
            false
        } else if let Some(tryboot) = ended? {
            say(sender, "\r\n[loader] the board has reset");
            tryboot
        } else {
            self.input = None;
            return Ok(false);
        };
        self.wait()?;
        self.launch(tryboot, group, sender).map(|()| true)
    }

    pub fn cut(&mut self) -> Result<()> {
        ensure!(
            self.boot.is_some(),
            "only a release that is running boots again"
        );
        self.is_cut = true;
        self.process.iter().for_each(QemuProcess::kill);
        Ok(())
    }

    pub fn take_keyboard(&mut self) -> Option<PipeWriter> {
        self.keyboard.take()
    }

    pub fn wait(&self) -> Result<ExitStatus> {
        Ok(self
            .process
            .as_ref()
            .context("QEMU has not started")?
            .wait()?)
    }

    pub fn set_deadline(&mut self, time: Duration) {
        self.deadline = Some(Instant::now() + time);
        self.process
            .iter_mut()
            .for_each(|process| process.set_deadline(time));
    }
}

/// Puts a line on the console, as the board's boot loader would.
fn say(sender: &Sender<Message>, line: &str) {
    // This fails only once the session has been dropped.
    let _ = sender.send(Message::Event(Event::Console(format!("{line}\r\n").into())));
}
