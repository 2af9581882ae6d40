//! Shares out physical memory.
//!
//! The boot image grows up from the board's load address, and domains are placed from the top of
//! RAM down. So no domain's address depends on the size of a part that is yet to be built.

use std::cmp::Reverse;

use bartizan_abi::image::{self, Banks, MAX_FOOTPRINT, Mapping, PAGE, Span};
use bartizan_abi::machine;
use bartizan_abi::policy::Settings;
use zerocopy::FromZeros;

use crate::channel::Channel;
use crate::describe::describe;
use crate::error::{Error, Result, error};
use crate::image::estimate;
use crate::measurement::Measurement;
use crate::space::Space;
use crate::system::{Domain, Hardware, Located, Role};
use crate::units::{Addresses, GIB, MIB, Size};

/// The smaller of stage 2's two sizes of block.
const BLOCK: u64 = 2 * MIB;
const ANYWHERE: u64 = u64::MAX;

/// Where everything is in physical memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The most that the hypervisor's own code, data and stacks take.
    pub hypervisor: Span,
    /// The room for the boot image, which starts with the hypervisor.
    pub image: Span,
    /// One for each of [`System::domains`](crate::System::domains).
    pub domains: Vec<Placement>,
    /// The memory of each of [`System::channels`](crate::System::channels).
    pub channels: Vec<Span>,
    /// Where the hypervisor keeps its policies.
    pub policy: Span,
    /// Where it keeps the list of measurements. Empty if there is none.
    pub measurements: Span,
    /// How many bytes nothing is expected to need.
    pub free: u64,
}

/// Where one domain is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The domain's name.
    pub name: String,
    /// Its RAM, in rising order.
    pub ram: Vec<Mapping>,
    /// The pool for its translation tables.
    pub tables: Span,
    /// The store for a sandbox's downloads. Empty if it takes none.
    pub downloads: Span,
    /// A paged domain's pool and all that protects its store, which `ram` then is. Otherwise empty.
    pub local: Span,
}

impl Layout {
    /// Where the domain called `name` is.
    pub fn domain(&self, name: &str) -> Option<&Placement> {
        self.domains.iter().find(|domain| domain.name == name)
    }

    pub(crate) fn new(
        hardware: &Hardware,
        domains: &[Domain],
        channels: &[Channel],
        measurement: Option<&Measurement>,
    ) -> Result<Self> {
        let banks = hardware.board.memory.banks_of(hardware.memory);
        let start = hardware.board.firmware.address;
        let image = Span::new(start, estimate(domains, measurement));
        let mut planner = Planner {
            hardware,
            space: Space::new(banks.iter().copied()),
            image,
        };
        let Some(first_bank) = banks.iter().find(|bank| bank.contains(image)) else {
            let error = error!(
                "the boot image, of about {}, does not fit in memory",
                Size(image.size)
            );
            return Err(planner.suggest_more(error.at(&domains[0].place)));
        };
        planner.space.remove(Span::new(0, image.end()));

        let mut placements = planner.place_all(domains)?;
        let shared = channels.iter().map(|channel| planner.channel(channel));
        let shared = shared.collect::<Result<Vec<_>>>()?;
        for (index, domain) in domains.iter().enumerate() {
            placements[index].downloads = planner.downloads(domain)?;
            placements[index].local = planner.local(domain)?;
            let describe = |index| describe(hardware, domains, &placements, index);
            let watched = domain.monitor().map(|m| describe(m.watch)).transpose()?;
            let mut size = image::Domain::table_bytes(&describe(index)?, watched.as_ref());
            size += paging_tables(domains, index);
            for (channel, &memory) in channels.iter().zip(&shared) {
                if channel.is_mapped_by(domains, index) {
                    size += channel.describe(memory).table_bytes();
                }
            }
            placements[index].tables =
                planner.space.take(size, PAGE, ANYWHERE).ok_or_else(|| {
                    let error = error!("no memory is left for the tables of `{}`", domain.name);
                    planner.suggest_more(error.at(&domain.memory_place))
                })?;
        }

        let policy = planner
            .space
            .take(Settings::MEMORY, PAGE, ANYWHERE)
            .ok_or_else(|| {
                let error = error!("no memory is left for the hypervisor's policy");
                planner.suggest_more(error.at(&domains[0].memory_place))
            })?;

        let measurements = measurement.map_or(Ok(Span::new(0, 0)), |measurement| {
            planner
                .space
                .take(measurement.list, PAGE, ANYWHERE)
                .ok_or_else(|| {
                    let error = error!("no memory is left for the list of measurements");
                    planner.suggest_more(error.at(&domains[0].memory_place))
                })
        })?;

        let taken = placements.iter().flat_map(|placement| {
            let ram = placement.ram.iter().map(|bank| bank.host);
            ram.chain([placement.tables, placement.downloads, placement.local])
        });
        let taken = taken
            .chain(shared.iter().copied())
            .chain([policy, measurements]);
        let taken = taken.filter(|span| span.size > 0).map(|span| span.start);
        Ok(Self {
            hypervisor: Span::new(start, MAX_FOOTPRINT),
            image: Span::new(start, taken.fold(first_bank.end(), u64::min) - start),
            domains: placements,
            channels: shared,
            policy,
            measurements,
            free: planner.space.total(),
        })
    }
}

