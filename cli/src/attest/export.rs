//! Evidence as a folder of the files that `evmctl` and `tpm2_checkquote` take.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::Entry;
use bartizan_abi::wire::Nonce;
use bartizan_evidence::{ima, text};
use bartizan_proxy::admin::view::Evidence;
use bartizan_proxy::keys::Keys;
use bartizan_quote::PublicKey;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::{parts, progress};

/// The DER of a P-256 public key, up to its point.
const KEY_START: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2A\x86\x48\xCE\x3D\x02\x01\x06\x08\x2A\x86\x48\xCE\x3D\x03\x01\x07\x03\x42\0";
const PEM: [&str; 2] = ["-----BEGIN PUBLIC KEY-----", "-----END PUBLIC KEY-----"];
/// A `TPMT_SIGNATURE` names ECDSA and SHA-256, and gives each half after its length.
const SIGNATURE_START: [u8; 4] = [0, 0x18, 0, 0x0B];
const HALF: [u8; 2] = [0, 32];

pub fn write(folder: &Path, evidence: &Evidence, nonce: &Nonce) -> Result<()> {
    let list = |form: fn(&Entry<'_>) -> Vec<u8>| {
        let mut rest = &evidence.list[..];
        std::iter::from_fn(|| Entry::take(&mut rest))
            .flat_map(|entry| form(&entry))
            .collect()
    };
    let registers = (0..=ima::REGISTER).map(|index| {
        let value = if index == ima::REGISTER {
            evidence.register
        } else {
            [0; _]
        };
        format!("PCR-{index:02}: {}\n", hex::encode(value))
    });
    let key = BASE64_STANDARD.encode([KEY_START, &evidence.key].concat());
    let (first, second) = key.split_at(key.len().min(64));
    let (r, s) = evidence.signature.split_at(32);
    let files: [(_, Vec<u8>); _] = [
        ("list.bin", list(ima::binary_record)),
        ("list.txt", list(ima::text_record)),
        ("registers.txt", String::from_iter(registers).into()),
        ("register.bin", evidence.register.into()),
        ("quote.msg", evidence.message.clone()),
        (
            "quote.sig",
            [&SIGNATURE_START[..], &HALF, r, &HALF, s].concat(),
        ),
        (
            "key.pem",
            [PEM[0], first, second, PEM[1], ""].join("\n").into(),
        ),
        ("nonce.txt", format!("{}\n", hex::encode(nonce)).into()),
    ];
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let is_earlier = folder.join("quote.msg").exists();
    let taken = files
        .iter()
        .map(|(name, _)| folder.join(name))
        .find(|path| !is_earlier && path.exists());
    ensure!(
        taken.is_none(),
        "{} is no evidence, and would be replaced; choose another folder",
        taken.unwrap_or_default().display()
    );
    for (name, bytes) in files {
        let path = folder.join(name);
        bartizan_pack::replace(&path, &bytes)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    progress("Exported", folder.display());
    Ok(())
}

/// Also returns the nonce that it claims to answer.
pub fn read(folder: &Path) -> Result<(Evidence, Nonce)> {
    let file = |name| parts::read(&folder.join(name));
    let damaged = |name| move || format!("{} is damaged", folder.join(name).display());
    let (mut list, mut is_ours) = (Vec::new(), true);
    let each = |record: &ima::Record| match record.entry() {
        Some(entry) => entry.record(|bytes| list.extend(bytes)),
        None => is_ours = false,
    };
    ima::replay(&file("list.bin")?[..], each).with_context(damaged("list.bin"))?;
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
    let bytes = text::read(path, 1 << 20)?;
    let text = String::from_utf8_lossy(&text::narrow(&bytes).unwrap_or_default()).into_owned();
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
