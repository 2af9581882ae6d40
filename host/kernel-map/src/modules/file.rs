//! Reads a module's ELF file, and keeps only what decides its code and constants once it is loaded.

use std::collections::HashMap;

use bartizan_module_digest::{Region, name_id};
use object::read::elf::{FileHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as Le, SectionIndex, elf};

use super::ModuleError::{self, Malformed};
use super::exports::EXPORT_SIZE;
use super::{Loader, layout};

type Header = elf::FileHeader64<Le>;
type Symbols<'a> = object::read::elf::SymbolTable<'a, Header>;

/// What the sections that a module keeps may add up to, with their alignment. All must lie within
/// the reach of a 32-bit distance from the kernel.
const MAX_SIZE: u64 = 1 << 28;
const DAMAGED: ModuleError = Malformed("its sections or symbols are damaged");

/// A module that the kernel might load.
pub struct ModuleFile {
    /// Its [`name_id`].
    pub(super) name: u64,
    /// Whether its `vermagic` is the kernel's whole, and not merely one that the kernel accepts.
    pub(super) is_for_this_build: bool,
    /// The [`name_id`]s of the modules that it was linked with.
    pub(super) depends: Vec<u64>,
    /// By their indices in the file.
    pub(super) sections: Vec<Section>,
    /// The symbols that it needs, and whether each is weak.
    pub(super) imports: Vec<(Box<[u8]>, bool)>,
    pub(super) exports: Vec<Export>,
}

/// The name of an exported symbol, its section and its offset in that.
type Export = (Box<[u8]>, usize, i64);

/// What Linux's loader does with a section, beyond copying it.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Plain,
    /// It is room for the stubs of branches and ADRPs.
    Stubs,
    TracerStubs,
    Alternatives,
    Fixups,
    JumpLabels,
    Traceable,
    Exports,
}

pub struct Section {
    pub region: Region,
    pub role: Role,
    pub size: u32,
    pub alignment: u32,
    /// Empty unless it is code or constants.
    pub bytes: Vec<u8>,
    /// Likewise, or a table of patch sites.
    pub relocations: Vec<Relocation>,
    /// How many stubs Linux reckons that its branches need.
    pub branch_stubs: u32,
}

#[derive(Clone, Copy)]
pub struct Relocation {
    pub offset: u32,
    pub kind: elf::RelocationType,
    pub base: Base,
    /// With the symbol's value.
    pub addend: i64,
}

/// What a relocation counts from.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    Section(u32),
    Import(u32),
    Zero,
}

