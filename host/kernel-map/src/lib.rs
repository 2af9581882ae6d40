//! Works out what to watch in a stock arm64 Linux `Image`, from the file alone if it has BTF.
//!
//! The file is hostile. Whatever is inferred from it is confirmed a second way, and a kernel that
//! cannot be understood is refused: a wrong map would mean false alarms or unwatched code.
//!
//! Every position here is an offset from the Image's first byte, which holds whatever the load
//! address and KASLR turn out to be.

#![forbid(unsafe_code)]

mod allocators;
mod code;
mod debug_info;
mod dwarf;
// This and `types` are open to the fuzzer, whose small kernel cannot get as far as its BTF.
#[doc(hidden)]
pub mod image;
mod jump_labels;
mod kallsyms;
mod landmarks;
mod layouts;
mod pointers;
#[cfg(feature = "synthetic")]
#[doc(hidden)]
pub mod synthetic;
mod tables;
mod tracing;
#[doc(hidden)]
pub mod types;
mod variables;

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, Check, Header, LsmHooks, ModuleName, Permission, Site};
use zerocopy::{FromZeros, IntoBytes};

use crate::code::References;
pub use crate::debug_info::DebugInfo;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::pointers::Pointers;
use crate::tracing::Tracing;
use crate::types::Types;

