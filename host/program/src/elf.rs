//! Reads the loadable segments of an AArch64 ELF file, trusting none of its numbers.

use bartizan_abi::control;
use bartizan_abi::image::{ADDRESS_LIMIT, Load, Span};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::error::{Result, error};

/// Far more than any linker makes, and few enough to check each against the rest.
const MAX_SEGMENTS: usize = 256;
/// Likewise, and few enough that names which share the file's bytes cannot expand it much.
const MAX_SECTIONS: usize = 4096;
const MAX_SECTION_NAME: usize = 256;

/// An executable, by physical address.
#[derive(Clone, Debug)]
pub struct Elf {
    /// Its first instruction.
    pub entry: u64,
    /// In rising order. There is at least one, and no two overlap.
    pub segments: Vec<Segment>,
    /// Those that take memory. Loading needs none, so a damaged table of them counts as empty.
    pub sections: Vec<Section>,
}

/// A named part of a segment.
#[derive(Clone, Debug)]
pub struct Section {
    /// Its name, such as `.text`.
    pub name: String,
    /// Its physical addresses.
    pub loaded: Span,
    /// Its virtual addresses.
    pub linked: Span,
}

/// A range of memory, and the bytes that it starts with. The rest of it is zero.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Where it goes.
    pub memory: Span,
    /// No more than fit.
    pub bytes: Vec<u8>,
}

impl Elf {
    /// Its bytes end to end, and where they go, in as few pieces as the hypervisor takes in a download.
    /// What is only zeroed needs no load, since all RAM is scrubbed.
    pub fn packed(&self) -> (Vec<u8>, Vec<Load>) {
        let filled = || self.segments.iter().filter(|it| !it.bytes.is_empty());
        let mut spans =
            Vec::from_iter(filled().map(|it| Span::new(it.memory.start, it.bytes.len() as u64)));
        while spans.len() > control::MAX_SEGMENTS {
            let gap = |&at: &usize| spans[at].start - spans[at - 1].end();
            let at = (1..spans.len()).min_by_key(gap).unwrap_or(1);
            spans[at - 1].size = spans.remove(at).end() - spans[at - 1].start;
        }
        let mut bytes = Vec::new();
        let mut loads = Vec::new();
        for span in spans {
            let guest = span.start;
            let file = Span::new(bytes.len() as u64, span.size);
            loads.push(Load { guest, file });
            for segment in filled().filter(|it| (guest..span.end()).contains(&it.memory.start)) {
                bytes.resize((file.start + segment.memory.start - guest) as usize, 0);
                bytes.extend(&segment.bytes);
            }
        }
        (bytes, loads)
    }

    /// Reads and checks a whole file.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let damaged = |cause| error!("it is a damaged ELF file ({cause})");
        let foreign = || {
            error!("it is an ELF file, but not for little-endian AArch64")
                .help("build it for a target such as aarch64-unknown-none")
        };
        if file.len() > 5 && file[4..6] != [2, 1] {
            return Err(foreign());
        }
        let header = FileHeader64::<Le>::parse(file).map_err(damaged)?;
        if header.e_machine(Le) != elf::EM_AARCH64 {
            return Err(foreign());
        }

        let mut loadable = Vec::new();
        for segment in header.program_headers(Le, file).map_err(damaged)? {
            if segment.p_type(Le) == elf::PT_INTERP {
                return Err(error!(
                    "it is a program for an operating system, not a kernel"
                ));
            }
            if segment.p_type(Le) == elf::PT_LOAD && segment.p_memsz(Le) > 0 {
                loadable.push(segment);
            }
        }
        if loadable.is_empty() {
            return Err(error!("it is an ELF file with nothing to load").help("link it first"));
        }
        if loadable.len() > MAX_SEGMENTS {
            return Err(error!("it has more than {MAX_SEGMENTS} segments"));
        }
        loadable.sort_by_key(|segment| segment.p_paddr(Le));

        let mut segments: Vec<Segment> = Vec::new();
        let mut unread = file.len();
        for segment in &loadable {
            let memory = Span::new(segment.p_paddr(Le), segment.p_memsz(Le));
            let wrong = |how| error!("its segment at {:#x} {how}", memory.start);
            let bytes = segment.data(Le, file).ok();
            let bytes = bytes.ok_or_else(|| wrong("runs past the end of the file"))?;
            if bytes.len() as u64 > memory.size {
                return Err(wrong("is larger in the file than in memory"));
            }
            if memory.end() > ADDRESS_LIMIT {
                return Err(wrong("lies beyond any physical address").help(
                    "for Linux, give its Image; a vmlinux goes in the monitor's `debug_info`",
                ));
            }
            if segments.last().is_some_and(|s| s.memory.overlaps(memory)) {
                return Err(wrong("overlaps the one before it"));
            }
            // Segments that shared the file's bytes could expand it without bound.
            unread = (unread.checked_sub(bytes.len()))
                .ok_or_else(|| wrong("repeats the bytes of another"))?;
            let bytes = bytes.to_vec();
            segments.push(Segment { memory, bytes });
        }

        // The guest starts with its MMU off, so an entry point that is virtual is translated.
        let entry = header.e_entry(Le);
        let locate = |base: fn(&elf::ProgramHeader64<Le>, Le) -> u64| {
            loadable.iter().find_map(|segment| {
                let offset = entry.checked_sub(base(segment, Le))?;
                (offset < segment.p_filesz(Le)).then(|| segment.p_paddr(Le) + offset)
            })
        };
        let physical = locate(ProgramHeader::p_vaddr).or_else(|| locate(ProgramHeader::p_paddr));
        match physical {
            Some(entry) if entry.is_multiple_of(4) => Ok(Self {
                entry,
                segments,
                sections: sections(header, file, &loadable).unwrap_or_default(),
            }),
            _ => Err(error!(
                "its entry point, {entry:#x}, is not one of its instructions"
            )),
        }
    }

    /// From the start of the first segment to the end of the last.
    pub fn extent(&self) -> Span {
        let start = self.segments[0].memory.start;
        let last = &self.segments[self.segments.len() - 1];
        Span::new(start, last.memory.end() - start)
    }
}

fn sections(
    header: &FileHeader64<Le>,
    file: &[u8],
    loadable: &[&elf::ProgramHeader64<Le>],
) -> Option<Vec<Section>> {
    let table = header.sections(Le, file).ok()?;
    let locate = |section: &elf::SectionHeader64<Le>| {
        let linked = Span::new(section.sh_addr(Le), section.sh_size(Le));
        let holds = |s: &&&elf::ProgramHeader64<Le>| {
            Span::new(s.p_vaddr(Le), s.p_memsz(Le)).contains(linked)
        };
        let segment = loadable.iter().find(holds)?;
        let start = segment.p_paddr(Le) + (linked.start - segment.p_vaddr(Le));
        let name = table.section_name(Le, section).ok()?;
        (name.len() <= MAX_SECTION_NAME).then(|| Section {
            name: String::from_utf8_lossy(name).into_owned(),
            loaded: Span::new(start, linked.size),
            linked,
        })
    };
    let takes_memory = |s: &&elf::SectionHeader64<Le>| s.sh_flags(Le).contains(elf::SHF_ALLOC);
    let sections = table.iter().take(MAX_SECTIONS).filter(takes_memory);
    Some(sections.filter_map(locate).collect())
}
