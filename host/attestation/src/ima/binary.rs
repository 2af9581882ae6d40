//! The binary form. A record is a register, a hash, a template's name and the template's data.
//!
//! Numbers are 32 little-endian bits, and the last two fields each follow their length.

use std::io::{self, BufRead, Read};

use bartizan_abi::measure::Entry;
use sha1::{Digest as _, Sha1};

use super::record::{MAX_DATA, REGISTER, Record, SHA1_LENGTH, SHA256_LENGTH, mismatch, template};

const TEMPLATE: &[u8] = b"ima-ng";
const MAX_TEMPLATE_NAME: usize = 255;

/// The length of each record's hash, in the list that has this `start`.
///
/// The list does not say, so this looks for where the first template's name is. If it is in neither
/// place the answer is SHA-1's, and a wrong answer shows as damage to the first record.
pub(super) fn hash_length(start: &[u8]) -> usize {
    // The register comes before the hash, and the low byte of the name's length after it.
    let has_name_after = |hash: usize| {
        let rest = start.get(4 + hash + 1..);
        rest.is_some_and(|rest| rest.starts_with(b"\0\0\0ima"))
    };
    if has_name_after(SHA256_LENGTH) && !has_name_after(SHA1_LENGTH) {
        SHA256_LENGTH
    } else {
        SHA1_LENGTH
    }
}

/// Reads a record, and returns its length. `None` at the end.
pub(super) fn read(
    list: &mut impl BufRead,
    hash_length: usize,
    record: &mut Record,
) -> io::Result<Option<usize>> {
    if list.fill_buf()?.is_empty() {
        return Ok(None);
    }
    record.register = number(list)?;
    record.hash.resize(hash_length, 0);
    list.read_exact(&mut record.hash)?;
    let name = counted(list, "template's name", MAX_TEMPLATE_NAME, &mut record.data)?;
    // Otherwise a run of zeros would pass for a list of violations.
    if record.data.is_empty() {
        return Err(io::Error::other("it names no template"));
    }
    if record.data == b"ima" {
        let why = "it has the old template `ima`, which has no SHA-256 form";
        return Err(io::Error::other(why));
    }
    let data = counted(list, "data", MAX_DATA, &mut record.data)?;
    if !record.is_intact() {
        return Err(mismatch());
    }
    Ok(Some(4 + hash_length + name + data))
}

fn number(list: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    list.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}

/// Reads a length and then a field of that length, and returns how many bytes the two took.
fn counted(list: &mut impl Read, what: &str, most: usize, into: &mut Vec<u8>) -> io::Result<usize> {
    let length = number(list)? as usize;
    if length > most {
        let why = format!("its {what} cannot have {length} bytes");
        return Err(io::Error::other(why));
    }
    into.resize(length, 0);
    list.read_exact(into)?;
    Ok(4 + length)
}

/// An entry's record in a binary list.
pub fn binary_record(entry: &Entry<'_>) -> Vec<u8> {
    let data = template(entry);
    let mut record = REGISTER.to_le_bytes().to_vec();
    record.extend(Sha1::digest(&data));
    for field in [TEMPLATE, &data] {
        record.extend((field.len() as u32).to_le_bytes());
        record.extend(field);
    }
    record
}
