//! A compiled policy, which is read in place.
//!
//! ```text
//! Header
//! keys         u32 each, rising: every source, target and class that has a rule
//! masks        Masks: the distinct values that those keys have
//! types        TypeEntry, by rising name
//! classes      ClassEntry
//! permissions  Name
//! choices      u16 each: the masks of each key; padded to whole words
//! ```
//!
//! Attributes are already expanded, so a decision is one binary search. No bytes make a reader
//! panic or loop, whether or not they pass [`Table::verify`].

mod listing;

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::class::{Class, Permission};

/// Opens a table.
pub const MAGIC: [u8; 8] = *b"BZPOLICY";
/// The version of this format.
pub const FORMAT: u32 = 1;
/// The longest table, in bytes.
pub const MAX_BYTES: usize = 256 << 10;
/// The most types in a table.
pub const MAX_TYPES: usize = 4096;
/// How many entries [`Table::verify`] looks at between two pauses.
const STRIDE: usize = 64;

/// The name of a type, class or permission: ASCII, padded with zeros.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Name(pub [u8; Self::MAX]);

impl Name {
    /// The longest, in bytes.
    pub const MAX: usize = 40;
    /// No name.
    pub const NONE: Self = Self([0; _]);

    /// Whether `byte` may be part of a name. None that may can forge a line of a log.
    pub fn permits(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
    }

    /// Its text, up to the first byte that is not permitted.
    pub fn as_str(&self) -> &str {
        let text = self.0.split(|&byte| !Self::permits(byte)).next();
        str::from_utf8(text.unwrap_or_default()).unwrap_or_default()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A type, by its place in one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes)]
pub struct Type(pub u16);

/// The start of a table. Its counts say how long the other parts are.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`FORMAT`].
    pub format: u32,
    /// How many keys, and so how many choices.
    pub keys: u32,
    /// How many masks.
    pub masks: u16,
    /// How many types.
    pub types: u16,
    /// How many classes.
    pub classes: u16,
    /// How many permissions, in all classes.
    pub permissions: u16,
}

/// What the rules for one key add up to. Each has a bit for each permission.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct Masks {
    /// From `allow` rules.
    pub allow: u32,
    /// From `auditallow` rules.
    pub audit_allow: u32,
    /// From `dontaudit` rules.
    pub dont_audit: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct TypeEntry {
    pub name: Name,
    /// 1 or 0.
    pub permissive: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ClassEntry {
    pub name: Name,
    /// Its part of the permissions.
    pub first: u16,
    pub count: u16,
}

/// What a policy says of a source, a target and a class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// The rules.
    pub masks: Masks,
    /// The source's denials are logged and not enforced.
    pub permissive: bool,
}

/// Why bytes are not a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// They are not a policy at all, or one of another format.
    Foreign,
    /// Their parts do not add up.
    Damaged,
}

/// A compiled policy.
#[derive(Clone, Copy, Default)]
pub struct Table<'a> {
    keys: &'a [u32],
    masks: &'a [Masks],
    types: &'a [TypeEntry],
    classes: &'a [ClassEntry],
    permissions: &'a [Name],
    choices: &'a [u16],
}

/// Both types are below [`MAX_TYPES`].
pub(crate) fn key(source: Type, target: Type, class: Class) -> u32 {
    u32::from(source.0) << 20 | u32::from(target.0) << 8 | u32::from(class.0)
}

#[inline(always)]
fn take<'a, T: FromBytes + Immutable>(rest: &mut &'a [u8], count: usize) -> Result<&'a [T], Error> {
    let items;
    (items, *rest) = <[T]>::ref_from_prefix_with_elems(rest, count).or(Err(Error::Damaged))?;
    Ok(items)
}

