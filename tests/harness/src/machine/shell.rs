//! Runs commands in the base domain's shell by typing them on the console.

use anyhow::{Context, Result, bail};
use bartizan_emulator::session::Tags;
use bartizan_initramfs::PROMPT;

use super::Machine;
use super::framing::{framed, outcome, typed};

/// What the shell is doing.
#[derive(Clone, Copy)]
pub(super) enum Shell {
    /// It prompted at or after this offset in the console, and nothing has been typed since.
    Ready(usize),
    /// Its next prompt comes after this offset.
    Busy(usize),
}

impl Default for Shell {
    fn default() -> Self {
        Self::Busy(0)
    }
}

/// What a command did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// What the base domain printed while it ran.
    pub text: String,
    /// Its exit status.
    pub status: u8,
}

impl Machine {
    /// Waits for a prompt that is later than anything typed, and than the last line expected.
    pub fn wait_for_shell(&mut self) -> Result<()> {
        let (Shell::Ready(from) | Shell::Busy(from)) = self.shell;
        self.prompt_after(from.max(self.console_read))
    }

    fn prompt_after(&mut self, from: usize) -> Result<()> {
        let tags = Tags::of(self.system());
        self.wait_until("the shell's prompt", |transcript| {
            let base = untagged(&transcript.console()[from..], &tags);
            base.replace('\n', "").contains(PROMPT).then_some(())
        })?;
        self.shell = Shell::Ready(from);
        Ok(())
    }

    /// Starts `command` at the next prompt, and does not wait for it.
    pub fn launch(&mut self, command: &str) -> Result<()> {
        self.type_at_prompt(&typed(command)).map(drop)
    }

    /// Returns where on the console the shell's response starts.
    fn type_at_prompt(&mut self, line: &str) -> Result<usize> {
        if let Shell::Busy(from) = self.shell {
            self.prompt_after(from)?;
        }
        let from = self.console().len();
        self.send(format!("{line}\n"))?;
        Ok(from)
    }

    /// Runs `command` and returns what it did. It fails at once if the base restarts meanwhile.
    pub fn shell(&mut self, command: &str) -> Result<Output> {
        let line = framed(command);
        let base = self.system().base().context("no domain has a shell")?;
        let name = base.name.clone();
        let restart = format!("[hv] {name} restarting");
        let from = self.type_at_prompt(&line)?;
        self.transcript.add_command(command);
        let what = format!("`{command}`");
        let ended = self.wait_until(&what, |transcript| {
            let console = transcript.console();
            let ended = outcome(&console[from..]).map(|(output, status, rest)| {
                (
                    output.to_owned(),
                    status.to_owned(),
                    console.len() - rest.len(),
                )
            });
            (ended.is_some() || console[from..].contains(&restart)).then_some(ended)
        })?;
        let Some((output, status, end)) = ended else {
            return Err(self.fail(&format!("`{name}` restarted"), &what));
        };
        self.prompt_after(end)?;
        let tags = Tags::of(self.system());
        let status = untagged(&status, &tags).replace('\n', "");
        Ok(Output {
            text: untagged(&output, &tags),
            status: (status.parse()).with_context(|| format!("{status:?} is no exit status"))?,
        })
    }

    /// Runs `command`, which must succeed, and returns its output without outer white space.
    pub fn run(&mut self, command: &str) -> Result<String> {
        let Output { text, status } = self.shell(command)?;
        if status != 0 {
            let cause = format!("`{command}` exited with {status}");
            bail!("{}:\n{text}", self.last_failure.insert(cause));
        }
        Ok(text.trim().to_owned())
    }
}

fn untagged(console: &str, tags: &Tags) -> String {
    let lines = console.split_inclusive('\n');
    lines.filter(|line| !tags.open(line.as_bytes())).collect()
}