impl Placement {
    /// The physical address behind a guest-physical one in the domain's RAM.
    pub fn physical(&self, guest: u64) -> Option<u64> {
        let bank = self.bank(guest)?;
        Some(bank.host.start + (guest - bank.guest))
    }

    pub(crate) fn bank(&self, guest: u64) -> Option<&Mapping> {
        let byte = Span::new(guest, 1);
        self.ram
            .iter()
            .find(|bank| bank.guest_span().contains(byte))
    }

    /// The domain's RAM as it sees it: banks that follow one another are one range.
    pub(crate) fn guest_ranges(&self) -> Vec<Span> {
        let mut ranges: Vec<Span> = Vec::new();
        for bank in &self.ram {
            match ranges.last_mut() {
                Some(last) if last.end() == bank.guest => last.size += bank.host.size,
                _ => ranges.push(bank.guest_span()),
            }
        }
        ranges
    }

    pub(crate) fn banks(&self) -> Banks {
        let mut banks = Banks::new_zeroed();
        for &bank in &self.ram {
            banks.push(bank).expect("the planner splits no further");
        }
        banks
    }
}

struct Planner<'a> {
    hardware: &'a Hardware,
    space: Space,
    /// The least room that the boot image is given.
    image: Span,
}

impl Planner<'_> {
    /// Places each domain's RAM, the hardest to please first.
    fn place_all(&mut self, domains: &[Domain]) -> Result<Vec<Placement>> {
        let unplaced = |domain: &Domain| Placement {
            name: domain.name.clone(),
            ram: Vec::new(),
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
        let (free, mut limit) = (self.space.total(), dma_limit(domain));
        let mut pieces = Vec::new();
        let mut rest = domain.memory;
        while rest > 0 && pieces.len() < Banks::CAPACITY {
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
            let (name, needs) = (&domain.name, Size(domain.memory));
            let error = match domain.memory > free {
                true => error!(
                    "`{name}` needs {needs} of memory, but only {} is left",
                    Size(free / MIB * MIB)
                ),
                false => {
                    error!("`{name}` needs {needs} of memory, and what is left is too scattered")
                }
            };
            return Err(self.suggest_more(error.at(&domain.memory_place)));
        }
        // Elsewhere the order of choice stands, which leaves any piece of odd size last.
        if domain.role == Role::Base {
            pieces.sort_by_key(|piece| piece.start);
        }
        Ok(pieces)
    }

    fn channel(&mut self, channel: &Channel) -> Result<Span> {
        let memory = self.space.take(channel.memory(), PAGE, ANYWHERE);
        memory.ok_or_else(|| {
            let error = error!("no memory is left for the channel `{}`", channel.name);
            self.suggest_more(error.at(&channel.place))
        })
    }

    /// Takes room for two downloads: the program in use, and the next.
    fn downloads(&mut self, domain: &Domain) -> Result<Span> {
        let size = domain.sandbox.map_or(0, |sandbox| 2 * sandbox.max_download);
        if size == 0 {
            return Ok(Span::new(0, 0));
        }
        self.space.take(size, PAGE, ANYWHERE).ok_or_else(|| {
            let (name, size) = (&domain.name, Size(size));
            let error =
                error!("no memory is left for the downloads of `{name}`, which take {size}");
            self.suggest_more(error.at(&domain.place).help("lower its `max_download`"))
        })
    }

    fn local(&mut self, domain: &Domain) -> Result<Span> {
        let Some(paging) = &domain.paging else {
            return Ok(Span::new(0, 0));
        };
        let size = paging.parts(domain, 0).whole().size;
        self.space.take(size, PAGE, ANYWHERE).ok_or_else(|| {
            let error = error!("no memory is left for the local pool of `{}`", domain.name);
            self.suggest_more(error.at(&paging.local_place))
        })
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
        let (name, image, max) = (board.name, Size(self.image.size), board.memory.max());
        let error = error.help(format!(
            "this {name} has {}, of which {image} is kept for the boot image",
            Size(memory)
        ));
        match memory < max {
            true => error.help(format!(
                "`memory` at the top of the file gives the board up to {}",
                Size(max)
            )),
            false => error,
        }
    }
}

/// The bytes of tables that the domain at `index` needs for its own paging, or for exposed stores.
fn paging_tables(domains: &[Domain], index: usize) -> u64 {
    let is_base = domains[index].role == Role::Base;
    let needs = |(other, domain): (usize, &Domain)| {
        let paging = domain.paging.as_ref()?;
        let maps = other == index || is_base && paging.expose_store;
        maps.then(|| paging.parts(domain, 0).table_bytes(domain.memory))
    };
    domains.iter().enumerate().filter_map(needs).sum()
}

/// The address below which a domain needs some RAM for all of its devices to reach.
fn dma_limit(domain: &Domain) -> u64 {
    let limits = domain.devices.iter().filter_map(|d| d.dma.as_ref()?.limit);
    limits.min().unwrap_or(ANYWHERE)
}

fn out_of_reach(domain: &Domain) -> Error {
    let limit = dma_limit(domain);
    let limited = domain.devices.iter();
    let limited = limited.filter(|d| d.dma.as_ref().is_some_and(|dma| dma.limit == Some(limit)));
    let names: Vec<_> = limited.map(|device| device.name.as_str()).collect();
    let (owner, names) = (&domain.name, names.join("`, `"));
    error!("`{owner}` has no memory below {limit:#x}, which is all that `{names}` can reach")
}
