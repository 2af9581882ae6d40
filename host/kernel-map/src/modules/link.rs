//! Resolves a module's relocations to places, and works out which of them its digest cannot tell
//! by their form.

use std::collections::HashMap;
use std::ops::Range;

use bartizan_abi::integrity::{self, Site};
use bartizan_module_digest::instruction::{self, Immediate};
use bartizan_module_digest::{CONSTANTS, Exception, Field, KERNEL, Kind, Place, Region};
use object::elf;

use super::Loader;
use super::ModuleError::{self, Malformed, Unwatchable};
use super::file::{Base, ModuleFile, Relocation, Role, Section};
use super::layout::Placement;

/// Stands for every address that a later load need not share.
pub const UNKNOWN: Place = Place {
    owner: KERNEL,
    region: Region::Freed as u32,
    offset: 0,
};
/// The size of any region, with its stubs, that offsets and exceptions can express.
const MAX_REGION: u32 = (1 << 28) - 1;
const JUMP_ENTRY_SIZE: usize = 16;

/// A kernel and all of its modules, laid out for one kind of CPU.
pub struct World<'a> {
    pub loader: &'a Loader<'a>,
    /// In the order of their names.
    pub modules: &'a [&'a ModuleFile],
    pub placements: Vec<Placement>,
    /// For each symbol, the modules that export it and which of their exports it is.
    exporters: HashMap<&'a [u8], Vec<(usize, usize)>>,
}

impl<'a> World<'a> {
    pub fn new(loader: &'a Loader<'a>, modules: &'a [&'a ModuleFile], has_erratum: bool) -> Self {
        let mut exporters = HashMap::<_, Vec<_>>::new();
        for (number, module) in modules.iter().enumerate() {
            for (index, (name, ..)) in module.exports.iter().enumerate() {
                exporters.entry(&**name).or_default().push((number, index));
            }
        }
        let place = |module: &&ModuleFile| Placement::new(module, loader, has_erratum);
        Self {
            loader,
            modules,
            placements: modules.iter().map(place).collect(),
            exporters,
        }
    }

    /// The number of the module that owns `place`, unless the kernel does.
    pub fn owner(&self, place: Place) -> Option<usize> {
        (self
            .modules
            .binary_search_by_key(&place.owner, |it| it.name))
        .ok()
    }

    fn place(&self, module: usize, section: usize, offset: i64) -> Place {
        match self.modules[module].sections[section].region {
            Region::Freed => UNKNOWN,
            region => Place {
                owner: self.modules[module].name,
                region: region as u32,
                offset: offset.wrapping_add(self.placements[module].offsets[section].into()) as i32,
            },
        }
    }

    /// Where the symbol `name` is for the module `user`. Two modules that cannot be loaded together
    /// may export one name, so those that `user` was linked with come first.
    fn resolve(&self, user: &ModuleFile, name: &[u8]) -> Option<Place> {
        if let Some(&offset) = self.loader.exports.get(name) {
            return Some(Place {
                owner: KERNEL,
                region: Region::Code as u32,
                offset,
            });
        }
        let exporters = self.exporters.get(name)?.iter();
        let is_stranger = |it: &&(usize, _)| !user.depends.contains(&self.modules[it.0].name);
        let &(module, index) = exporters.min_by_key(is_stranger)?;
        let (_, section, offset) = self.modules[module].exports[index];
        Some(self.place(module, section, offset))
    }

    /// Whether the address of `place` shows that it is that place.
    fn is_recognisable(&self, place: Place) -> bool {
        let size = match self.owner(place) {
            Some(module) => self.placements[module].sizes[place.region as usize].into(),
            None => self.loader.size,
        };
        place.region < Region::PerCpu as u32 && (0..size as i64).contains(&place.offset.into())
    }
}

/// The bits that a type of relocation fills.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Field(Field),
    /// A distance in words, which only reaches the module's own code.
    Near(Immediate),
    /// That of an ADR, likewise.
    Adr,
}

