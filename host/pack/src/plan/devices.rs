//! Shares out a board's devices, so that no page or interrupt has two owners and no risk to the
//! other domains goes unacknowledged.

use bartizan_abi::image::{PAGE, Span};
use bartizan_abi::machine;

use super::emulated::{self, gic_registers};
use super::{pins, sharing};
use crate::board::{BoardDevice, Owner, Risk};
use crate::error::{Error, Result, error};
use crate::model::{Domain, Hardware, Role, base_index};
use crate::source::Located;
use crate::units::Addresses;

/// A device and the index of the domain that gets it.
type Grant = (usize, Located<&'static BoardDevice>);

/// Fills in each domain's devices, from what it asks for.
pub(crate) fn assign(hardware: &Hardware, domains: &mut [Domain]) -> Result<()> {
    let grants = grants(hardware, domains)?;
    for (number, (owner, device)) in grants.iter().enumerate() {
        check_exclusive(hardware, domains, &grants[..number], *owner, device)
            .and_then(|()| check_usable(hardware, domains, *owner, device))
            .map_err(|error| error.at(&device.place))?;
        domains[*owner].devices.push(device.value);
    }
    sharing::assign(hardware.board, domains);
    for (index, domain) in domains.iter().enumerate() {
        let granted = grants.iter().filter(|(owner, _)| *owner == index);
        let granted: Vec<_> = granted.map(|(_, device)| device).collect();
        check_accepted(domain, &granted)?;
    }
    Ok(())
}

/// What the base gets without asking, then what each domain asks for.
fn grants(hardware: &Hardware, domains: &[Domain]) -> Result<Vec<Grant>> {
    let mut asked: Vec<Grant> = Vec::new();
    for (index, domain) in domains.iter().enumerate() {
        let devices = domain.device_request.devices.iter().flatten();
        if let Some(device) = devices.clone().find(|it| it.owner == Some(Owner::Pins)) {
            return Err(error!("pins are given one by one, and not in `devices`")
                .at(&device.place)
                .help("add a line such as pins = [17, 22]"));
        }
        let controller = pins::controller(hardware.board, domains, index)?;
        asked.extend((devices.cloned().chain(controller)).map(|device| (index, device)));
    }
    let mut grants = Vec::new();
    if let Some(base) = base_index(domains)
        && domains[base].device_request.devices.is_none()
    {
        for value in &hardware.board.devices {
            let taken = asked.iter().any(|(_, other)| other.name == value.name);
            if value.owner == Some(Owner::Base) && !taken {
                let place = domains[base].place.clone();
                grants.push((base, Located { value, place }));
            }
        }
    }
    grants.extend(asked);
    Ok(grants)
}

/// Refuses a device that is, or is inseparable from, one that somebody else has.
fn check_exclusive(
    hardware: &Hardware,
    domains: &[Domain],
    earlier: &[Grant],
    owner: usize,
    device: &BoardDevice,
) -> Result<()> {
    let name = &device.name;
    let domain = &domains[owner].name;
    if device.is_hypervisors() {
        return Err(error!(
            "`{name}` is {}, which the hypervisor keeps",
            device.description
        ));
    }
    if device.owner == Some(Owner::Release) {
        return Err(error!("`{name}` is only for the monitor of a [release]"));
    }
    for kept in hardware.board.devices.iter().filter(|d| d.is_hypervisors()) {
        if let Some(shared) = shared(device, kept).filter(|_| device.shared.is_none()) {
            let kept = &kept.name;
            return Err(error!(
                "`{name}` shares {shared} with `{kept}`, which the hypervisor keeps"
            ));
        }
    }
    for (other_owner, other) in earlier {
        let other_name = &other.name;
        let other_domain = &domains[*other_owner].name;
        let error = match (other_name == name, *other_owner == owner) {
            (true, true) => error!("`{name}` is listed twice for `{domain}`"),
            (true, false) if device.owner == Some(Owner::Pins) => continue,
            (true, false) => error!("`{name}` is given to both `{other_domain}` and `{domain}`"),
            (false, true) if device.registers != other.registers => continue,
            (false, true) => {
                error!("`{name}` and `{other_name}` are the same device").help("keep one of them")
            }
            (false, false) if device.shared.and(other.shared).is_some() => continue,
            (false, false) => match shared(device, other) {
                None => continue,
                Some(shared) => error!(
                    "`{name}` of `{domain}` shares {shared} with `{other_name}` of `{other_domain}`"
                )
                .help("give both devices to one domain, or one of them to none"),
            },
        };
        return Err(error.against(&other.place, format!("`{other_domain}` has `{other_name}`")));
    }
    Ok(())
}

/// Names something that two devices have in common and that cannot be divided.
pub(super) fn shared(a: &BoardDevice, b: &BoardDevice) -> Option<String> {
    for ours in a.pages() {
        if let Some(theirs) = b.pages().find(|theirs| theirs.overlaps(ours)) {
            return Some(format!("the page at {:#x}", ours.start.max(theirs.start)));
        }
    }
    if let Some(intid) = a.interrupts.iter().find(|i| b.interrupts.contains(i)) {
        return Some(format!("interrupt {intid}"));
    }
    let a = a.dma.as_ref()?;
    let b = b.dma.as_ref()?;
    (a.smmu && b.smmu).then(|| "the SMMU".to_owned())
}

/// Refuses a device that could not work in the machine that its owner sees.
fn check_usable(
    hardware: &Hardware,
    domains: &[Domain],
    owner: usize,
    device: &BoardDevice,
) -> Result<()> {
    let domain = &domains[owner];
    let name = &device.name;
    let owner_name = &domain.name;
    if domain.role != Role::Base && device.dma.as_ref().is_some_and(|dma| !dma.smmu) {
        return Err(error!("only the base domain can have `{name}`")
            .help("with no SMMU, a bus master needs its owner's RAM to be mapped one to one"));
    }
    if domain.paging.is_some() && device.dma.is_some() {
        return Err(
            error!("the paged domain `{owner_name}` cannot have `{name}`")
                .help("a bus master cannot wait for a page to be brought in"),
        );
    }

    let emulated = emulated::addresses(hardware, domains, owner);
    let [distributor, cpu] = gic_registers(hardware.gic, &emulated, domain);
    let mut ranges = vec![("GIC", distributor), ("GIC", cpu)];
    let mut intids = vec![("console", emulated.uart_intid)];
    if device.shared.is_none() {
        ranges.push(("console", Span::new(emulated.uart, PAGE)));
    }
    if emulated.watchdog != 0 {
        ranges.push(("watchdog", Span::new(emulated.watchdog, 2 * PAGE)));
    }
    if emulated.mailbox != 0 {
        ranges.push(("mailbox", Span::new(emulated.mailbox, PAGE)));
        intids.push(("mailbox", emulated.mailbox_intid));
    }
    if domain.role != Role::Base {
        ranges.push(("RAM", Span::new(machine::RAM, domain.memory)));
    }
    for (what, range) in ranges {
        if device.pages().any(|pages| pages.overlaps(range)) {
            let range = Addresses(range);
            return Err(error!(
                "`{name}` would lie within {range}, the {what} of `{owner_name}`"
            ));
        }
    }
    match intids.iter().find(|(_, i)| device.interrupts.contains(i)) {
        None => Ok(()),
        Some((what, intid)) => Err(error!(
            "`{name}` shares interrupt {intid} with the {what} of `{owner_name}`"
        )),
    }
}

/// A warning for each risk that `domain` accepts and does not run. Such a line is no error, since
/// a device loses its risks when it gains a filter.
pub(crate) fn needless_acceptances(domain: &Domain) -> impl Iterator<Item = String> {
    let accepted = domain.device_request.accepted.iter();
    accepted.filter_map(|(risk, device)| {
        let name = &device.name;
        let owner = &domain.name;
        let why = if !domain.devices.iter().any(|own| own.name == *name) {
            "it does not have that device"
        } else if domain.is_filtered(device) {
            "the hypervisor filters that device's registers"
        } else if risk.of(device).is_none() {
            "that device does not carry the risk"
        } else {
            return None;
        };
        let key = risk.key();
        Some(format!(
            "`{owner}` does not need `{name}` in `accept.{key}`: {why}"
        ))
    })
}

/// A warning if `domain` names its root by the card's partition table, which a filter hides from it.
/// That is no error, since its disk may have a third partition of its own.
pub(crate) fn hidden_root(domain: &Domain) -> Option<String> {
    /// The third partition of a disk whose identifier is `BRTZ`.
    const BY_IDENTIFIER: &str = "partuuid=5a545242-03";
    let device = (domain.devices.iter()).find(|device| device.boot_medium && device.filtered)?;
    let root = super::cmdline::value(&domain.guest()?.cmdline, "root")?;
    let is_hidden = root.starts_with("/dev/mmcblk") && root.ends_with("p3")
        || root.eq_ignore_ascii_case(BY_IDENTIFIER);
    is_hidden.then(|| {
        format!(
            "`{}` has `root={root}`, but with `{}` the card's third partition is the whole of /dev/mmcblk0",
            domain.name, device.name
        )
    })
}

/// Demands that a domain accept every risk of its devices.
fn check_accepted(domain: &Domain, granted: &[&Located<&'static BoardDevice>]) -> Result<()> {
    let request = &domain.device_request;
    let owner = &domain.name;
    let mut refusal: Option<Error> = None;
    for device in granted {
        for risk in Risk::ALL {
            let accepted =
                |(r, d): &(Risk, Located<&BoardDevice>)| *r == risk && d.name == device.name;
            if let Some(harm) = risk.of(device)
                && !request.accepted.iter().any(accepted)
            {
                let error = refusal.unwrap_or_else(|| {
                    error!("`{owner}` has devices that let it out of its domain").at(&device.place)
                });
                refusal = Some(error.help(format!("with `{}` it can {harm}", device.name)));
            }
        }
    }
    refusal.map_or(Ok(()), |error| {
        let lines = acceptance(domain);
        Err(error.help(format!(
            "take them away, or put this in [domain.{owner}]:{lines}"
        )))
    })
}

/// The lines of a system file that accept every risk of a domain's devices.
fn acceptance(domain: &Domain) -> String {
    let line = |risk: Risk| {
        let risky = domain.devices.iter().filter(|d| risk.of(d).is_some());
        let names: Vec<_> = risky.map(|device| &device.name).collect();
        (!names.is_empty()).then(|| format!("\naccept.{} = {names:?}", risk.key()))
    };
    Risk::ALL.into_iter().filter_map(line).collect()
}

/// Pages of registers, which a domain sees at their physical addresses. A shared device that is
/// filtered has only a part of its page.
pub(crate) struct DeviceMapping {
    pub pages: Span,
    pub reach: Reach,
}

/// How a domain reaches pages of registers.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Mapped,
    /// They are not mapped, and each access goes through the board's filter.
    Filtered,
    /// Likewise, and other domains have pins there too.
    Divided,
    /// They are mapped, but only under QEMU.
    StandIn,
}

/// The pages of a domain's mapped devices, joined where they touch so that blocks can map them, and
/// then those of the others. The boot image lists the mappings and their labels in this order.
pub(crate) fn mappings(domain: &Domain) -> Vec<DeviceMapping> {
    let real = |filtered| {
        domain
            .devices
            .iter()
            .filter(move |d| domain.is_filtered(d) == filtered)
    };
    let filtered = real(true).flat_map(|device| {
        let reach = match device.owner {
            Some(Owner::Pins) => Reach::Divided,
            _ => Reach::Filtered,
        };
        let spans = extent(domain, device).into_iter();
        spans.map(move |pages| DeviceMapping { pages, reach })
    });
    let reached = |reach| move |pages| DeviceMapping { pages, reach };
    let mapped = join(real(false).flat_map(|it| it.pages()))
        .into_iter()
        .map(reached(Reach::Mapped));
    let stand_ins = domain.stand_ins().flat_map(BoardDevice::pages);
    mapped
        .chain(filtered)
        .chain(stand_ins.map(reached(Reach::StandIn)))
        .collect()
}

/// What `domain` reaches by owning `device`: its pages, or only its registers if it shares those pages.
pub(crate) fn extent(domain: &Domain, device: &BoardDevice) -> Vec<Span> {
    match device.shared {
        Some(_) if domain.is_filtered(device) => device.registers.clone(),
        _ => device.pages().collect(),
    }
}

/// `spans` in rising order, with those that touch or overlap made one.
fn join(spans: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut spans = Vec::from_iter(spans);
    spans.sort_by_key(|span| span.start);
    let mut joined: Vec<Span> = Vec::new();
    for span in spans {
        match joined.last_mut() {
            Some(last) if span.start <= last.end() => {
                last.size = last.end().max(span.end()) - last.start
            }
            _ => joined.push(span),
        }
    }
    joined
}
