//! Evidence as a folder of the files that `evmctl` and `tpm2_checkquote` take.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::Entry;
use bartizan_abi::wire::Nonce;
use bartizan_attestation::ima;
use bartizan_files::{SHARED, text};
use bartizan_keys::proxy_key::Keys;
use bartizan_parts as parts;
use bartizan_process::progress;
use bartizan_proxy_api::Evidence;
use bartizan_quote::PublicKey;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::output::{Kind, Outputs, Target};

/// The DER of a P-256 public key, up to its point.
const KEY_START: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2A\x86\x48\xCE\x3D\x02\x01\x06\x08\x2A\x86\x48\xCE\x3D\x03\x01\x07\x03\x42\0";
const PEM: [&str; 2] = ["-----BEGIN PUBLIC KEY-----", "-----END PUBLIC KEY-----"];
/// A `TPMT_SIGNATURE` names ECDSA and SHA-256, and gives each half after its length.
const SIGNATURE_START: [u8; 4] = [0, 0x18, 0, 0x0B];
const HALF: [u8; 2] = [0, 32];
/// Far more than any file but the lists has.
const MAX_SMALL_FILE: u64 = 1 << 20;

/// The first marks the folder as an export. Without the last, which is written last, nothing verifies.
const NAMES: [&str; 8] = [
    "registers.txt",
    "register.bin",
    "list.bin",
    "list.txt",
    "key.pem",
    "nonce.txt",
    "quote.msg",
    "quote.sig",
];

/// A folder that evidence may be written in.
pub struct Folder {
    path: PathBuf,
    outputs: Outputs,
    /// One for each of [`NAMES`].
    targets: Vec<Target>,
}

impl Folder {
    /// Refuses a folder in which anything but an earlier export would be replaced.
    pub fn claim(path: PathBuf, outputs: Outputs) -> Result<Self> {
        // No TPM has zeros in all the registers below IMA's.
        let mark = registers(&[0; _]);
        let mark = &mark.as_bytes()[..mark.len() - "\n".len() - 64];
        let start = bartizan_files::read_start(path.join(NAMES[0]), mark.len() as u64);
        let is_ours = start.is_ok_and(|start| start == mark);
        let remedy = "choose another folder with --export";
        let claim = |name| {
            let file = path.join(name);
            let is_ours = is_ours && is_unedited(name, &file);
            outputs.claim(&file, Kind::Judged { is_ours }, remedy)
        };
        Ok(Self {
            targets: NAMES.into_iter().map(claim).collect::<Result<_>>()?,
            path,
            outputs,
        })
    }

    pub fn write(mut self, evidence: &Evidence, nonce: &Nonce) -> Result<()> {
        let name = self.path.display();
        bartizan_files::create_folder(&self.path, 0o777)
            .with_context(|| format!("cannot create {name}"))?;
        for (target, bytes) in self.targets.iter().zip(contents(evidence, nonce)) {
            self.outputs.add(target, SHARED, &bytes)?;
        }
        self.outputs.withdraw(&self.path.join("quote.sig"));
        self.outputs.commit()?;
        progress("Exported", name);
        Ok(())
    }
}

/// Whether the file `name` of an export, at `path`, has nothing that a user has written into it.
/// Each file is judged alone, since an export that was cut short leaves those of two.
fn is_unedited(name: &str, path: &Path) -> bool {
    let has_length = |length: usize| path.metadata().is_ok_and(|it| it.len() == length as u64);
    let replay = |file| ima::replay(BufReader::new(file), |_| ());
    match name {
        "registers.txt" => has_length(registers(&[0; _]).len()),
        "key.pem" => has_length(pem(&[0; size_of::<PublicKey>()]).len()),
        "nonce.txt" => has_length(2 * size_of::<Nonce>() + "\n".len()),
        // Each line has the hash of the rest of it.
        "list.txt" => bartizan_files::open(path).is_ok_and(|file| replay(file).is_ok()),
        _ => true,
    }
}

fn pem(point: &[u8]) -> String {
    let key = BASE64_STANDARD.encode([KEY_START, point].concat());
    let (first, second) = key.split_at(key.len().min(64));
    [PEM[0], first, second, PEM[1], ""].join("\n")
}

/// The registers up to IMA's, which has `value`, as `evmctl` takes them.
fn registers(value: &[u8; 32]) -> String {
    let line = |index| {
        let value = if index == ima::REGISTER {
            *value
        } else {
            [0; _]
        };
        format!("PCR-{index:02}: {}\n", hex::encode(value))
    };
    (0..=ima::REGISTER).map(line).collect()
}

