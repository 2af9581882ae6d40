//! A kernel's BTF, whose gaps are reasons to refuse that kernel or one of its checks.

use std::ops::Deref;

use bartizan_btf::NoField;
pub(crate) use bartizan_btf::{MAGIC, MAX_NAME, kind};

use crate::error::Error;
use crate::image::Image;

/// A kernel's types, indexed where they lie.
pub struct Types<'a>(bartizan_btf::Types<'a>);

impl<'a> Types<'a> {
    /// Finds the BTF that a kernel embeds: the one run of types that holds together and describes a
    /// task.
    pub fn find(image: Image<'a>) -> Result<Self, Error> {
        let bytes = image.tail(0).unwrap_or_default();
        memchr::memmem::find_iter(bytes, &MAGIC)
            .take(32)
            .find_map(|at| Self::parse(&bytes[at..]))
            .ok_or(Error::NoTypes)
    }

    /// Reads the BTF that starts `bytes`, if it describes a task.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        bartizan_btf::Types::parse(bytes).map(Self)
    }

    /// The offset of the field at `path`, which must be `size` bytes long.
    pub fn field(&self, path: &'static str, size: u64) -> Result<u64, Error> {
        self.0.field(path, size).map_err(missing)
    }

    /// The size of the structure or field at `path`.
    pub fn size(&self, path: &'static str) -> Result<u64, Error> {
        self.0.size(path).map_err(missing)
    }
}

impl<'a> Deref for Types<'a> {
    type Target = bartizan_btf::Types<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

fn missing(NoField(path): NoField) -> Error {
    Error::Field(path)
}
