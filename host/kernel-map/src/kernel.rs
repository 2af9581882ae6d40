//! An Image whose symbols and bounds have been found, and the questions that every later step asks
//! of it.

use bartizan_abi::image::Span;

use crate::code::Xrefs;
use crate::error::Error;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::pointers::Pointers;

/// What every part of the analysis starts from.
pub struct Kernel<'a> {
    pub image: Image<'a>,
    pub symbols: Symbols,
    pub pointers: Pointers<'a>,
    /// The code and read-only data.
    pub watched: Span,
    /// How much of that, from its start, is code.
    pub code_size: u64,
    /// Where the code starts that is freed after boot.
    pub init: u64,
}

impl Kernel<'_> {
    /// A position in the Image, as the settings count it.
    pub fn offset(&self, at: u64) -> u64 {
        at.wrapping_sub(self.watched.start)
    }

    /// Likewise, if it is an instruction of the watched code.
    pub fn in_code(&self, at: u64) -> Option<u32> {
        let offset = self.offset(at);
        (offset < self.code_size && offset.is_multiple_of(4)).then_some(offset as u32)
    }

    /// Whether `at` could be an instruction, of the watched code or of what is freed after boot.
    pub fn is_instruction(&self, at: u64) -> bool {
        let is_init = at.is_multiple_of(4) && (self.init..self.image.len()).contains(&at);
        is_init || self.in_code(at).is_some()
    }

    /// What the functions with these names refer to.
    pub fn xrefs(&self, names: &[&str]) -> Xrefs {
        Xrefs::of(self.image, &self.symbols.functions(names))
    }

    /// Proves a part of the map: the site at `at` must hold a word that it may hold.
    pub fn prove(
        &self,
        kind: &'static str,
        at: u64,
        may_hold: impl Fn(u32) -> bool,
    ) -> Result<(), Error> {
        let word = self.image.u32(at).unwrap_or_default();
        if may_hold(word) {
            return Ok(());
        }
        let place = self.symbols.place(at);
        Err(Error::Site { kind, place, word })
    }
}
