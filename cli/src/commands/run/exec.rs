//! Sorts the console for `--exec`: the command's output goes one way, and all else the other.

use std::ffi::OsStr;
use std::io::{Result, Write};

use bartizan_emulator::session::Tags;
use bartizan_initramfs::Command;

/// Printed just before the command starts. It is one byte, so no other line can cut it.
const START: u8 = 2;

enum Phase {
    Booting,
    Running,
    Ended(u8),
}

/// A command, and what has become of it.
pub struct Exec<Out, Log> {
    command: Command,
    tags: Tags,
    phase: Phase,
    line: Vec<u8>,
    out: Out,
    log: Log,
}

impl<Out: Write, Log: Write> Exec<Out, Log> {
    pub fn new(script: &OsStr, tags: Tags, out: Out, log: Log) -> Self {
        let announce = format!("printf '\\{START:o}'; ");
        Self {
            command: Command::new([announce.as_bytes(), script.as_encoded_bytes()].concat()),
            tags,
            phase: Phase::Booting,
            line: Vec::new(),
            out,
            log,
        }
    }

    /// What the initramfs must run.
    pub fn command(&self) -> &Command {
        &self.command
    }

    /// Takes bytes from the console.
    pub fn console(&mut self, bytes: &[u8]) -> Result<()> {
        for &byte in bytes {
            match (&self.phase, byte) {
                (Phase::Booting, START) => {
                    self.log_unfinished_line()?;
                    self.phase = Phase::Running;
                }
                (_, b'\n') => {
                    // The guest's terminal put the carriage return there.
                    self.line.pop_if(|last| *last == b'\r');
                    self.line.push(b'\n');
                    self.sort_line()?;
                }
                _ => self.line.push(byte),
            }
        }
        Ok(())
    }

    /// Takes a line from elsewhere.
    pub fn aside(&mut self, tag: &str, line: &str) -> Result<()> {
        self.log.write_all(format!("[{tag}] {line}\n").as_bytes())
    }

    /// Returns the command's exit status, if it ended.
    pub fn finish(&mut self) -> Result<Option<u8>> {
        if let Phase::Running = self.phase {
            self.sort_line()?;
        }
        self.log_unfinished_line()?;
        Ok(match self.phase {
            Phase::Ended(status) => Some(status),
            _ => None,
        })
    }

    fn log_unfinished_line(&mut self) -> Result<()> {
        if !self.line.is_empty() {
            self.line.push(b'\n');
        }
        self.log.write_all(&std::mem::take(&mut self.line))
    }

    fn sort_line(&mut self) -> Result<()> {
        let line = std::mem::take(&mut self.line);
        let mut text = line.as_slice();
        if self.tags.open(text) {
            return self.log.write_all(text);
        }
        let running = matches!(self.phase, Phase::Running);
        if let Some((before, status)) = self.command.status_in(text) {
            text = before;
            self.phase = Phase::Ended(status);
        }
        if running {
            self.out.write_all(text)?;
            self.out.flush()
        } else {
            self.log.write_all(text)
        }
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    /// Plays `console`, in which `STATUS` stands for the agent's report of status 7.
    fn sorted(console: &str) -> (String, String, Option<u8>) {
        let digest = Sha256::digest(b"printf '\\2'; true");
        let tag = hex::encode(&digest[..8]);
        let console = console.replace("STATUS", &bartizan_agent::status::report(&tag, 7));
        let mut exec = Exec::new("true".as_ref(), Tags::new(["rtos"]), Vec::new(), Vec::new());
        for byte in console.replace('\n', "\r\n").bytes() {
            exec.console(&[byte]).unwrap();
        }
        let status = exec.finish().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (text(exec.out), text(exec.log), status)
    }

    #[test]
    fn standard_output_holds_the_commands_output_alone() {
        let (out, log, status) = sorted("boot\n\x02one\n[rtos] tick\n[x] twoSTATUSPower down\n");
        assert_eq!(out, "one\n[x] two");
        assert_eq!(log, "boot\n[rtos] tick\nPower down\n");
        assert_eq!(status, Some(7));
    }

    #[test]
    fn a_command_that_never_ends_has_no_status() {
        let (out, _, status) = sorted("\x02[hv] linux stopped\nhalf");
        assert_eq!((out.as_str(), status), ("half", None));
    }
}