impl Form {
    fn of(kind: elf::RelocationType) -> Option<Self> {
        Some(Self::Field(match kind {
            elf::R_AARCH64_ABS64 => Field::Pointer,
            elf::R_AARCH64_PREL32 => Field::Relative,
            elf::R_AARCH64_JUMP26 | elf::R_AARCH64_CALL26 => Field::Branch,
            elf::R_AARCH64_ADR_PREL_PG_HI21 | elf::R_AARCH64_ADR_PREL_PG_HI21_NC => Field::Page,
            elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => Field::Low12(0),
            elf::R_AARCH64_LDST16_ABS_LO12_NC => Field::Low12(1),
            elf::R_AARCH64_LDST32_ABS_LO12_NC => Field::Low12(2),
            elf::R_AARCH64_LDST64_ABS_LO12_NC => Field::Low12(3),
            elf::R_AARCH64_LDST128_ABS_LO12_NC => Field::Low12(4),
            elf::R_AARCH64_CONDBR19 | elf::R_AARCH64_LD_PREL_LO19 => {
                return Some(Self::Near(Immediate::CONDITIONAL));
            }
            elf::R_AARCH64_TSTBR14 => return Some(Self::Near(Immediate::TEST)),
            elf::R_AARCH64_ADR_PREL_LO21 => return Some(Self::Adr),
            _ => return None,
        }))
    }

    pub fn size(self) -> u32 {
        if self == Self::Field(Field::Pointer) {
            8
        } else {
            4
        }
    }
}

/// A resolved relocation.
#[derive(Clone, Copy)]
pub struct Link {
    /// As a record counts it.
    pub offset: u32,
    pub form: Form,
    pub place: Place,
}

/// A module with its sections in place and its symbols resolved.
pub struct Linked<'a> {
    pub world: &'a World<'a>,
    pub file: &'a ModuleFile,
    pub placement: &'a Placement,
    /// Its code and its constants, before any link is filled in.
    pub contents: [Vec<u8>; 2],
    /// In rising order.
    pub links: Vec<Link>,
    /// The tables that have rules of their own.
    pub tables: Vec<(Range<u32>, Kind)>,
    number: usize,
}

impl<'a> Linked<'a> {
    pub fn new(world: &'a World<'a>, number: usize) -> Result<Self, ModuleError> {
        let file = world.modules[number];
        let placement = &world.placements[number];
        if placement.sizes.iter().any(|&size| size > MAX_REGION) {
            return Err(Malformed("it is too large"));
        }
        let resolve = |(name, is_weak): &(Box<[u8]>, bool)| match world.resolve(file, name) {
            // Linux leaves a weak symbol at 0 unless its module happens to be loaded.
            Some(place) if !is_weak || place.owner == KERNEL => Ok(place),
            _ if *is_weak => Ok(UNKNOWN),
            _ => Err(ModuleError::Unresolved(name.escape_ascii().to_string())),
        };
        let imports = file
            .imports
            .iter()
            .map(resolve)
            .collect::<Result<Vec<_>, _>>()?;
        let blank =
            |region: usize| vec![0; placement.sizes[region].next_multiple_of(4096) as usize];
        let mut linked = Self {
            world,
            file,
            placement,
            contents: [0, 1].map(blank),
            links: Vec::new(),
            tables: Vec::new(),
            number,
        };
        for (section, &start) in file.sections.iter().zip(&placement.offsets) {
            if matches!(section.region, Region::Code | Region::Constants) {
                linked.add(section, start, &imports)?;
            }
        }
        linked.links.sort_by_key(|link| link.offset);
        Ok(linked)
    }

