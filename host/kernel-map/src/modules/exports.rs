//! Finds the symbols that an Image exports to modules, and the `vermagic` that it wants of them.
//!
//! Not every kernel lists the bounds of its table, so the table is grown from one entry that all
//! have.

use std::cmp::Ordering;
use std::collections::HashMap;

use bartizan_abi::integrity::Header;

use crate::error::Error;
use crate::image::Image;

/// An export holds the distances to its value, its name and its namespace.
pub const EXPORT_SIZE: u32 = 12;
const ALWAYS_EXPORTED: &[u8] = b"init_task\0";
const MAX_NAME: usize = 512;

/// Each export's distance from the watched range. `header` is for a kernel that is loaded at 0.
pub fn find<'a>(image: Image<'a>, header: &Header) -> Result<HashMap<&'a [u8], i32>, Error> {
    let watched = header.watched;
    let constants = watched.start + u64::from(header.code_size)..watched.end();
    let string = |field: u64| {
        let tail = image.tail(image.relative(field).filter(|at| constants.contains(at))?)?;
        let length = tail
            .iter()
            .take(MAX_NAME)
            .position(|byte| !byte.is_ascii_graphic())?;
        (tail[length] == 0).then_some(&tail[..length])
    };
    let export = |entry: u64| {
        let value = image
            .relative(entry)
            .filter(|&at| at <= image.size_in_memory())?;
        let name = string(entry + 4).filter(|name| !name.is_empty())?;
        string(entry + 8).map(|_| (name, value.wrapping_sub(watched.start) as i32))
    };
    let is_named = |&entry: &u64| {
        let name = image.relative(entry + 4).and_then(|at| image.tail(at));
        name.is_some_and(|name| name.starts_with(ALWAYS_EXPORTED))
    };
    let stride = EXPORT_SIZE as usize;
    let table_around = |entry: u64| {
        let before = (constants.start..=entry)
            .rev()
            .step_by(stride)
            .map_while(export);
        let mut table = Vec::from_iter(before);
        table.reverse();
        table.extend(
            (entry..constants.end)
                .step_by(stride)
                .map_while(export)
                .skip(1),
        );
        table
    };
    let tables = constants
        .clone()
        .step_by(4)
        .filter(is_named)
        .map(table_around);
    let table = tables.max_by_key(Vec::len).filter(|table| table.len() > 1);
    let table = table.ok_or(Error::Unrecognised("table of exported symbols"))?;
    // The exports for all modules come first and then those for free ones, each sorted by name.
    let parts = table.chunk_by(|a, b| a.0 <= b.0).rev();
    let found =
        |part: &[(&'a [u8], i32)]| Vec::from_iter(part.iter().filter_map(|it| search(part, it.0)));
    Ok(parts.flat_map(found).collect())
}

/// Linux's `bsearch`, step for step. Linux 5.10 exports two copies of `memcpy` and its like, and a
/// module gets whichever this meets first.
fn search<'a>(mut table: &[(&'a [u8], i32)], name: &[u8]) -> Option<(&'a [u8], i32)> {
    loop {
        let (before, rest) = table.split_at(table.len() / 2);
        let (&pivot, after) = rest.split_first()?;
        table = match name.cmp(pivot.0) {
            Ordering::Less => before,
            Ordering::Equal => return Some(pivot),
            Ordering::Greater => after,
        };
    }
}

/// The one string among the constants that has the form of a `vermagic`, such as
/// `6.1.0 SMP mod_unload aarch64`.
pub fn magic<'a>(image: Image<'a>, header: &Header) -> Result<&'a [u8], Error> {
    let constants = image.bytes(header.watched.start, header.watched.size);
    let constants = constants.unwrap_or_default();
    let string_around = |at: usize| {
        let is_text = |byte: &&u8| byte.is_ascii_graphic() || **byte == b' ';
        let before = constants[..at]
            .iter()
            .rev()
            .take(MAX_NAME)
            .take_while(is_text);
        let after = constants[at..].iter().take(MAX_NAME).take_while(is_text);
        &constants[at - before.count()..at + after.count()]
    };
    let mut strings = memchr::memmem::find_iter(constants, b" aarch64").map(string_around);
    let is_magic =
        |text: &&[u8]| text[0].is_ascii_digit() && memchr::memmem::find(text, b" SMP ").is_some();
    strings
        .find(is_magic)
        .ok_or(Error::Unrecognised("vermagic"))
}
