//! Checking a system against the board that it finds itself on.
//!
//! `pack` has checked far more. These checks catch an image made for another board or damaged on
//! the way, and are the ones that isolation and EL2's own memory safety rest on.

use core::fmt;
use core::iter::zip;

use bartizan_abi::image::{
    Channel, Domain, MAGIC, MAX_CORES, MAX_IDENTITY, MAX_MONITORS, Mapping, PAGE, Span, System,
    VERSION, fill, flag, role,
};

use bartizan_abi::channel::RING;

use crate::config::firmware::Firmware;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::locate;

/// The fewest random bytes that seeds are derived from.
pub const MIN_ENTROPY: usize = 32;

/// Why a system cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InvalidSystem<'a> {
    /// The description makes no sense.
    Damaged,
    /// The board has no RAM at this range, which this domain or the image needs.
    NoMemory(&'a str, Span),
    /// This domain shares a core, memory, a device or an interrupt.
    Shared(&'a str),
    /// There is nothing to make seeds from.
    NoEntropy,
    /// This domain's devices cannot be confined.
    NoSmmu(&'a str),
}

impl fmt::Display for InvalidSystem<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Damaged => f.write_str("the boot image is damaged"),
            Self::NoMemory(name, span) => {
                write!(f, "{name} needs RAM from {:#x}", span.start)?;
                write!(f, " to {:#x}, which this board lacks", span.end())
            }
            Self::Shared(name) => write!(f, "{name} overlaps another domain or the hypervisor"),
            Self::NoEntropy => f.write_str("neither the firmware nor the board gave a random seed"),
            Self::NoSmmu(name) => write!(f, "{name} needs an SMMU, which this board lacks"),
        }
    }
}

/// Proof that [`validate`] accepted a system. Nothing else makes one.
///
/// The system's ranges of RAM are on the board, and overlap neither one another nor the image.
#[derive(Clone, Copy, Debug)]
pub struct Validated<'a> {
    system: &'a System,
    image: Span,
}

impl<'a> Validated<'a> {
    /// The system that was checked.
    pub fn system(self) -> &'a System {
        self.system
    }

    /// The boot image that it was checked against.
    pub fn image(self) -> Span {
        self.image
    }

    /// A domain's RAM, its downloads and its pager's pool. Its tables and its pager's entries are
    /// left out, since the hypervisor holds references to those.
    pub fn domain(self, id: DomainId) -> Extent<'a> {
        let domain = &self.system.domains[id.index()];
        Extent {
            banks: &domain.ram,
            others: [domain.downloads.store, domain.local().pool],
        }
    }

    /// The memory of the channel with this index.
    pub fn channel(self, index: usize) -> Extent<'a> {
        Extent::only(self.system.channels[index].memory)
    }

    /// The memory of the measurement log.
    pub fn measurements(self) -> Extent<'a> {
        Extent::only(self.system.measure.memory)
    }
}

/// The RAM that the hypervisor may copy to and from for one owner.
#[derive(Clone, Copy, Debug)]
pub struct Extent<'a> {
    banks: &'a [Mapping],
    others: [Span; 2],
}

impl Extent<'_> {
    fn only(span: Span) -> Self {
        Self {
            banks: &[],
            others: [span; 2],
        }
    }

    /// Whether all of `span` lies in one of its ranges.
    #[inline(always)]
    pub fn contains(&self, span: Span) -> bool {
        let banks = self.banks.iter().map(|bank| &bank.host);
        banks.chain(&self.others).any(|own| own.contains(span))
    }
}

/// Checks the `system` of the boot image that occupies `image`.
pub fn validate<'a>(
    system: &'a System,
    image: Span,
    firmware: &Firmware,
) -> Result<Validated<'a>, InvalidSystem<'a>> {
    if !is_sound(system, image) {
        return Err(InvalidSystem::Damaged);
    }
    let ram = || core::iter::once(("the boot image", image)).chain(memory(system));
    for (index, (name, span)) in ram().enumerate() {
        let earlier = ram().take(index).map(|(_, earlier)| earlier);
        let mut others = earlier.chain(system.domains.iter().flat_map(devices));
        if !firmware.memory.iter().any(|bank| bank.contains(span)) {
            return Err(InvalidSystem::NoMemory(name, span));
        }
        if others.any(|other| other.overlaps(span)) {
            return Err(InvalidSystem::Shared(name));
        }
    }
    for (index, domain) in system.domains.iter().enumerate() {
        if system.domains[..index].iter().any(|e| shares(e, domain)) {
            return Err(InvalidSystem::Shared(domain.name()));
        }
        let has_seed = domain.fills.iter().any(|fill| fill.kind == fill::SEED);
        if (has_seed || domain.is_paged()) && firmware.entropy.len() < MIN_ENTROPY {
            return Err(InvalidSystem::NoEntropy);
        }
        if domain.flags & flag::OWNS_SMMU_STREAMS != 0 && !firmware.has_smmu {
            return Err(InvalidSystem::NoSmmu(domain.name()));
        }
    }
    Ok(Validated { system, image })
}

