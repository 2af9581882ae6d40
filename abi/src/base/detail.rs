//! The text that explains a finding or a notice.
//!
//! Parts of that text come from the watched domain. A [`Detail`] is always one short line of
//! printable ASCII, whatever it was made from, so it is safe to write to a log or a terminal.

use core::fmt::{self, Write};

/// A short line of printable ASCII. Every way of making one escapes other bytes and cuts it to length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Detail {
    length: u8,
    bytes: [u8; Self::MAX],
}

impl Detail {
    /// The most characters in a detail.
    pub const MAX: usize = 160;
    /// The empty text.
    pub const NONE: Self = Self {
        length: 0,
        bytes: [0; _],
    };

    /// As much of `text` as fits.
    pub fn new(text: impl fmt::Display) -> Self {
        let mut detail = Self::NONE;
        _ = write!(detail, "{text}");
        detail
    }

    /// As much of `bytes` as fits.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut detail = Self::NONE;
        detail.extend(bytes);
        detail
    }

    /// Appends as much of `bytes` as fits.
    pub fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b' '..=b'~' => self.push(byte),
                _ => byte.escape_ascii().for_each(|byte| self.push(byte)),
            }
        }
    }

    fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(usize::from(self.length)) {
            *slot = byte;
            self.length += 1;
        }
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length.into()]).unwrap_or_default()
    }

    /// Prints in brackets after a space, or not at all if it is empty.
    pub fn aside(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| match self.length {
            0 => Ok(()),
            _ => write!(f, " ({self})"),
        })
    }
}

impl Default for Detail {
    fn default() -> Self {
        Self::NONE
    }
}

impl Write for Detail {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.extend(text.as_bytes());
        Ok(())
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_stays_one_short_line_however_often_it_is_passed_on() {
        let detail = Detail::from_bytes(b"a\nadmitted\x1B[2J\xFF\0");
        assert_eq!(detail.as_str(), r"a\nadmitted\x1b[2J\xff\x00");
        assert_eq!(Detail::new(detail), detail);
        assert_eq!(Detail::from_bytes(&[7; 999]).as_str().len(), Detail::MAX);
    }
}