impl ModuleFile {
    pub(super) fn parse(file: &[u8], loader: &Loader) -> Result<Self, ModuleError> {
        let header = Header::parse(file).ok().filter(|header| {
            header.is_little_endian()
                && (header.e_type(Le), header.e_machine(Le)) == (elf::ET_REL, elf::EM_AARCH64)
        });
        let header = header.ok_or(Malformed("it has no such ELF header"))?;
        let table = header.sections(Le, file).or(Err(DAMAGED))?;
        let symbols = table.symbols(Le, file, elf::SHT_SYMTAB).or(Err(DAMAGED))?;
        let info = table.section_by_name(Le, b".modinfo");
        let info = info.ok_or(Malformed("it has no .modinfo"))?.1;
        let info = info.data(Le, file).or(Err(DAMAGED))?;
        let field = |key: &[u8]| {
            info.split(|&it| it == 0)
                .find_map(|it| it.strip_prefix(key))
        };
        let name = field(b"name=").ok_or(Malformed("it has no name"))?;
        let magic = field(b"vermagic=").ok_or(Malformed("it has no vermagic"))?;
        let depends = field(b"depends=")
            .unwrap_or_default()
            .split(|&it| it == b',');
        let underscored = |&byte: &u8| if byte == b'-' { b'_' } else { byte };
        let id = |name: &[u8]| name_id(&Vec::from_iter(name.iter().map(underscored)));

        let mut module = Self {
            name: name_id(name),
            is_for_this_build: loader.accepts(magic)?,
            depends: depends.map(id).collect(),
            sections: Vec::new(),
            imports: Vec::new(),
            exports: Vec::new(),
        };
        let can_unload = has_word(magic, b"mod_unload");
        let mut total = 0;
        for section in table.iter() {
            let name = table.section_name(Le, section).or(Err(DAMAGED))?;
            let (region, role) = classify(name, section.sh_flags(Le), can_unload, loader);
            let (size, alignment) = (section.sh_size(Le), section.sh_addralign(Le).max(1));
            // Debug information can be of any size, and is never loaded.
            let is_loaded = section.sh_flags(Le).contains(elf::SHF_ALLOC);
            let (size, alignment) = if is_loaded { (size, alignment) } else { (0, 1) };
            total = size.saturating_add(alignment).saturating_add(total);
            if total > MAX_SIZE {
                return Err(Malformed("it is too large"));
            }
            let is_compared = matches!(region, Region::Code | Region::Constants);
            let bytes = match role {
                Role::Stubs | Role::TracerStubs => &[],
                _ if is_compared => section.data(Le, file).or(Err(DAMAGED))?,
                _ => &[],
            };
            module.sections.push(Section {
                region,
                role,
                size: size as u32,
                alignment: alignment as u32,
                bytes: bytes.to_vec(),
                relocations: Vec::new(),
                branch_stubs: 0,
            });
        }

        let mut imports = HashMap::new();
        for section in table.iter() {
            if let Some((entries, _)) = section.rela(Le, file).or(Err(DAMAGED))? {
                let target = section.info_link(Le);
                module.add_relocations(target, entries, &symbols, &mut imports)?;
            }
        }
        module.exports = module
            .find_exports()
            .ok_or(Malformed("its exports are damaged"))?;
        Ok(module)
    }

    /// `imports` has the index in [`Self::imports`] of each symbol that is there.
    fn add_relocations(
        &mut self,
        SectionIndex(target): SectionIndex,
        entries: &[elf::Rela64<Le>],
        symbols: &Symbols,
        imports: &mut HashMap<usize, u32>,
    ) -> Result<(), ModuleError> {
        let count = self.sections.len();
        let section = self.sections.get_mut(target).ok_or(DAMAGED)?;
        if !matches!(section.region, Region::Code | Region::Constants)
            && !matches!(section.role, Role::JumpLabels | Role::Traceable)
        {
            return Ok(());
        }
        // More than one table for a section would let a small file cause much work.
        if !section.relocations.is_empty() {
            return Err(DAMAGED);
        }
        let mut branches = Vec::new();
        for entry in entries {
            let index = entry.r_sym(Le, false) as usize;
            let symbol = symbols.symbols().get(index).ok_or(DAMAGED)?;
            let base = match symbol.st_shndx(Le) {
                elf::SHN_UNDEF if index != 0 => {
                    let next = self.imports.len() as u32;
                    let number = *imports.entry(index).or_insert(next);
                    if number == next {
                        let name = symbols.symbol_name(Le, symbol).or(Err(DAMAGED))?;
                        self.imports.push((name.into(), symbol.is_weak()));
                    }
                    Base::Import(number)
                }
                elf::SHN_UNDEF | elf::SHN_ABS => Base::Zero,
                section if usize::from(section.0) < count => Base::Section(section.0.into()),
                _ => return Err(DAMAGED),
            };
            let kind = entry.r_type(Le, false);
            let is_branch = matches!(kind, elf::R_AARCH64_JUMP26 | elf::R_AARCH64_CALL26);
            branches.push(layout::Branch {
                key: (kind.0, index, entry.r_addend(Le)),
                may_be_far: is_branch && base != Base::Section(target as u32),
            });
            let offset = u32::try_from(entry.r_offset(Le)).ok();
            section.relocations.push(Relocation {
                offset: offset.filter(|&it| it < section.size).ok_or(DAMAGED)?,
                kind,
                base,
                addend: (entry.r_addend(Le)).wrapping_add_unsigned(symbol.st_value(Le)),
            });
        }
        section.branch_stubs = layout::count_stubs(&mut branches);
        section.relocations.sort_by_key(|it| it.offset);
        Ok(())
    }