    fn add(&mut self, section: &Section, start: u32, imports: &[Place]) -> Result<(), ModuleError> {
        let contents = &mut self.contents[section.region as usize][start as usize..];
        contents[..section.bytes.len()].copy_from_slice(&section.bytes);
        let start = start + CONSTANTS * section.region as u32;
        for &relocation in &section.relocations {
            let Relocation { offset, kind, .. } = relocation;
            let place = match relocation.base {
                Base::Section(index) => {
                    (self.world).place(self.number, index as usize, relocation.addend)
                }
                Base::Import(index) => match imports[index as usize] {
                    UNKNOWN => UNKNOWN,
                    place => Place {
                        offset: place.offset.wrapping_add(relocation.addend as i32),
                        ..place
                    },
                },
                Base::Zero => UNKNOWN,
            };
            let form = Form::of(kind);
            if offset + form.map_or(4, Form::size) > section.bytes.len() as u32 {
                return Err(Malformed("a relocation is outside its section"));
            }
            match (form, relocation.base) {
                (Some(form), Base::Section(_) | Base::Import(_)) => {
                    let offset = start + offset;
                    self.links.push(Link {
                        offset,
                        form,
                        place,
                    });
                }
                // These are the checksums of its exports, up to Linux 5.18.
                (_, base) if kind == elf::R_AARCH64_ABS32 && place == UNKNOWN => {
                    let value = if base == Base::Zero {
                        relocation.addend
                    } else {
                        0
                    };
                    contents[offset as usize..][..4].copy_from_slice(&value.to_le_bytes()[..4]);
                }
                _ => return Err(ModuleError::Relocation(kind.0)),
            }
        }
        let kind = match (section.role, section.relocations.len() as u32) {
            _ if section.size == 0 => return Ok(()),
            (Role::Alternatives, _) => {
                check_callbacks(section, self.file)?;
                Kind::Alternatives
            }
            (Role::Fixups, count) if section.size == 4 * count => Kind::ShortFixups,
            (Role::Fixups, count) if section.size == 6 * count => Kind::Fixups,
            (Role::Fixups, _) => return Err(Unwatchable("its table of fix-ups has a new form")),
            _ => return Ok(()),
        };
        self.tables.push((start..start + section.size, kind));
        Ok(())
    }

    /// Its exceptions, and the places that their operands index.
    pub fn exceptions(&self) -> Result<(Vec<Exception>, Vec<Place>), ModuleError> {
        let in_table = |offset| self.tables.iter().any(|(range, _)| range.contains(&offset));
        let inner = |room: &&Range<u32>| !room.is_empty() && room.start < self.placement.code_size;
        let stubs = self.placement.stubs.iter().filter(inner);
        let stubs = stubs.map(|room| (room.clone(), Kind::Stubs));
        let literals = self.lookalikes().filter(|range| !in_table(range.start));
        let runs = stubs.chain(self.tables.iter().cloned());
        let runs = runs.chain(literals.map(|range| (range, Kind::Literal)));
        let mut all = Vec::from_iter(runs.map(|(range, kind)| (range, kind, UNKNOWN)));
        for link in self.links.iter().filter(|link| !in_table(link.offset)) {
            let range = link.offset..link.offset + link.form.size();
            all.extend(self.kind_of(link)?.map(|kind| (range, kind, link.place)));
        }
        all.sort_by_key(|(range, ..)| range.start);

        let links_before = |offset| self.links.partition_point(|link| link.offset < offset);
        all.dedup_by(|(next, next_kind, _), (run, kind, _)| {
            let joins = kind == next_kind
                && match kind {
                    Kind::Literal => links_before(run.end) == links_before(next.start),
                    Kind::Relative | Kind::Stubs => run.end == next.start,
                    _ => false,
                };
            if joins {
                run.end = next.end;
            }
            joins
        });
        let is_aligned =
            |range: &Range<u32>| range.start >= CONSTANTS || range.start.is_multiple_of(4);
        if !all.is_sorted_by(|a, b| a.0.end <= b.0.start) || !all.iter().all(|it| is_aligned(&it.0))
        {
            return Err(Unwatchable("its relocations overlap or are out of line"));
        }
        let mut places = Vec::new();
        let exceptions = all.into_iter().map(|(range, kind, place)| {
            let mut operand = range.len() as u32;
            if let Kind::Field(_) = kind {
                operand = places.len() as u32;
                places.push(place);
            }
            Exception::new(range.start, kind, operand).ok_or(Malformed("it is too large"))
        });
        Ok((exceptions.collect::<Result<_, _>>()?, places))
    }

