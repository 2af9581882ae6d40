//! Reads structures' layouts from BTF: a kernel's own, a separate file's, or what its DWARF came
//! to.
//!
//! A few dozen fields are wanted out of some 150,000 types at every packing, so this indexes the
//! types in place where a general parser would build them all.

#![forbid(unsafe_code)]

use std::collections::HashMap;

/// The magic number, version 1 and no flags. The length of the header follows.
pub const MAGIC: [u8; 4] = [0x9F, 0xEB, 1, 0];
/// Bounds a name, with its NUL.
pub const MAX_NAME: usize = 512;
/// Bounds chains of aliases and nests of unnamed members, which a hostile file can make circular.
const MAX_DEPTH: u32 = 8;
/// Bounds the members that one search looks at.
const MAX_MEMBERS: u32 = 1 << 16;

/// The kinds of type, as `linux/btf.h` numbers them.
#[expect(missing_docs)]
pub mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FORWARD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

/// The types lack the field at this path, or give it another size.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the kernel's types have no `{0}` of the usual size")]
pub struct NoField(pub &'static str);

#[derive(Clone, Copy)]
struct Type<'a> {
    /// Where its name is among the strings.
    name: u32,
    kind: u32,
    /// Its size, or the type that it refers to.
    size_or_type: u32,
    /// Whether its members' offsets carry the widths of bit fields.
    has_bit_fields: bool,
    /// The words that follow the three that every type has.
    details: &'a [[u8; 4]],
}

/// A member of a structure, at any depth.
#[derive(Clone, Copy)]
struct Member<'a> {
    offset: u64,
    of_type: Type<'a>,
}

/// A kernel's types, indexed where they lie.
pub struct Types<'a> {
    /// By ID, less one.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    /// `None` if several have the name.
    structures: HashMap<&'a [u8], Option<Type<'a>>>,
}