    fn find_exports(&self) -> Option<Vec<Export>> {
        let mut exports = Vec::new();
        for table in self.sections.iter().filter(|it| it.role == Role::Exports) {
            for entry in (0..table.size).step_by(EXPORT_SIZE as usize) {
                let (section, offset) = table.local_target(entry)?;
                let (strings, start) = table.local_target(entry + 4)?;
                let name = self.sections[strings]
                    .bytes
                    .get(usize::try_from(start).ok()?..)?;
                let name = name.split(|&byte| byte == 0).next()?;
                exports.push((name.into(), section, offset));
            }
        }
        Some(exports)
    }
}

impl Section {
    /// The relocation of the word at `offset`.
    pub fn relocation(&self, offset: u32) -> Option<Relocation> {
        let index = self
            .relocations
            .binary_search_by_key(&offset, |it| it.offset);
        Some(self.relocations[index.ok()?])
    }

    /// The section and the offset in it that the word at `offset` leads to, if that is the module's.
    pub fn local_target(&self, offset: u32) -> Option<(usize, i64)> {
        match self.relocation(offset)? {
            Relocation {
                base: Base::Section(section),
                addend,
                ..
            } => Some((section as usize, addend)),
            _ => None,
        }
    }
}

impl Loader<'_> {
    /// Whether `magic` is the kernel's own. It is no error if only the release differs and symbols
    /// have versions, since Linux then goes by those.
    fn accepts(&self, magic: &[u8]) -> Result<bool, ModuleError> {
        let after_release = |magic: &[u8]| {
            let release = magic.iter().take_while(|&&byte| byte != b' ');
            magic[release.count()..].to_vec()
        };
        let is_close =
            has_word(magic, b"modversions") && after_release(magic) == after_release(self.magic);
        if magic == self.magic || is_close {
            return Ok(magic == self.magic);
        }
        Err(ModuleError::OtherKernel(magic.escape_ascii().to_string()))
    }
}

fn has_word(text: &[u8], word: &[u8]) -> bool {
    text.split(|&byte| byte == b' ').any(|other| other == word)
}

/// Follows `rewrite_section_headers`, `module_frob_arch_sections` and `layout_sections` in Linux.
fn classify(
    name: &[u8],
    flags: elf::SectionFlags,
    can_unload: bool,
    loader: &Loader,
) -> (Region, Role) {
    let has = |flag| flags.contains(flag);
    let region = match name {
        b".plt" => return (Region::Code, Role::Stubs),
        b".text.ftrace_trampoline" => return (Region::Code, Role::TracerStubs),
        b".modinfo" | b"__versions" | b"__version_ext_crcs" | b"__version_ext_names" => {
            Region::Freed
        }
        b".codetag.alloc_tags" if loader.moves_tags => Region::Freed,
        _ if !has(elf::SHF_ALLOC) || name.starts_with(b".init") => Region::Freed,
        _ if !can_unload && name.starts_with(b".exit") => Region::Freed,
        b".data..percpu" => Region::PerCpu,
        _ if has(elf::SHF_EXECINSTR) => Region::Code,
        _ if !has(elf::SHF_WRITE) => Region::Constants,
        b".data..ro_after_init" | b"__jump_table" => Region::Sealed,
        _ => Region::Data,
    };
    let role = match (name, region) {
        (_, Region::Freed) => Role::Plain,
        (b".altinstructions", Region::Constants) => Role::Alternatives,
        (b"__ex_table", Region::Constants) => Role::Fixups,
        (b"__jump_table", _) => Role::JumpLabels,
        (b"__patchable_function_entries", _) => Role::Traceable,
        (b"__ksymtab" | b"__ksymtab_gpl", Region::Constants) => Role::Exports,
        _ => Role::Plain,
    };
    (region, role)
}
