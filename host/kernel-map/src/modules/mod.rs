//! Makes the catalogue that loaded modules are judged by, from the modules' files.
//!
//! This does what Linux's loader does. `file` reads a module, `layout` gives its sections their
//! offsets, `link` resolves its symbols, and `load` relocates it in memory, where it is digested.
//! Each module is loaded at two sets of addresses, and gets a record only if both agree.
//!
//! The files are hostile. One that cannot be understood gets no record, and the caller is told why.

mod exports;
mod file;
mod layout;
mod link;
mod load;

use std::collections::{BTreeMap, HashMap};

use bartizan_module_digest::{Counts, Digester, Entry, Exception, Kind, Original, Place, Record};
use zerocopy::IntoBytes;

pub use self::file::ModuleFile;
use self::layout::Placement;
use self::link::{Linked, World};
use self::load::Distance;
use crate::error::Error;
use crate::image::Image;
use crate::kallsyms::Symbols;

/// Why a module's file gets no record.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ModuleError {
    /// It is no module, or is damaged.
    #[error("it is not an arm64 kernel module, since {0}")]
    Malformed(&'static str),
    /// Linux would refuse it for its `vermagic`.
    #[error("it was built for another kernel ({0})")]
    OtherKernel(String),
    /// Linux could not link it.
    #[error("it needs `{0}`, which neither the kernel nor a known module exports")]
    Unresolved(String),
    /// Its loads cannot be told from tampering.
    #[error("it has a relocation of type {0} that cannot be followed")]
    Relocation(u32),
    /// Likewise, for some other reason.
    #[error("its loads cannot be compared with it, since {0}")]
    Unwatchable(&'static str),
}

/// How one kernel loads modules.
pub struct Loader<'a> {
    /// Its `vermagic`.
    magic: &'a [u8],
    /// Each exported symbol's distance from the watched range.
    exports: HashMap<&'a [u8], i32>,
    /// The size of the Image in memory, from the watched range on.
    size: u64,
    /// How many stubs a module gets for calling tracers.
    tracer_stubs: u32,
    tracer_pointers: bool,
    /// Whether it makes room for a stub for each branch that may be out of reach.
    has_far_branches: bool,
    /// Whether it can work around erratum 843419 of the Cortex-A53, which changes the layout.
    knows_erratum: bool,
    /// Whether it keeps the modules' allocation tags in memory of their own.
    moves_tags: bool,
}

/// A module's record, before it is in a catalogue.
#[derive(PartialEq)]
struct Described {
    entry: Entry,
    exceptions: Vec<Exception>,
    places: Vec<Place>,
    originals: Vec<Original>,
}

/// A catalogue, and the files that it has no record of.
pub struct Catalogued {
    /// For [`KernelMap::settings`](crate::KernelMap::settings).
    pub bytes: Vec<u8>,
    /// By their indices.
    pub refused: Vec<(usize, ModuleError)>,
}

impl<'a> Loader<'a> {
    /// Rises whenever the same files may give another catalogue, so that none is kept in a cache.
    pub const VERSION: u32 = 2;

    pub(crate) fn new(
        image: Image<'a>,
        symbols: &Symbols,
        header: &bartizan_abi::integrity::Header,
    ) -> Result<Self, Error> {
        let has = |function| symbols.has_function(function);
        // Before Linux 6.5, which added the last two, only KASLR puts a module out of reach.
        let far = ["kaslr_init", "module_init_limits", "execmem_arch_setup"];
        Ok(Self {
            magic: exports::magic(image, header)?,
            exports: exports::find(image, header)?,
            size: header.modules.image_size,
            tracer_stubs: match header.tracers {
                _ if header.modules.tracer_stubs == 0 => 0,
                [plain, saving] if plain == saving => 1,
                _ => 2,
            },
            tracer_pointers: header.tracer_pointers != 0,
            has_far_branches: far.into_iter().any(has),
            knows_erratum: has("module_emit_veneer_for_adrp"),
            moves_tags: has("codetag_alloc_module_section"),
        })
    }

    /// Reads an uncompressed module, and keeps what its record needs.
    pub fn read(&self, file: &[u8]) -> Result<ModuleFile, ModuleError> {
        ModuleFile::parse(file, self)
    }

