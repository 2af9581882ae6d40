//! A paged domain: its settings, which of its pages are pinned, and what it costs.

use bartizan_abi::image::{Mapping, PAGE, Pins, Span};
use bartizan_abi::machine;
use bartizan_abi::pager::{self as abi, Local, MIN_FRAMES, Policy, Primitive};
use zerocopy::FromZeros;

use crate::error::{Error, Place, Result, error};
use crate::program::Program;
use crate::system::{Domain, Kernel, Located};
use crate::units::{Addresses, Size};

/// What a system file calls each primitive.
pub(crate) const PRIMITIVES: [(&str, Primitive); 4] = [
    ("sha-256", Primitive::Sha256),
    ("blake2b", Primitive::Blake2b),
    ("aes-gcm", Primitive::AesGcm),
    ("chacha20-poly1305", Primitive::ChaCha20Poly1305),
];

/// What a system file calls each policy.
pub(crate) const POLICIES: [(&str, Policy); 2] = [
    ("scan-resistant", Policy::ScanResistant),
    ("lru", Policy::Lru),
];

/// A domain's `paging`.
pub struct Paging {
    /// The size of its pool, pinned pages included.
    pub local: u64,
    /// What protects its pages in the store.
    pub primitive: Primitive,
    /// Which page is evicted.
    pub policy: Policy,
    /// Whether its worker uses the CPU's AES and SHA-2 instructions.
    pub crypto_extension: bool,
    /// Whether the base can read and write its store.
    pub expose_store: bool,
    pub(crate) pins: Vec<Located<Pin>>,
    pub(crate) local_place: Place,
}

/// Something that stays resident.
pub(crate) enum Pin {
    Section(String),
    Range(Span),
}

