//! The words that the function tracer rewrites.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{NOP, Site};

use crate::code::References;
use crate::{Error, Kernel};

const UNRECOGNISED: Error = Error::Unrecognised("table of traceable functions");

#[derive(Debug, Default)]
pub struct Tracing {
    pub sites: Vec<Site>,
    pub tracers: [u32; 2],
    /// Whether each function has a pointer to its tracer.
    pub pointers: bool,
}

impl Tracing {
    /// Finds the sites, of which a kernel without `CONFIG_FUNCTION_TRACER` has none.
    ///
    /// Their table is the longest run of pointers to NOPs whose two ends `ftrace_init` refers to.
    pub fn find(kernel: &Kernel) -> Result<Self, Error> {
        let Kernel { image, symbols, .. } = kernel;
        let Some(init) = symbols.extent("ftrace_init") else {
            return Ok(Self::default());
        };
        let hook = symbols.get("ftrace_call");
        let pointers = hook.is_none();
        let sites_of = |entry: u64| {
            let function = u32::try_from(kernel.pointers.get(entry)?).ok()?;
            let third = image.u32(u64::from(function) + 8)?;
            let sites = || Site::traceable(function, third, pointers);
            let is_nop = |site: Site| image.u32(site.offset.into()) == Some(NOP);
            // The entries of functions that the linker dropped lead to 0.
            (function == 0 || sites().all(is_nop)).then(sites)
        };
        let entries = |table: Span| (table.start..table.end()).step_by(8);

        let mut bounds = References::of(*image, init).addresses;
        bounds.retain(|&at| at >= kernel.watched.end());
        bounds.sort_unstable();
        bounds.dedup();
        let table = (bounds.iter().take(32))
            .map(|&start| {
                let run = (start..).step_by(8).map_while(sites_of).count();
                Span::new(start, 8 * run as u64)
            })
            .filter(|table| table.size > 0 && bounds.contains(&table.end()))
            .max_by_key(|table| table.size)
            .filter(|table| symbols.agrees("__start_mcount_loc", table.start))
            .ok_or(UNRECOGNISED)?;

        let hook = hook.map(|at| Site {
            offset: at as u32,
            rule: Site::HOOK_CALL,
        });
        // The rest are in code that is freed after boot.
        let in_code = |site: Site| {
            let offset = kernel.in_code(site.offset.into())?;
            Some(Site { offset, ..site })
        };
        let sites = entries(table).filter_map(sites_of).flatten().chain(hook);
        let tracer = |name| kernel.in_code(symbols.get(name)?);
        let plain = tracer("ftrace_caller").ok_or(Error::MissingSymbol("ftrace_caller"))?;
        Ok(Self {
            sites: sites.filter_map(in_code).collect(),
            tracers: [plain, tracer("ftrace_regs_caller").unwrap_or(plain)],
            pointers,
        })
    }
}
