//! Finds and expands the symbol table that the kernel embeds for its own backtraces.
//!
//! Its parts are eight-byte aligned, and nothing points at them:
//!
//! ```text
//! up to 6.3   offsets base count names markers [sequence] tokens index
//! from 6.4                 count names markers            tokens index offsets base sequence
//! ```

use std::collections::HashMap;

use bartizan_abi::image::Span;
use bartizan_abi::integrity::SymbolTable;

use crate::Error;
use crate::image::Image;

const ALIGN: u64 = 8;
/// Debian's 6.12, which lists data too, has a tenth of this.
const MAX_SYMBOLS: u64 = 1 << 21;
/// Linux's `KSYM_NAME_LEN`.
const MAX_NAME: usize = 512;
/// Bounds the memory that a table's names may expand to.
const MAX_EXPANDED: usize = 64 << 20;
/// There is a marker for every so many names.
const MARKER_STRIDE: usize = 256;
/// Bounds the time spent on things that only look like the start of a table.
const MAX_DECOYS: usize = 32;

/// A kernel's symbols, as offsets in its Image.
#[derive(Debug)]
pub struct Symbols {
    by_name: HashMap<Vec<u8>, u64>,
    /// In rising order.
    offsets: Vec<u64>,
    /// Where its parts are, counted from the start of the Image.
    table: SymbolTable,
}

impl Symbols {
    pub fn read(image: Image) -> Result<Self, Error> {
        let tokens = Tokens::find(image).ok_or(Error::NoSymbols)?;
        let (count_at, markers, names) = find_names(image, &tokens).ok_or(Error::NoSymbols)?;
        let table_size = (4 * names.len() as u64).next_multiple_of(ALIGN);
        let (addresses, mut offsets) = [Some(tokens.end), count_at.checked_sub(ALIGN + table_size)]
            .into_iter()
            .find_map(|at| at.zip(read_offsets(image, at?, names.len())))
            .ok_or(Error::NoSymbols)?;

        // Offsets count from the first symbol. The header says where one of them really is.
        let entry = names.iter().position(|name| name == b"primary_entry");
        let entry = offsets[entry.ok_or(Error::MissingSymbol("primary_entry"))?];
        let first = image.entry().and_then(|at| at.checked_sub(entry));
        let first = first.ok_or(Error::Unrecognised("entry point"))?;
        offsets.iter_mut().for_each(|offset| *offset += first);

        let by_name = names.into_iter().zip(offsets.iter().copied());
        Ok(Self {
            table: SymbolTable {
                count: offsets.len() as u64,
                bias: first,
                addresses,
                names: count_at + ALIGN,
                markers,
                tokens: tokens.start,
                token_index: tokens.end - 2 * 256,
            },
            by_name: by_name.rev().collect(),
            offsets,
        })
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.by_name.get(name.as_bytes()).copied()
    }

    pub fn require(&self, name: &'static str) -> Result<u64, Error> {
        self.get(name).ok_or(Error::MissingSymbol(name))
    }

    /// Whether `name` is at `offset`, or is not listed.
    pub fn agrees(&self, name: &str, offset: u64) -> bool {
        self.get(name).is_none_or(|listed| listed == offset)
    }

    /// Where the table's parts are, counted from `origin`.
    pub fn table(&self, origin: u64) -> SymbolTable {
        let mut table = self.table;
        for part in [
            &mut table.bias,
            &mut table.addresses,
            &mut table.names,
            &mut table.markers,
            &mut table.tokens,
            &mut table.token_index,
        ] {
            *part = part.wrapping_sub(origin);
        }
        table
    }

    /// The extent of the function `name`, or of the copy that the compiler specialised.
    pub fn function(&self, name: &str) -> Option<Span> {
        let suffixes = ["", ".isra.0", ".constprop.0", ".constprop.0.isra.0"];
        (suffixes.iter()).find_map(|suffix| self.extent(&format!("{name}{suffix}")))
    }

    /// From a symbol to the next one.
    pub fn extent(&self, name: &str) -> Option<Span> {
        let start = self.get(name)?;
        let next = self.offsets.partition_point(|&offset| offset <= start);
        Some(Span::new(start, self.offsets.get(next)? - start))
    }

    /// Adds a symbol that was found by other means, unless the kernel lists it.
    pub fn infer(&mut self, name: &str, offset: u64) {
        self.by_name.entry(name.into()).or_insert(offset);
    }
}

