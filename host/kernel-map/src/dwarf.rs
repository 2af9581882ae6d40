//! Translates the structures and constants in a kernel's DWARF to BTF, so that one reader serves
//! both.
//!
//! DWARF describes each type again for every source file that uses it, in hundreds of megabytes.
//! This reads them once and keeps the first description of each structure. It keeps only what a
//! layout depends on, so a pointer points to nothing and bit fields are left out.

use std::collections::{HashMap, HashSet};

use gimli::constants as dw;
use gimli::{AttributeValue, EndianSlice, LittleEndian, UnitOffset};
use zerocopy::IntoBytes;

use crate::types::{MAX_NAME, kind};

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a> = gimli::Unit<Reader<'a>>;
type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;

/// Bounds types within types, which a hostile file can make circular.
const MAX_DEPTH: u32 = 64;
/// Bounds the entries that are translated, and so the BTF. A whole kernel has a few million.
const MAX_STEPS: u32 = 1 << 25;
/// The ID of `void`, which also stands for a type that has no layout.
const VOID: u32 = 0;
const DAMAGED: Unreadable = Unreadable("its DWARF is damaged");

/// Why DWARF cannot be translated: a clause that calls its file "it".
pub struct Unreadable(pub &'static str);

impl From<gimli::Error> for Unreadable {
    fn from(_: gimli::Error) -> Self {
        DAMAGED
    }
}

/// The BTF for every named structure and every enumeration's constant in `dwarf`.
pub fn to_btf(dwarf: &gimli::Dwarf<Reader<'_>>) -> Result<Vec<u8>, Unreadable> {
    let units = dwarf.units().map(|header| dwarf.unit(header?));
    let units: Vec<_> = units.collect::<Result<_, _>>()?;
    let mut translator = Translator {
        dwarf,
        units: &units,
        btf: Writer::default(),
        ids: HashMap::new(),
        structures: HashSet::new(),
        constants: HashSet::new(),
        steps: 0,
    };
    for unit in &units {
        translator.unit(unit)?;
    }
    Ok(translator.btf.finish())
}

struct Translator<'a> {
    dwarf: &'a gimli::Dwarf<Reader<'a>>,
    /// In the order of their offsets.
    units: &'a [Unit<'a>],
    btf: Writer<'a>,
    /// What each entry became, by the offsets of its unit and of the entry.
    ids: HashMap<(usize, usize), u32>,
    /// The name, size and source line of each structure so far. Those that differ only in the last
    /// two are both kept, so that the reader finds the name ambiguous.
    structures: HashSet<(&'a [u8], u32, Option<u32>)>,
    constants: HashSet<&'a [u8]>,
    steps: u32,
}

impl<'a> Translator<'a> {
    fn unit(&mut self, unit: &'a Unit<'a>) -> Result<(), Unreadable> {
        let mut entries = unit.entries_raw(None)?;
        let mut entry = Entry::null();
        while !entries.is_empty() {
            // Nearly all entries are about code, and skipping one is much quicker than reading it.
            let mut skipper = entries.clone();
            let abbreviation = skipper.read_abbreviation()?;
            match abbreviation.map(|it| it.tag()) {
                Some(dw::DW_TAG_structure_type) => {
                    entries.read_entry(&mut entry)?;
                    self.named_structure(unit, &entry)?;
                }
                Some(dw::DW_TAG_enumerator) => {
                    entries.read_entry(&mut entry)?;
                    self.constant(unit, &entry)?;
                }
                _ => {
                    skipper.skip_attributes(abbreviation.map_or(&[], |it| it.attributes()))?;
                    entries = skipper;
                }
            }
        }
        Ok(())
    }

    fn named_structure(&mut self, unit: &'a Unit<'a>, entry: &Entry<'a>) -> Result<(), Unreadable> {
        // A declaration has no size.
        let name = self.name(unit, entry)?;
        let size = number(entry, dw::DW_AT_byte_size);
        if let Some(size) = size.filter(|_| !name.is_empty() && entry.depth() == 1)
            && (self.structures).insert((name, size, number(entry, dw::DW_AT_decl_line)))
        {
            self.compound(unit, entry, name, 0)?;
        }
        Ok(())
    }

