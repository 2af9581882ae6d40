//! Shares out a board's devices, so that no page or interrupt has two owners and no risk to the
//! other domains goes unacknowledged.

use bartizan_abi::image::{Emulated, Mapping, PAGE, Span};
use bartizan_abi::machine;

use crate::board::{BaseMachine, Device, Owner};
use crate::error::{Error, Result, error};
use crate::system::{Domain, Hardware, Located, Role, relayed_by};
use crate::units::Addresses;

/// Where a domain finds its mailbox, the virtio console: the first virtio-mmio slot of QEMU's `virt`.
const MAILBOX: u64 = 0x0A00_0000;
const MAILBOX_INTID: u32 = 48;

/// What a domain's table says about devices.
pub(crate) struct Request {
    pub devices: Option<Vec<Located<&'static Device>>>,
    pub accepted: Vec<(Risk, Located<&'static Device>)>,
}

/// A way in which a device lets its owner out of its domain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Risk {
    Dma,
    BootMedium,
    Interference,
}

impl Risk {
    pub const ALL: [Self; 3] = [Self::Dma, Self::BootMedium, Self::Interference];

    /// Its key in `accept`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Dma => "dma",
            Self::BootMedium => "boot_medium",
            Self::Interference => "interference",
        }
    }

    /// What the owner of `device` can do, if the device carries this risk.
    pub fn of(self, device: &Device) -> Option<&str> {
        match self {
            Self::Dma => (device.dma.as_ref().is_some_and(|dma| !dma.smmu))
                .then_some("read and write other domains' RAM, as no SMMU filters this bus master"),
            Self::BootMedium => (device.boot_medium)
                .then_some("read the device's keys and replace the boot image on the boot medium"),
            Self::Interference => device.interference.as_deref(),
        }
    }
}

impl Device {
    pub(crate) fn is_hypervisors(&self) -> bool {
        self.owner == Some(Owner::Hypervisor)
    }
}

