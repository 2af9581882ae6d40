//! A domain as the boot image describes it to the hypervisor.
//!
//! The size of a domain's translation tables is worked out from this same description, so the plan
//! and the hypervisor agree on it.

use bartizan_abi::image::{self as abi, NO_DOMAIN, flag, role};

use super::devices::{self, Reach};
use super::emulated;
use super::layout::Placement;
use crate::error::{Error, Result, error};
use crate::model::{Domain, Hardware, Role};

/// What the hypervisor is told about the domain at `index`, apart from how it boots.
pub(crate) fn describe(
    hardware: &Hardware,
    domains: &[Domain],
    index: usize,
    placement: &Placement,
) -> Result<abi::Domain> {
    let domain = &domains[index];
    let mut entry = abi::Domain {
        role: match domain.role {
            Role::Guest => role::GUEST,
            Role::Base => role::BASE,
            Role::Monitor => role::MONITOR,
        },
        watch: domain.monitor().map_or(NO_DOMAIN, |m| m.watch as u32),
        relay: domain.monitor().map_or(NO_DOMAIN, |m| m.relay as u32),
        ram: placement.banks(),
        emulated: emulated::addresses(hardware, domains, index),
        tables: placement.tables,
        flags: flags(domain),
        max_cores: domain.sandbox.map_or(0, |sandbox| sandbox.max_cores),
        signal_share: domain.care.signal_share,
        supervision: domain.care.supervision,
        wiring: domain.sharing.wiring,
        ..abi::Domain::empty()
    };
    entry.name[..domain.name.len()].copy_from_slice(domain.name.as_bytes());
    entry.downloads.store = placement.downloads;
    if !domain.care.restarts {
        entry.supervision.max_restarts = 0;
    }
    for &core in &domain.cores {
        entry
            .cores
            .push(core)
            .ok_or_else(|| too_many(domain, "cores"))?;
    }
    for mapping in devices::mappings(domain) {
        match mapping.reach {
            Reach::Mapped => {}
            Reach::Filtered => entry.filtered |= 1 << entry.devices.len(),
            Reach::Divided => {
                entry.filtered |= 1 << entry.devices.len();
                entry.wiring.divided |= 1 << entry.devices.len();
            }
            Reach::StandIn => entry.stand_ins |= 1 << entry.devices.len(),
        }
        let host = mapping.pages;
        let guest = host.start;
        let pushed = entry.devices.push(abi::Mapping { guest, host });
        pushed.ok_or_else(|| too_many(domain, "devices"))?;
    }
    for device in domain.all_devices() {
        for &intid in (device.interrupts.iter()).filter(|_| !domain.is_polled(device)) {
            entry.interrupts[intid as usize / 64] |= 1 << (intid % 64);
        }
        if let Some(dma) = &device.dma {
            entry.bus_masters |= 1 << dma.master;
        }
    }
    Ok(entry)
}

/// The flags that follow from the system file alone.
fn flags(domain: &Domain) -> u32 {
    let monitor = domain.monitor();
    let exposes_store = domain.paging.as_ref().is_some_and(|it| it.expose_store);
    let mut masters = domain
        .all_devices()
        .filter_map(|device| device.dma.as_ref());
    let conditions = [
        (flag::STRAYS_ABORT, domain.care.aborts),
        (flag::RESTARTABLE, domain.care.is_restartable),
        (flag::REAL_TIME, domain.is_real_time()),
        (flag::ATTACHABLE, domain.attachable),
        (flag::EXPOSE_STORE, exposes_store),
        (flag::ENFORCES, monitor.is_some_and(|it| it.enforces)),
        (
            flag::READS_MEMORY,
            monitor.is_some_and(|it| it.access.memory),
        ),
        (
            flag::READS_REGISTERS,
            monitor.is_some_and(|it| it.access.registers),
        ),
        (flag::OWNS_SMMU_STREAMS, masters.any(|dma| dma.smmu)),
    ];
    let set = conditions.into_iter().filter(|&(_, holds)| holds);
    set.fold(0, |flags, (flag, _)| flags | flag)
}

/// The error for a domain that overflows one of the boot image's lists.
pub(crate) fn too_many(domain: &Domain, what: &str) -> Error {
    error!(
        "`{}` has more {what} than a boot image can hold",
        domain.name
    )
    .at(&domain.place)
}
