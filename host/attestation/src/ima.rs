//! Measurement lists as Linux's IMA writes them, in binary and as text.
//!
//! Each record carries a hash of its own data, which is checked, so damage is found where it is.

mod ascii;
mod binary;
mod record;

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use bartizan_abi::measure::Digest;

pub use self::ascii::text_record;
pub use self::binary::binary_record;
pub use self::record::{REGISTER, Record};
use crate::register::extended;

/// How many registers a TPM has.
const REGISTERS: u32 = 24;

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

/// Replays a list of either form, and shows `each` its records.
pub fn replay(mut list: impl BufRead, mut each: impl FnMut(&Record)) -> Result<Replay, Damage> {
    let mut replay = Replay::default();
    let mut record = Record::default();
    let (form, mut offset) = recognise(&mut list).map_err(|cause| Damage::new(0, 0, &cause))?;
    loop {
        let read = form.read(&mut list, &mut record);
        let read = read.map_err(|cause| Damage::new(replay.entries, offset, &cause))?;
        let Some(length) = read else {
            return Ok(replay);
        };
        let register = replay.registers.entry(record.register).or_default();
        *register = extended(register, &record.extension());
        each(&record);
        replay.entries += 1;
        offset += length as u64;
    }
}

impl Damage {
    fn new(record: u64, offset: u64, cause: &io::Error) -> Self {
        let cause = match cause.kind() {
            io::ErrorKind::UnexpectedEof => "it is cut short".into(),
            _ => cause.to_string(),
        };
        Self {
            record,
            offset,
            cause,
        }
    }
}

/// How a list is written. All of its records have the same form.
#[derive(Clone, Copy)]
enum Form {
    Binary { hash_length: usize },
    Text,
}

impl Form {
    /// Reads a record, and returns its length. `None` at the end.
    fn read(self, list: &mut impl BufRead, record: &mut Record) -> io::Result<Option<usize>> {
        let length = match self {
            Self::Binary { hash_length } => binary::read(list, hash_length, record)?,
            Self::Text => ascii::read(list, record)?,
        };
        if length.is_some() && record.register >= REGISTERS {
            let register = record.register;
            return Err(io::Error::other(format!("there is no register {register}")));
        }
        Ok(length)
    }
}

/// Tells the form of `list` and moves to its first record, whose offset it also returns.
fn recognise(list: &mut impl BufRead) -> io::Result<(Form, u64)> {
    /// An editor may put this before a list that it saves. The rest cannot be decoded as text,
    /// because a name is any bytes at all.
    const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

    let start = list.fill_buf()?;
    // A binary list starts with a register's number, in 32 little-endian bits. Text has no zero
    // byte.
    if start.get(1) == Some(&0) {
        let hash_length = binary::hash_length(start);
        return Ok((Form::Binary { hash_length }, 0));
    }
    if !start.starts_with(BYTE_ORDER_MARK) {
        return Ok((Form::Text, 0));
    }
    list.consume(BYTE_ORDER_MARK.len());
    Ok((Form::Text, BYTE_ORDER_MARK.len() as u64))
}

#[cfg(test)]
mod tests;
