//! What each domain's stage 2 holds.

use bartizan_abi::image::{self, Mapping, System, flag};
use bartizan_abi::machine::WATCH_WINDOW;

use crate::access::{self, Action};
use crate::arch::ram;
use crate::drivers::Controller;
use crate::ids::{DomainId, PhysAddr};
use crate::tables::{Attributes, Error, Tables};

fn map(
    tables: &mut Tables,
    offset: u64,
    mappings: &[Mapping],
    attributes: Attributes,
) -> Result<(), Error> {
    mappings
        .iter()
        .try_for_each(|mapping| tables.map(offset + mapping.guest, mapping.host, attributes))
}

/// Builds a domain's stage 2, and the tables for its devices' DMA if it needs them.
pub fn build(
    gic: &impl Controller,
    system: &System,
    id: DomainId,
    emulated: bool,
) -> Result<(Tables<'static>, Option<PhysAddr>), Error> {
    let config = &system.domains[id.index()];
    let check =
        |action, object: u32| access::check(system, id, action, DomainId::new(object as usize)?);
    let mut stage2 = Tables::new(
        ram::table_pool(config.tables),
        PhysAddr(config.tables.start),
    );
    map(&mut stage2, 0, &config.ram, Attributes::GUEST_RAM)?;
    for device in config.fitted_devices(emulated) {
        stage2.map(device.guest, device.host, Attributes::GUEST_DEVICE)?;
    }
    if let Some(page) = gic.guest_interface() {
        stage2.map(config.emulated.gic_cpu, page, Attributes::GUEST_DEVICE)?;
    }
    if let Some(permit) = check(Action::ReadMemory, config.watch) {
        let ram = &system.domains[permit.object().index()].ram;
        map(&mut stage2, WATCH_WINDOW, ram, Attributes::GUEST_READ_ONLY)?;
    }
    for (index, channel) in system.channels.iter().enumerate() {
        if let Some(end) = channel.end_of(id.index())
            && let guest @ 1.. = channel.ends[end].guest
            && check(Action::UseChannel(index), channel.ends[1 - end].domain).is_some()
        {
            let (own, other) = (channel.half(end), channel.half(1 - end));
            stage2.map(guest, own, Attributes::GUEST_DATA)?;
            stage2.map(guest + own.size, other, Attributes::GUEST_READ_ONLY)?;
        }
    }
    if config.flags & flag::OWNS_SMMU_STREAMS == 0 {
        return Ok((stage2, None));
    }
    let mut dma = stage2.split_pool(image::Domain::SPARE_TABLES as usize)?;
    map(&mut dma, 0, &config.ram, Attributes::GUEST_RAM)?;
    Ok((stage2, Some(dma.root())))
}
