//! Finds and expands the symbol table that the kernel embeds for its own backtraces.
//!
//! Nothing points at its parts. They are aligned to eight bytes, and from Linux 7.0 to four:
//!
//! ```text
//! up to 6.3   offsets base count names markers [sequence] tokens index
//! from 6.4                 count names markers            tokens index offsets base sequence
//! from 7.0                 count names markers            tokens index offsets      sequence
//! ```
//!
//! An offset counts from the base, or where there is none from its own place in the table. The
//! version is never asked: a layout is the right one if all of its parts agree with each other.

use std::collections::HashMap;

use bartizan_abi::image::Span;
use bartizan_abi::integrity::SymbolTable;

use crate::code::{self, Xrefs};
use crate::error::Error;
use crate::image::Image;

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
    /// In rising order. An analysis looks up too few names to repay an index.
    listed: Vec<(u64, String)>,
    /// Those that were found by other means.
    inferred: HashMap<String, u64>,
    /// Where its parts are, counted from the start of the Image.
    table: SymbolTable,
}

impl Symbols {
    pub fn read(image: Image) -> Result<Self, Error> {
        let mut alignments = [8, 4].into_iter();
        let found = alignments.find_map(|align| Self::read_aligned(image, align));
        let mut symbols = found.ok_or(Error::NoSymbols)?;

        // So far, offsets count from the first symbol. The header says where one really is. From
        // Linux 6.3 the entry is among the constants, which may be unlisted. Its first call is
        // listed.
        let (listed, real) = match (
            symbols.require("primary_entry"),
            symbols.get("record_mmu_state"),
        ) {
            (Err(_), Some(callee)) => {
                let code = code::entry(image).map(|at| Span::new(at, 4));
                let calls = Xrefs::of(image, code.as_slice()).calls;
                (callee, calls.into_iter().next())
            }
            (entry, _) => (entry?, code::entry(image)),
        };
        let first = real.and_then(|at| at.checked_sub(listed));
        symbols.table.bias = first.ok_or(Error::Unrecognised("entry point"))?;
        for (offset, _) in &mut symbols.listed {
            *offset += symbols.table.bias;
        }
        Ok(symbols)
    }

    fn read_aligned(image: Image, align: u64) -> Option<Self> {
        const BASE_SIZE: u64 = 8;
        let tokens = Tokens::find(image, align)?;
        let (count_at, markers, names) = find_names(image, &tokens, align)?;
        let table_size = (4 * names.len() as u64).next_multiple_of(align);
        let places = [
            Some(tokens.end),
            count_at.checked_sub(BASE_SIZE + table_size),
        ];
        let (addresses, (step, offsets)) = (places.into_iter().flatten())
            .find_map(|at| Some((at, read_offsets(image, at, names.len())?)))?;
        Some(Self {
            table: SymbolTable {
                count: offsets.len() as u64,
                bias: 0,
                addresses,
                step: step.into(),
                names: count_at + align,
                markers,
                tokens: tokens.start,
                token_index: tokens.end - 2 * 256,
            },
            listed: offsets.into_iter().zip(names).collect(),
            inferred: HashMap::new(),
        })
    }

