//! Runs commands in the base domain's shell by typing them on the console.
//!
//! Another domain's line can cut the base's output anywhere, so a command's output and status are
//! set off by single control characters, which nothing can cut.

use anyhow::{Context, Result, bail};

use super::Machine;
use crate::initramfs::PROMPT;
use crate::session::Tags;

/// What is typed first for each command whose output is wanted.
const OPENING: &str = "true; (printf";
const OUTPUT: char = '\x02';
const STATUS: char = '\x03';
const END: char = '\x04';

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
        // The end of a background job can interrupt the shell's own write to the terminal, which
        // is then lost, and fails its next built-in command. A subshell has no jobs, and `true` is
        // that next command.
        let line = format!(r"{OPENING} '\2'); {}; (printf '\3%d\4' $?)", typed(command));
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

/// The output and the status of the first command that has ended in `console`, and what follows.
fn outcome(console: &str) -> Option<(&str, &str, &str)> {
    let (_, rest) = console.split_once(OUTPUT)?;
    let (output, rest) = rest.split_once(STATUS)?;
    let (status, rest) = rest.split_once(END)?;
    Some((output, status, rest))
}

/// `text`, with `command` on one line in place of the first echo, which is escaped and wrapped.
/// Of what came during the echo, the lines with a tag or a time stay.
pub(super) fn condensed(command: &str, text: &str) -> String {
    let Some((before, rest)) = text.split_once(OPENING) else {
        return text.to_owned();
    };
    let Some((echo, rest)) = rest.split_once(OUTPUT) else {
        return text.to_owned();
    };
    let command = Vec::from_iter(command.split_whitespace()).join(" ");
    let lines = echo.split_inclusive('\n');
    let others = String::from_iter(lines.filter(|line| line.starts_with('[')));
    let rest = rest.replace(&format!("{STATUS}0{END}"), "");
    let rest = rest.replace(STATUS, "(status ").replace(END, ")\n");
    format!("{before}{command}\n{others}{rest}")
}

fn untagged(console: &str, tags: &Tags) -> String {
    let lines = console.split_inclusive('\n');
    lines.filter(|line| !tags.open(line.as_bytes())).collect()
}

/// What to type so that `command` gets through the line editor unchanged, however long it is.
fn typed(command: &str) -> String {
    const PIECE: usize = 160;
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && !b"'\\".contains(&byte);
    let piece = |bytes: &[u8]| -> String {
        let escaped = bytes.iter().map(|&byte| match is_plain(byte) {
            true => char::from(byte).to_string(),
            false => format!("\\0{byte:03o}"),
        });
        escaped.collect()
    };
    // Decoding takes a process, which is dear in QEMU.
    let word = if command.len() <= PIECE && command.bytes().all(is_plain) {
        format!("'{command}'")
    } else {
        let pieces: Vec<_> = command.as_bytes().chunks(PIECE).map(piece).collect();
        format!(r#""$(printf %b '{}')""#, pieces.join("'\\\n'"))
    };
    // `command` keeps a syntax error from abandoning the rest of the line.
    format!("command eval {word}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_command_reaches_the_shell_unchanged() {
        let text = "it's\t\\n \"$HOME\" 100% µ1\n".repeat(40);
        let keys = typed(&format!("cat <<'END'\n{text}END"));
        assert!(keys.lines().all(|line| line.len() < 1000));
        assert!(keys.bytes().all(|key| matches!(key, b' '..=b'~' | b'\n')));
        let mut shell = std::process::Command::new("sh");
        let output = crate::command::output(shell.args(["-c", &keys])).unwrap();
        assert_eq!(output, text);
    }

    #[test]
    fn a_short_command_is_expanded_only_once() {
        let keys = typed(r#"x=1; echo "$x  *" $(echo 2) # 3"#) + "; echo 4";
        let mut shell = std::process::Command::new("sh");
        let output = crate::command::output(shell.args(["-c", &keys])).unwrap();
        assert_eq!(output, "1  * 2\n4\n");
    }
}