    /// The exception that `link` needs, if any.
    fn kind_of(&self, link: &Link) -> Result<Option<Kind>, ModuleError> {
        let Link { offset, place, .. } = *link;
        let in_code = offset < CONSTANTS;
        let is_usual = self.world.is_recognisable(place);
        let to_own_code = (place.owner, place.region) == (self.file.name, Region::Code as u32);
        let field = match link.form {
            Form::Field(field) => field,
            _ if in_code && to_own_code => return Ok(None),
            _ => return Err(Unwatchable("a short reference leads out of its code")),
        };
        Ok(match field {
            Field::Pointer if is_usual && !in_code && offset % 8 == 0 => None,
            Field::Relative if is_usual => Some(Kind::Relative),
            Field::Branch | Field::Page if is_usual && in_code => None,
            Field::Low12(_) if place.region < Region::PerCpu as u32 => None,
            _ => Some(Kind::Field(field)),
        })
    }

    /// The words and units that have the form of a reference, and no relocation.
    fn lookalikes(&self) -> impl Iterator<Item = Range<u32>> {
        let Placement {
            code_size, stubs, ..
        } = self.placement;
        let leaves = move |target: u64| {
            target >= (*code_size).into() || stubs.iter().any(|it| it.contains(&(target as u32)))
        };
        let words = (0..).step_by(4).zip(self.contents[0].as_chunks().0);
        let words = words.filter(move |&(offset, word): &(u32, _)| {
            let word = u32::from_le_bytes(*word);
            instruction::page_target(offset.into(), word).is_some()
                || instruction::branch_target(offset.into(), word).is_some_and(leaves)
        });
        let units = (CONSTANTS..).step_by(8).zip(self.contents[1].as_chunks().0);
        let units =
            units.filter(|(_, unit)| instruction::may_be_pointer(u64::from_le_bytes(**unit)));
        let all = (words.map(|(at, _)| at..at + 4)).chain(units.map(|(at, _)| at..at + 8));
        all.filter(|range| {
            let after = self.links.partition_point(|link| link.offset < range.end);
            let last = self.links[..after].last();
            last.is_none_or(|link| link.offset + link.form.size() <= range.start)
        })
    }

    /// Its patch sites, as the monitor will read them from Linux's tables.
    pub fn sites(&self) -> Result<Vec<Site>, ModuleError> {
        let mut sites = Vec::new();
        for table in &self.file.sections {
            // `None` for code that is freed once the module has started.
            let follow = |offset: u32| {
                let target = table.local_target(offset);
                let (section, offset) = target.ok_or(Malformed("a patch site is not its own"))?;
                let place = self.world.place(self.number, section, offset);
                Ok((place.region == Region::Code as u32).then_some(place.offset as u32))
            };
            if table.role == Role::JumpLabels {
                for entry in (0..table.size).step_by(JUMP_ENTRY_SIZE) {
                    if let (Some(offset), Some(target)) = (follow(entry)?, follow(entry + 4)?) {
                        let rule = integrity::branch(offset.into(), target.into());
                        sites.extend(rule.map(|rule| Site { offset, rule }));
                    }
                }
            } else if table.role == Role::Traceable {
                for entry in (0..table.size).step_by(8) {
                    if let Some(entry) = follow(entry)? {
                        let words = self.contents[0].as_chunks().0;
                        let third = words.get(entry as usize / 4 + 2);
                        let third = third.map_or(0, |&word| u32::from_le_bytes(word));
                        let pointers = self.world.loader.tracer_pointers;
                        sites.extend(Site::traceable(entry, third, pointers));
                    }
                }
            }
        }
        sites.sort_unstable_by_key(|site| (site.offset, site.rule));
        Ok(sites)
    }
}

/// An alternative may have a function make its replacement. Only one such function is known.
fn check_callbacks(table: &Section, file: &ModuleFile) -> Result<(), ModuleError> {
    let is_unknown = |relocation: &Relocation| match relocation.base {
        Base::Import(index) => *file.imports[index as usize].0 != *b"alt_cb_patch_nops",
        // The last byte of its entry is the size of the replacement.
        _ => {
            relocation.offset % 12 == 4
                && table.bytes.get(relocation.offset as usize + 7) == Some(&0)
        }
    };
    if table.relocations.iter().any(is_unknown) {
        return Err(Unwatchable("a function of its own patches its code"));
    }
    Ok(())
}