impl<'a> Types<'a> {
    /// Reads the BTF that starts `bytes`, if it describes a task.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.strip_prefix(&MAGIC)?.as_chunks().0.first_chunk()?;
        let [header_size, types_at, types_size, strings_at, strings_size] =
            header.map(|word| u32::from_le_bytes(word) as usize);
        let section = |at, size| bytes.get(header_size..)?.get(at..)?.get(..size);
        let mut btf = Self {
            types: Vec::new(),
            strings: section(strings_at, strings_size)?,
            structures: HashMap::new(),
        };
        let mut words = section(types_at, types_size)?.as_chunks().0;
        while let Some((common, rest)) = words.split_first_chunk() {
            let [name, info, size_or_type] = common.map(u32::from_le_bytes);
            let kind = info >> 24 & 0x1F;
            let count = info as usize & 0xFFFF;
            let length = match kind {
                kind::POINTER | kind::FORWARD..=kind::FUNCTION | kind::FLOAT | kind::TYPE_TAG => 0,
                kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 1,
                kind::ARRAY => 3,
                kind::ENUM | kind::PROTOTYPE => 2 * count,
                kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => 3 * count,
                _ => return None,
            };
            let details;
            (details, words) = rest.split_at_checked(length)?;
            let this = Type {
                name,
                kind,
                size_or_type,
                has_bit_fields: info >> 31 != 0,
                details,
            };
            btf.types.push(this);
            if kind == kind::STRUCT {
                let entry = btf.structures.entry(btf.string(name)?);
                entry.and_modify(|seen| *seen = None).or_insert(Some(this));
            }
        }
        (btf.structures.contains_key(&b"task_struct"[..])).then_some(btf)
    }

    fn string(&self, at: u32) -> Option<&'a [u8]> {
        let tail = self.strings.get(at as usize..)?;
        Some(&tail[..tail.iter().take(MAX_NAME).position(|&byte| byte == 0)?])
    }

    /// Quicker than finding the string's end, for searches through every type.
    fn is_named(&self, at: u32, name: &str) -> bool {
        let tail = self.strings.get(at as usize..).unwrap_or_default();
        tail.get(name.len()) == Some(&0) && tail.starts_with(name.as_bytes())
    }

    /// The ID of the first type of this [`kind`] and `name`, by which the kernel knows it.
    pub fn id(&self, kind: u32, name: &str) -> Option<u32> {
        let is_it = |it: &Type| it.kind == kind && self.is_named(it.name, name);
        Some(self.types.iter().position(is_it)? as u32 + 1)
    }

    /// Whether the kernel has a function of this name.
    pub fn has_function(&self, name: &str) -> bool {
        self.id(kind::FUNCTION, name).is_some()
    }

    /// The type with `id`, without its aliases and qualifiers.
    fn resolve(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = *self.types.get(id.checked_sub(1)? as usize)?;
            if !matches!(found.kind, kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG) {
                return Some(found);
            }
            id = found.size_or_type;
        }
        None
    }

    /// An array's element and length.
    fn array(&self, array: Type) -> Option<(Type<'a>, u64)> {
        let [element, _, length] = array.details.first_chunk()?.map(u32::from_le_bytes);
        (array.kind == kind::ARRAY).then_some((self.resolve(element)?, length.into()))
    }

    fn size_of(&self, mut of_type: Type<'a>) -> Option<u64> {
        let mut count = 1_u64;
        for _ in 0..MAX_DEPTH {
            let length;
            (of_type, length) = match of_type.kind {
                kind::ARRAY => self.array(of_type)?,
                kind::POINTER => return count.checked_mul(8),
                kind::INT | kind::STRUCT | kind::UNION | kind::ENUM | kind::ENUM64 => {
                    return count.checked_mul(of_type.size_or_type.into());
                }
                _ => return None,
            };
            count = count.checked_mul(length)?;
        }
        None
    }

    /// Looks for `name` in `parent` and its unnamed members. Bit fields are never found.
    fn member(&self, parent: Type<'a>, name: &str) -> Option<Member<'a>> {
        let mut pending = vec![(0, parent)];
        let mut allowance = 0..MAX_MEMBERS;
        while let Some((base, parent)) = pending.pop() {
            if !matches!(parent.kind, kind::STRUCT | kind::UNION) {
                continue;
            }
            for member in parent.details.as_chunks().0 {
                allowance.next()?;
                let [own_name, id, bits] = member.map(u32::from_le_bytes);
                if bits % 8 != 0 || parent.has_bit_fields && bits >> 24 != 0 {
                    continue;
                }
                let offset = base + u64::from(bits / 8);
                let of_type = self.resolve(id);
                match self.string(own_name)? {
                    b"" => pending.push((offset, of_type?)),
                    own if own == name.as_bytes() => {
                        let of_type = of_type?;
                        return Some(Member { offset, of_type });
                    }
                    _ => {}
                }
            }
        }
        None
    }

    /// An array's index: a number, or the name of a constant.
    fn index(&self, text: &str) -> Option<u64> {
        text.parse().ok().or_else(|| self.constant(text))
    }

    /// The value of an enumeration's constant.
    pub fn constant(&self, name: &str) -> Option<u64> {
        let enumerations = self.types.iter().filter(|it| it.kind == kind::ENUM);
        let constants = enumerations.flat_map(|it| it.details.as_chunks().0);
        let mut constants = constants.map(|words| words.map(u32::from_le_bytes));
        let [_, value] = constants.find(|[own, _]| self.is_named(*own, name))?;
        Some(value.into())
    }

    fn follow(&self, path: &str) -> Option<Member<'a>> {
        let mut steps = path.split(['.', '[']);
        let of_type = (*self.structures.get(steps.next()?.as_bytes())?)?;
        steps.try_fold(Member { offset: 0, of_type }, |outer, step| {
            let inner = match step.strip_suffix(']') {
                None => self.member(outer.of_type, step)?,
                Some(index) => {
                    let (of_type, length) = self.array(outer.of_type)?;
                    let index = self.index(index).filter(|&index| index < length)?;
                    let offset = index.checked_mul(self.size_of(of_type)?)?;
                    Member { offset, of_type }
                }
            };
            let offset = u32::try_from(outer.offset.checked_add(inner.offset)?).ok()?;
            let offset = offset.into();
            Some(Member { offset, ..inner })
        })
    }

    /// The offset of the field at `path`, such as `pid.tasks[PIDTYPE_TGID].first`, which must be
    /// `size` bytes long.
    pub fn field(&self, path: &'static str, size: u64) -> Result<u64, NoField> {
        let member = self.follow(path);
        let member = member.filter(|member| self.size_of(member.of_type) == Some(size));
        member.map(|it| it.offset).ok_or(NoField(path))
    }

    /// The size of the structure or field at `path`.
    pub fn size(&self, path: &'static str) -> Result<u64, NoField> {
        let size = self.follow(path).and_then(|it| self.size_of(it.of_type));
        size.ok_or(NoField(path))
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    const STRINGS: &[u8] = b"\0task_struct\0grid\0LAST\0ring\0";
    const TASK_STRUCT: u32 = 1;
    const GRID: u32 = 13;
    const LAST: u32 = 18;
    const RING: u32 = 23;
    const PATHS: [&str; 3] = [
        "task_struct.grid[LAST]",
        "task_struct.ring",
        "task_struct.none",
    ];

    /// A task holds a grid of integers, an alias of itself, and last of all itself with no name.
    fn file(integer: u32, length: u32) -> Vec<u8> {
        let types: [&[u32]; 6] = [
            &[0, kind::INT << 24, integer, 0],
            &[0, kind::ARRAY << 24, 0, 1, 1, length],
            &[0, kind::ARRAY << 24, 0, 2, 1, length],
            &[0, kind::ENUM << 24 | 1, 4, LAST, length - 1],
            &[0, kind::TYPEDEF << 24, 5],
            &[
                TASK_STRUCT,
                kind::STRUCT << 24 | 3,
                0,
                GRID,
                3,
                64,
                RING,
                5,
                0,
                0,
                6,
                0,
            ],
        ];
        let types = types.concat();
        let size = 4 * types.len() as u32;
        let sections = [24, 0, size, size, STRINGS.len() as u32];
        [&MAGIC, sections.as_bytes(), types.as_bytes(), STRINGS].concat()
    }

    fn fields(file: &[u8]) -> Option<[Option<u64>; 3]> {
        let btf = Types::parse(file)?;
        Some(PATHS.map(|path| btf.field(path, 12).ok()))
    }

    #[test]
    fn a_field_is_found_and_circles_and_huge_arrays_are_not() {
        assert_eq!(fields(&file(4, 3)), Some([Some(8 + 2 * 12), None, None]));
        assert_eq!(fields(&file(u32::MAX, u32::MAX)), Some([None; 3]));
    }

    #[test]
    fn no_damaged_byte_gives_an_offset_that_could_overflow() {
        for at in 0..file(4, 3).len() {
            let mut file = file(4, 3);
            file[at] = !file[at];
            let mut offsets = fields(&file).into_iter().flatten().flatten();
            assert!(offsets.all(|offset| offset <= u32::MAX.into()));
        }
    }
}
