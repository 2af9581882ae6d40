//! Allow-lists: the output of `sha256sum`, or one of Keylime's lists.
//!
//! Only digests count. A name tells nothing, since whoever runs a file can choose its name.

mod keylime;
mod sums;

use std::collections::BTreeSet;
use std::path::Path;

use bartizan_abi::hooks::UNKNOWN;
use bartizan_abi::measure::Digest;
use bartizan_files::text;
use hex::FromHex;
use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::files::Found;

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

/// All that a saved allow-list says, of which an [`AllowList`] keeps only what it judges by.
#[derive(Debug, Default)]
pub struct SavedList {
    /// The files that have a SHA-256 digest.
    pub files: Vec<Found>,
    /// The expressions of the exempt paths.
    pub excludes: Vec<String>,
    /// How many digests are of other hashes. A policy may serve machines that use those.
    pub other_hashes: usize,
    /// Whether it came in a DSSE envelope. The signature has not been checked.
    pub is_signed: bool,
}

impl SavedList {
    /// The most bytes that a list has.
    pub const MAX_FILE: u64 = 256 << 20;

    /// Reads a file's contents. Refuses a list that allows nothing, or whose digests are all of
    /// other hashes.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        // `sha256sum` prints a name's bytes as they are.
        let file = text::decode_lossy(file);
        let mut list = Self::default();
        let mut add = |name: &[u8], digits: &[u8]| list.add(name, digits);
        if file.trim_ascii_start().starts_with('{') {
            let policy = keylime::parse(file.as_bytes())?;
            // A path is kept once for each of its digests, so a small file could fill memory.
            let sizes = policy
                .digests
                .iter()
                .map(|(path, digests)| path.len() * digests.len());
            if sizes.sum::<usize>() as u64 > Self::MAX_FILE {
                let limit = Self::MAX_FILE >> 20;
                return Err(Error(format!("its paths take more than {limit}MiB")));
            }
            for (path, digests) in &policy.digests {
                for digits in digests {
                    if add(path.as_bytes(), digits.as_bytes()) == Added::Malformed {
                        let why = format!("the digest of {path:?} is not SHA-256 in hexadecimal");
                        return Err(Error(why));
                    }
                }
            }
            list.excludes = policy.excludes;
            list.is_signed = policy.is_signed;
        } else {
            for line in sums::lines(file.as_bytes()) {
                let why = match add(&line.name, line.digits) {
                    _ if line.runs_into_another() => "has two entries; a line break is missing",
                    Added::File | Added::NoFile => continue,
                    Added::OtherHash => "has another hash than SHA-256; use `sha256sum`",
                    Added::Malformed if line.digits.starts_with("\u{FEFF}".as_bytes()) => {
                        "starts with a byte-order mark, as where two files were joined; remove it"
                    }
                    Added::Malformed => {
                        "does not start with a SHA-256 digest, as `sha256sum` prints it"
                    }
                };
                return Err(Error(format!("line {} {why}", line.number)));
            }
        }
        if list.files.is_empty() && list.other_hashes > 0 {
            let why = "it has no SHA-256 digest, only those of other hashes; make it with SHA-256";
            return Err(Error(why.into()));
        }
        if list.files.is_empty() && list.excludes.is_empty() {
            return Err(Error("it has no SHA-256 digest of a file".into()));
        }
        Ok(list)
    }

    fn add(&mut self, name: &[u8], digits: &[u8]) -> Added {
        // Keylime lists these among the files, but they are a TPM's registers and a key.
        let word = name.trim_ascii();
        if word == b"boot_aggregate" || word.starts_with(b"%keyring:") {
            return Added::NoFile;
        }
        // Some of Keylime's scripts copy the mark that `sha256sum` puts before an escaped name.
        let digits = digits.trim_ascii();
        let digits = digits.strip_prefix(b"\\").unwrap_or(digits);
        let (hash, digits) = match digits.iter().position(|&byte| byte == b':') {
            Some(colon) => (Some(&digits[..colon]), &digits[colon + 1..]),
            None => (None, digits),
        };
        let is_sha256 = hash.map(|hash| hash.eq_ignore_ascii_case(b"sha256"));
        match (is_sha256, Digest::from_hex(digits), digits.len()) {
            // A list that was made from a device's own measurements can hold this. It stands for
            // whatever could not be measured, so allowing it would allow anything.
            (None | Some(true), Ok(UNKNOWN), _) => Added::NoFile,
            (None | Some(true), Ok(digest), _) => {
                self.files.push((name.into(), digest));
                Added::File
            }
            // The lengths of MD5, SHA-1, SHA-224, SM3, SHA-384 and SHA-512.
            (None | Some(false), _, 32 | 40 | 56 | 64 | 96 | 128)
                if digits.iter().all(u8::is_ascii_hexdigit) =>
            {
                self.other_hashes += 1;
                Added::OtherHash
            }
            _ => Added::Malformed,
        }
    }
}

/// What an entry of a saved list turned out to be.
#[derive(PartialEq)]
enum Added {
    File,
    NoFile,
    OtherHash,
    Malformed,
}

