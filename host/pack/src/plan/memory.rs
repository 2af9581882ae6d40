//! Shares out physical memory.
//!
//! The boot image grows up from the board's load address, and domains are placed from the top of
//! RAM down. So no domain's address depends on the size of a part that is yet to be built.

use std::cmp::Reverse;

use bartizan_abi::image::{self, Banks, MAX_FOOTPRINT, Mapping, PAGE, Span};
use bartizan_abi::machine;
use bartizan_abi::policy::Settings;

use super::descriptor::describe;
use super::layout::{Layout, Placement};
use super::space::Space;
use super::{channels, estimate};
use crate::error::{Error, Result, error};
use crate::model::{Channel, Domain, Hardware, Loader, Measurement, Role};
use crate::source::{Located, Place};
use crate::units::{Addresses, GIB, MIB, Size};

/// The smaller of stage 2's two sizes of block.
const BLOCK: u64 = 2 * MIB;
const ANYWHERE: u64 = u64::MAX;

/// Places the boot image, each domain and each channel, and the hypervisor's own pools.
pub(crate) fn lay_out(
    hardware: &Hardware,
    domains: &[Domain],
    channels: &[Channel],
    measurement: Option<&Measurement>,
) -> Result<Layout> {
    let banks = hardware.board.memory.banks_of(hardware.memory);
    let start = hardware.board.firmware.address;
    let image = Span::new(start, estimate::image_size(domains, measurement));
    let mut planner = Planner {
        hardware,
        space: Space::new(banks.iter().copied()),
        image,
    };
    let Some(first_bank) = banks.iter().find(|bank| bank.contains(image)) else {
        let size = Size(image.size);
        let error = error!("the boot image, of about {size}, does not fit in memory");
        return Err(planner.suggest_more(error.at(&domains[0].place)));
    };
    planner.space.remove(Span::new(0, image.end()));

    let mut placements = planner.place_all(domains)?;
    let mut shared = Vec::new();
    for channel in channels {
        let purpose = format!("the channel `{}`", channel.name);
        shared.push(planner.pool(channels::memory_size(channel), &purpose, &channel.place)?);
    }
    for (index, domain) in domains.iter().enumerate() {
        placements[index].flash = planner.flash(domain)?;
        placements[index].downloads = planner.downloads(domain)?;
        placements[index].local = planner.local(domain)?;
        let describe = |index| describe(hardware, domains, index, &placements[index]);
        let watched = domain.monitor().map(|m| describe(m.watch)).transpose()?;
        let mut entry = describe(index)?;
        if measurement.is_some_and(|it| it.programs == Some(index)) {
            entry.flags |= image::flag::MEASURES;
        }
        let mut size = entry.table_bytes(watched.as_ref());
        size += paging_tables(domains, index);
        for (channel, &memory) in channels.iter().zip(&shared) {
            if channels::is_mapped_by(channel, domains, index) {
                size += channels::describe(channel, memory).table_bytes();
            }
        }
        let purpose = format!("the tables of `{}`", domain.name);
        placements[index].tables = planner.pool(size, &purpose, &domain.memory_place)?;
    }

    // No line of the file asks for these two, so an error points at the first domain's memory.
    let blamed = &domains[0].memory_place;
    let policy = planner.pool(Settings::MEMORY, "the hypervisor's policy", blamed)?;
    let measurements = match measurement {
        // The list's index is as large as the list.
        Some(it) => planner.pool(2 * it.list, "the list of measurements", blamed)?,
        None => Span::new(0, 0),
    };

    // The image may grow beyond its estimate, up to the lowest thing that was placed.
    let mut taken = vec![policy, measurements];
    taken.extend(&shared);
    for placement in &placements {
        taken.extend(placement.banks().iter().map(|bank| bank.host));
        taken.extend([placement.tables, placement.downloads, placement.local]);
    }
    let starts = taken
        .iter()
        .filter(|span| span.size > 0)
        .map(|span| span.start);
    let image_limit = starts.fold(first_bank.end(), u64::min);
    Ok(Layout {
        hypervisor: Span::new(start, MAX_FOOTPRINT),
        image: Span::new(start, image_limit - start),
        domains: placements,
        channels: shared,
        policy,
        measurements,
        free: planner.space.total(),
    })
}

/// The memory that is still free, and what an error needs to say about the board.
struct Planner<'a> {
    hardware: &'a Hardware,
    space: Space,
    /// The least room that the boot image is given.
    image: Span,
}