    fn constant(&mut self, unit: &Unit<'a>, entry: &Entry<'a>) -> Result<(), Unreadable> {
        let name = self.name(unit, entry)?;
        if let Some(value) = number(entry, dw::DW_AT_const_value)
            && self.constants.insert(name)
        {
            self.step()?;
            let name = self.btf.string(name);
            self.btf.add(0, kind::ENUM, 1, 4, &[name, value]);
        }
        Ok(())
    }

    /// The ID of the type of `entry`, which is translated if it has not been.
    fn type_of(
        &mut self,
        unit: &'a Unit<'a>,
        entry: &Entry<'a>,
        depth: u32,
    ) -> Result<u32, Unreadable> {
        let (unit, offset) = match entry.attr_value(dw::DW_AT_type) {
            None => return Ok(VOID),
            Some(AttributeValue::UnitRef(offset)) => (unit, offset),
            // Link-time optimisation makes these.
            Some(AttributeValue::DebugInfoRef(offset)) => self.locate(offset).ok_or(DAMAGED)?,
            Some(_) => return Err(Unreadable("its DWARF refers to types in another file")),
        };
        let key = (unit.header.offset().0, offset.0);
        if let Some(&id) = self.ids.get(&key) {
            return Ok(id);
        }
        if depth > MAX_DEPTH {
            return Err(DAMAGED);
        }
        self.step()?;
        let entry = unit.entry(offset)?;
        let depth = depth + 1;
        let id = match (entry.tag(), number(&entry, dw::DW_AT_byte_size)) {
            (dw::DW_TAG_pointer_type, _) => self.btf.add(0, kind::POINTER, 0, VOID, &[]),
            (dw::DW_TAG_base_type | dw::DW_TAG_enumeration_type, Some(size)) => {
                self.btf.add(0, kind::INT, 0, size, &[0])
            }
            (dw::DW_TAG_structure_type | dw::DW_TAG_union_type, Some(_)) => {
                self.compound(unit, &entry, b"", depth)?
            }
            (dw::DW_TAG_array_type, _) => self.array(unit, &entry, depth)?,
            (
                dw::DW_TAG_typedef
                | dw::DW_TAG_const_type
                | dw::DW_TAG_volatile_type
                | dw::DW_TAG_restrict_type
                | dw::DW_TAG_atomic_type,
                _,
            ) => self.type_of(unit, &entry, depth)?,
            _ => VOID,
        };
        self.ids.insert(key, id);
        Ok(id)
    }

    /// A structure or a union. They differ only in their members' offsets.
    fn compound(
        &mut self,
        unit: &'a Unit<'a>,
        entry: &Entry<'a>,
        name: &'a [u8],
        depth: u32,
    ) -> Result<u32, Unreadable> {
        let mut members = Vec::new();
        for member in self.children(unit, entry, dw::DW_TAG_member)? {
            let offset = if member.has_attr(dw::DW_AT_data_member_location) {
                number(&member, dw::DW_AT_data_member_location)
            } else {
                Some(0)
            };
            let bits = offset.and_then(|offset| offset.checked_mul(8));
            if let Some(bits) = bits.filter(|_| !member.has_attr(dw::DW_AT_bit_size)) {
                let name = self.name(unit, &member)?;
                members.extend([
                    self.btf.string(name),
                    self.type_of(unit, &member, depth)?,
                    bits,
                ]);
            }
        }
        let count = u16::try_from(members.len() / 3).map_err(|_| DAMAGED)?;
        let name = self.btf.string(name);
        let size = number(entry, dw::DW_AT_byte_size);
        Ok((self.btf).add(name, kind::STRUCT, count, size.ok_or(DAMAGED)?, &members))
    }

