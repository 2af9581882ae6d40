//! The settings of the `kernel-integrity` payload: a [`Header`], its [`Site`]s in rising order,
//! and the names of the modules that are expected.
//!
//! An *offset* counts from the start of [`Header::watched`], in physical and virtual addresses
//! alike. A *field* counts from the start of the structure that holds it.

mod patches;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::image::{PAGE, Span};
pub use patches::{Judgement, KPROBE, NOP, PatchTable, Site, branch, branch_target, call_target};

/// The version of these settings and of the payload's workspace. It is the payload's reference
/// format, so that neither `pack` nor a device pairs a payload with settings that it cannot read.
pub const VERSION: u32 = 3;
/// Opens a [`Header`].
pub const MAGIC: [u8; 8] = *b"BZKERNEL";
/// The workspace that the payload needs beyond a copy of the watched range. Whatever else it gets
/// holds copies of modules' code.
pub const WORKING_MEMORY: u64 = 1 << 20;
/// The most names of expected modules.
pub const MAX_EXPECTED_MODULES: usize = 256;

/// A module's name, padded with zeros.
pub type ModuleName = [u8; 56];

/// A check that can be left out. Code and read-only data are always checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The kernel's virtual addresses lead to the checked pages.
    Mappings,
    /// Each core's vector base, translation base and MMU controls.
    Registers,
    /// Loaded modules' code, and modules that are hidden.
    Modules,
    /// Executable memory that belongs to nothing known.
    ExecutableMemory,
    /// Processes that are hidden.
    Processes,
}

impl Check {
    /// Every one, with its name in a system file.
    pub const ALL: [(&str, Self); 5] = [
        ("mappings", Self::Mappings),
        ("registers", Self::Registers),
        ("modules", Self::Modules),
        ("executable-memory", Self::ExecutableMemory),
        ("processes", Self::Processes),
    ];

    /// Its name in a system file.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    /// Its bit in [`Header::checks`].
    pub fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// A way in which a healthy kernel gains or changes code, and which an intruder can use too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Hooks at the entries of functions.
    FunctionTracing,
    /// Breakpoints anywhere in code.
    Kprobes,
    /// Programs that the kernel compiles.
    Bpf,
    /// Loadable modules.
    Modules,
}

impl Feature {
    /// Every one, in the order of [`Header::permissions`].
    pub const ALL: [Self; 4] = [
        Self::FunctionTracing,
        Self::Kprobes,
        Self::Bpf,
        Self::Modules,
    ];
}

/// What follows when a [`Feature`] is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// A finding.
    Forbid,
    /// A notice.
    Report,
    /// Nothing.
    Allow,
}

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
    /// Likewise.
    pub lsm_hooks: LsmHooks,
}

impl Header {
    /// Whether `check` is to be made.
    pub fn makes(&self, check: Check) -> bool {
        self.checks & check.bit() != 0
    }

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
}

impl<'a> Settings<'a> {
    /// Reads `bytes`, which must be aligned to eight.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (sites, rest) = <[Site]>::ref_from_prefix_with_elems(rest, header.sites as _).ok()?;
        let expected_modules = <[ModuleName]>::ref_from_bytes(rest).ok()?;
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
        })
    }
}

/// Defines a structure of offsets, fields and constants.
macro_rules! layout {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }
    };
}

layout! {
    /// The offsets of the parts of kallsyms, which is itself read-only data.
    SymbolTable {
        /// How many symbols there are.
        count: u64,
        /// The offset of the first symbol, modulo 2^64.
        bias: u64,
        /// A 32-bit address for each symbol, in rising order.
        addresses: u64,
        /// What to add to each address for every one before it: 4 where an address counts from its
        /// own place in the table, as from Linux 7.0, and otherwise 0.
        step: u64,
        /// A length and that many tokens for each symbol.
        names: u64,
        /// The 32-bit position in `names` of every 256th symbol.
        markers: u64,
        /// The strings that tokens stand for.
        tokens: u64,
        /// The 16-bit position in `tokens` of each.
        token_index: u64,
    }
}

layout! {
    /// The task list and the table of process IDs.
    Processes {
        /// The offset of `init_task`, which heads the list.
        init_task: u64,
        /// The offset of the pointer to the table's root.
        table: u64,
        /// `task_struct.tasks`.
        list: u64,
        /// `task_struct.tgid`.
        id: u64,
        /// `task_struct.comm`.
        name: u64,
        /// `task_struct.__state`.
        state: u64,
        /// `task_struct.exit_state`.
        exit_state: u64,
        /// `task_struct.group_leader`.
        leader: u64,
        /// `task_struct.pid_links[PIDTYPE_TGID]`.
        pid_link: u64,
        /// `pid.tasks[PIDTYPE_TGID]`.
        pid_task: u64,
        /// `xa_node.shift`.
        node_shift: u64,
        /// `xa_node.slots`, of which there are 64.
        node_slots: u64,
    }
}

layout! {
    /// The fields of `module` that say where some of its code is.
    ModuleText {
        /// A pointer.
        base: u64,
        /// 32 bits.
        size: u64,
    }
}

layout! {
    /// The list of modules and the tree of their addresses. All zero if the kernel loads none.
    Modules {
        /// The offset of `modules`, which heads the list.
        head: u64,
        /// The offset of the tree's count of changes.
        sequence: u64,
        /// The offsets of the roots of the tree's two copies.
        roots: [u64; 2],
        /// `mod_tree_node.node.node`: its place in each copy.
        node_links: [u64; 2],
        /// `mod_tree_node.mod`.
        node_module: u64,
        /// `module.list`.
        list: u64,
        /// `module.state`.
        state: u64,
        /// `module.name`.
        name: u64,
        /// `module.mkobj.kobj.sd`.
        sysfs_node: u64,
        /// `kernfs_node.id`.
        sysfs_id: u64,
        /// The code that stays.
        text: ModuleText,
        /// The code that is freed once the module has started.
        init_text: ModuleText,
        /// `module.jump_entries` and `num_jump_entries`, or zeros.
        jump_labels: [u64; 2],
        /// `module.ftrace_callsites` and `num_ftrace_callsites`, or zeros.
        traceable: [u64; 2],
        /// `module.arch.ftrace_trampolines`.
        tracer_stubs: u64,
    }
}

layout! {
    /// Linux's record of the virtual memory that it has allocated, and for whom.
    Areas {
        /// The offset of the one tree's root, or else of the pointer to an array of trees.
        trees: u64,
        /// The offset of that array's 32-bit length, or 0 if there is one tree.
        count: u64,
        /// The size of the array's elements.
        stride: u64,
        /// The field of an element that holds its root.
        root: u64,
        /// `vmap_area.rb_node`.
        node: u64,
        /// `vmap_area.va_start`.
        start: u64,
        /// `vmap_area.va_end`.
        end: u64,
        /// `vmap_area.vm`.
        vm: u64,
        /// `vm_struct.caller`.
        caller: u64,
        /// For each [`Feature`], the offsets of the functions that allocate its code, then zeros.
        allocators: [[Span; 8]; 4],
    }
}

layout! {
    /// The stubs that BPF LSM programs attach to. All zero if the kernel cannot attach any.
    LsmHooks {
        /// Offsets that include every [`Site::LSM_CALL`].
        code: Span,
        /// `ftrace_ops.direct_call`.
        direct_call: u64,
    }
}
