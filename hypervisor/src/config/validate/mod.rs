//! Checking a system against the board that it finds itself on.
//!
//! `pack` has checked far more. These checks catch an image made for another board or damaged on
//! the way, and are the ones that isolation and EL2's own memory safety rest on.

use core::fmt;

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
                let start = span.start;
                let end = span.end();
                write!(
                    f,
                    "{name} needs RAM from {start:#x} to {end:#x}, which this board lacks"
                )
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
        let pool = if domain.is_paged() {
            domain.local().pool
        } else {
            Span::new(0, 0)
        };
        Extent {
            banks: &domain.ram,
            others: [domain.sandbox.downloads, pool],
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
    let sound = system.magic == MAGIC
        && system.version == VERSION
        && system.cores as usize <= MAX_CORES
        && system.service_core < system.cores
        && system
            .domains
            .iter()
            .filter(|d| d.role == role::MONITOR)
            .count()
            <= MAX_MONITORS
        && system
            .channels
            .iter()
            .all(|channel| is_sound_channel(system, channel))
        && system
            .domains
            .iter()
            .all(|domain| is_sound(system, domain, image));
    if !sound {
        return Err(InvalidSystem::Damaged);
    }
    let require = |name, span| {
        if firmware.memory.iter().any(|bank| bank.contains(span)) {
            Ok(())
        } else {
            Err(InvalidSystem::NoMemory(name, span))
        }
    };
    require("the boot image", image)?;

    for (index, domain) in system.domains.iter().enumerate() {
        memory(domain).try_for_each(|span| require(domain.name(), span))?;
        let earlier = &system.domains[..index];
        if claims(domain).any(|span| span.overlaps(image))
            || earlier.iter().any(|e| shares(e, domain))
        {
            return Err(InvalidSystem::Shared(domain.name()));
        }
        let needs_seed =
            domain.is_paged() || domain.fills.iter().any(|fill| fill.kind == fill::SEED);
        if needs_seed && firmware.entropy.len() < MIN_ENTROPY {
            return Err(InvalidSystem::NoEntropy);
        }
        if domain.flags & flag::OWNS_SMMU_STREAMS != 0 && !firmware.has_smmu {
            return Err(InvalidSystem::NoSmmu(domain.name()));
        }
    }
    for (index, (name, memory)) in common_memory(system).enumerate() {
        require(name, memory)?;
        let earlier = common_memory(system)
            .take(index)
            .map(|(_, earlier)| earlier);
        let mut others = system
            .domains
            .iter()
            .flat_map(claims)
            .chain(earlier)
            .chain([image]);
        if others.any(|span| span.overlaps(memory)) {
            return Err(InvalidSystem::Shared(name));
        }
    }
    Ok(Validated { system, image })
}

/// The RAM that EL2 writes.
pub fn all_memory(system: &System) -> impl Iterator<Item = Span> {
    let common = common_memory(system).map(|(_, memory)| memory);
    system.domains.iter().flat_map(memory).chain(common)
}

/// The RAM that is no one domain's, with what it is for.
fn common_memory(system: &System) -> impl Iterator<Item = (&str, Span)> {
    let channels = system
        .channels
        .iter()
        .map(|channel| (channel.name(), channel.memory));
    let list = Some(("the measurements", system.measure.memory)).filter(|(_, list)| list.size != 0);
    channels
        .chain([("the policy", system.policy.memory)])
        .chain(list)
}

fn memory(domain: &Domain) -> impl Iterator<Item = Span> {
    let optional = [domain.sandbox.downloads, domain.paging.local].into_iter();
    domain
        .ram
        .iter()
        .map(|bank| bank.host)
        .chain([domain.tables])
        .chain(optional.filter(|span| span.size != 0))
}

fn is_sound_channel(system: &System, channel: &Channel) -> bool {
    let [first, second] = channel.ends.map(|end| end.domain as usize);
    let capacity = (channel.memory.size / 2).saturating_sub(RING as u64);
    first != second
        && first.max(second) < system.domains.len()
        && (PAGE..=1 << 30).contains(&capacity)
        && capacity.is_power_of_two()
        && (channel.memory.start | channel.memory.size).is_multiple_of(PAGE)
}

fn claims(domain: &Domain) -> impl Iterator<Item = Span> {
    memory(domain).chain(domain.devices.iter().map(|device| device.host))
}

fn shares(one: &Domain, other: &Domain) -> bool {
    claims(one).any(|span| claims(other).any(|claim| claim.overlaps(span)))
        || one.cores.iter().any(|core| other.cores.contains(core))
        || one
            .interrupts
            .iter()
            .zip(other.interrupts)
            .any(|(a, b)| a & b != 0)
        || one.flags & other.flags & flag::OWNS_SMMU_STREAMS != 0
}

fn is_sound(system: &System, domain: &Domain, image: Span) -> bool {
    let inside = |start, size| locate(&domain.ram, GuestAddr(start), size).is_ok();
    let is_monitor = domain.role == role::MONITOR;
    let loads = domain.loads.iter().all(|load| {
        Span::new(0, image.size).contains(load.file) && inside(load.guest, load.file.size)
    });
    let fills = domain.fills.iter().all(|fill| {
        let fits =
            fill.guest.size <= MAX_IDENTITY as u64 && inside(fill.guest.start, fill.guest.size);
        fits && (is_monitor || fill.kind != fill::IDENTITY)
    });
    let cores = domain.cores.iter().enumerate().all(|(index, core)| {
        u32::from(*core) < system.cores && !domain.cores[..index].contains(core)
    });
    let pages = memory(domain).all(|span| (span.start | span.size).is_multiple_of(PAGE));
    let is_apart = |own| claims(domain).filter(|span| span.overlaps(own)).count() <= 1;
    let apart = domain.tables.size != 0 && memory(domain).all(is_apart);
    let watch = !is_monitor || (domain.watch.max(domain.relay) as usize) < system.domains.len();
    // What is bound to a physical core cannot be on one that changes hands.
    let has_hardware =
        !domain.devices.is_empty() || domain.interrupts != [0; _] || domain.bus_masters != 0;
    let lends_service = domain.role == role::BASE
        && domain
            .cores
            .iter()
            .skip(1)
            .any(|&core| u32::from(core) == system.service_core);
    let settled =
        !(lends_service || domain.cores.is_empty() && (has_hardware || domain.role == role::BASE));
    loads
        && fills
        && cores
        && pages
        && apart
        && watch
        && settled
        && paging::is_sound(system, domain, image)
}

mod paging;

#[cfg(test)]
mod tests;