    /// DWARF has one entry for all of an array's dimensions, where BTF has arrays of arrays.
    fn array(
        &mut self,
        unit: &'a Unit<'a>,
        entry: &Entry<'a>,
        depth: u32,
    ) -> Result<u32, Unreadable> {
        let mut id = self.type_of(unit, entry, depth)?;
        for range in self
            .children(unit, entry, dw::DW_TAG_subrange_type)?
            .iter()
            .rev()
        {
            let after_last = || number(range, dw::DW_AT_upper_bound)?.checked_add(1);
            let length = number(range, dw::DW_AT_count)
                .or_else(after_last)
                .unwrap_or(0);
            id = self.btf.add(0, kind::ARRAY, 0, 0, &[id, VOID, length]);
        }
        Ok(id)
    }

    fn children(
        &mut self,
        unit: &Unit<'a>,
        parent: &Entry<'a>,
        tag: dw::DwTag,
    ) -> Result<Vec<Entry<'a>>, Unreadable> {
        let mut tree = unit.entries_tree(Some(parent.offset()))?;
        let mut children = tree.root()?.children();
        let mut found = Vec::new();
        while let Some(child) = children.next()? {
            self.step()?;
            if found.len() > u16::MAX.into() {
                return Err(DAMAGED);
            }
            if child.entry().tag() == tag {
                found.push(child.entry().clone());
            }
        }
        Ok(found)
    }

    fn locate(&self, offset: gimli::DebugInfoOffset) -> Option<(&'a Unit<'a>, UnitOffset)> {
        let after = (self.units).partition_point(|unit| unit.header.offset().0 <= offset.0);
        let unit = &self.units[after.checked_sub(1)?];
        Some((unit, offset.to_unit_offset(&unit.header)?))
    }

    /// An entry's name, which may be empty. One that is too long for the reader is cut.
    fn name(&self, unit: &Unit<'a>, entry: &Entry<'a>) -> Result<&'a [u8], Unreadable> {
        let Some(name) = entry.attr_value(dw::DW_AT_name) else {
            return Ok(b"");
        };
        let name = self.dwarf.attr_string(unit, name)?.slice();
        Ok(&name[..name.len().min(MAX_NAME - 1)])
    }

    fn step(&mut self) -> Result<(), Unreadable> {
        self.steps += 1;
        if self.steps < MAX_STEPS && self.btf.strings.len() < 1 << 30 {
            Ok(())
        } else {
            Err(Unreadable("it has more types than any kernel"))
        }
    }
}

/// An attribute that is a constant, and fits BTF's 32 bits.
fn number(entry: &Entry<'_>, attribute: dw::DwAt) -> Option<u32> {
    entry.attr(attribute)?.udata_value()?.try_into().ok()
}

/// BTF, as it is put together.
#[derive(Default)]
struct Writer<'a> {
    words: Vec<u32>,
    count: u32,
    /// Without the empty string that comes first.
    strings: Vec<u8>,
    offsets: HashMap<&'a [u8], u32>,
}

impl<'a> Writer<'a> {
    /// The offset of `text` among the strings.
    fn string(&mut self, text: &'a [u8]) -> u32 {
        if text.is_empty() {
            return 0;
        }
        *self.offsets.entry(text).or_insert_with(|| {
            let offset = self.strings.len() as u32 + 1;
            self.strings.extend(text);
            self.strings.push(0);
            offset
        })
    }

    /// Adds a type with `items` members or constants, and returns its ID.
    fn add(&mut self, name: u32, kind: u32, items: u16, size: u32, details: &[u32]) -> u32 {
        self.words
            .extend([name, kind << 24 | u32::from(items), size]);
        self.words.extend(details);
        self.count += 1;
        self.count
    }

    fn finish(self) -> Vec<u8> {
        let types = 4 * self.words.len() as u32;
        let strings = self.strings.len() as u32 + 1;
        let header = [24, 0, types, types, strings];
        let words = Vec::from_iter(header.iter().chain(&self.words).map(|word| word.to_le()));
        [&crate::types::MAGIC, words.as_bytes(), &[0], &self.strings].concat()
    }
}
