//! The text form, which escapes nothing. A name may hold spaces and line breaks, so each way to
//! read a record is tried against the record's hash.

use std::io::{self, BufRead, Read};

use super::{MAX_DATA, Record, mismatch};

/// Linux's `PATH_MAX`.
const MAX_NAME: usize = 4096;

/// Reads a record, and returns its length with the blank lines before it. `None` at the end.
pub(super) fn read(list: &mut impl BufRead, record: &mut Record) -> io::Result<Option<usize>> {
    let mut line = Vec::new();
    let mut more = |line: &mut Vec<u8>| list.take(2 * MAX_DATA as u64).read_until(b'\n', line);
    let mut length = 0;
    while line.trim_ascii().is_empty() {
        line.clear();
        match more(&mut line)? {
            0 => return Ok(None),
            read => length += read,
        }
    }

    let text = line
        .strip_prefix(b"\xEF\xBB\xBF")
        .unwrap_or(&line)
        .trim_ascii_start();
    let [register, hash, template, digest, rest] =
        Vec::from_iter(text.splitn(5, |&byte| byte == b' '))[..]
    else {
        return Err(io::Error::other(
            "it lacks some of a register, a hash, a template, a digest and a name",
        ));
    };
    let invalid = |what| io::Error::other(format!("its {what} is malformed"));
    record.register = (str::from_utf8(register)
        .ok()
        .and_then(|digits| digits.parse().ok()))
    .ok_or_else(|| invalid("register"))?;
    record.hash = (hex::decode(hash)
        .ok()
        .filter(|hash| matches!(hash.len(), 20 | 32)))
    .ok_or_else(|| invalid("hash"))?;
    let has_third_field = match template {
        b"ima-ng" => false,
        b"ima-sig" | b"ima-buf" => true,
        _ => {
            return Err(io::Error::other(format!(
                "its template is `{}`, not ima-ng or ima-sig",
                template.escape_ascii()
            )));
        }
    };
    let (algorithm, digits) = digest.split_at(
        digest
            .iter()
            .rposition(|&byte| byte == b':')
            .map_or(0, |colon| colon + 1),
    );
    let digest = [
        algorithm,
        &[0],
        &hex::decode(digits).map_err(|_| invalid("digest"))?,
    ]
    .concat();

    let mut rest = rest.to_vec();
    loop {
        let line = rest.strip_suffix(b"\n").unwrap_or(&rest);
        let lines = [line.strip_suffix(b"\r").unwrap_or(line), line];
        if lines
            .iter()
            .any(|line| fits(record, &digest, line, has_third_field))
        {
            return Ok(Some(length));
        }
        match rest.len() < MAX_NAME {
            true => {
                length += Some(more(&mut rest)?)
                    .filter(|&read| read > 0)
                    .ok_or_else(mismatch)?
            }
            false => return Err(mismatch()),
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
