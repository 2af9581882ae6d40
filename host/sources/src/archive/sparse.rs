//! Sparse files in a PAX archive, which the `tar` library would pass on without their holes.
//!
//! A map gives the offset and the length of each piece of data. GNU tar has kept it in three
//! places: a record for each number (0.0), one record for all (0.1), and lines before the data (1.0).

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::Digest;
use sha2::{Digest as _, Sha256};

use super::BLOCK;
use super::pax::{Records, number};
use crate::budget::Budget;

const DAMAGED: &str = "its sparse map is damaged";
/// The most bytes of a map in version 1.0.
const MAX_MAP: u64 = 16 << 20;

/// The digest of the file whose stored bytes are `data`, if `records` say that it is sparse.
pub fn digest(
    data: &mut impl Read,
    records: &Records<'_>,
    budget: &mut Budget,
) -> Result<Option<Digest>> {
    let Some(size) = (records.get("GNU.sparse.realsize")).or(records.get("GNU.sparse.size")) else {
        return Ok(None);
    };
    let size = number(size).context(DAMAGED)?;
    budget.bytes(size)?;
    let mut data = BufReader::new(data);
    let map: Option<Vec<u64>> = if let Some(major) = records.get("GNU.sparse.major") {
        ensure!(major == b"1", "its sparse format is not known");
        Some(leading_map(&mut data)?)
    } else if let Some(map) = records.get("GNU.sparse.map") {
        map.split(|&byte| byte == b',').map(number).collect()
    } else {
        let pieces = (records.all("GNU.sparse.offset")).zip(records.all("GNU.sparse.numbytes"));
        pieces.flat_map(<[_; 2]>::from).map(number).collect()
    };
    let map = map.context(DAMAGED)?;

    let mut hash = Sha256::new();
    let mut position = 0;
    for &[offset, length] in map.as_chunks().0 {
        let end = offset.saturating_add(length);
        ensure!(position <= offset && end <= size, DAMAGED);
        update(&mut hash, io::repeat(0), offset - position)?;
        update(&mut hash, &mut data, length).context(DAMAGED)?;
        position = end;
    }
    update(&mut hash, io::repeat(0), size - position)?;
    ensure!(data.fill_buf()?.is_empty(), DAMAGED);
    Ok(Some(hash.finalize().into()))
}

/// Reads the number of pieces, two numbers for each, and the padding to the next block.
fn leading_map(data: &mut impl BufRead) -> Result<Vec<u64>> {
    let mut lines = data.take(MAX_MAP);
    let mut next = || {
        let mut line = Vec::new();
        lines.read_until(b'\n', &mut line)?;
        line.strip_suffix(b"\n").and_then(number).context(DAMAGED)
    };
    let count = next()?.saturating_mul(2);
    let map = (0..count).map(|_| next()).collect::<Result<_>>()?;
    let used = MAX_MAP - lines.limit();
    let padding = used.next_multiple_of(BLOCK) - used;
    lines.read_exact(&mut vec![0; padding as usize])?;
    Ok(map)
}

fn update(hash: &mut Sha256, mut input: impl Read, mut length: u64) -> io::Result<()> {
    let mut buffer = vec![0; length.min(64 << 10) as usize];
    while length > 0 {
        buffer.truncate(length.min(64 << 10) as usize);
        input.read_exact(&mut buffer)?;
        hash.update(&buffer);
        length -= buffer.len() as u64;
    }
    Ok(())
}