    /// Every symbol called `name`. Those of different files may share one.
    pub fn all(&self, name: &str) -> impl Iterator<Item = u64> {
        let listed = self.listed.iter().filter(move |(_, other)| other == name);
        (listed.map(|&(offset, _)| offset)).chain(self.inferred.get(name).copied())
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.all(name).next()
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

    /// Each function whose name is `wanted`, once the suffix is cut off that a compiler gives to a
    /// copy or a part, as in `name.constprop.0`.
    pub fn functions_where(&self, wanted: impl Fn(&str) -> bool) -> Vec<Span> {
        let named = self.listed.iter().filter(|(_, name)| wanted(stem(name)));
        let mut found = Vec::from_iter(named.filter_map(|&(at, _)| Some(self.around(at)?.1)));
        found.dedup();
        found
    }

    /// The functions with these names, and their copies and parts.
    pub fn functions(&self, names: &[&str]) -> Vec<Span> {
        self.functions_where(|name| names.contains(&name))
    }

    pub fn has_function(&self, name: &str) -> bool {
        !self.functions(&[name]).is_empty()
    }

    /// The last symbol that is not beyond `offset`: its name without a suffix, and its extent up to
    /// the next one.
    pub fn around(&self, offset: u64) -> Option<(&str, Span)> {
        let next = self.listed.partition_point(|&(at, _)| at <= offset);
        let (start, name) = &self.listed[next.checked_sub(1)?];
        let size = self.listed.get(next)?.0 - start;
        Some((stem(name), Span::new(*start, size)))
    }

    pub fn starts_at(&self, offset: u64) -> bool {
        (self.listed.binary_search_by_key(&offset, |&(at, _)| at)).is_ok()
    }

    /// `offset` as `symbol+0x10`.
    pub fn place(&self, offset: u64) -> String {
        match self.around(offset) {
            Some((name, extent)) => format!("{}+{:#x}", name.escape_debug(), offset - extent.start),
            None => format!("{offset:#x}"),
        }
    }

    /// From a symbol to the next one.
    pub fn extent(&self, name: &str) -> Option<Span> {
        Some(self.around(self.get(name)?)?.1)
    }

    /// Adds a symbol that was found by other means. One that the kernel lists comes before it.
    pub fn infer(&mut self, name: &str, offset: u64) {
        self.inferred.entry(name.into()).or_insert(offset);
    }
}

fn stem(name: &str) -> &str {
    let end = name.bytes().position(|byte| byte == b'.');
    &name[..end.unwrap_or(name.len())]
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

    fn find(image: Image<'a>, align: u64) -> Option<Self> {
        memchr::memmem::find_iter(image.tail(0)?, Self::DIGITS)
            .take(MAX_DECOYS)
            .find_map(|digits| Self::around(image, digits as u64, align))
    }

    fn around(image: Image<'a>, digits: u64, align: u64) -> Option<Self> {
        let string = |at| {
            let tail = image.tail(at)?;
            let len = tail.iter().take(MAX_NAME).position(|&byte| byte == 0)?;
            Some(&tail[..len])
        };
        let skip = |at| Some(at + string(at)?.len() as u64 + 1);
        let index = (b'0'..=u8::MAX).try_fold(digits, |at, _| skip(at))?;
        let index = index.next_multiple_of(align);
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
    fn expand(&self, compressed: &[u8]) -> Option<String> {
        let mut name = Vec::new();
        for &token in compressed {
            name.extend_from_slice(self.strings[usize::from(token)]);
            if name.len() > MAX_NAME {
                return None;
            }
        }
        Some(String::from_utf8_lossy(name.get(1..)?).into_owned())
    }

    /// Whether a table could start at `at`: with the names of a few functions.
    fn opens_with_code(&self, image: Image, mut at: u64) -> bool {
        let mut next_type = || {
            let name;
            (name, at) = compressed_name(image, at)?;
            self.strings[usize::from(name[0])].first()
        };
        (0..8).all(|_| matches!(next_type(), Some(b't' | b'T' | b'w' | b'W')))
    }
}

/// Searches back from the tokens for a count that is followed by that many names and by markers
/// that agree with them. Returns where the count and the markers are, and the names.
fn find_names(image: Image, tokens: &Tokens, align: u64) -> Option<(u64, u64, Vec<String>)> {
    let (at, (markers, compressed)) = (0..tokens.start / align)
        .rev()
        .map(|slot| slot * align)
        .filter_map(|at| Some((at, u64::from(image.u32(at)?))))
        .filter(|(_, count)| (1..=MAX_SYMBOLS).contains(count))
        .filter(|(at, _)| tokens.opens_with_code(image, at + align))
        .take(MAX_DECOYS)
        .find_map(|(at, count)| Some((at, split_names(image, at + align, count, align)?)))?;
    let mut room = MAX_EXPANDED;
    let names = compressed.into_iter().map(|name| {
        let name = tokens.expand(name)?;
        room = room.checked_sub(name.len())?;
        Some(name)
    });
    Some((at, markers, names.collect::<Option<_>>()?))
}

/// The tokens of the name at `at`, of which there is at least one, and where the next name starts.
fn compressed_name<'a>(image: Image<'a>, at: u64) -> Option<(&'a [u8], u64)> {
    let (prefix, len) = match u64::from(image.u8(at)?) {
        short @ ..0x80 => (1, short),
        low => (2, low & 0x7F | u64::from(image.u8(at + 1)?) << 7),
    };
    let tokens = image.bytes(at + prefix, len)?;
    (len > 0).then_some((tokens, at + prefix + len))
}

fn split_names<'a>(
    image: Image<'a>,
    start: u64,
    count: u64,
    align: u64,
) -> Option<(u64, Vec<&'a [u8]>)> {
    let mut names = Vec::new();
    let mut markers = Vec::new();
    let mut at = start;
    for number in 0..count as usize {
        if number % MARKER_STRIDE == 0 {
            markers.push((at - start) as u32);
        }
        let name;
        (name, at) = compressed_name(image, at)?;
        names.push(name);
    }
    let stored = at.next_multiple_of(align);
    let mut pairs = markers.into_iter().zip((stored..).step_by(4));
    pairs
        .all(|(marker, at)| image.u32(at) == Some(marker))
        .then_some((stored, names))
}

/// Reads `count` offsets, if they rise as a real table's do. Returns [`SymbolTable::step`], and
/// each symbol's distance from the first.
fn read_offsets(image: Image, at: u64, count: usize) -> Option<(u32, Vec<u64>)> {
    let (words, _) = image.bytes(at, 4 * count as u64)?.as_chunks();
    // The base is the first symbol, and the table itself lies far beyond that.
    let first = image.u32(at)?;
    let step = if first == 0 { 0 } else { 4 };
    let distance = |(&word, index): (_, u32)| {
        let address = u32::from_le_bytes(word).wrapping_add(step * index);
        u64::from(address.wrapping_sub(first))
    };
    let offsets = Vec::from_iter(words.iter().zip(0..).map(distance));
    let is_sound = offsets.is_sorted()
        && offsets.last() > Some(&0)
        && (first == 0 || image.relative(at).is_some_and(|symbol| symbol < at));
    is_sound.then_some((step, offsets))
}