/// A device and the index of the domain that gets it.
type Grant = (usize, Located<&'static Device>);

/// Fills in each domain's devices. There is a request for each domain but the monitors.
pub(crate) fn assign(
    hardware: &Hardware,
    domains: &mut [Domain],
    requests: &[Request],
) -> Result<()> {
    let grants = grants(hardware, domains, requests);
    for (number, (owner, device)) in grants.iter().enumerate() {
        check_exclusive(hardware, domains, &grants[..number], *owner, device)
            .and_then(|()| check_usable(hardware, domains, *owner, device))
            .map_err(|error| error.at(&device.place))?;
        domains[*owner].devices.push(device.value);
    }
    for (index, request) in requests.iter().enumerate() {
        let granted = grants.iter().filter(|(owner, _)| *owner == index);
        let granted: Vec<_> = granted.map(|(_, device)| device).collect();
        check_accepted(&domains[index], &granted, request)?;
    }
    Ok(())
}

/// What the base gets without asking, then what each domain asks for.
fn grants(hardware: &Hardware, domains: &[Domain], requests: &[Request]) -> Vec<Grant> {
    let mut asked: Vec<Grant> = Vec::new();
    for (index, request) in requests.iter().enumerate() {
        let devices = request.devices.iter().flatten();
        asked.extend(devices.map(|device| (index, device.clone())));
    }
    let mut grants = Vec::new();
    let base = domains.iter().position(|domain| domain.role == Role::Base);
    if let Some(base) = base.filter(|&base| requests[base].devices.is_none()) {
        for value in &hardware.board.devices {
            let taken = asked.iter().any(|(_, other)| other.name == value.name);
            if value.owner == Some(Owner::Base) && !taken {
                let place = domains[base].place.clone();
                grants.push((base, Located { value, place }));
            }
        }
    }
    grants.extend(asked);
    grants
}

/// Refuses a device that is, or is inseparable from, one that somebody else has.
fn check_exclusive(
    hardware: &Hardware,
    domains: &[Domain],
    earlier: &[Grant],
    owner: usize,
    device: &Device,
) -> Result<()> {
    let (name, domain) = (&device.name, &domains[owner].name);
    if device.is_hypervisors() {
        return Err(error!(
            "`{name}` is {}, which the hypervisor keeps",
            device.description
        ));
    }
    for kept in hardware.board.devices.iter().filter(|d| d.is_hypervisors()) {
        if let Some(shared) = shared(device, kept) {
            let kept = &kept.name;
            return Err(error!(
                "`{name}` shares {shared} with `{kept}`, which the hypervisor keeps"
            ));
        }
    }
    for (other_owner, other) in earlier {
        let (other_name, other_domain) = (&other.name, &domains[*other_owner].name);
        let error = match (other_name == name, *other_owner == owner) {
            (true, true) => error!("`{name}` is listed twice for `{domain}`"),
            (true, false) => error!("`{name}` is given to both `{other_domain}` and `{domain}`"),
            (false, true) => continue,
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
fn shared(a: &Device, b: &Device) -> Option<String> {
    for ours in a.pages() {
        if let Some(theirs) = b.pages().find(|theirs| theirs.overlaps(ours)) {
            return Some(format!("the page at {:#x}", ours.start.max(theirs.start)));
        }
    }
    if let Some(intid) = a.interrupts.iter().find(|i| b.interrupts.contains(i)) {
        return Some(format!("interrupt {intid}"));
    }
    let (a, b) = (a.dma.as_ref()?, b.dma.as_ref()?);
    (a.smmu && b.smmu).then(|| "the SMMU".to_owned())
}

/// Refuses a device that could not work in the machine that its owner sees.
fn check_usable(
    hardware: &Hardware,
    domains: &[Domain],
    owner: usize,
    device: &Device,
) -> Result<()> {
    let domain = &domains[owner];
    let (name, owner_name) = (&device.name, &domain.name);
    if domain.role != Role::Base && Risk::Dma.of(device).is_some() {
        return Err(error!("only the base domain can have `{name}`")
            .help("with no SMMU, a bus master needs its owner's RAM to be mapped one to one"));
    }
    if domain.paging.is_some() && device.dma.is_some() {
        return Err(
            error!("the paged domain `{owner_name}` cannot have `{name}`")
                .help("a bus master cannot wait for a page to be brought in"),
        );
    }

    let emulated = emulated(hardware, domains, owner);
    let [distributor, cpu] = gic_registers(hardware.gic, &emulated, domain);
    let mut ranges = vec![("GIC", distributor), ("GIC", cpu)];
    let mut intids = vec![("console", emulated.uart_intid)];
    ranges.push(("console", Span::new(emulated.uart, PAGE)));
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

/// Demands that a domain accept exactly the risks of its devices.
fn check_accepted(
    domain: &Domain,
    granted: &[&Located<&'static Device>],
    request: &Request,
) -> Result<()> {
    let owner = &domain.name;
    for (risk, device) in &request.accepted {
        let (name, key) = (&device.name, risk.key());
        let error = if !granted.iter().any(|d| d.name == *name) {
            error!("`{owner}` accepts a risk of `{name}`, but does not have that device")
        } else if risk.of(device).is_none() {
            error!("`{name}` does not carry the risk `{key}`")
        } else {
            continue;
        };
        return Err(error.at(&device.place).help("remove it from this list"));
    }

    let mut refusal: Option<Error> = None;
    for device in granted {
        for risk in Risk::ALL {
            let accepted = |(r, d): &(Risk, Located<&Device>)| *r == risk && d.name == device.name;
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

/// Where the domain at `index` finds its emulated devices.
pub(crate) fn emulated(hardware: &Hardware, domains: &[Domain], index: usize) -> Emulated {
    let small_virt = BaseMachine {
        gic_distributor: machine::GIC_DISTRIBUTOR,
        gic_cpu: match hardware.gic {
            2 => machine::GIC_CPU,
            _ => machine::GIC_REDISTRIBUTORS,
        },
        uart: machine::UART,
        uart_intid: machine::UART_INTID,
        mailbox: MAILBOX,
        mailbox_intid: MAILBOX_INTID,
    };
    let machine = match (&hardware.board.base, domains[index].role) {
        (Some(machine), Role::Base) => machine,
        _ => &small_virt,
    };
    let domain = &domains[index];
    let relays = !relayed_by(domains, index).is_empty();
    let has_ports =
        relays || domain.role == Role::Base || domain.is_linux() && domain.paging.is_none();
    Emulated {
        gic_distributor: machine.gic_distributor,
        gic_cpu: machine.gic_cpu,
        uart: machine.uart,
        mailbox: if has_ports { machine.mailbox } else { 0 },
        uart_intid: machine.uart_intid,
        mailbox_intid: if has_ports { machine.mailbox_intid } else { 0 },
    }
}

/// The distributor, and the CPU interface or redistributors.
pub(crate) fn gic_registers(gic: u32, emulated: &Emulated, domain: &Domain) -> [Span; 2] {
    let cores = u64::from(domain.virtual_cores());
    let (distributor, cpu) = match gic {
        2 => (PAGE, 2 * PAGE),
        _ => (16 * PAGE, cores * machine::GIC_REDISTRIBUTOR_STRIDE),
    };
    [
        Span::new(emulated.gic_distributor, distributor),
        Span::new(emulated.gic_cpu, cpu),
    ]
}

/// The pages of a domain's devices, joined where they touch so that blocks can map them.
pub(crate) fn mappings(domain: &Domain) -> Vec<Mapping> {
    let mut pages: Vec<_> = domain.devices.iter().flat_map(|d| d.pages()).collect();
    pages.sort_by_key(|span| span.start);
    let mut joined: Vec<Mapping> = Vec::new();
    for host in pages {
        match joined.last_mut() {
            Some(last) if host.start <= last.host.end() => {
                last.host.size = last.host.end().max(host.end()) - last.host.start;
            }
            _ => joined.push(Mapping {
                guest: host.start,
                host,
            }),
        }
    }
    joined
}