/// The file for each of [`NAMES`].
fn contents(evidence: &Evidence, nonce: &Nonce) -> [Vec<u8>; NAMES.len()] {
    let list = |form: fn(&Entry<'_>) -> Vec<u8>| {
        let mut rest = &evidence.list[..];
        std::iter::from_fn(|| Entry::take(&mut rest))
            .flat_map(|entry| form(&entry))
            .collect()
    };
    let (r, s) = evidence.signature.split_at(32);
    [
        registers(&evidence.register).into(),
        evidence.register.into(),
        list(ima::binary_record),
        list(ima::text_record),
        pem(&evidence.key).into(),
        format!("{}\n", hex::encode(nonce)).into(),
        evidence.message.clone(),
        [&SIGNATURE_START[..], &HALF, r, &HALF, s].concat(),
    ]
}

/// Also returns the nonce that it claims to answer.
pub fn read(folder: &Path) -> Result<(Evidence, Nonce)> {
    let file = |name| parts::read_within(&folder.join(name), MAX_SMALL_FILE);
    let damaged = |name| move || format!("{} is damaged", folder.join(name).display());
    let mut list = Vec::new();
    let mut is_ours = true;
    let each = |record: &ima::Record| match record.entry() {
        Some(entry) => entry.record(|bytes| list.extend(bytes)),
        None => is_ours = false,
    };
    let records = parts::read(&folder.join("list.bin"))?;
    ima::replay(&records[..], each).with_context(damaged("list.bin"))?;
    ensure!(
        is_ours,
        "{}: it has records that no device makes",
        damaged("list.bin")()
    );
    let halves = |bytes: &[u8]| {
        let (r, rest) = bytes
            .strip_prefix(&SIGNATURE_START)?
            .strip_prefix(&HALF)?
            .split_at_checked(32)?;
        [r, rest.strip_prefix(&HALF)?].concat().try_into().ok()
    };
    let evidence = Evidence {
        key: key(&folder.join("key.pem"))
            .with_context(damaged("key.pem"))?
            .into(),
        register: file("register.bin")?
            .try_into()
            .ok()
            .with_context(damaged("register.bin"))?,
        message: file("quote.msg")?,
        signature: halves(&file("quote.sig")?).with_context(damaged("quote.sig"))?,
        list,
    };
    let nonce = super::nonce(&String::from_utf8_lossy(&file("nonce.txt")?));
    Ok((evidence, nonce.with_context(damaged("nonce.txt"))?))
}

/// The key for a device's quotes, from its `proxy.key` or a PEM file.
pub fn key(path: &Path) -> Result<PublicKey> {
    let bytes = bartizan_files::read(path, MAX_SMALL_FILE)?;
    let text = text::decode_lossy(&bytes);
    let Some((_, rest)) = text.split_once(PEM[0]) else {
        return Ok(Keys::decode(&bytes)?.quote_public);
    };
    let digits = String::from_iter(rest.split(PEM[1]).take(1).flat_map(str::split_whitespace));
    let point = BASE64_STANDARD
        .decode(digits)
        .ok()
        .and_then(|der| der.strip_prefix(KEY_START)?.try_into().ok());
    point.context("it is not a P-256 public key")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_export_replaces_an_earlier_one_but_no_other_file_and_no_input() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let folder = folder.path();
        let mut list = Vec::new();
        let entry = Entry {
            digest: [1; _],
            name: b"/a\nb",
        };
        entry.record(|bytes| list.extend(bytes));
        let evidence = Evidence {
            key: vec![4; size_of::<PublicKey>()],
            register: [7; _],
            message: b"a quote".into(),
            signature: [9; _],
            list,
        };
        let export = |input: &str| {
            let mut outputs = Outputs::new(Default::default());
            outputs.reads([folder.join(input)]);
            Folder::claim(folder.to_owned(), outputs)?.write(&evidence, &[1; _])
        };
        // `tpm2_quote` writes a file of this name too.
        fs::write(folder.join("quote.msg"), "precious")?;
        assert!(
            export("none")
                .unwrap_err()
                .to_string()
                .contains("--overwrite")
        );
        assert_eq!(fs::read_dir(folder)?.count(), 1);

        fs::remove_file(folder.join("quote.msg"))?;
        export("none")?;
        export("none")?;
        assert_eq!(read(folder)?.0.message, evidence.message);
        for name in ["registers.txt", "list.txt", "key.pem", "nonce.txt"] {
            let path = folder.join(name);
            let written = fs::read(&path)?;
            fs::write(&path, [&written[..], b"looks wrong\n"].concat())?;
            let error = export("none").unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
            fs::write(&path, written)?;
        }
        assert!(
            export("key.pem")
                .unwrap_err()
                .to_string()
                .contains("is an input")
        );
        Ok(())
    }
}
