//! Allow-lists: the output of `sha256sum`, or a Keylime runtime policy.
//!
//! Only digests count. A name tells nothing, since whoever runs a file can choose its name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bartizan_abi::measure::Digest;
use bartizan_files::text;
use hex::FromHex;
use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::error::Error;

const MAX_FILE: u64 = 256 << 20;
const MAX_EXCLUDES: usize = 1024;
/// The most bytes that one compiled expression takes.
const MAX_EXPRESSION: usize = 256 << 10;

/// The programs that may run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct AllowList {
    /// Their digests.
    pub digests: BTreeSet<Digest>,
    excludes: Vec<Regex>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    digests: Vec<String>,
    excludes: Vec<String>,
}

#[derive(Deserialize)]
struct Keylime {
    #[serde(alias = "hashes")]
    digests: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    excludes: Option<Vec<String>>,
}

impl AllowList {
    /// Reads a file of either kind.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&bartizan_files::read(path, MAX_FILE)?)
    }

    /// Reads such a file's contents.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        // `sha256sum` prints a name's bytes as they are.
        let file = text::decode_lossy(file);
        let file = file.as_bytes();
        let list = if file.trim_ascii_start().starts_with(b"{") {
            Self::keylime(file)?
        } else {
            Self::sums(file)?
        };
        if list.digests.is_empty() && list.excludes.is_empty() {
            return Err(Error("it has no SHA-256 digest".into()));
        }
        Ok(list)
    }

    fn keylime(file: &[u8]) -> Result<Self, Error> {
        let policy: Keylime = serde_json::from_slice(file)
            .map_err(|cause| Error(format!("it is not a Keylime runtime policy: {cause}")))?;
        let mut list = Self::default();
        for (path, digests) in &policy.digests {
            for digits in digests.iter().map(|digits| digits.trim()) {
                let digits = digits.strip_prefix("sha256:").unwrap_or(digits);
                match (Digest::from_hex(digits), digits.len()) {
                    (Ok(digest), _) => _ = list.digests.insert(digest),
                    // A policy may serve machines that use other hashes too.
                    (_, 40 | 96 | 128) if hex::decode(digits).is_ok() => {}
                    _ => {
                        return Err(Error(format!(
                            "the digest of {path:?} is not in hexadecimal"
                        )));
                    }
                }
            }
        }
        let mut excludes = policy
            .excludes
            .iter()
            .flatten()
            .filter(|pattern| !pattern.is_empty());
        excludes.try_for_each(|pattern| list.exclude(pattern))?;
        Ok(list)
    }

    fn sums(file: &[u8]) -> Result<Self, Error> {
        // `sha256sum -z` ends its lines with zeros, and leaves line breaks in names as they are.
        let ends: &[u8] = match (file.contains(&0), file.contains(&b'\n')) {
            (true, _) => b"\0",
            (_, true) => b"\n",
            _ => b"\r",
        };
        let mut list = Self::default();
        for (line, number) in file.split(|byte| ends.contains(byte)).zip(1..) {
            let line = line.trim_ascii();
            let line = line.strip_prefix(b"\\").unwrap_or(line);
            let mut words = line.split(u8::is_ascii_whitespace);
            let digits = match line {
                [] | [b'#', ..] => continue,
                _ if line.starts_with(b"SHA256") || line.starts_with(b"SHA2-256") => {
                    words.next_back()
                }
                _ => words.next(),
            };
            let digits = digits.unwrap_or_default();
            let Ok(digest) = Digest::from_hex(digits) else {
                let why = match digits.len() {
                    // The lengths of MD5, SHA-1, SHA-384 and SHA-512.
                    32 | 40 | 96 | 128 if hex::decode(digits).is_ok() => {
                        "has another hash than SHA-256; use `sha256sum`"
                    }
                    _ => "does not start with a SHA-256 digest, as `sha256sum` prints it",
                };
                return Err(Error(format!("line {number} {why}")));
            };
            list.digests.insert(digest);
        }
        Ok(list)
    }

    /// Exempts the paths whose start matches the regular expression `pattern`.
    pub fn exclude(&mut self, pattern: &str) -> Result<(), Error> {
        if self.excludes.len() == MAX_EXCLUDES {
            return Err(Error(format!("it has more than {MAX_EXCLUDES} excludes")));
        }
        let compiled = RegexBuilder::new(pattern)
            .size_limit(MAX_EXPRESSION)
            .build();
        let compiled = compiled
            .map_err(|cause| Error(format!("the exclude {pattern:?} cannot be used: {cause}")))?;
        self.excludes.push(compiled);
        Ok(())
    }

    /// Allows all that `other` does too.
    pub fn merge(&mut self, other: Self) {
        self.digests.extend(other.digests);
        self.excludes.extend(other.excludes);
    }

    /// The expressions of the exempt paths.
    pub fn excludes(&self) -> impl Iterator<Item = &str> {
        self.excludes.iter().map(Regex::as_str)
    }

    /// Whether `path` is exempt.
    pub fn is_excluded(&self, path: &[u8]) -> bool {
        let path = String::from_utf8_lossy(path);
        let matches = |exclude: &Regex| exclude.find(&path).is_some_and(|found| found.start() == 0);
        path.starts_with('/') && self.excludes.iter().any(matches)
    }

    /// The line that `sha256sum` prints for a file.
    pub fn line(digest: &Digest, path: &[u8]) -> Vec<u8> {
        let escape = |byte: &u8| match byte {
            b'\\' => b"\\\\".to_vec(),
            b'\n' => b"\\n".to_vec(),
            b'\r' => b"\\r".to_vec(),
            _ => vec![*byte],
        };
        let name = Vec::from_iter(path.iter().flat_map(escape));
        let mark = if name == path { "" } else { "\\" };
        [
            format!("{mark}{}  ", hex::encode(digest)).as_bytes(),
            &name,
            b"\n",
        ]
        .concat()
    }
}

