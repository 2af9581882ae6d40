//! Works out which pages of a paged domain stay resident.
//!
//! A pin may name a section of the kernel. A sample is built only at packing, so its pins are
//! resolved twice: its ranges when the file is read, and everything once its ELF file is there.

use bartizan_abi::image::{PAGE, Pins, Span};
use bartizan_abi::machine;
use bartizan_abi::pager::MIN_FRAMES;
use bartizan_program::program::Program;

use crate::error::{Error, Result, error};
use crate::model::{Domain, Kernel, Paging, Pin};
use crate::units::{Addresses, Size};

/// The pinned pages as far as they show before a sample is built, which leaves out its sections.
pub(crate) fn foreseen(domain: &Domain, paging: &Paging) -> Result<Vec<Span>> {
    match domain.guest().map(|guest| &guest.kernel.value) {
        Some(Kernel::File(kernel)) => pinned(domain, paging, Some(kernel)),
        _ => pinned(domain, paging, None),
    }
}

/// The pinned pages, as few ranges in rising order. They leave enough of the pool.
pub(crate) fn pinned(
    domain: &Domain,
    paging: &Paging,
    kernel: Option<&Program>,
) -> Result<Vec<Span>> {
    let ram = Span::new(machine::RAM, domain.memory);
    let mut spans = Vec::new();
    for pin in &paging.pins {
        let found = locate(pin, ram, kernel).map_err(|error| error.at(&pin.place))?;
        spans.extend(found);
    }
    let ranges = whole_pages(spans);
    if ranges.len() > Pins::CAPACITY {
        let count = ranges.len();
        let most = Pins::CAPACITY;
        let error = error!("{count} separate ranges are pinned, and {most} is the most");
        return Err(error.at(&paging.pins[0].place).help("join some of them"));
    }
    if paging.local >= total(&ranges) + MIN_FRAMES * PAGE {
        Ok(ranges)
    } else {
        Err(too_small(domain, paging, total(&ranges)))
    }
}

fn too_small(domain: &Domain, paging: &Paging, pinned: u64) -> Error {
    let name = &domain.name;
    let local = Size(paging.local);
    let least = MIN_FRAMES * PAGE;
    let needs = Size(pinned + least);
    let error = error!("the `local` pool of `{name}` is {local}, and needs at least {needs}");
    let error = error.at(&paging.local_place).help(format!(
        "{} must stay unpinned, so that any instruction can have all its pages at once",
        Size(least)
    ));
    match pinned {
        0 => error,
        _ => error.help(format!("{} is pinned", Size(pinned))),
    }
}

/// The guest-physical ranges that `pin` names.
fn locate(pin: &Pin, ram: Span, kernel: Option<&Program>) -> Result<Vec<Span>> {
    let (name, sections) = match (pin, kernel) {
        (Pin::Range(span), _) if ram.contains(*span) => return Ok(vec![*span]),
        (Pin::Range(span), _) => {
            let span = Addresses(*span);
            let ram = Addresses(ram);
            return Err(error!("{span} is not within the domain's memory, {ram}"));
        }
        (Pin::Section(_), None) => return Ok(Vec::new()),
        (Pin::Section(name), Some(Program::Elf(elf))) => (name, &elf.sections),
        (Pin::Section(name), Some(_)) => return Err(no_sections(name)),
    };
    let named = sections.iter().filter(|section| section.name == *name);
    // Start-up code may copy a section from where it is loaded to where it is linked.
    let spans = named.flat_map(|section| [section.loaded, section.linked]);
    let spans: Vec<_> = spans.filter(|span| ram.contains(*span)).collect();
    if spans.is_empty() {
        return Err(error!("the kernel loads no section called `{name}`")
            .suggest(name, sections.iter().map(|section| section.name.as_str())));
    }
    Ok(spans)
}

pub(super) fn no_sections(name: &str) -> Error {
    error!("`{name}` cannot be pinned by name: only an ELF file has sections")
        .help(r#"pin a range, such as { address = 0x4000_0000, size = "64KiB" }"#)
}

/// The pages that `spans` touch, as few ranges in rising order.
fn whole_pages(mut spans: Vec<Span>) -> Vec<Span> {
    spans.retain(|span| span.size > 0);
    spans.sort_by_key(|span| span.start);
    let mut ranges: Vec<Span> = Vec::new();
    for span in spans {
        let start = span.start / PAGE * PAGE;
        let end = span.end().next_multiple_of(PAGE);
        match ranges.last_mut() {
            Some(last) if start <= last.end() => last.size = last.end().max(end) - last.start,
            _ => ranges.push(Span::new(start, end - start)),
        }
    }
    ranges
}

/// How many bytes `ranges` hold.
pub(crate) fn total(ranges: &[Span]) -> u64 {
    ranges.iter().map(|span| span.size).sum()
}
