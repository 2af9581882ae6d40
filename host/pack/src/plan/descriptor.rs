//! A domain as the boot image describes it to the hypervisor.

use bartizan_abi::image::{self as abi, NO_DOMAIN, flag, role};

use crate::board::Device;
use crate::devices;
use crate::error::Result;
use crate::image::too_many;
use crate::layout::Placement;
use crate::system::{Domain, Hardware, Role};

/// What the hypervisor is told about the domain at `index`, apart from how it boots.
pub(crate) fn describe(
    hardware: &Hardware,
    domains: &[Domain],
    placements: &[Placement],
    index: usize,
) -> Result<abi::Domain> {
    let (domain, placement) = (&domains[index], &placements[index]);
    let mut entry = abi::Domain {
        role: match domain.role {
            Role::Guest => role::GUEST,
            Role::Base => role::BASE,
            Role::Monitor => role::MONITOR,
        },
        watch: domain.monitor().map_or(NO_DOMAIN, |m| m.watch as u32),
        relay: domain.monitor().map_or(NO_DOMAIN, |m| m.relay as u32),
        ram: placement.banks(),
        emulated: devices::emulated(hardware, domains, index),
        tables: placement.tables,
        ..abi::Domain::empty()
    };
    entry.name[..domain.name.len()].copy_from_slice(domain.name.as_bytes());
    if domain.restart_on_fault {
        entry.flags |= flag::RESTART_ON_FAULT;
    }
    if domain.attachable {
        entry.flags |= flag::ATTACHABLE;
    }
    if domain.paging.as_ref().is_some_and(|p| p.expose_store) {
        entry.flags |= flag::EXPOSE_STORE;
    }
    if domain.monitor().is_some_and(|monitor| monitor.enforces) {
        entry.flags |= flag::ENFORCES;
    }
    if let Some(access) = domain.monitor().map(|monitor| monitor.access) {
        entry.flags |= if access.memory { flag::READS_MEMORY } else { 0 };
        entry.flags |= if access.registers {
            flag::READS_REGISTERS
        } else {
            0
        };
    }
    if let Some(sandbox) = domain.sandbox {
        entry.sandbox.vcpus = sandbox.max_cores;
        entry.sandbox.downloads = placement.downloads;
    }
    for &core in &domain.cores {
        entry
            .cores
            .push(core)
            .ok_or_else(|| too_many(domain, "cores"))?;
    }
    for mapping in devices::mappings(domain) {
        entry
            .devices
            .push(mapping)
            .ok_or_else(|| too_many(domain, "devices"))?;
    }
    for host in domain.stand_ins().flat_map(Device::pages) {
        entry.stand_ins |= 1 << entry.devices.len();
        let guest = host.start;
        let pushed = entry.devices.push(abi::Mapping { guest, host });
        pushed.ok_or_else(|| too_many(domain, "devices"))?;
    }
    for device in domain.all_devices() {
        for &intid in &device.interrupts {
            entry.interrupts[intid as usize / 64] |= 1 << (intid % 64);
        }
        if let Some(dma) = &device.dma {
            entry.bus_masters |= 1 << dma.master;
            entry.flags |= if dma.smmu { flag::OWNS_SMMU_STREAMS } else { 0 };
        }
    }
    Ok(entry)
}
