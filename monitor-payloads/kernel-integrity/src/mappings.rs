//! Checks that the kernel's virtual addresses lead to the pages that are compared, and give no
//! right to write. Linux never changes these entries once it has booted.

use bartizan_payload::{AddressSpace, Source, Span, Watched};

use crate::linux::Linux;
use crate::verdicts::Verdicts;

pub fn check<W: Watched>(linux: &Linux<W>, verdicts: &mut Verdicts<W>) {
    let placement = linux.placement;
    let image = Span::new(placement.text, linux.header.watched.size);
    check_span(linux, &linux.space, image, 0, verdicts);
    if let Some(registers) = linux.user_registers() {
        for space in [&linux.space, &AddressSpace::new(linux.watched, registers)] {
            check_span(
                linux,
                space,
                placement.trampoline,
                placement.trampoline_offset,
                verdicts,
            );
        }
    }
}

/// Reports the first page of `span` that does not lead to its part of the watched range, which
/// starts at the offset `first`.
fn check_span<W: Watched>(
    linux: &Linux<W>,
    space: &AddressSpace<W>,
    span: Span,
    first: u64,
    verdicts: &mut Verdicts<W>,
) {
    let mut done = 0;
    while done < span.size {
        let address = span.start + done;
        let place = linux.symbols.at(first + done);
        let expected = linux.header.watched.start + first + done;
        let detail = match space.translate(address) {
            None => format_args!("{place}: expected page {expected:#x}, found none"),
            Some(found) if found.physical != expected => {
                let found = found.physical;
                let detail = format_args!("{place}: expected page {expected:#x}, found {found:#x}");
                return verdicts.find(Source::KERNEL_MAPPING, address, detail);
            }
            Some(found) if found.writable => {
                format_args!("{place}: expected read-only, found writable")
            }
            Some(found) => {
                done += found.remaining;
                continue;
            }
        };
        return verdicts.find(Source::KERNEL_MAPPING, address, detail);
    }
}
