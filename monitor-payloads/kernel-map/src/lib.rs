//! Works out what to watch in a stock arm64 Linux `Image`, from the file alone.
//!
//! The file is hostile. Whatever is inferred from it is confirmed a second way, and a kernel that
//! cannot be understood is refused: a wrong map would mean false alarms or unwatched code.
//!
//! Every position here is an offset from the Image's first byte, which holds whatever the load
//! address and KASLR turn out to be.

#![forbid(unsafe_code)]

// These two are open to the fuzzer, whose small kernel cannot get as far as its BTF.
#[doc(hidden)]
pub mod btf;
mod code;
#[doc(hidden)]
pub mod image;
mod jump_labels;
mod kallsyms;
mod landmarks;
mod layouts;
mod pointers;
mod tracing;
mod variables;

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, Check, Header, ModuleName, Permission, Site};
use zerocopy::{FromZeros, IntoBytes};

use crate::btf::Btf;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::pointers::Pointers;
use crate::tracing::Tracing;

/// Why a kernel cannot be watched, or cannot be given one of the checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error("cannot find the kernel's {0}; Linux 6.1 and 6.12 are known to work")]
    Unrecognised(&'static str),
    /// The kernel was built without an option.
    #[error("the kernel must be built with {0}")]
    Needs(&'static str),
    /// A structure is not as it is in the supported kernels.
    #[error(
        "the kernel's BTF has no `{0}` of the usual size; Linux 6.1 and 6.12 are known to work"
    )]
    Field(&'static str),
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

    /// Fills in what the optional checks need, and returns those that cannot be made.
    fn describe(&self, header: &mut Header) -> Vec<(Check, Error)> {
        if !self.image.has_small_pages() {
            let cause = Error::Needs("CONFIG_ARM64_4K_PAGES");
            return Check::ALL.map(|(_, check)| (check, cause)).into();
        }
        let btf = Btf::find(self.image);
        let btf = || btf.as_ref().map_err(|&cause| cause);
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
    untraceable: Option<Error>,
}

impl KernelMap {
    /// Analyses an uncompressed arm64 `Image`.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let image = Image::new(file)?;
        let symbols = Symbols::read(image)?;
        let watched = landmarks::sealed_range(image, &symbols)?;
        let mut kernel = Kernel {
            image,
            pointers: Pointers::new(image, watched.end()),
            code_size: symbols.require("_etext")? - watched.start,
            symbols,
            watched,
        };
        kernel.symbols.infer("swapper_pg_dir", watched.end());

        let tracing = Tracing::find(&kernel);
        let untraceable = tracing.as_ref().err().copied();
        let Tracing {
            mut sites,
            tracers,
            pointers,
        } = tracing.unwrap_or_default();
        if let Some(table) = jump_labels::Table::find(image, &kernel.symbols, watched)? {
            kernel
                .symbols
                .infer("__start___jump_table", table.span.start);
            kernel
                .symbols
                .infer("__stop___jump_table", table.span.end());
            sites.extend(table.sites(&kernel));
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
            ..Header::new_zeroed()
        };
        if let Some(table) = landmarks::system_call_table(&kernel) {
            kernel.symbols.infer("sys_call_table", table.start);
            header.system_calls = Span::new(kernel.offset(table.start), table.size);
        }
        Ok(Self {
            unavailable: kernel.describe(&mut header),
            symbols: kernel.symbols,
            header,
            sites,
            untraceable,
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

    /// Why function tracing cannot be told from tampering in this kernel, if that is so.
    pub fn untraceable(&self) -> Option<Error> {
        self.untraceable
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
