//! The words that the function tracer rewrites.
//!
//! The monitor lets these words change, so each must first be seen to hold what such a site holds.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, NOP, Site};

use crate::code::{Xrefs, call_target};
use crate::error::Error;
use crate::kernel::Kernel;
use crate::tables::Table;

const TABLE: Table = Table {
    title: "table of traceable functions",
    bounds: ["__start_mcount_loc", "__stop_mcount_loc"],
    reader: "ftrace_init",
    entry_size: 8,
};

/// What the function tracer may rewrite in a kernel.
#[derive(Debug, Default)]
pub struct Tracing {
    pub sites: Vec<Site>,
    /// The offsets of `ftrace_caller` and `ftrace_regs_caller`, which a traced function calls.
    pub tracers: [u32; 2],
    /// Whether each function has a pointer to its tracer.
    pub pointers: bool,
}

impl Tracing {
    /// Finds the sites, of which a kernel without `CONFIG_DYNAMIC_FTRACE` has none.
    pub fn find(kernel: &Kernel) -> Result<Self, Error> {
        let Kernel { image, symbols, .. } = kernel;
        // The build zeroes the entries of functions that it dropped, and Linux skips those.
        let is_entry = |at| match kernel.pointers.get(at) {
            Some(function) => function == 0 || kernel.is_instruction(function),
            None => kernel.pointers.is_null(at),
        };
        let Some(table) = TABLE.find(kernel, is_entry)? else {
            return Ok(Self::default());
        };
        let entries = (table.start..table.end()).step_by(8);
        let entries = entries.filter_map(|at| kernel.pointers.get(at));
        let entries = Vec::from_iter(entries.filter(|&entry| entry != 0));

        let pointers = has_pointers(kernel, &entries)?;
        let mut sites = Vec::new();
        for entry in entries {
            let third = image.u32(entry + 8).unwrap_or_default();
            for site in Site::traceable(entry as u32, third, pointers) {
                kernel.prove("tracer's site", site.offset.into(), |word| word == NOP)?;
                sites.push(site);
            }
        }
        sites.extend(in_the_tracer(kernel)?);

        // The rest are in code that is freed after boot.
        let in_code = |site: Site| {
            let offset = kernel.in_code(site.offset.into())?;
            Some(Site { offset, ..site })
        };
        let tracer = |name| kernel.in_code(symbols.get(name)?);
        let plain = tracer("ftrace_caller").ok_or(Error::MissingSymbol("ftrace_caller"))?;
        Ok(Self {
            sites: sites.into_iter().filter_map(in_code).collect(),
            tracers: [plain, tracer("ftrace_regs_caller").unwrap_or(plain)],
            pointers,
        })
    }

    /// Marks the sites of the stubs that BPF LSM programs attach to, and returns the offsets that
    /// include their calls.
    ///
    /// A stub is called `bpf_lsm_HOOK`, and only returns a constant. The other functions with that
    /// prefix do real work, and so refer to data or call something.
    pub fn mark_lsm_hooks(&mut self, kernel: &Kernel) -> Span {
        const LONGEST_STUB: u64 = 64;
        let mut stubs = (kernel.symbols).functions_where(|name| name.starts_with("bpf_lsm_"));
        stubs.retain(|&stub| {
            let xrefs = || Xrefs::of(kernel.image, &[stub]);
            stub.size <= LONGEST_STUB && xrefs().pages.is_empty() && xrefs().calls.is_empty()
        });
        let sites = &mut self.sites;
        sites.sort_unstable_by_key(|site| site.offset);
        let mut calls = Vec::new();
        for stub in stubs {
            // The pointer lies before its function, and the call within the first three words.
            let start = kernel.offset(stub.start);
            let from = sites.partition_point(|site| u64::from(site.offset) + 8 < start);
            if let [low, high, call, ..] = &mut sites[from..]
                && (u64::from(low.offset) + 8, low.rule) == (start, Site::POINTER_LOW)
            {
                calls.push(u64::from(call.offset));
                for site in [low, high, call] {
                    site.rule |= Site::LSM;
                }
            }
        }
        let ends = calls.first().zip(calls.last());
        ends.map_or(Span::new(0, 0), |(&first, &last)| {
            Span::new(first, last + 4 - first)
        })
    }
}

/// Whether the entries lead to a pointer that lies before each function, rather than into it.
///
/// Both layouts start with NOPs, so only the symbols tell them apart. The tracer must agree: with
/// no pointer to follow, it has a call of its own to patch.
fn has_pointers(kernel: &Kernel, entries: &[u64]) -> Result<bool, Error> {
    let before_a_function = |&&entry: &&u64| kernel.symbols.starts_at(entry + 8);
    let pointers = 2 * entries.iter().filter(before_a_function).count() > entries.len();
    if pointers == kernel.symbols.get("ftrace_call").is_none() {
        Ok(pointers)
    } else {
        Err(Error::Unrecognised("layout of traceable functions"))
    }
}

/// The sites in `ftrace_caller` itself, by their offsets in the Image.
fn in_the_tracer(kernel: &Kernel) -> Result<Vec<Site>, Error> {
    let mut sites = Vec::new();
    let mut add = |at: u64, rule| {
        let offset = at as u32;
        sites.push(Site { offset, rule });
    };
    if let Some(at) = kernel.symbols.get("ftrace_call") {
        let may_hold = |word| word == NOP || call_target(at, word).is_some();
        kernel.prove("tracer's site", at, may_hold)?;
        add(at, Site::HOOK_CALL);
    }
    // Up to Linux 5.18 the graph tracer is switched on like a jump label.
    if let Some(at) = kernel.symbols.get("ftrace_graph_call") {
        let target = kernel.symbols.require("ftrace_graph_caller")?;
        let branch = integrity::branch(at as i64, target as i64);
        kernel.prove("tracer's site", at, |word| word == NOP)?;
        add(at, branch.ok_or(Error::Unrecognised("graph tracer"))?);
    }
    Ok(sites)
}