/// The 256 strings that the bytes of a compressed name stand for.
struct Tokens<'a> {
    strings: Vec<&'a [u8]>,
    start: u64,
    /// Where their index ends.
    end: u64,
}

impl<'a> Tokens<'a> {
    /// A character that occurs in names stands for itself, so every table contains this.
    const DIGITS: &'static [u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";

    fn find(image: Image<'a>) -> Option<Self> {
        memchr::memmem::find_iter(image.tail(0)?, Self::DIGITS)
            .take(MAX_DECOYS)
            .find_map(|digits| Self::around(image, digits as u64))
    }

    fn around(image: Image<'a>, digits: u64) -> Option<Self> {
        let string = |at| {
            let tail = image.tail(at)?;
            let len = tail.iter().take(MAX_NAME).position(|&byte| byte == 0)?;
            Some(&tail[..len])
        };
        let skip = |at| Some(at + string(at)?.len() as u64 + 1);
        let index = (b'0'..=u8::MAX).try_fold(digits, |at, _| skip(at))?;
        let index = index.next_multiple_of(ALIGN);
        let indexed = |token: u8| image.u16(index + 2 * u64::from(token)).map(u64::from);

        let start = digits.checked_sub(indexed(b'0')?)?;
        let mut strings = Vec::new();
        let mut at = start;
        for token in 0..=u8::MAX {
            if start + indexed(token)? != at {
                return None;
            }
            strings.push(string(at)?);
            at = skip(at)?;
        }
        Some(Self {
            strings,
            start,
            end: index + 2 * 256,
        })
    }

    /// Expands a name, without the letter that gives its type.
    fn expand(&self, compressed: &[u8]) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        for &token in compressed {
            name.extend_from_slice(self.strings[usize::from(token)]);
            if name.len() > MAX_NAME {
                return None;
            }
        }
        Some(name.get(1..)?.to_vec())
    }
}

/// Searches back from the tokens for a count that is followed by that many names and by markers
/// that agree with them. Returns where the count and the markers are, and the names.
fn find_names(image: Image, tokens: &Tokens) -> Option<(u64, u64, Vec<Vec<u8>>)> {
    let (at, (markers, compressed)) = (0..tokens.start / ALIGN)
        .rev()
        .map(|slot| slot * ALIGN)
        .filter_map(|at| Some((at, image.u64(at)?)))
        .filter(|(_, count)| (1..=MAX_SYMBOLS).contains(count))
        .take(MAX_DECOYS)
        .find_map(|(at, count)| Some((at, split_names(image, at + ALIGN, count)?)))?;
    let mut room = MAX_EXPANDED;
    let names = compressed.into_iter().map(|name| {
        let name = tokens.expand(name)?;
        room = room.checked_sub(name.len())?;
        Some(name)
    });
    Some((at, markers, names.collect::<Option<_>>()?))
}

fn split_names<'a>(image: Image<'a>, start: u64, count: u64) -> Option<(u64, Vec<&'a [u8]>)> {
    let mut names = Vec::new();
    let mut markers = Vec::new();
    let mut at = start;
    for number in 0..count as usize {
        if number % MARKER_STRIDE == 0 {
            markers.push((at - start) as u32);
        }
        let (prefix, len) = match u64::from(image.u8(at)?) {
            0 => return None,
            short @ ..0x80 => (1, short),
            low => (2, low & 0x7F | u64::from(image.u8(at + 1)?) << 7),
        };
        names.push(image.bytes(at + prefix, len)?);
        at += prefix + len;
    }
    let stored = at.next_multiple_of(ALIGN);
    let mut pairs = markers.into_iter().zip((stored..).step_by(4));
    pairs
        .all(|(marker, at)| image.u32(at) == Some(marker))
        .then_some((stored, names))
}

/// Reads `count` offsets, if they start at zero and rise as a real table's do.
fn read_offsets(image: Image, at: u64, count: usize) -> Option<Vec<u64>> {
    let (words, _) = image.bytes(at, 4 * count as u64)?.as_chunks();
    let offsets = words.iter().map(|&word| u32::from_le_bytes(word).into());
    let offsets: Vec<u64> = offsets.collect();
    (offsets.first() == Some(&0) && offsets.last() > Some(&0) && offsets.is_sorted())
        .then_some(offsets)
}
