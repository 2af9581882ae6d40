//! Runs the analysis of a kernel, and turns the result into the settings of `kernel-integrity`.
//!
//! A kernel whose code cannot be watched is refused. One that only lacks what an optional check
//! needs is accepted, and the map lists that check as unavailable.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, Check, Header, LsmHooks, Site};
use zerocopy::{FromZeros, IntoBytes};

use crate::debug_info::DebugInfo;
use crate::error::Error;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::kernel::Kernel;
use crate::modules::Loader;
use crate::pointers::Pointers;
use crate::rules::Rules;
use crate::tracing::Tracing;
use crate::types::Types;
use crate::{hooks, jump_labels, landmarks, layouts};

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
        let unavailable = describe_checks(&kernel, &btf, &mut header);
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

    /// Has the settings permit the measurer's hooks, and require them. `file` is the Image that was
    /// parsed.
    pub fn expect_measurer(&mut self, file: &[u8]) -> Result<(), Error> {
        let start = |name| {
            let offset = (self.symbols.require(name)?).wrapping_sub(self.header.watched.start);
            let is_code = offset < self.header.code_size.into();
            (is_code.then_some(offset as u32)).ok_or(Error::MissingSymbol(name))
        };
        for own in hooks::sites(file, start, &self.sites)? {
            match (self.sites).binary_search_by_key(&own.offset, |site| site.offset) {
                Ok(index) if own.rule & Site::MEASURER != 0 => self.sites[index] = own,
                Ok(_) => return Err(Error::Unrecognised("place for the measurer's kprobe")),
                Err(index) => self.sites.insert(index, own),
            }
        }
        self.header.sites = self.sites.len() as u32;
        Ok(())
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
        header.expected_modules = rules.expected_modules.len() as u64;
        for (_, check) in Check::ALL {
            let is_available = self.unavailable.iter().all(|(other, _)| *other != check);
            if is_available && !rules.skips(check) {
                header.checks |= check.bit();
            }
        }
        header
    }

    /// The settings for `kernel-integrity`, when the Image is loaded at `address`. The catalogue
    /// of modules is to follow.
    pub fn settings(&self, address: u64, rules: &Rules) -> Vec<u8> {
        let header = self.header(address, rules);
        let modules = &rules.expected_modules;
        [header.as_bytes(), self.sites.as_bytes(), modules.as_bytes()].concat()
    }

    /// Whether the kernel can load modules, and they can be checked.
    pub fn has_modules(&self) -> bool {
        self.header.modules.head != 0
    }

    /// What makes the catalogue of its modules. `file` is the Image that was parsed.
    pub fn loader<'a>(&self, file: &'a [u8]) -> Result<Loader<'a>, Error> {
        Loader::new(Image::new(file)?, &self.symbols, &self.header)
    }

    /// The least workspace that `kernel-integrity` needs for this kernel, in bytes.
    pub fn workspace(&self) -> u64 {
        self.watched().size + integrity::WORKING_MEMORY
    }
}

/// Fills in what the optional checks need, and returns those that cannot be made.
fn describe_checks(
    kernel: &Kernel,
    btf: &Result<Types, Error>,
    header: &mut Header,
) -> Vec<(Check, Error)> {
    if !kernel.image.has_small_pages() {
        let cause = Error::Needs("CONFIG_ARM64_4K_PAGES");
        let checks = Check::ALL
            .into_iter()
            .filter(|it| it.1 != Check::ModuleFiles);
        return checks.map(|(_, check)| (check, cause.clone())).collect();
    }
    let btf = || btf.as_ref().map_err(Error::clone);
    let mut describe = |check| {
        match check {
            Check::Mappings | Check::ModuleFiles => {}
            Check::Registers => header.vectors = landmarks::vectors(kernel)?,
            Check::Modules if !layouts::loads_modules(kernel) => {}
            Check::Modules => header.modules = layouts::modules(kernel, btf()?)?,
            Check::ExecutableMemory => header.areas = layouts::areas(kernel, btf()?)?,
            Check::Processes => header.processes = layouts::processes(kernel, btf()?)?,
        }
        Ok(())
    };
    let failure = |(_, check)| Some((check, describe(check).err()?));
    Check::ALL.into_iter().filter_map(failure).collect()
}