impl Planner<'_> {
    /// Places each domain's RAM, the most constrained first.
    fn place_all(&mut self, domains: &[Domain]) -> Result<Vec<Placement>> {
        let unplaced = |domain: &Domain| Placement {
            name: domain.name.clone(),
            ram: Vec::new(),
            flash: Vec::new(),
            tables: Span::new(0, 0),
            downloads: Span::new(0, 0),
            local: Span::new(0, 0),
        };
        let mut placements: Vec<_> = domains.iter().map(unplaced).collect();
        let mut order: Vec<_> = domains.iter().enumerate().collect();
        order.sort_by_key(|(_, d)| (d.address.is_none(), dma_limit(d), Reverse(d.memory)));

        for (index, domain) in order {
            let pieces = match &domain.address {
                Some(address) => vec![self.fix(domain, address, domains, &placements)?],
                None => self.choose(domain)?,
            };
            let mut next = machine::RAM;
            for host in pieces {
                let guest = if domain.role == Role::Base {
                    host.start
                } else {
                    next
                };
                placements[index].ram.push(Mapping { guest, host });
                next += host.size;
            }
        }
        Ok(placements)
    }

    /// Takes the RAM that the system file asks for by address.
    fn fix(
        &mut self,
        domain: &Domain,
        address: &Located<u64>,
        domains: &[Domain],
        placements: &[Placement],
    ) -> Result<Span> {
        let span = Span::new(address.value, domain.memory);
        let what = format!("the RAM of `{}`, {},", domain.name, Addresses(span));
        let overlaps = |other: &Placement| other.ram.iter().any(|bank| bank.host.overlaps(span));

        let error = if span.overlaps(Span::new(self.image.start, MAX_FOOTPRINT)) {
            let help = format!("free memory starts at {:#x}", self.image.end());
            error!("{what} overlaps the hypervisor").help(help)
        } else if span.overlaps(self.image) {
            let help = format!("free memory starts at {:#x}", self.image.end());
            error!("{what} overlaps the boot image that the hypervisor keeps").help(help)
        } else if let Some(other) = placements.iter().position(overlaps) {
            let other = &domains[other];
            error!("{what} overlaps that of `{}`", other.name).against(&other.place, "this domain")
        } else if !self.space.is_free(span) {
            let banks = self.hardware.board.memory.banks_of(self.hardware.memory);
            let mut usable = Space::new(banks);
            usable.remove(Span::new(0, self.image.end()));
            let banks: Vec<_> = usable.ranges().map(|b| Addresses(b).to_string()).collect();
            error!("{what} does not lie within one bank of free memory")
                .help(format!("there is memory at {}", banks.join(", ")))
        } else if span.start >= dma_limit(domain) {
            out_of_reach(domain)
        } else {
            self.space.remove(span);
            return Ok(span);
        };
        Err(error.at(&address.place))
    }

    /// Finds RAM in one piece if it can, and in as few as it can otherwise.
    fn choose(&mut self, domain: &Domain) -> Result<Vec<Span>> {
        let free = self.space.total();
        let mut limit = dma_limit(domain);
        let mut pieces = Vec::new();
        let mut rest = domain.memory;
        // If some RAM will be out of a device's reach, Linux needs a buffer to copy through, and it
        // takes that only from the first bank.
        let below = |free: Span| free.start.saturating_add(rest) <= free.end().min(limit);
        if limit != ANYWHERE && !self.space.ranges().any(below) {
            limit = limit.min(self.hardware.board.memory.banks[0].end());
        }
        let most = Banks::CAPACITY - domain.loader().map_or(0, |it| it.flash().len());
        while rest > 0 && pieces.len() < most {
            let whole = self.take_aligned(rest, limit, domain.role);
            match whole.or_else(|| self.space.take_most(rest, BLOCK, limit)) {
                Some(piece) => pieces.push(piece),
                None if limit != ANYWHERE => return Err(out_of_reach(domain).at(&domain.place)),
                None => break,
            }
            rest -= pieces[pieces.len() - 1].size;
            limit = ANYWHERE;
        }
        if rest > 0 {
            let name = &domain.name;
            let needs = Size(domain.memory);
            let error = if domain.memory > free {
                error!(
                    "`{name}` needs {needs} of memory, but only {} is left",
                    Size(free / MIB * MIB)
                )
            } else {
                error!("`{name}` needs {needs} of memory, and what is left is too scattered")
            };
            return Err(self.suggest_more(error.at(&domain.memory_place)));
        }
        // Elsewhere the order of choice stands, which leaves any piece of odd size last.
        if domain.role == Role::Base {
            pieces.sort_by_key(|piece| piece.start);
        }
        Ok(pieces)
    }

    /// Takes `size` bytes of pages anywhere. If there is no room, the error points at `blamed`.
    fn pool(&mut self, size: u64, purpose: &str, blamed: &Place) -> Result<Span> {
        let pool = self.space.take(size, PAGE, ANYWHERE);
        pool.ok_or_else(|| self.suggest_more(error!("no memory is left for {purpose}").at(blamed)))
    }

    /// Takes the RAM that stands for a boot loader's flash.
    fn flash(&mut self, domain: &Domain) -> Result<Vec<Mapping>> {
        let purpose = format!("the flash of `{}`", domain.name);
        let mut banks = Vec::new();
        for part in domain.loader().into_iter().flat_map(Loader::flash) {
            let host = self.pool(part.size, &purpose, &domain.memory_place)?;
            let guest = part.start;
            banks.push(Mapping { guest, host });
        }
        Ok(banks)
    }

    /// Takes room for two downloads: the program in use, and the next.
    fn downloads(&mut self, domain: &Domain) -> Result<Span> {
        let size = 2 * domain.max_download().unwrap_or(0);
        if size == 0 {
            return Ok(Span::new(0, 0));
        }
        self.space.take(size, PAGE, ANYWHERE).ok_or_else(|| {
            let name = &domain.name;
            let size = Size(size);
            let error =
                error!("no memory is left for the downloads of `{name}`, which take {size}");
            self.suggest_more(error.at(&domain.place).help("lower its `max_download`"))
        })
    }

    /// Takes the local memory of a paged domain.
    fn local(&mut self, domain: &Domain) -> Result<Span> {
        let Some(paging) = &domain.paging else {
            return Ok(Span::new(0, 0));
        };
        let size = paging.parts(domain.memory, 0).whole().size;
        let purpose = format!("the local pool of `{}`", domain.name);
        self.pool(size, &purpose, &paging.local_place)
    }

    /// Takes `size` bytes, aligned for the largest blocks that they can hold.
    fn take_aligned(&mut self, size: u64, limit: u64, role: Role) -> Option<Span> {
        // However small the base is, an Image in it must start on a block.
        let worthwhile = |align: &u64| *align <= size || (*align == BLOCK && role == Role::Base);
        let mut aligns = [GIB, BLOCK, PAGE].into_iter().filter(worthwhile);
        aligns.find_map(|align| self.space.take(size, align, limit))
    }

    fn suggest_more(&self, error: Error) -> Error {
        let Hardware { board, memory, .. } = *self.hardware;
        let name = board.name;
        let image = Size(self.image.size);
        let max = board.memory.max();
        let error = error.help(format!(
            "this {name} has {}, of which {image} is kept for the boot image",
            Size(memory)
        ));
        if memory < max {
            error.help(format!(
                "`memory` at the top of the file gives the board up to {}",
                Size(max)
            ))
        } else {
            error
        }
    }
}

/// The bytes of tables that the domain at `index` needs for its own paging, or for exposed stores.
fn paging_tables(domains: &[Domain], index: usize) -> u64 {
    let is_base = domains[index].role == Role::Base;
    let needs = |(other, domain): (usize, &Domain)| {
        let paging = domain.paging.as_ref()?;
        let maps = other == index || is_base && paging.expose_store;
        maps.then(|| paging.parts(domain.memory, 0).table_bytes(domain.memory))
    };
    domains.iter().enumerate().filter_map(needs).sum()
}

/// The address below which a domain needs some RAM for all of its devices to reach.
fn dma_limit(domain: &Domain) -> u64 {
    let limits = domain.devices.iter().filter_map(|d| d.reach());
    limits.min().unwrap_or(ANYWHERE)
}

fn out_of_reach(domain: &Domain) -> Error {
    let limit = dma_limit(domain);
    let limited = domain.devices.iter();
    let limited = limited.filter(|d| d.reach() == Some(limit));
    let names: Vec<_> = limited.map(|device| device.name.as_str()).collect();
    let owner = &domain.name;
    let names = names.join("`, `");
    error!("`{owner}` has no memory below {limit:#x}, which is all that `{names}` can reach")
}
