//! The text form. A record is a line: a register, a hash, a template, a digest, a name and, in some
//! templates, a signature.
//!
//! Linux escapes nothing, and a name may hold spaces and line breaks, so the text does not show
//! where a name ends. The record's hash does: a reading is accepted only if it gives that hash. A
//! violation has no hash, and takes the shortest reading.

use std::io::{self, BufRead, Read};

use bartizan_abi::measure::Entry;
use sha1::{Digest as _, Sha1};

use super::record::{MAX_DATA, REGISTER, Record, SHA1_LENGTH, SHA256_LENGTH, mismatch, template};

/// Linux's `PATH_MAX`.
const MAX_NAME: usize = 4096;

/// An entry's line in a text list. As with Linux, the name's bytes stand as they are.
pub fn text_record(entry: &Entry<'_>) -> Vec<u8> {
    let hash = hex::encode(Sha1::digest(template(entry)));
    let digest = hex::encode(entry.digest);
    let start = format!("{REGISTER} {hash} ima-ng sha256:{digest} ");
    [start.as_bytes(), entry.name, b"\n"].concat()
}

/// Reads a record, and returns its length with the blank lines before it. `None` at the end.
pub(super) fn read(list: &mut impl BufRead, record: &mut Record) -> io::Result<Option<usize>> {
    let mut line = Vec::new();
    let mut length = 0;
    while line.trim_ascii().is_empty() {
        line.clear();
        match append_line(list, &mut line)? {
            0 => return Ok(None),
            read => length += read,
        }
    }

    // A register's number may be padded with a space.
    let fields = Vec::from_iter(line.trim_ascii_start().splitn(5, |&byte| byte == b' '));
    let [register, hash, template, digest, rest] = fields[..] else {
        let why = "it lacks some of a register, a hash, a template, a digest and a name";
        return Err(io::Error::other(why));
    };
    record.register = parse_register(register).ok_or_else(|| malformed("register"))?;
    record.hash = parse_hash(hash).ok_or_else(|| malformed("hash"))?;
    let has_third_field = has_third_field(template)?;
    let digest = parse_digest(digest).ok_or_else(|| malformed("digest"))?;

    let mut rest = rest.to_vec();
    loop {
        let line = rest.strip_suffix(b"\n").unwrap_or(&rest);
        // A carriage return there is either half of a Windows line break or the end of the name.
        for reading in line.strip_suffix(b"\r").into_iter().chain([line]) {
            if fits(record, &digest, reading, has_third_field) {
                return Ok(Some(length));
            }
        }
        // The line break may be in the name.
        if rest.len() >= MAX_NAME {
            return Err(mismatch());
        }
        match append_line(list, &mut rest)? {
            0 => return Err(mismatch()),
            read => length += read,
        }
    }
}

/// Adds a line with its line break, or as much of it as the longest data takes in hexadecimal.
fn append_line(list: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    list.take(2 * MAX_DATA as u64).read_until(b'\n', line)
}

fn malformed(field: &str) -> io::Error {
    io::Error::other(format!("its {field} is malformed"))
}

fn parse_register(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn parse_hash(text: &[u8]) -> Option<Vec<u8>> {
    let hash = hex::decode(text).ok()?;
    matches!(hash.len(), SHA1_LENGTH | SHA256_LENGTH).then_some(hash)
}

/// Turns `ALGORITHM:DIGITS` into the field that is hashed: `ALGORITHM:`, a zero and the digest.
fn parse_digest(text: &[u8]) -> Option<Vec<u8>> {
    let colon = text.iter().rposition(|&byte| byte == b':');
    let (algorithm, digits) = text.split_at(colon.map_or(0, |colon| colon + 1));
    Some([algorithm, &[0], &hex::decode(digits).ok()?].concat())
}

/// Whether a signature or a buffer follows the name in `template`.
fn has_third_field(template: &[u8]) -> io::Result<bool> {
    match template {
        b"ima-ng" => Ok(false),
        b"ima-sig" | b"ima-buf" => Ok(true),
        _ => {
            let template = template.escape_ascii();
            let why = format!("its template is `{template}`, not ima-ng or ima-sig");
            Err(io::Error::other(why))
        }
    }
}

/// Whether some reading of `rest`, the text after the digest, gives the record its hash.
fn fits(record: &mut Record, digest: &[u8], rest: &[u8], has_third_field: bool) -> bool {
    let mut attempt = |name: &[u8], third: Option<&[u8]>| {
        record.data.clear();
        for field in [digest, &[name, &[0]].concat()].into_iter().chain(third) {
            record.data.extend((field.len() as u32).to_le_bytes());
            record.data.extend(field);
        }
        record.is_intact()
    };
    if !has_third_field {
        return attempt(rest, None);
    }
    let split = rest.iter().rposition(|&byte| byte == b' ');
    let signed = split.and_then(|at| Some((&rest[..at], hex::decode(&rest[at + 1..]).ok()?)));
    // An editor may have trimmed the space before an empty signature.
    signed.is_some_and(|(name, third)| attempt(name, Some(&third))) || attempt(rest, Some(&[]))
}