    /// Describes `files`. Of several with one name, a build for this very kernel wins, and then the
    /// last. If the CPU `may_have_erratum` 843419, each module may get a second record.
    pub fn catalogue(&self, files: &[ModuleFile], may_have_erratum: bool) -> Catalogued {
        let mut chosen = BTreeMap::<u64, usize>::new();
        for (index, file) in files.iter().enumerate() {
            let best = chosen.entry(file.name).or_insert(index);
            if file.is_for_this_build || !files[*best].is_for_this_build {
                *best = index;
            }
        }
        let modules = Vec::from_iter(chosen.values().map(|&index| &files[index]));
        let mut worlds = vec![World::new(self, &modules, false)];
        if may_have_erratum && self.knows_erratum {
            worlds.push(World::new(self, &modules, true));
        }

        let mut writer = Writer::default();
        let mut refused = Vec::new();
        for (number, &index) in chosen.values().enumerate() {
            let records = worlds.iter().map(|world| describe(world, number));
            match records.collect::<Result<Vec<_>, _>>() {
                Ok(mut records) => {
                    records.dedup();
                    records.into_iter().for_each(|record| writer.add(record));
                }
                Err(error) => refused.push((index, error)),
            }
        }
        let bytes = writer.finish();
        Catalogued { bytes, refused }
    }
}

fn describe(world: &World, number: usize) -> Result<Described, ModuleError> {
    const UNSTABLE: ModuleError = ModuleError::Unwatchable("its digest depends on its addresses");
    let linked = Linked::new(world, number)?;
    let (exceptions, places) = linked.exceptions()?;
    let sites = linked.sites()?;
    let Placement {
        code_size, sizes, ..
    } = *linked.placement;
    let entry = Entry {
        name: linked.file.name,
        digest: [0; _],
        code_size,
        constants_size: sizes[1],
        exceptions_end: 0,
        originals_end: 0,
    };
    let record = Record {
        entry: &entry,
        exceptions: &exceptions,
        originals: &[],
        places: &places,
    };
    let [near, far] = [Distance::Near, Distance::Far].map(|distance| {
        let loaded = linked.load(distance)?;
        let digester = Digester::new(&loaded, record);
        let mut scratch = vec![[0; 2]; record.alternatives()];
        let digest = digester.digest(&sites, &mut scratch).ok_or(UNSTABLE)?;
        let mut capabilities = Vec::from_iter(digester.capabilities());
        capabilities.sort_unstable();
        capabilities.dedup();
        let original = |capability| {
            let digest = digester.original(capability).ok_or(UNSTABLE)?;
            Ok(Original { capability, digest })
        };
        let originals = capabilities.into_iter().map(original);
        Ok((digest, originals.collect::<Result<Vec<_>, _>>()?))
    });
    let (digest, originals) = near?;
    if far? != (digest, originals.clone()) {
        return Err(UNSTABLE);
    }
    Ok(Described {
        entry: Entry { digest, ..entry },
        exceptions,
        places,
        originals,
    })
}

/// The arrays of a catalogue.
#[derive(Default)]
struct Writer {
    entries: Vec<Entry>,
    places: Vec<Place>,
    exceptions: Vec<Exception>,
    originals: Vec<Original>,
    indices: HashMap<Place, u32>,
}

impl Writer {
    /// Records must come in the order of their names.
    fn add(&mut self, record: Described) {
        for mut exception in record.exceptions {
            if let Some(kind @ Kind::Field(_)) = exception.kind() {
                let place = record.places[exception.operand() as usize];
                let index = *self.indices.entry(place).or_insert_with(|| {
                    self.places.push(place);
                    self.places.len() as u32 - 1
                });
                exception = Exception::new(exception.offset, kind, index)
                    .expect("so many places would not fit in memory with their relocations");
            }
            self.exceptions.push(exception);
        }
        self.originals.extend(record.originals);
        self.entries.push(Entry {
            exceptions_end: self.exceptions.len() as u32,
            originals_end: self.originals.len() as u32,
            ..record.entry
        });
    }

    fn finish(self) -> Vec<u8> {
        let counts = Counts {
            entries: self.entries.len() as u32,
            places: self.places.len() as u32,
            exceptions: self.exceptions.len() as u32,
            originals: self.originals.len() as u32,
        };
        let mut bytes = [
            counts.as_bytes(),
            self.entries.as_bytes(),
            self.places.as_bytes(),
            self.exceptions.as_bytes(),
            self.originals.as_bytes(),
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes
    }
}
