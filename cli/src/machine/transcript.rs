//! The record of what a session has printed, as text without carriage returns.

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

    /// The last `count` lines of [`merged`](Self::merged), and the console's unfinished one.
    pub fn tail(&self, count: usize) -> String {
        let start = self.merged.rmatch_indices('\n').nth(count);
        let start = start.map_or(0, |(newline, _)| newline + 1);
        format!("{}{}", &self.merged[start..], &self.console[self.copied..])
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