impl<'a> Table<'a> {
    /// Finds the parts of the table that fills `words`, in constant time.
    #[inline]
    pub fn new(words: &'a [u32]) -> Result<Self, Error> {
        let (header, mut rest) =
            Header::ref_from_prefix(words.as_bytes()).or(Err(Error::Foreign))?;
        if (header.magic, header.format) != (MAGIC, FORMAT) {
            return Err(Error::Foreign);
        }
        let table = Self {
            keys: take(&mut rest, header.keys as usize)?,
            masks: take(&mut rest, header.masks.into())?,
            types: take(&mut rest, header.types.into())?,
            classes: take(&mut rest, header.classes.into())?,
            permissions: take(&mut rest, header.permissions.into())?,
            choices: take(&mut rest, header.keys as usize)?,
        };
        let fits = table.types.len() <= MAX_TYPES && table.classes.len() <= Class::LIMIT;
        (fits && rest.len() < size_of::<u32>())
            .then_some(table)
            .ok_or(Error::Damaged)
    }

    /// Checks that every search will find what is there, and every index leads somewhere. It calls
    /// `pause` at short intervals.
    pub fn verify(&self, mut pause: impl FnMut()) -> Result<(), Error> {
        let mut all = |count: usize, holds: &dyn Fn(usize) -> bool| {
            (0..count).all(|index| {
                if index % STRIDE == 0 {
                    pause();
                }
                holds(index)
            })
        };
        let keys = self.keys;
        let types = self.types;
        let sound = all(keys.len(), &|i| i == 0 || keys[i - 1] < keys[i])
            && all(keys.len(), &|i| self.masks.len() > self.choices[i].into())
            && all(types.len(), &|i| {
                i == 0 || types[i - 1].name < types[i].name
            })
            && all(self.classes.len(), &|i| {
                self.permission_names(Class(i as u8)).is_some()
            });
        sound.then_some(()).ok_or(Error::Damaged)
    }

    /// What the policy says. What it does not mention is denied, and logged.
    #[inline]
    pub fn decide(&self, source: Type, target: Type, class: Class) -> Decision {
        let entry = |of: Type| self.types.get(usize::from(of.0));
        let (Some(subject), Some(_)) = (entry(source), entry(target)) else {
            return Decision::default();
        };
        let found = self.keys.binary_search(&key(source, target, class)).ok();
        let masks = found.and_then(|index| self.masks.get(usize::from(*self.choices.get(index)?)));
        Decision {
            masks: masks.copied().unwrap_or_default(),
            permissive: subject.permissive == 1,
        }
    }

    /// The type of that name.
    pub fn find_type(&self, name: &Name) -> Option<Type> {
        let found = self.types.binary_search_by(|entry| entry.name.cmp(name));
        found.ok().map(|index| Type(index as u16))
    }

    /// The class of that name.
    pub fn find_class(&self, name: &Name) -> Option<Class> {
        let found = self.classes.iter().position(|entry| entry.name == *name);
        found
            .filter(|_| *name != Name::NONE)
            .map(|index| Class(index as u8))
    }

    /// The permission of that name.
    pub fn find_permission(&self, class: Class, name: &Name) -> Option<Permission> {
        let bit = self
            .permission_names(class)?
            .iter()
            .position(|other| other == name)?;
        Some(Permission::new(class, bit as u8))
    }

    /// The name of a type.
    pub fn type_name(&self, of: Type) -> Option<&'a Name> {
        Some(&self.types.get(usize::from(of.0))?.name)
    }

    /// The names of a permission's class and of the permission.
    pub fn permission_name(&self, of: Permission) -> Option<[&'a Name; 2]> {
        let class = &self.classes.get(usize::from(of.class.0))?.name;
        Some([
            class,
            self.permission_names(of.class)?
                .get(usize::from(of.bit()))?,
        ])
    }

    /// A bit for each class that guests may be allowed to ask about.
    pub(crate) fn served_classes(&self) -> u64 {
        let served = |index: &usize| {
            let first = self
                .permission_names(Class(*index as u8))
                .and_then(<[_]>::first);
            first.is_some_and(|name| name.as_str() == Class::DECIDE)
        };
        let classes = (Class::FIRST_GUEST..self.classes.len()).filter(served);
        classes.fold(0, |bits, index| bits | 1 << index)
    }

    /// The names of a class's permissions, by bit.
    pub fn permission_names(&self, class: Class) -> Option<&'a [Name]> {
        let entry = self.classes.get(usize::from(class.0))?;
        let names = self.permissions.get(entry.first.into()..)?;
        let names = names.get(..entry.count.into())?;
        (names.len() <= Class::PERMISSIONS).then_some(names)
    }
}
