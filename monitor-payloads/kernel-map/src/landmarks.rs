//! Finds data that a kernel may not list, by reading the code that uses it.

use bartizan_abi::image::{PAGE, Span};

use crate::Error;
use crate::code::References;
use crate::image::Image;
use crate::kallsyms::Symbols;

/// The alignment of the kernel's segments, which is also its largest page.
const SEGMENT: u64 = 64 << 10;

/// The code and read-only data: from `_stext` up to `swapper_pg_dir`.
///
/// That is the kernel's top-level page table. It changes at run time, and is the last thing in the
/// read-only segment. The header before `_stext` is left out, since Linux may reuse its pages.
pub fn sealed_range(image: Image, symbols: &Symbols) -> Result<Span, Error> {
    let start = symbols.require("_stext")?;
    let code_end = symbols.require("_etext")?;
    let init = symbols.require("_sinittext")?;
    if !start.is_multiple_of(PAGE) || start >= code_end || init > image.len() {
        return Err(Error::Unrecognised("code"));
    }

    // A core that starts late enables its MMU with this table and the identity map's, in that
    // order. Both are empty in the file.
    let startup = symbols.extent("secondary_startup");
    let startup = startup.ok_or(Error::MissingSymbol("secondary_startup"))?;
    let ends_the_segment = |page: u64| page >= code_end && page < init && init - page <= SEGMENT;
    let is_empty = |page: u64| image.bytes(page, PAGE) == Some(&[0; PAGE as usize]);
    let swapper = References::of(image, startup)
        .pages
        .into_iter()
        .filter(|&page| ends_the_segment(page) && is_empty(page))
        .max()
        .filter(|&page| symbols.get("swapper_pg_dir").is_none_or(|at| at == page))
        .ok_or(Error::Unrecognised("top-level page table"))?;
    Ok(Span::new(start, swapper - start))
}

/// The address that the system-call path forms and that is relocated to hold call 0's handler.
pub fn system_call_table(image: Image, symbols: &Symbols, sealed: Span) -> Option<u64> {
    const R_AARCH64_RELATIVE: u64 = 1027;
    const CALLS: [&str; 2] = ["__arm64_sys_io_setup", "__arm64_sys_io_destroy"];

    let candidates = References::of(image, symbols.extent("do_el0_svc")?).addresses;
    let (first, second) = (symbols.get(CALLS[0])?, symbols.get(CALLS[1])?);
    // A relocation holds two link-time addresses. The distance between them is the same as
    // between the offsets, so the link address need not be known.
    let relocations = |table: u64, handler: u64| {
        (sealed.end()..image.len()).step_by(8).any(|at| {
            image.u64(at + 8) == Some(R_AARCH64_RELATIVE)
                && image
                    .u64(at)
                    .zip(image.u64(at + 16))
                    .is_some_and(|(place, value)| {
                        place.wrapping_sub(value) == table.wrapping_sub(handler)
                    })
        })
    };
    candidates
        .into_iter()
        .filter(|&table| sealed.contains(Span::new(table, 16)))
        .take(8)
        .find(|&table| relocations(table, first) && relocations(table + 8, second))
}