impl From<AllowList> for Stored {
    fn from(list: AllowList) -> Self {
        Self {
            digests: list.digests.iter().map(hex::encode).collect(),
            excludes: list.excludes().map(str::to_owned).collect(),
        }
    }
}

impl TryFrom<Stored> for AllowList {
    type Error = Error;

    fn try_from(stored: Stored) -> Result<Self, Error> {
        let digests = stored
            .digests
            .iter()
            .map(Digest::from_hex)
            .collect::<Result<_, _>>();
        let digests = digests.map_err(|_| Error("a digest is 64 hexadecimal digits".into()))?;
        let mut list = Self {
            digests,
            ..Self::default()
        };
        stored
            .excludes
            .iter()
            .try_for_each(|pattern| list.exclude(pattern))?;
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digests(file: impl AsRef<[u8]>) -> Vec<u8> {
        let list = AllowList::parse(file.as_ref()).unwrap();
        list.digests.iter().map(|digest| digest[0]).collect()
    }

    #[test]
    fn sums_are_read_however_they_were_made_and_saved() {
        let [a, b] = [0xAB, 0xCD].map(|byte| hex::encode([byte; 32]));
        let plain = format!("{a}  /bin/with space\n{b} *C:\\binary\n");
        let wide = plain.encode_utf16().flat_map(u16::to_le_bytes);
        for file in [
            plain.clone().into_bytes(),
            plain.replace('\n', "\r\n").into(),
            plain.replace('\n', "\r").into(),
            format!("\u{FEFF}# note\n\n{}", plain.trim().to_uppercase()).into(),
            [0xFF, 0xFE].into_iter().chain(wide).collect(),
            format!("{a}  line\nbreak\0{b}  b\0").into(),
            format!("SHA256 (/a b) = {a}\nSHA2-256(/b)= {b}").into(),
            format!("{a}\n{b}\t-\n").into(),
            [
                AllowList::line(&[0xAB; _], b"/a\\\n\xFF"),
                AllowList::line(&[0xCD; _], "/é".as_bytes()),
            ]
            .concat(),
        ] {
            assert_eq!(digests(&file), [0xAB, 0xCD], "{}", file.escape_ascii());
        }
    }

    #[test]
    fn a_keylime_policy_gives_digests_and_excludes_that_are_anchored() {
        let a = "Ab".repeat(32);
        let sha1 = "12".repeat(20);
        let file = format!(
            r#"\u{{FEFF}} {{"meta": {{"version": 1}}, "release": 0, "keyrings": {{}}, "ima-buf": {{}},
                "digests": {{"/a": ["{a}", "{sha1}"], "/none": []}}, "excludes": ["/tmp/.*", "/a|/b"]}}"#
        );
        let list = AllowList::parse(file.replace(r"\u{FEFF}", "\u{FEFF}").as_bytes()).unwrap();
        assert_eq!(list.digests, [[0xAB; 32]].into());
        let paths: [&[u8]; 5] = [b"/tmp/x\xFF", b"/bin/sh", b"/var/tmp/x", b"/c/b", b"tmp"];
        assert_eq!(
            paths.map(|path| list.is_excluded(path)),
            [true, true, false, false, false]
        );
    }

    #[test]
    fn a_bad_list_is_refused_with_its_place() {
        let good = "ab".repeat(32);
        for (file, cause) in [
            (String::new(), "no SHA-256 digest"),
            (
                format!("{good}  a\n{}  b", &good[1..]),
                "line 2 does not start",
            ),
            (format!("{}  a", &good[..40]), "line 1 has another hash"),
            (r#"{"digests": {"/a": ["zz"]}}"#.into(), r#"of "/a""#),
            (r#"{"digests": {}, "excludes": ["(?!a)"]}"#.into(), "(?!a)"),
            ("{\n\"digests\": [".into(), "line 2"),
        ] {
            let error = AllowList::parse(file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