/// The word for `meaning` among `choices`.
pub(crate) fn word<T: PartialEq>(choices: &[(&'static str, T)], meaning: &T) -> &'static str {
    let found = choices.iter().find(|(_, other)| other == meaning);
    found.expect("everything has a word").0
}

impl Paging {
    /// The parts of the local memory of `domain`, if that starts at `start`.
    pub(crate) fn parts(&self, domain: &Domain, start: u64) -> Local {
        Local::new(start, domain.memory, self.local)
    }

    /// What the hypervisor is told, given the domain's kernel and where its worker is in the image.
    pub(crate) fn describe(
        &self,
        domain: &Domain,
        local: Span,
        kernel: &Program,
        worker: Span,
    ) -> Result<abi::Paging> {
        let pinned = self.pinned(domain, Some(kernel))?;
        let frames = (self.local - total(&pinned)) / PAGE;
        let (mut pins, mut next) = (Pins::new_zeroed(), local.start + frames * PAGE);
        for span in pinned {
            let (guest, host) = (span.start, Span::new(next, span.size));
            pins.push(Mapping { guest, host }).expect("counted");
            next = host.end();
        }
        Ok(abi::Paging {
            local,
            frames,
            pins,
            worker,
            primitive: self.primitive as u32,
            policy: self.policy as u32,
        })
    }

    /// The pinned pages as far as they show before a sample is built, which leaves out its sections.
    pub(crate) fn rehearse(&self, domain: &Domain) -> Result<Vec<Span>> {
        match domain.guest().map(|guest| &guest.kernel.value) {
            Some(Kernel::File(kernel)) => self.pinned(domain, Some(kernel)),
            _ => self.pinned(domain, None),
        }
    }

    /// The pinned pages, as few ranges in rising order. They leave enough of the pool.
    fn pinned(&self, domain: &Domain, kernel: Option<&Program>) -> Result<Vec<Span>> {
        let ram = Span::new(machine::RAM, domain.memory);
        let mut spans = Vec::new();
        for pin in &self.pins {
            let found = locate(pin, ram, kernel).map_err(|error| error.at(&pin.place))?;
            spans.extend(found);
        }
        let ranges = whole_pages(spans);
        if ranges.len() > Pins::CAPACITY {
            let (count, most) = (ranges.len(), Pins::CAPACITY);
            let error = error!("{count} separate ranges are pinned, and {most} is the most");
            return Err(error.at(&self.pins[0].place).help("join some of them"));
        }
        match self.local >= total(&ranges) + MIN_FRAMES * PAGE {
            true => Ok(ranges),
            false => Err(self.too_small(domain, total(&ranges))),
        }
    }

    fn too_small(&self, domain: &Domain, pinned: u64) -> Error {
        let (name, local, least) = (&domain.name, Size(self.local), MIN_FRAMES * PAGE);
        let needs = Size(pinned + least);
        let error = error!("the `local` pool of `{name}` is {local}, and needs at least {needs}");
        let error = error.at(&self.local_place).help(format!(
            "{} must stay unpinned, so that any instruction can have all its pages at once",
            Size(least)
        ));
        match pinned {
            0 => error,
            _ => error.help(format!("{} is pinned", Size(pinned))),
        }
    }

    /// The labels and values that `check` prints.
    pub(crate) fn summary(&self, domain: &Domain, local: Span) -> Vec<(&'static str, String)> {
        let parts = self.parts(domain, local.start);
        let (mode, records) = match self.primitive.seals() {
            true => ("sealed", "tags and versions"),
            false => ("hashed", "digests"),
        };
        let primitive = word(&PRIMITIVES, &self.primitive);
        let policy = word(&POLICIES, &self.policy);
        let with = if self.crypto_extension {
            "with"
        } else {
            "without"
        };
        let how = format!("{mode} by {primitive}, {with} the crypto extension; {policy}");
        let pool = format!("{} at {}", Size(self.local), Addresses(parts.pool));
        let (kept, other) = (parts.records.size, parts.stack.size + parts.entries.size);
        let (kept, other) = (Size(kept), Size(other));
        let overhead = format!("{kept} of {records}, {other} of other state");

        let mut rows = vec![("paging", how), ("pool", pool), ("beside it", overhead)];
        let pinned = self.rehearse(domain).unwrap_or_default();
        let describe = |span: Span| format!("{} at {}", Size(span.size), Addresses(span));
        rows.extend(pinned.into_iter().map(|span| ("pinned", describe(span))));
        if let Some(Kernel::Sample(_)) = domain.guest().map(|guest| &guest.kernel.value) {
            rows.extend(self.pins.iter().filter_map(|pin| match &pin.value {
                Pin::Section(name) => Some(("pinned", name.clone())),
                Pin::Range(_) => None,
            }));
        }
        if self.expose_store {
            rows.push(("exposed", "the base can read and write its store".into()));
        }
        rows
    }
}

/// The guest-physical ranges that `pin` names.
fn locate(pin: &Pin, ram: Span, kernel: Option<&Program>) -> Result<Vec<Span>> {
    let (name, sections) = match (pin, kernel) {
        (Pin::Range(span), _) if ram.contains(*span) => return Ok(vec![*span]),
        (Pin::Range(span), _) => {
            let (span, ram) = (Addresses(*span), Addresses(ram));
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
    match spans.is_empty() {
        true => Err(error!("the kernel loads no section called `{name}`")
            .suggest(name, sections.iter().map(|section| section.name.as_str()))),
        false => Ok(spans),
    }
}

pub(crate) fn no_sections(name: &str) -> Error {
    error!("`{name}` cannot be pinned by name: only an ELF file has sections")
        .help(r#"pin a range, such as { address = 0x4000_0000, size = "64KiB" }"#)
}

/// The pages that `spans` touch, as few ranges in rising order.
fn whole_pages(mut spans: Vec<Span>) -> Vec<Span> {
    spans.retain(|span| span.size > 0);
    spans.sort_by_key(|span| span.start);
    let mut ranges: Vec<Span> = Vec::new();
    for span in spans {
        let (start, end) = (span.start / PAGE * PAGE, span.end().next_multiple_of(PAGE));
        match ranges.last_mut() {
            Some(last) if start <= last.end() => last.size = last.end().max(end) - last.start,
            _ => ranges.push(Span::new(start, end - start)),
        }
    }
    ranges
}

fn total(ranges: &[Span]) -> u64 {
    ranges.iter().map(|span| span.size).sum()
}
