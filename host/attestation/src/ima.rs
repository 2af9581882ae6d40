//! Measurement lists as Linux's IMA writes them, in binary and as text.
//!
//! Each record carries a hash of its own data, which is checked, so damage is found where it is.

mod ascii;

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use bartizan_abi::measure::{Digest, Entry};
use sha1::Sha1;
use sha2::{Digest as _, Sha256};

use crate::extended;

/// The register that IMA extends unless its policy says otherwise.
pub const REGISTER: u32 = 10;
/// How many registers a TPM has.
const REGISTERS: u32 = 24;
const TEMPLATE: &[u8] = b"ima-ng";
const MAX_TEMPLATE_NAME: usize = 255;
/// More than any signature or key needs.
const MAX_DATA: usize = 1 << 20;

/// What a list comes to.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Replay {
    /// How many records it has.
    pub entries: u64,
    /// The SHA-256 value of each register that it extends.
    pub registers: BTreeMap<u32, Digest>,
}

/// Where and how a list is damaged.
#[derive(Debug, thiserror::Error)]
#[error("record {record}, at offset {offset}: {cause}")]
pub struct Damage {
    /// Counted from 0.
    pub record: u64,
    /// Of that record's first byte.
    pub offset: u64,
    /// A clause that calls the record "it".
    pub cause: String,
}

/// One record, in buffers that the next one reuses.
#[derive(Default)]
pub struct Record {
    register: u32,
    /// SHA-1, or SHA-256 in the lists of that bank.
    hash: Vec<u8>,
    data: Vec<u8>,
}

impl Record {
    /// The kernel could not measure reliably, and logged zeros.
    fn is_violation(&self) -> bool {
        self.hash.iter().all(|&byte| byte == 0)
    }

    fn is_intact(&self) -> bool {
        match self.hash.len() {
            _ if self.is_violation() => true,
            20 => *Sha1::digest(&self.data) == *self.hash,
            _ => *Sha256::digest(&self.data) == *self.hash,
        }
    }

    /// Its digest and name, if it is one that the hypervisor could have made.
    pub fn entry(&self) -> Option<Entry<'_>> {
        let (digest, rest) = self.data.get(12..)?.split_first_chunk()?;
        let entry = Entry {
            digest: *digest,
            name: rest.get(4..rest.len().checked_sub(1)?)?,
        };
        (self.register == REGISTER && template(&entry) == self.data).then_some(entry)
    }
}

/// Replays a list of either form, and shows `each` its records.
pub fn replay(mut list: impl BufRead, mut each: impl FnMut(&Record)) -> Result<Replay, Damage> {
    let (mut replay, mut record, mut offset) = (Replay::default(), Record::default(), 0);
    let mut form = None;
    loop {
        let damage = |cause: io::Error| Damage {
            record: replay.entries,
            offset,
            cause: match cause.kind() {
                io::ErrorKind::UnexpectedEof => "it is cut short".into(),
                _ => cause.to_string(),
            },
        };
        let start = list.fill_buf().map_err(damage)?;
        if start.is_empty() {
            return Ok(replay);
        }
        let length = match *form.get_or_insert_with(|| hash_length(start)) {
            Some(hash) => binary(&mut list, hash, &mut record),
            None => ascii::read(&mut list, &mut record),
        };
        let Some(length) = length.map_err(damage)? else {
            return Ok(replay);
        };
        if record.register >= REGISTERS {
            return Err(damage(io::Error::other(format!(
                "there is no register {}",
                record.register
            ))));
        }
        let hash = match record.is_violation() {
            true => [0xFF; _],
            false => Digest::from(Sha256::digest(&record.data)),
        };
        let register = replay.registers.entry(record.register).or_default();
        *register = extended(register, &hash);
        each(&record);
        (replay.entries, offset) = (replay.entries + 1, offset + length as u64);
    }
}

/// The length of each record's hash, unless the list that has this `start` is text.
fn hash_length(start: &[u8]) -> Option<usize> {
    let has_name_after = |hash: usize| {
        start
            .get(hash + 5..)
            .is_some_and(|rest| rest.starts_with(b"\0\0\0ima"))
    };
    (start.get(1) == Some(&0)).then(|| {
        if has_name_after(32) && !has_name_after(20) {
            32
        } else {
            20
        }
    })
}

/// Reads a record, and returns its length.
fn binary(list: &mut impl Read, hash: usize, record: &mut Record) -> io::Result<Option<usize>> {
    fn number(list: &mut impl Read) -> io::Result<u32> {
        let mut bytes = [0; 4];
        list.read_exact(&mut bytes)
            .map(|()| u32::from_le_bytes(bytes))
    }
    fn counted(
        list: &mut impl Read,
        what: &str,
        most: usize,
        into: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let length = number(list)? as usize;
        if length > most {
            return Err(io::Error::other(format!(
                "its {what} cannot have {length} bytes"
            )));
        }
        into.resize(length, 0);
        list.read_exact(into).map(|()| 4 + length)
    }

    record.register = number(list)?;
    record.hash.resize(hash, 0);
    list.read_exact(&mut record.hash)?;
    let name = counted(list, "template's name", MAX_TEMPLATE_NAME, &mut record.data)?;
    // Otherwise a run of zeros would pass for a list of violations.
    if record.data.is_empty() {
        return Err(io::Error::other("it names no template"));
    }
    if record.data == b"ima" {
        return Err(io::Error::other(
            "it has the old template `ima`, which has no SHA-256 form",
        ));
    }
    let data = counted(list, "data", MAX_DATA, &mut record.data)?;
    match record.is_intact() {
        true => Ok(Some(4 + hash + name + data)),
        false => Err(mismatch()),
    }
}

fn mismatch() -> io::Error {
    io::Error::other("its hash does not match its data")
}

fn template(entry: &Entry<'_>) -> Vec<u8> {
    let mut data = Vec::new();
    entry.template(|bytes| data.extend(bytes));
    data
}

/// An entry's record in a binary list.
pub fn binary_record(entry: &Entry<'_>) -> Vec<u8> {
    let data = template(entry);
    let [register, name, length] =
        [REGISTER, TEMPLATE.len() as u32, data.len() as u32].map(u32::to_le_bytes);
    [
        &register[..],
        &Sha1::digest(&data),
        &name,
        TEMPLATE,
        &length,
        &data,
    ]
    .concat()
}

/// An entry's line in a text list. As with Linux, the name's bytes stand as they are.
pub fn text_record(entry: &Entry<'_>) -> Vec<u8> {
    let (hash, digest) = (
        hex::encode(Sha1::digest(template(entry))),
        hex::encode(entry.digest),
    );
    [
        format!("{REGISTER} {hash} ima-ng sha256:{digest} ").as_bytes(),
        entry.name,
        b"\n",
    ]
    .concat()
}

#[cfg(test)]
mod tests;
