//! The settings of the `kernel-integrity` payload: a [`Header`], its [`Site`]s in rising order,
//! the names of the modules that are expected, and the catalogue of modules' files.
//!
//! An *offset* counts from the start of [`Header::watched`], in physical and virtual addresses
//! alike. A *field* counts from the start of the structure that holds it.

mod check;
mod feature;
mod layouts;
mod patches;
mod sites;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::{PAGE, Span};
use crate::boot::image::{Load, Protection};
pub use check::Check;
pub use feature::{Feature, Permission};
pub use layouts::{Areas, LsmHooks, ModuleText, Modules, Processes, SymbolTable};
pub use patches::{Judgement, KPROBE, NOP, PatchTable, Site, branch_target, call_target};
pub use sites::branch;

/// The version of these settings and of the payload's workspace. It is the payload's baseline
/// format, so that neither `pack` nor a device pairs a payload with settings that it cannot read.
pub const VERSION: u32 = 4;
/// Opens a [`Header`].
pub const MAGIC: [u8; 8] = *b"BZKERNEL";
/// The workspace that the payload needs beyond a copy of the watched range. Whatever else it gets
/// holds copies of modules' code and constants.
pub const WORKING_MEMORY: u64 = 1 << 20;
/// The most names of expected modules.
pub const MAX_EXPECTED_MODULES: usize = 256;

/// A module's name, padded with zeros.
pub type ModuleName = [u8; 56];

/// What to watch.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// How many [`Site`]s follow.
    pub sites: u32,
    /// How many names of expected modules follow those.
    pub expected_modules: u64,
    /// The kernel's code and read-only data: whole pages, at the watched domain's addresses. Its
    /// top-level page table comes next.
    pub watched: Span,
    /// How many bytes at its start are code.
    pub code_size: u32,
    /// The [`Check::bit`]s of the checks to make. A layout that none of them needs is zero.
    pub checks: u32,
    /// A [`Permission`] for each [`Feature`].
    pub permissions: [u8; 4],
    /// 1 if a pointer to its tracer lies before each traceable function, as from Linux 6.3.
    pub tracer_pointers: u32,
    /// The offsets of the routines that a traced function may call.
    pub tracers: [u32; 2],
    /// The offsets of the exception vectors, and of their three copies that resist Spectre.
    pub vectors: [u32; 2],
    /// The offsets of the system-call table, if it is known.
    pub system_calls: Span,
    /// For naming what has changed.
    pub symbols: SymbolTable,
    /// For [`Check::Processes`].
    pub processes: Processes,
    /// For [`Check::Modules`].
    pub modules: Modules,
    /// For [`Check::ExecutableMemory`].
    pub areas: Areas,
    /// For [`Check::ExecutableMemory`] too.
    pub lsm_hooks: LsmHooks,
}

impl Header {
    /// What the system file says of `feature`.
    pub fn permission(&self, feature: Feature) -> Permission {
        match self.permissions[feature as usize] {
            code if code == Permission::Allow as u8 => Permission::Allow,
            code if code == Permission::Report as u8 => Permission::Report,
            _ => Permission::Forbid,
        }
    }
}

/// Settings that have been checked: whole pages, with sites that are aligned, sorted and in code.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// What to watch.
    pub header: &'a Header,
    /// What its words may hold.
    pub patches: PatchTable<'a>,
    /// Modules that may each be loaded once, whatever the permission.
    pub expected_modules: &'a [ModuleName],
    /// For [`Check::ModuleFiles`]. The crate `bartizan-module-digest` defines its format.
    pub catalogue: &'a [u8],
}

impl<'a> Settings<'a> {
    /// Reads `bytes`, which must be aligned to eight.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (sites, rest) = <[Site]>::ref_from_prefix_with_elems(rest, header.sites as _).ok()?;
        let (expected_modules, catalogue) =
            <[ModuleName]>::ref_from_prefix_with_elems(rest, header.expected_modules as _).ok()?;
        let Span { start, size } = header.watched;
        let placed = |site: &Site| site.offset.is_multiple_of(4) && site.offset < header.code_size;
        let sound = (header.magic, header.version) == (MAGIC, VERSION)
            && (start | size).is_multiple_of(PAGE)
            && start.checked_add(size) > Some(start)
            && (header.code_size.into()..1 << 31).contains(&size)
            && sites.iter().all(placed)
            && sites.is_sorted_by(|a, b| a.offset < b.offset)
            && expected_modules.len() <= MAX_EXPECTED_MODULES;
        let [first, second] = header.tracers.map(i64::from);
        let patches = PatchTable {
            sites,
            code_size: header.code_size,
            tracers: [first, second, first, second],
            direct_calls: header.tracer_pointers != 0,
        };
        sound.then_some(Self {
            header,
            patches,
            expected_modules,
            catalogue,
        })
    }

    /// What the hypervisor is told of them, if they are the whole of `load`.
    pub fn protection(&self, load: Load) -> Protection {
        let sites = load.file.start + size_of::<Header>() as u64;
        let bit = |feature| {
            u16::from(self.header.permission(feature) != Permission::Forbid) << feature as u16
        };
        Protection {
            settings: Span::new(load.guest, load.file.size),
            pages: self.header.watched,
            sites: Span::new(sites, size_of_val(self.patches.sites) as u64),
            tracers: self.patches.tracers,
            code_size: self.patches.code_size,
            direct_calls: self.patches.direct_calls.into(),
            features: Feature::ALL.into_iter().map(bit).sum(),
        }
    }
}
