//! The record of what a session has printed, as text without carriage returns.

use super::framing;

/// Everything that a session has printed.
#[derive(Debug, Default)]
pub struct Transcript {
    console: String,
    proxy: String,
    merged: String,
    /// How much of `console` is in `merged`, which takes whole lines only.
    copied: usize,
    /// The start of a character whose other bytes have not come yet.
    undecoded: Vec<u8>,
    /// The commands that the shell was given, each with the length of `merged` at that time.
    commands: Vec<(usize, String)>,
}

impl Transcript {
    /// The console, which may end in the middle of a line.
    pub fn console(&self) -> &str {
        &self.console
    }

    /// The proxy's log, without tags.
    pub fn proxy(&self) -> &str {
        &self.proxy
    }

    /// The whole lines of the console, the proxy and QEMU, in the order in which they came.
    pub fn merged(&self) -> &str {
        &self.merged
    }

    /// [`merged`](Self::merged), and the console's unfinished line.
    pub fn whole(&self) -> String {
        format!("{}{}", self.merged, &self.console[self.copied..])
    }

    /// The last `count` lines and the unfinished one, for a person to read: each command is shown
    /// as it was given, in place of the shell's echo of it.
    pub fn tail(&self, count: usize) -> String {
        let mut text = self.whole();
        // Backwards, so that the offsets of earlier ones hold.
        for (from, command) in self.commands.iter().rev().take(count) {
            let rest = text.split_off(*from);
            text += &framing::condensed(command, &rest);
        }
        let start = text.rmatch_indices('\n').nth(count);
        text.split_off(start.map_or(0, |(newline, _)| newline + 1))
    }

    pub(super) fn add_command(&mut self, command: &str) {
        self.commands.push((self.merged.len(), command.to_owned()));
    }

    pub(super) fn add_console(&mut self, bytes: &[u8]) {
        for &byte in bytes.iter().filter(|&&byte| byte != b'\r') {
            self.undecoded.push(byte);
            if str::from_utf8(&self.undecoded).is_err_and(|error| error.error_len().is_none()) {
                continue;
            }
            self.console += &String::from_utf8_lossy(&self.undecoded);
            self.undecoded.clear();
            if byte == b'\n' {
                self.merged += &self.console[self.copied..];
                self.copied = self.console.len();
            }
        }
    }

    pub(super) fn add_proxy(&mut self, line: &str) {
        self.proxy += &format!("{line}\n");
        self.merged += &format!("[proxy] {line}\n");
    }

    pub(super) fn add_qemu(&mut self, line: &str) {
        self.merged += &format!("[qemu] {line}\n");
    }
}

/// The first whole line of `text` that contains `wanted`, and where the next line starts.
pub(super) fn line_with<'a>(text: &'a str, wanted: &str) -> Option<(&'a str, usize)> {
    let at = text.find(wanted)?;
    let start = text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let end = at + text[at..].find('\n')?;
    Some((&text[start..end], end + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_counts_only_once_it_is_whole() {
        assert_eq!(line_with("one\naddress 0x4", "address"), None);
        let found = line_with("one\nat address 0x40\n", "address");
        assert_eq!(found, Some(("at address 0x40", 20)));
    }

    #[test]
    fn the_tail_shows_commands_in_place_of_their_echo() {
        let mut transcript = Transcript::default();
        transcript.add_console(b"linux# ");
        transcript.add_command("a\n   b");
        transcript.add_console(b"true; (printf wrap\n[app] hello\n> ped\n");
        transcript.add_proxy("admitted");
        transcript.add_console(b"\x02out\n\x030\x04linux# ");
        transcript.add_command("false");
        transcript.add_console(b"true; (printf false\n\x02\x031\x04linux# ");
        // This one never starts, so how far its echo got is worth seeing.
        transcript.add_command("lost");
        transcript.add_console(b"true; (printf lo");
        let expected = "linux# a b\n[app] hello\n[proxy] admitted\nout\n\
                        linux# false\n(status 1)\nlinux# true; (printf lo";
        assert_eq!(transcript.tail(60), expected);
    }

    #[test]
    fn text_survives_arriving_a_byte_at_a_time() {
        let mut transcript = Transcript::default();
        for byte in "5 µs\r\n".bytes().chain(*b"\xc2\nlinux# ") {
            transcript.add_console(&[byte]);
        }
        transcript.add_proxy("admitted");
        assert_eq!(transcript.console(), "5 µs\n\u{fffd}\nlinux# ");
        assert_eq!(transcript.tail(2), "\u{fffd}\n[proxy] admitted\nlinux# ");
    }
}
