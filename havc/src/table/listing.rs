//! What tools ask of a table, and the hypervisor never does.

use super::{Name, Table};

impl Name {
    /// `None` if `text` is too long.
    pub fn new(text: &str) -> Option<Self> {
        let mut name = Self::NONE;
        let bytes = name.0.get_mut(..text.len())?;
        bytes.copy_from_slice(text.as_bytes());
        Some(name)
    }
}

impl<'a> Table<'a> {
    /// How many sources, targets and classes have a rule.
    pub fn rules(&self) -> usize {
        self.keys.len()
    }

    /// Whether any type's denials are not enforced.
    pub fn has_permissive_type(&self) -> bool {
        self.types.iter().any(|entry| entry.permissive == 1)
    }

    /// The name of every type.
    pub fn type_names(&self) -> impl Iterator<Item = &'a Name> {
        self.types.iter().map(|entry| &entry.name)
    }

    /// The name of every class.
    pub fn class_names(&self) -> impl Iterator<Item = &'a Name> {
        let names = self.classes.iter().map(|entry| &entry.name);
        names.filter(|name| **name != Name::NONE)
    }
}