impl AllowList {
    /// Reads a file of any kind.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&bartizan_files::read(path, SavedList::MAX_FILE)?)
    }

    /// Reads such a file's contents.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let saved = SavedList::parse(file)?;
        // Whoever signed it would take it that the signature protects it here too.
        if saved.is_signed {
            return Err(Error(
                "it is a Keylime policy in a DSSE envelope, whose signature Bartizan does not \
                 check; take the policy out with `jq -r .payload FILE | base64 -d`"
                    .into(),
            ));
        }
        let mut list = Self {
            digests: saved.files.iter().map(|(_, digest)| *digest).collect(),
            ..Self::default()
        };
        for pattern in &saved.excludes {
            list.exclude(pattern)?;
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

    /// Whether it has neither digests nor excludes.
    pub fn is_empty(&self) -> bool {
        self.digests.is_empty() && self.excludes.is_empty()
    }

    /// Whether it has `digest`, or exempts `path`.
    pub fn allows(&self, digest: &Digest, path: &[u8]) -> bool {
        self.digests.contains(digest) || self.is_excluded(path)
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
    fn lists_that_were_badly_joined_are_refused_by_their_cause() {
        let [a, b] = [0xAB, 0xCD].map(|byte| hex::encode([byte; 32]));
        for (file, cause) in [
            (format!("{a}  /a{b}  /b\n"), "line 1 has two entries"),
            (format!("{a} /asha256:{b} /b\n"), "line 1 has two entries"),
            (format!("{a} *a{b} *b\n"), "line 1 has two entries"),
            (
                format!("{a}  /a\n\u{FEFF}{b}  /b\n"),
                "line 2 starts with a byte-order mark",
            ),
        ] {
            let error = AllowList::parse(file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{file}: {error}");
        }
        assert_eq!(
            digests(format!("{a}  /overlay2/{b}/diff/{b} (1)\n")),
            [0xAB]
        );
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
    fn keylimes_lists_are_read_as_its_tools_and_users_save_them() {
        let [a, b, key] = [0xAB, 0xCD, 0xEE].map(|byte| hex::encode([byte; 32]));
        let zeros = "0".repeat(64);
        let sha1 = &zeros[..40];
        for file in [
            format!("{zeros}  boot_aggregate\n{a} /a\n{key} %keyring:.ima\n{b} /b"),
            format!("{sha1} boot_aggregate \nsha256:{a} /a\nSHA256:{b}  /b c"),
            format!(r#"{{"hashes": {{"/a": ["{a}", "{b}"], "boot_aggregate": ["{zeros}"]}}}}"#),
            format!(
                r#"{{"digests": {{"/a": ["sha256:{a}", "sha1:{sha1}", "sm3:{key}"], "/b": ["\\{b}"]}},
                    "keyrings": {{".ima": ["{key}"]}}, "excludes": null}}"#
            ),
        ] {
            assert_eq!(digests(&file), [0xAB, 0xCD], "{file}");
        }
    }

    #[test]
    fn a_signed_policy_is_never_taken_as_if_its_signature_were_checked() {
        use base64::prelude::*;
        let policy = format!(r#"{{"digests": {{"/???>>>": ["{}"]}}}}"#, "ab".repeat(32));
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE] {
            let payload = engine.encode(&policy);
            let file = format!(
                r#"{{"payload": "{payload}", "payloadType": "application/vnd.keylime+json",
                    "signatures": [{{"sig": "AA=="}}]}}"#
            );
            let saved = SavedList::parse(file.as_bytes()).unwrap();
            assert!(saved.is_signed);
            assert_eq!(saved.files, [(b"/???>>>".into(), [0xAB; 32])]);
            let error = AllowList::parse(file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains("DSSE"), "{error}");
        }
    }

    #[test]
    fn a_name_survives_its_line() {
        for name in ["/a b", "/a\\n\n\r", "*star", " /a "] {
            let saved = SavedList::parse(&AllowList::line(&[1; _], name.as_bytes())).unwrap();
            assert_eq!(saved.files, [(name.into(), [1; 32])]);
        }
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
            (format!("sha256:{} a", &good[..40]), "line 1 does not start"),
            (format!("{good} boot_aggregate"), "no SHA-256 digest"),
            (
                format!(
                    r#"{{"digests": {{"/a": ["{}"], "boot_aggregate": ["{good}"]}}, "excludes": ["/tmp"]}}"#,
                    &good[..40]
                ),
                "only those of other hashes",
            ),
            (
                r#"{"payload": "e30=", "payloadType": "x"}"#.into(),
                r#"type "x""#,
            ),
            (
                format!(
                    r#"{{"digests": {{"{}": {:?}}}}}"#,
                    "a".repeat(1 << 20),
                    [&good; 257]
                ),
                "paths take more than",
            ),
            (r#"{"mb": 1}"#.into(), "no `digests`"),
            ("{\n\"digests\": [".into(), "line 2"),
        ] {
            let error = AllowList::parse(file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_mark_of_an_unwatched_mount_is_never_allowed() {
        let text = format!("{}  /a\n{}  /b\n", "ab".repeat(32), "ff".repeat(32));
        let list = AllowList::parse(text.as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(list.digests), [[0xAB; 32]]);
    }
}