/// Why a kernel cannot be watched, or cannot be given one of the checks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file has no arm64 Linux header.
    #[error("not an uncompressed, little-endian arm64 Linux Image")]
    NotAnImage,
    /// The file has no symbol table that holds together.
    #[error("no symbol table found: the kernel must be whole and built with CONFIG_KALLSYMS")]
    NoSymbols,
    /// The symbol table lacks something that every supported kernel has.
    #[error("the kernel has no symbol `{0}`")]
    MissingSymbol(&'static str),
    /// Something is not where, or not what, the symbols imply.
    #[error("cannot find the kernel's {0}")]
    Unrecognised(&'static str),
    /// A variable is neither in the symbol table nor to be told from the code that uses it.
    #[error("cannot find the variable `{0}`, which a kernel built with CONFIG_KALLSYMS_ALL lists")]
    Unlisted(&'static str),
    /// A word that the map says Linux patches holds something that it could not have patched.
    #[error("the {kind} at {place} holds {word:#010x}, which no such site may hold")]
    Site {
        /// What sort of site it is.
        kind: &'static str,
        /// Its symbol and offset.
        place: String,
        /// What the Image has there.
        word: u32,
    },
    /// The kernel changes itself in a way that cannot be told from tampering.
    #[error("{0} cannot be told from tampering")]
    Unwatchable(&'static str),
    /// The kernel was built without an option.
    #[error("the kernel must be built with {0}")]
    Needs(&'static str),
    /// A structure is not as it is in the supported kernels.
    #[error("the kernel's types have no `{0}` of the usual size")]
    Field(&'static str),
    /// Nothing describes the kernel's structures.
    #[error("the kernel was built without CONFIG_DEBUG_INFO_BTF")]
    NoTypes,
    /// A file cannot serve as [`DebugInfo`].
    #[error("{0}")]
    DebugInfo(&'static str),
    /// The [`DebugInfo`] is not this Image's.
    #[error("its `debug_info` is from another build, since {0}")]
    OtherKernel(&'static str),
}

/// What a system file asks of `kernel-integrity`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// For each of [`Feature::ALL`](integrity::Feature::ALL).
    pub permissions: [Permission; 4],
    /// The checks that are not to be made.
    pub skipped: Vec<Check>,
    /// Modules that may each be loaded once, whatever the permission.
    pub expected_modules: Vec<ModuleName>,
}

impl Default for Rules {
    /// Allows what an ordinary system does unasked, and forbids what only a person would start.
    fn default() -> Self {
        use Permission::{Allow, Forbid};
        Self {
            permissions: [Forbid, Forbid, Allow, Allow],
            skipped: Vec::new(),
            expected_modules: Vec::new(),
        }
    }
}

/// What every part of the analysis starts from.
struct Kernel<'a> {
    image: Image<'a>,
    symbols: Symbols,
    pointers: Pointers<'a>,
    watched: Span,
    code_size: u64,
    /// Where the code starts that is freed after boot.
    init: u64,
}

impl Kernel<'_> {
    /// A position in the Image, as the settings count it.
    fn offset(&self, at: u64) -> u64 {
        at.wrapping_sub(self.watched.start)
    }

    /// Likewise, if it is an instruction of the watched code.
    fn in_code(&self, at: u64) -> Option<u32> {
        let offset = self.offset(at);
        (offset < self.code_size && offset.is_multiple_of(4)).then_some(offset as u32)
    }

    /// Whether `at` could be an instruction, of the watched code or of what is freed after boot.
    fn is_instruction(&self, at: u64) -> bool {
        let is_init = at.is_multiple_of(4) && (self.init..self.image.len()).contains(&at);
        is_init || self.in_code(at).is_some()
    }

    /// What the functions with these names refer to.
    fn references(&self, names: &[&str]) -> References {
        References::of(self.image, &self.symbols.functions(names))
    }

    /// Proves a part of the map: the site at `at` must hold a word that it may hold.
    fn prove(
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

    /// Fills in what the optional checks need, and returns those that cannot be made.
    fn describe(&self, btf: &Result<Types, Error>, header: &mut Header) -> Vec<(Check, Error)> {
        if !self.image.has_small_pages() {
            let cause = Error::Needs("CONFIG_ARM64_4K_PAGES");
            return Check::ALL.map(|(_, check)| (check, cause.clone())).into();
        }
        let btf = || btf.as_ref().map_err(Error::clone);
        let mut describe = |check| {
            match check {
                Check::Mappings => {}
                Check::Registers => header.vectors = landmarks::vectors(self)?,
                Check::Modules if !layouts::loads_modules(self) => {}
                Check::Modules => header.modules = layouts::modules(self, btf()?)?,
                Check::ExecutableMemory => header.areas = layouts::areas(self, btf()?)?,
                Check::Processes => header.processes = layouts::processes(self, btf()?)?,
            }
            Ok(())
        };
        let failure = |(_, check)| Some((check, describe(check).err()?));
        Check::ALL.into_iter().filter_map(failure).collect()
    }
}

/// What a kernel never changes once it has booted, the exceptions, and where it keeps its records.
#[derive(Debug)]
pub struct KernelMap {
    symbols: Symbols,
    /// For a kernel that is loaded at 0.
    header: Header,
    sites: Vec<Site>,
    unavailable: Vec<(Check, Error)>,
}

impl KernelMap {
    /// Analyses an uncompressed arm64 `Image`.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        Self::parse_with(file, None)
    }

    /// Likewise, with a file that has the types and variables that the Image may lack.
    pub fn parse_with(file: &[u8], debug_info: Option<&DebugInfo>) -> Result<Self, Error> {
        let image = Image::new(file)?;
        let mut symbols = Symbols::read(image)?;
        if let Some(debug_info) = debug_info {
            for (name, at) in debug_info.symbols_of(image)? {
                symbols.infer(name, at);
            }
        }
        let watched = landmarks::sealed_range(image, &symbols)?;
        let mut kernel = Kernel {
            image,
            pointers: Pointers::new(image, watched.end()),
            code_size: symbols.require("_etext")? - watched.start,
            init: symbols.require("_sinittext")?,
            symbols,
            watched,
        };
        kernel.symbols.infer("swapper_pg_dir", watched.end());

        // Each is a pointer among the constants, which Linux may aim at any function.
        if kernel.symbols.has_function("arch_static_call_transform") {
            return Err(Error::Unwatchable("the static calls of CONFIG_CFI"));
        }

        let btf = debug_info.map_or_else(|| Types::find(image), DebugInfo::types);
        let mut tracing = Tracing::find(&kernel)?;
        let lsm_hooks = match &btf {
            // Only a kernel that can call BPF from a traced function can attach an LSM program.
            Ok(btf) if kernel.symbols.has_function("call_direct_funcs") => LsmHooks {
                code: tracing.mark_lsm_hooks(&kernel),
                direct_call: btf.field("ftrace_ops.direct_call", 8)?,
            },
            // A lack of types is reported below, with the check that follows the hooks.
            _ => LsmHooks::new_zeroed(),
        };
        let Tracing {
            mut sites,
            tracers,
            pointers,
        } = tracing;
        if let Some((table, labels)) = jump_labels::find(&kernel)? {
            let [start, end] = jump_labels::TABLE.bounds;
            kernel.symbols.infer(start, table.start);
            kernel.symbols.infer(end, table.end());
            sites.extend(labels);
        }
        sites.sort_unstable_by_key(|site| site.offset);
        if !sites.is_sorted_by(|a, b| a.offset < b.offset) {
            return Err(Error::Unrecognised("patch sites"));
        }

        let mut header = Header {
            magic: integrity::MAGIC,
            version: integrity::VERSION,
            sites: sites.len() as u32,
            watched,
            code_size: kernel.code_size as u32,
            tracer_pointers: pointers.into(),
            tracers,
            symbols: kernel.symbols.table(watched.start),
            lsm_hooks,
            ..Header::new_zeroed()
        };
        if let Some(table) = landmarks::system_call_table(&kernel) {
            kernel.symbols.infer("sys_call_table", table.start);
            header.system_calls = Span::new(kernel.offset(table.start), table.size);
        }
        let unavailable = kernel.describe(&btf, &mut header);
        // Giving up one check would leave the others with the wrong layouts.
        if debug_info.is_some_and(DebugInfo::is_btf_alone)
            && unavailable.contains(&(Check::Processes, layouts::NO_TASK_LIST))
        {
            return Err(Error::OtherKernel(
                "the Image's first task has another layout",
            ));
        }
        Ok(Self {
            unavailable,
            symbols: kernel.symbols,
            header,
            sites,
        })
    }

    /// The offset of a symbol, or of the first if several share the name.
    ///
    /// A kernel without `CONFIG_KALLSYMS_ALL` lists only its code. `sys_call_table`,
    /// `swapper_pg_dir` and the jump table's bounds are known even then.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.get(name)
    }

    /// The offsets of the code and read-only data: whole pages.
    pub fn watched(&self) -> Span {
        self.header.watched
    }

    /// The words in [`Self::watched`] that a healthy kernel rewrites, in rising order.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The checks that this kernel cannot be given, and why.
    pub fn unavailable(&self) -> &[(Check, Error)] {
        &self.unavailable
    }

    /// The start of the settings, when the Image is loaded at `address`. It asks for every check
    /// that is available and not skipped.
    pub fn header(&self, address: u64, rules: &Rules) -> Header {
        let mut header = self.header;
        header.watched.start = address.saturating_add(header.watched.start);
        header.permissions = rules.permissions.map(|permission| permission as u8);
        for (_, check) in Check::ALL {
            let is_available = self.unavailable.iter().all(|(other, _)| *other != check);
            if is_available && !rules.skipped.contains(&check) {
                header.checks |= check.bit();
            }
        }
        header
    }

    /// The settings for `kernel-integrity`, when the Image is loaded at `address`.
    pub fn settings(&self, address: u64, rules: &Rules) -> Vec<u8> {
        let (header, modules) = (self.header(address, rules), &rules.expected_modules);
        [header.as_bytes(), self.sites.as_bytes(), modules.as_bytes()].concat()
    }

    /// The least workspace that `kernel-integrity` needs for this kernel, in bytes.
    pub fn workspace(&self) -> u64 {
        self.watched().size + integrity::WORKING_MEMORY
    }
}
