//! The records of all known modules, as they lie in the settings of `kernel-integrity`.
//!
//! A catalogue is its [`Counts`], and then that many [`Entry`]s in rising order of name, [`Place`]s,
//! [`Exception`]s and [`Original`]s. Zeros may follow. An *offset* counts from the start of a module's
//! code, or has [`CONSTANTS`] added and counts from the start of those.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::place::Place;

/// The offset of a module's first constant.
pub const CONSTANTS: u32 = 1 << 30;

/// Half of a SHA-256. An intruder has to match a given one, which takes 2^128 tries.
pub type Digest = [u8; 16];

/// Opens a catalogue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Counts {
    /// Of [`Entry`]s.
    pub entries: u32,
    /// Of the [`Place`]s that exceptions name.
    pub places: u32,
    /// Of [`Exception`]s.
    pub exceptions: u32,
    /// Of [`Original`]s.
    pub originals: u32,
}

/// One way in which Linux may lay out one module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    /// Its [`name_id`](crate::name_id).
    pub name: u64,
    /// From [`Digester::digest`](crate::Digester::digest).
    pub digest: Digest,
    /// Where the last of its file's code ends. Only stubs and zeros may follow.
    pub code_size: u32,
    /// Where its constants end. Only zeros may follow.
    pub constants_size: u32,
    /// Where its exceptions end. They start where the previous entry's end.
    pub exceptions_end: u32,
    /// Likewise for its originals.
    pub originals_end: u32,
}

/// The bits in which an instruction or a datum holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// Eight bytes.
    Pointer,
    /// Four bytes, which count from their own address.
    Relative,
    /// The target of a B or BL.
    Branch,
    /// The page of an ADRP.
    Page,
    /// The offset within that page in an ADD, a load or a store, shifted right by so many bits.
    Low12(u8),
}

/// What an [`Exception`] says of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// They hold no address, whatever they look like.
    Literal,
    /// They are room for stubs.
    Stubs,
    /// Each word counts from itself to some place.
    Relative,
    /// They are the table of alternatives.
    Alternatives,
    /// They are the table of faults' fix-ups, with two words to an entry.
    ShortFixups,
    /// The same with three, as from Linux 5.16.
    Fixups,
    /// They are one field, whose place its form does not show.
    Field(Field),
}

impl Kind {
    const ALL: [Self; 15] = [
        Self::Literal,
        Self::Stubs,
        Self::Relative,
        Self::Alternatives,
        Self::ShortFixups,
        Self::Fixups,
        Self::Field(Field::Pointer),
        Self::Field(Field::Relative),
        Self::Field(Field::Branch),
        Self::Field(Field::Page),
        Self::Field(Field::Low12(0)),
        Self::Field(Field::Low12(1)),
        Self::Field(Field::Low12(2)),
        Self::Field(Field::Low12(3)),
        Self::Field(Field::Low12(4)),
    ];
}

/// Bytes of a module that the usual rules do not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Exception {
    /// Of the first.
    pub offset: u32,
    /// Its kind in the low four bits, and its operand above those.
    packed: u32,
}

impl Exception {
    /// The `operand` of a field is the index of its place, and that of any other kind is a size.
    /// Returns `None` if that is too large.
    pub fn new(offset: u32, kind: Kind, operand: u32) -> Option<Self> {
        let code = Kind::ALL.iter().position(|&other| other == kind)?;
        let packed = operand.checked_mul(16)? | code as u32;
        Some(Self { offset, packed })
    }

    /// `None` only in a damaged catalogue.
    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.packed as usize % 16).copied()
    }

    /// See [`Self::new`].
    pub fn operand(self) -> u32 {
        self.packed / 16
    }

    /// The offset after its last byte.
    pub fn end(self) -> u32 {
        self.offset.saturating_add(match self.kind() {
            Some(Kind::Field(Field::Pointer)) => 8,
            Some(Kind::Field(_)) => 4,
            _ => self.operand(),
        })
    }
}

/// The instructions that Linux replaces if the CPU has one capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Original {
    /// Linux's number for it.
    pub capability: u32,
    /// From [`Digester::original`](crate::Digester::original).
    pub digest: Digest,
}

/// An entry, with all that it refers to.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// The entry.
    pub entry: &'a Entry,
    /// In rising order, and apart.
    pub exceptions: &'a [Exception],
    /// One for each capability that its alternatives depend on.
    pub originals: &'a [Original],
    /// What its exceptions' operands index.
    pub places: &'a [Place],
}

/// Every module that the boot image knows.
#[derive(Clone, Copy, Default)]
pub struct Catalogue<'a> {
    entries: &'a [Entry],
    places: &'a [Place],
    exceptions: &'a [Exception],
    originals: &'a [Original],
}

impl<'a> Catalogue<'a> {
    /// Reads `bytes`, which must be aligned to eight. With none, it knows no module.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        fn array<'a, T: FromBytes + Immutable>(rest: &mut &'a [u8], n: u32) -> Option<&'a [T]> {
            let items;
            (items, *rest) = <[T]>::ref_from_prefix_with_elems(rest, n as usize).ok()?;
            Some(items)
        }
        if bytes.is_empty() {
            return Some(Self::default());
        }
        let (counts, mut rest) = Counts::ref_from_prefix(bytes).ok()?;
        Some(Self {
            entries: array(&mut rest, counts.entries)?,
            places: array(&mut rest, counts.places)?,
            exceptions: array(&mut rest, counts.exceptions)?,
            originals: array(&mut rest, counts.originals)?,
        })
    }

    /// The records of the module with this [`name_id`](crate::name_id).
    pub fn records(self, name: u64) -> impl Iterator<Item = Record<'a>> {
        let first = self.entries.partition_point(|entry| entry.name < name);
        (first..).map_while(move |index| {
            let entry = self.entries.get(index).filter(|it| it.name == name)?;
            let before = index.checked_sub(1).map(|index| &self.entries[index]);
            let range =
                |end: fn(&Entry) -> u32| before.map_or(0, end) as usize..end(entry) as usize;
            Some(Record {
                entry,
                exceptions: self.exceptions.get(range(|it| it.exceptions_end))?,
                originals: self.originals.get(range(|it| it.originals_end))?,
                places: self.places,
            })
        })
    }
}
