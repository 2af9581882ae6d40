//! Finds data that a kernel may not list, by reading the code that uses it.

use bartizan_abi::image::{PAGE, Span};

use crate::code::{self, Xrefs};
use crate::error::Error;
use crate::image::Image;
use crate::kallsyms::Symbols;
use crate::kernel::Kernel;

/// The alignment of the kernel's segments, which is also its largest page.
const SEGMENT: u64 = 64 << 10;

/// The code and read-only data, up to `swapper_pg_dir`.
///
/// That is the kernel's top-level page table. It changes at run time, and is the last thing in the
/// read-only segment.
pub fn sealed_range(image: Image, symbols: &Symbols) -> Result<Span, Error> {
    let start = if header_is_code(image, symbols) {
        0
    } else {
        symbols.require("_stext")?
    };
    let code_end = symbols.require("_etext")?;
    let init = symbols.require("_sinittext")?;
    if !start.is_multiple_of(PAGE) || start >= code_end || init > image.len() {
        return Err(Error::Unrecognised("code"));
    }

    // A core that starts late enables its MMU with this table and the identity map's, in that
    // order. Both are empty in the file.
    // Where that code is unlisted, it is in the identity map's one page, with the entry.
    let identity_map = || {
        let entry = code::entry(image).filter(|at| (code_end..init).contains(at))?;
        Some(Span::new(entry - entry % PAGE, PAGE))
    };
    let startup = symbols.extent("secondary_startup").or_else(identity_map);
    let startup = startup.ok_or(Error::MissingSymbol("secondary_startup"))?;
    let ends_the_segment = |page: u64| page >= code_end && page < init && init - page <= SEGMENT;
    let is_empty = |page: u64| image.bytes(page, PAGE) == Some(&[0; PAGE as usize]);
    let swapper = Xrefs::of(image, &[startup])
        .pages
        .into_iter()
        .filter(|&page| ends_the_segment(page) && is_empty(page))
        .max()
        .filter(|&page| symbols.agrees("swapper_pg_dir", page))
        .ok_or(Error::Unrecognised("top-level page table"))?;

    // The payload expects KPTI's table for user space, which this fills, two pages before.
    let isolation = Xrefs::of(image, &symbols.functions(&["map_entry_trampoline"])).pages;
    let has_user_table = isolation.iter().any(|page| page + 2 * PAGE == swapper);
    if image.has_small_pages() && !isolation.is_empty() && !has_user_table {
        return Err(Error::Unrecognised("page table for user space"));
    }
    Ok(Span::new(start, swapper - start))
}

/// Whether Linux maps the header before `_stext` as code, as it does up to 5.10.
///
/// Later kernels either reuse its pages, and so do not seal its alias in the linear map, or keep
/// it as data, and so seal it a second time with the constants.
fn header_is_code(image: Image, symbols: &Symbols) -> bool {
    let seals_it = |name| {
        let xrefs = Xrefs::of(image, &symbols.functions(&[name]));
        xrefs.pages.contains(&0)
    };
    seals_it("mark_linear_text_alias_ro") && !seals_it("mark_rodata_ro")
}

/// The run of pointers to code that the system-call path refers to and that starts with the
/// handlers of calls 0 and 1.
pub fn system_call_table(kernel: &Kernel) -> Option<Span> {
    const CALLS: [&str; 2] = ["__arm64_sys_io_setup", "__arm64_sys_io_destroy"];
    let Kernel {
        symbols, pointers, ..
    } = kernel;
    let handlers = [Some(symbols.get(CALLS[0])?), Some(symbols.get(CALLS[1])?)];
    let start = (kernel.xrefs(&["do_el0_svc"]).addresses)
        .into_iter()
        .chain(symbols.get("sys_call_table"))
        .filter(|&table| kernel.watched.contains(Span::new(table, 16)))
        .find(|&table| [table, table + 8].map(|at| pointers.get(at)) == handlers)?;
    let entries = (start..kernel.watched.end()).step_by(8);
    let length = entries.map_while(|at| kernel.in_code(pointers.get(at)?));
    Some(Span::new(start, 8 * length.count() as u64))
}

/// The offsets of the exception vectors, and of their copies that resist Spectre.
pub fn vectors(kernel: &Kernel) -> Result<[u32; 2], Error> {
    let find = |name| {
        let offset = kernel.in_code(kernel.symbols.require(name)?);
        let offset = offset.filter(|offset| offset.is_multiple_of(2048));
        offset.ok_or(Error::Unrecognised("exception vectors"))
    };
    Ok([find("vectors")?, find("__bp_harden_el1_vectors")?])
}
