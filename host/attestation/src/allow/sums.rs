//! Splits what `sha256sum` prints, in any of its modes, into digests and names. Keylime's flat
//! allowlist is the same with one space between them.

pub struct Line<'a> {
    pub number: usize,
    /// What stands where the digest should.
    pub digits: &'a [u8],
    pub name: Vec<u8>,
}

impl Line<'_> {
    /// Whether its name has the start of another line in it, as when `cat` joins a list that ends
    /// without a line break to the next. That line's digest would be lost.
    pub fn runs_into_another(&self) -> bool {
        self.name.windows(64 + 2).any(|window| match window {
            [digits @ .., b' ', b' ' | b'*' | b'/'] => digits.iter().all(u8::is_ascii_hexdigit),
            _ => false,
        })
    }
}

/// The lines of `file` that are neither blank nor comments.
pub fn lines(file: &[u8]) -> impl Iterator<Item = Line<'_>> {
    // `sha256sum -z` ends its lines with zeros, and leaves line breaks in names as they are.
    let end = [0, b'\n'].into_iter().find(|end| file.contains(end));
    let end = end.unwrap_or(b'\r');
    let lines = file.split(move |&byte| byte == end).zip(1..);
    lines.filter_map(|(line, number)| {
        let line = line.trim_ascii_start();
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let escaped = line.strip_prefix(b"\\");
        let line = escaped.unwrap_or(line);
        if matches!(line, [] | [b'#', ..]) {
            return None;
        }
        let (digits, name) = tagged(line).unwrap_or_else(|| plain(line));
        let name = escaped.map_or_else(|| name.into(), |_| unescaped(name));
        Some(Line {
            number,
            digits,
            name,
        })
    })
}

/// `SHA256 (NAME) = DIGEST`, or OpenSSL's `SHA2-256(NAME)= DIGEST`.
fn tagged(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = (line.strip_prefix(b"SHA256")).or_else(|| line.strip_prefix(b"SHA2-256"))?;
    let rest = rest.trim_ascii_start().strip_prefix(b"(")?;
    let (name, rest) = rest.split_at(rest.iter().rposition(|&byte| byte == b')')?);
    let digits = rest[1..].trim_ascii_start().strip_prefix(b"=")?;
    Some((digits, name))
}

/// `DIGEST  NAME`, or `DIGEST *NAME` in binary mode.
fn plain(line: &[u8]) -> (&[u8], &[u8]) {
    let gap = line.iter().position(u8::is_ascii_whitespace);
    match line.split_at(gap.unwrap_or(line.len())) {
        (digits, [_, b' ' | b'*', name @ ..] | [_, name @ ..] | name @ []) => (digits, name),
    }
}

fn unescaped(mut name: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let byte;
        (byte, name) = match name {
            [] => return bytes,
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', byte @ b'\\', rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
    }
}
