//! Shows the console as it comes, with the proxy's lines fitted in between its own.

use std::io::{Result, Write};

use bartizan_emulator::session::{PANIC, REFUSAL};
use bartizan_initramfs::PROMPT;

/// The most of an unfinished line that is kept, to be shown again after an interruption.
const LONGEST_LINE: usize = 4096;

/// The console's output.
pub struct Console<W> {
    out: W,
    is_terminal: bool,
    /// The unfinished line, which has been shown already.
    line: Vec<u8>,
    /// Lines that wait for it to end.
    held: String,
    prompted: bool,
    panicked: bool,
    refused: bool,
    /// `None` unless a release has booted.
    release_refused: Option<bool>,
}

impl<W: Write> Console<W> {
    pub fn new(out: W, is_terminal: bool) -> Self {
        Self {
            out,
            is_terminal,
            line: Vec::new(),
            held: String::new(),
            prompted: false,
            panicked: false,
            refused: false,
            release_refused: None,
        }
    }

    /// Whether the base domain's shell has ever prompted.
    pub fn has_prompted(&self) -> bool {
        self.prompted
    }

    /// Whether the hypervisor has reported its own death.
    pub fn saw_panic(&self) -> bool {
        self.panicked
    }

    /// Whether the hypervisor has said that it cannot start.
    pub fn saw_refusal(&self) -> bool {
        self.refused
    }

    /// Whether the last boot of a release has ended because its monitor would not start.
    pub fn saw_release_refused(&self) -> bool {
        self.release_refused == Some(true)
    }

    /// Shows bytes from the console.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.out.write_all(piece)?;
            if self.line.len() < LONGEST_LINE {
                self.line.extend(piece);
            }
            self.panicked |= self.line.starts_with(PANIC.as_bytes());
            self.refused |= self.line.starts_with(REFUSAL.as_bytes());
            if self.line.starts_with(b"[loader] booting") {
                // A trial that fails is no failure of the run.
                (self.panicked, self.refused, self.release_refused) = (false, false, Some(false));
            }
            if let Some(refused) = &mut self.release_refused {
                *refused |= String::from_utf8_lossy(&self.line).contains("] refusing to start: ");
            }
            self.prompted = self.prompted || String::from_utf8_lossy(&self.line).contains(PROMPT);
            if piece.ends_with(b"\n") {
                self.line.clear();
                self.interrupt()?;
            }
        }
        self.out.flush()
    }

    /// Shows a line from elsewhere, as soon as the console is between lines.
    pub fn aside(&mut self, tag: &str, line: &str) -> Result<()> {
        self.held += &format!("[{tag}] {line}\n");
        match self.line.len() {
            0 | LONGEST_LINE.. => self.interrupt(),
            _ => Ok(()),
        }
    }

    /// Shows the held lines now. An unfinished line, such as a prompt, is repeated below them.
    pub fn interrupt(&mut self) -> Result<()> {
        if self.held.is_empty() {
            return Ok(());
        }
        if !self.line.is_empty() {
            let erase_line = "\r\x1b[K";
            let opening = if self.is_terminal { erase_line } else { "\n" };
            self.out.write_all(opening.as_bytes())?;
        }
        self.out.write_all(self.held.as_bytes())?;
        self.held.clear();
        self.out.write_all(&self.line)?;
        self.out.flush()
    }

    /// Ends the last line, and shows whatever is held.
    pub fn finish(&mut self) -> Result<()> {
        if self.line.is_empty() {
            Ok(())
        } else {
            self.write(b"\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_waits_for_the_end_of_a_line() -> Result<()> {
        let mut console = Console::new(Vec::new(), false);
        console.write(b"Booting ")?;
        console.aside("proxy", "admitted")?;
        console.write(b"Linux\r\nnext")?;
        assert_eq!(console.out, b"Booting Linux\r\n[proxy] admitted\nnext");
        Ok(())
    }

    #[test]
    fn an_idle_prompt_delays_no_alarm_and_is_shown_again() -> Result<()> {
        let mut console = Console::new(Vec::new(), true);
        console.write(b"linux# ls")?;
        console.aside("proxy", "quarantined")?;
        console.interrupt()?;
        let shown = b"linux# ls\r\x1b[K[proxy] quarantined\nlinux# ls";
        assert_eq!(console.out, shown);
        assert!(console.has_prompted());
        Ok(())
    }
}
