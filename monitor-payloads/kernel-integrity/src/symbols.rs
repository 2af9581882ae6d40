//! Names places in the kernel, from the symbol table in the baseline. Linux's own copy of that
//! table may have been changed too.

use core::fmt::{self, Display, Formatter};

use bartizan_abi::integrity::Header;
use zerocopy::{FromBytes, IntoBytes};

use crate::compare::Page;

/// The table has a marker for every so many names.
const MARKER_STRIDE: usize = 256;
/// Leaves room in a finding's detail for the values.
const LONGEST_NAME: usize = 64;

#[derive(Clone, Copy)]
pub struct Symbols<'a> {
    header: &'a Header,
    baseline: &'a [u8],
}

impl<'a> Symbols<'a> {
    pub fn new(header: &'a Header, baseline: &'a [Page]) -> Self {
        let baseline = baseline.as_bytes();
        Self { header, baseline }
    }

    /// Prints as `symbol+0x10`.
    pub fn at(self, offset: u64) -> impl Display {
        fmt::from_fn(move |f| self.write(offset, f))
    }

    fn write(self, offset: u64, f: &mut Formatter) -> fmt::Result {
        // Not every kernel lists its data.
        let within = offset.wrapping_sub(self.header.system_calls.start);
        if within < self.header.system_calls.size {
            return write!(f, "sys_call_table+{within:#x}");
        }
        let Some((tokens, distance)) = self.nearest(offset) else {
            // Where the Image's header is watched, it comes before the first symbol.
            let is_in_header = (offset as i64) < self.header.symbols.bias as i64;
            let start = if is_in_header { "_text" } else { "_stext" };
            return write!(f, "{start}+{offset:#x}");
        };
        let strings = tokens.iter().filter_map(|&token| self.token(token));
        // The first letter gives the symbol's type.
        (strings.flatten().skip(1).take(LONGEST_NAME))
            .try_for_each(|&byte| char::from(byte).fmt(f))?;
        write!(f, "+{distance:#x}")
    }

    /// The compressed name of the last symbol that is not beyond `offset`, and how far back it is.
    fn nearest(self, offset: u64) -> Option<(&'a [u8], u64)> {
        let table = self.header.symbols;
        let addresses: &[u32] = self.array(table.addresses, table.count as usize)?;
        let first = *addresses.first()?;
        let wanted = u32::try_from(offset.wrapping_sub(table.bias)).ok()?;
        let address_of = |index: usize| {
            let added = (table.step as u32).wrapping_mul(index as u32);
            addresses[index].wrapping_add(added).wrapping_sub(first)
        };
        let after = partition_point(addresses.len(), |index| address_of(index) <= wanted);
        let address = address_of(after.checked_sub(1)?);
        // Of several names for one address, the best comes first.
        let index = partition_point(after, |index| address_of(index) < address);

        let markers: &[u32] = self.array(table.markers, index / MARKER_STRIDE + 1)?;
        let mut rest = self.tail(table.names)?.get(*markers.last()? as usize..)?;
        let mut name = None;
        for _ in 0..=index % MARKER_STRIDE {
            let (length, after) = match rest {
                [short @ ..0x80, after @ ..] => (usize::from(*short), after),
                [low, high, after @ ..] => {
                    (usize::from(low & 0x7F) | usize::from(*high) << 7, after)
                }
                _ => return None,
            };
            let tokens;
            (tokens, rest) = after.split_at_checked(length)?;
            name = Some(tokens);
        }
        Some((name?, wanted.checked_sub(address)?.into()))
    }

    fn token(self, token: u8) -> Option<&'a [u8]> {
        let index: &[u16] = self.array(self.header.symbols.token_index, 256)?;
        let tokens = self.tail(self.header.symbols.tokens)?;
        let string = tokens.get(index[usize::from(token)].into()..)?;
        string.split(|&byte| byte == 0).next()
    }

    fn tail(self, offset: u64) -> Option<&'a [u8]> {
        self.baseline.get(offset as usize..)
    }

    fn array<T: FromBytes + zerocopy::Immutable>(self, offset: u64, n: usize) -> Option<&'a [T]> {
        Some(
            <[T]>::ref_from_prefix_with_elems(self.tail(offset)?, n)
                .ok()?
                .0,
        )
    }
}

/// The first index below `end` that is not `is_before`, or else `end`.
fn partition_point(mut end: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let mut start = 0;
    while start < end {
        let middle = start.midpoint(end);
        if is_before(middle) {
            start = middle + 1
        } else {
            end = middle
        }
    }
    start
}

/// Prints a name that is padded with zeros. A detail escapes what is not printable.
pub fn padded(name: &[u8]) -> impl Display {
    let bytes = move || name.iter().take_while(|&&byte| byte != 0);
    fmt::from_fn(move |f| bytes().try_for_each(|&byte| char::from(byte).fmt(f)))
}
