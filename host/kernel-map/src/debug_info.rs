//! A file that describes a kernel whose Image does not: its `vmlinux`, or its BTF alone.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use gimli::{DwarfSections, LittleEndian, SectionId};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::dwarf;
use crate::error::Error;
use crate::image::Image;
use crate::types::{self, Types};

type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

/// The most that a compressed section may expand to.
const MAX_SECTION: u64 = 4 << 30;
/// Bounds the memory that the symbols take. Debian's kernels have a tenth of this.
const MAX_SYMBOLS: usize = 1 << 21;
const DAMAGED: Error = Error::DebugInfo("it is a damaged ELF file, or not a 64-bit one");

/// What is kept of such a file.
#[derive(Clone)]
pub struct DebugInfo {
    btf: Vec<u8>,
    /// The linker's hash of the kernel, which the Image carries too. BTF alone has none.
    build_id: Option<Vec<u8>>,
    /// Whatever is not a function, as offsets from `_text`, which is the Image's first byte.
    symbols: Vec<(String, u64)>,
}

impl DebugInfo {
    /// Reads raw BTF, or an ELF file with BTF or DWARF.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let info = if file.starts_with(&types::MAGIC) {
            Self {
                btf: file.to_vec(),
                build_id: None,
                symbols: Vec::new(),
            }
        } else if file.starts_with(b"\x7FELF") {
            Self::from_elf(&Elf::parse(file).map_err(|_| DAMAGED)?)?
        } else {
            return Err(Error::DebugInfo("it is neither a vmlinux nor BTF"));
        };
        info.types()?;
        Ok(info)
    }

    fn from_elf(elf: &Elf<'_>) -> Result<Self, Error> {
        let build_id = elf.build_id().map_err(|_| DAMAGED)?;
        let build_id = build_id.filter(|id| id.len() >= 8);
        let symbols = symbols(elf)?;
        if build_id.is_none() && !symbols.is_empty() {
            return Err(Error::DebugInfo(
                "it has no build ID by which to match it with the Image",
            ));
        }
        let btf = section(elf, ".BTF")?;
        Ok(Self {
            btf: if btf.is_empty() {
                btf_from_dwarf(elf)?
            } else {
                btf.into_owned()
            },
            build_id: build_id.map(Vec::from),
            symbols,
        })
    }

    pub(crate) fn is_btf_alone(&self) -> bool {
        self.build_id.is_none()
    }

    pub(crate) fn types(&self) -> Result<Types<'_>, Error> {
        let cause = "its BTF is damaged, or is not a whole kernel's";
        Types::parse(&self.btf).ok_or(Error::DebugInfo(cause))
    }

    /// The symbols, once it is proved that they are those of `image`.
    ///
    /// BTF alone has no symbols. It can be compared only with BTF that the Image has too, and
    /// otherwise must fit the Image's first task.
    pub(crate) fn symbols_of(
        &self,
        image: Image,
    ) -> Result<impl Iterator<Item = (&str, u64)>, Error> {
        let has =
            |part: &[u8]| memchr::memmem::find(image.tail(0).unwrap_or_default(), part).is_some();
        match &self.build_id {
            Some(id) if !has(&[b"GNU\0", &id[..]].concat()) => {
                return Err(Error::OtherKernel("the Image has another build ID"));
            }
            None if Types::find(image).is_ok() && !has(&self.btf) => {
                return Err(Error::OtherKernel("the Image has other BTF of its own"));
            }
            _ => {}
        }
        let size = image.size_in_memory();
        let symbols = self.symbols.iter().map(|(name, at)| (name.as_str(), *at));
        Ok(symbols.filter(move |&(_, at)| at <= size))
    }
}

impl fmt::Debug for DebugInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DebugInfo").finish_non_exhaustive()
    }
}

/// The contents of a section, which are empty if there is none.
fn section<'a>(elf: &Elf<'a>, name: &str) -> Result<Cow<'a, [u8]>, Error> {
    let Some(section) = elf.section_by_name(name) else {
        return Ok(Cow::Borrowed(&[]));
    };
    let stored = section.compressed_data().map_err(|_| DAMAGED)?;
    if stored.uncompressed_size > MAX_SECTION {
        return Err(Error::DebugInfo("it has a section of over 4 GiB"));
    }
    stored.decompress().map_err(|_| DAMAGED)
}

fn btf_from_dwarf(elf: &Elf<'_>) -> Result<Vec<u8>, Error> {
    use SectionId::*;
    let sections = DwarfSections::load(|id| match id {
        DebugAbbrev | DebugAddr | DebugInfo | DebugLine | DebugLineStr | DebugStr
        | DebugStrOffsets => section(elf, id.name()),
        _ => Ok(Cow::Borrowed(&[][..])),
    })?;
    let dwarf = sections.borrow(|section| dwarf::Reader::new(section, LittleEndian));
    if matches!(dwarf.units().next(), Ok(None)) {
        return Err(Error::DebugInfo(
            "it has neither BTF nor DWARF: build the kernel with CONFIG_DEBUG_INFO, \
             and do not strip its vmlinux",
        ));
    }
    let btf = dwarf::to_btf(&dwarf).map_err(|cause| Error::DebugInfo(cause.0))?;
    // Reduced DWARF has a structure only where a source file is named like its header. That may
    // hold for `sched.h`, and never holds for `mm_types.h`.
    if Types::parse(&btf).is_some_and(|types| types.size("mm_struct").is_ok()) {
        Ok(btf)
    } else {
        Err(Error::DebugInfo(
            "its DWARF lacks the kernel's structures: build the kernel without \
             CONFIG_DEBUG_INFO_REDUCED and CONFIG_DEBUG_INFO_SPLIT",
        ))
    }
}

/// Leaves out a name that several symbols share, since the wrong one could be taken.
fn symbols(elf: &Elf<'_>) -> Result<Vec<(String, u64)>, Error> {
    let Some(start) = elf.symbol_by_name("_text") else {
        return Ok(Vec::new());
    };
    let mut offsets = HashMap::new();
    for symbol in elf.symbols() {
        let name = symbol.name().map_err(|_| DAMAGED)?;
        if matches!(symbol.kind(), SymbolKind::Data | SymbolKind::Unknown)
            && name.len() < types::MAX_NAME
            && let Some(offset) = symbol.address().checked_sub(start.address())
        {
            let entry = offsets.entry(name);
            entry
                .and_modify(|seen| *seen = None)
                .or_insert(Some(offset));
        }
        if offsets.len() > MAX_SYMBOLS {
            return Err(Error::DebugInfo("it has more symbols than any kernel"));
        }
    }
    let unique = offsets.into_iter();
    Ok(Vec::from_iter(unique.filter_map(|(name, offset)| {
        Some((name.to_owned(), offset?))
    })))
}