/// Each range of RAM that EL2 writes, with whose it is.
pub fn memory(system: &System) -> impl Iterator<Item = (&str, Span)> {
    let domains = system.domains.iter().flat_map(|domain| {
        let name = domain.name();
        let others = [domain.tables, domain.downloads.store, domain.paging.local];
        let spans = domain.ram.iter().map(|bank| bank.host).chain(others);
        spans.map(move |span| (name, span))
    });
    let channels = system.channels.iter().map(|it| (it.name(), it.memory));
    let own = [
        ("the policy", system.policy.memory),
        ("the measurements", system.measure.memory),
    ];
    let all = domains.chain(channels).chain(own);
    all.filter(|(_, span)| span.size != 0)
}

fn devices(domain: &Domain) -> impl Iterator<Item = Span> {
    domain.devices.iter().map(|device| device.host)
}

/// Whether two domains have a device, a pin, a core, an interrupt or the SMMU's streams in common. A
/// monitor, which comes after the `one` that it watches, may borrow a device from its filter.
fn shares(one: &Domain, other: &Domain) -> bool {
    let is_lent = |index: u32| other.role == role::MONITOR && one.filtered & 1 << index != 0;
    let is_divided = |index: u32| one.wiring.divided & 1 << index != 0;
    let mut kept = zip(0.., devices(one)).filter(|&(at, _)| !is_lent(at) && !is_divided(at));
    kept.any(|(_, span)| devices(other).any(|claim| claim.overlaps(span)))
        || one.wiring.pins & other.wiring.pins != 0
        || one.cores.iter().any(|core| other.cores.contains(core))
        || zip(one.interrupts, other.interrupts).any(|(a, b)| a & b != 0)
        || one.flags & other.flags & flag::OWNS_SMMU_STREAMS != 0
}

/// Whether the description makes sense, on whatever board.
fn is_sound(system: &System, image: Span) -> bool {
    let domains = &system.domains;
    let channels = &system.channels;
    (system.magic, system.version) == (MAGIC, VERSION)
        && system.cores as usize <= MAX_CORES
        && system.service_core < system.cores
        && domains.iter().filter(|d| d.role == role::MONITOR).count() <= MAX_MONITORS
        && memory(system).all(|(_, span)| (span.start | span.size).is_multiple_of(PAGE))
        && channels.iter().all(|it| is_sound_channel(system, it))
        && domains.iter().all(|it| is_sound_domain(system, it, image))
}

fn is_sound_channel(system: &System, channel: &Channel) -> bool {
    let [first, second] = channel.ends.map(|end| end.domain as usize);
    let capacity = (channel.memory.size / 2).saturating_sub(RING as u64);
    first != second
        && first.max(second) < system.domains.len()
        && (PAGE..=1 << 30).contains(&capacity)
        && capacity.is_power_of_two()
}

fn is_sound_domain(system: &System, domain: &Domain, image: Span) -> bool {
    let inside = |start, size| locate(&domain.ram, GuestAddr(start), size).is_ok();
    let is_monitor = domain.role == role::MONITOR;
    let loads = domain.loads.iter().all(|load| {
        Span::new(0, image.size).contains(load.file) && inside(load.guest, load.file.size)
    });
    let fills = domain.fills.iter().all(|fill| {
        fill.guest.size <= MAX_IDENTITY as u64
            && inside(fill.guest.start, fill.guest.size)
            && (is_monitor || fill.kind != fill::IDENTITY)
    });
    let cores = domain.cores.iter().enumerate().all(|(index, core)| {
        u32::from(*core) < system.cores && !domain.cores[..index].contains(core)
    });
    let watch = !is_monitor || (domain.watch.max(domain.relay) as usize) < system.domains.len();
    // What is bound to a physical core cannot be on one that changes hands.
    let settled = match (domain.role, &domain.cores[..]) {
        (role::BASE, [_, lent @ ..]) => !lent.contains(&(system.service_core as u8)),
        (role::BASE, []) => false,
        (_, []) => {
            domain.devices.is_empty() && domain.interrupts == [0; _] && domain.bus_masters == 0
        }
        _ => true,
    };
    let memory = domain.tables.size != 0 && paging::is_sound(system, domain, image);
    loads && fills && cores && watch && settled && memory
}

mod paging;

#[cfg(test)]
mod tests;
