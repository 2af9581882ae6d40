//! Text files as editors and shells really save them: in UTF-8, or in the UTF-16 that a byte-order
//! mark announces.

use std::borrow::Cow;
use std::io::{self, ErrorKind};

use encoding_rs::UTF_8;

/// The text of a file, without its byte-order mark. Damage is refused with its line.
pub fn decode(file: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, encoding, is_damaged) = UTF_8.decode(file);
    if !is_damaged {
        return Ok(text);
    }
    let sound = text
        .chars()
        .take_while(|&c| c != char::REPLACEMENT_CHARACTER);
    let line = 1 + sound.filter(|&c| c == '\n').count();
    let encoding = encoding.name();
    let why = format!("its line {line} is not {encoding} text");
    Err(io::Error::new(ErrorKind::InvalidData, why))
}

/// Likewise, for a file that may quote names in any encoding. Each damaged part becomes U+FFFD.
pub fn decode_lossy(file: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(file).0
}

/// Drops a byte-order mark, and makes every line end in the same way.
pub fn normalise(text: &str) -> String {
    let text = text.trim_start_matches('\u{FEFF}');
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_chooses_the_encoding_and_damage_has_its_line() {
        const TEXT: &str = "one\ntwo \u{E9}\u{1F3F0}";
        let marked = format!("\u{FEFF}{TEXT}");
        let wide = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        let files: [Vec<u8>; _] = [
            TEXT.into(),
            marked.as_bytes().into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
        ];
        for file in files {
            assert_eq!(decode(&file).unwrap(), TEXT);
            let error = decode(&file[..file.len() - 1]).unwrap_err().to_string();
            assert!(error.starts_with("its line 2 is not UTF-"), "{error}");
        }
    }
}
