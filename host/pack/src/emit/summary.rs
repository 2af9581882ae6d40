//! What `check` prints about a system that it accepts.

use std::fmt::{self, Display, Formatter};

use bartizan_abi::image::Channel;

use crate::devices::Risk;
use crate::layout::Placement;
use crate::system::{Domain, Initramfs, Role, Software, System};
use crate::units::{Addresses, MIB, Size};
use bartizan_keys::stored::Public;

impl Display for System {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (board, cores, gic) = (self.board().name, self.cores(), self.gic());
        let (memory, free) = (Size(self.memory()), Size(self.layout.free / MIB * MIB));
        let plural = if cores == 1 { "" } else { "s" };
        writeln!(
            f,
            "{board}: {cores} core{plural}, GICv{gic}, {memory} of memory ({free} free)"
        )?;
        write!(f, "\nhypervisor")?;
        row(
            f,
            "memory",
            format!("from {:#010x}", self.layout.image.start),
        )?;
        row(
            f,
            "console",
            format!("served by core {}", self.service_core()),
        )?;
        let mut domains = self.domains.iter().zip(&self.layout.domains);
        domains.try_for_each(|(domain, placement)| self.summarise(f, domain, placement))?;
        let mut channels = self.describe_channels().zip(&self.channels);
        channels
            .try_for_each(|(channel, asked)| self.summarise_channel(f, &channel, asked.size))?;
        self.summarise_keys(f)?;
        self.summarise_measurement(f)?;
        self.summarise_policy(f)
    }
}

impl System {
    fn summarise_measurement(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(measurement) = &self.measurement else {
            return Ok(());
        };
        write!(f, "\n\nmeasurement")?;
        row(f, "list", Size(measurement.list))?;
        match measurement.measurer(&self.domains) {
            Some(domain) => row(f, "programs", format!("measured in {}", domain.name)),
            None => row(f, "programs", "not measured"),
        }?;
        let how = if measurement.enforces {
            "enforced"
        } else {
            "checked by the proxy"
        };
        let mut allowed = measurement.allowed.iter();
        allowed.try_for_each(|list| {
            row(
                f,
                "allowed",
                format!("{} digests, {how}", list.digests.len()),
            )
        })
    }

    fn summarise(&self, f: &mut Formatter<'_>, domain: &Domain, at: &Placement) -> fmt::Result {
        let name = &domain.name;
        match domain.role {
            Role::Guest if domain.sandbox.is_some() => write!(f, "\n\ndomain {name} (sandbox)"),
            Role::Guest => write!(f, "\n\ndomain {name}"),
            Role::Base => write!(f, "\n\ndomain {name} (base)"),
            Role::Monitor => write!(f, "\n\nmonitor {name}"),
        }?;
        match &domain.software {
            Software::Guest(guest) => {
                row(f, "kernel", &guest.title)?;
                match &guest.initramfs {
                    Initramfs::None => {}
                    Initramfs::Generated => row(f, "initramfs", "generated")?,
                    Initramfs::File(bytes) => row(f, "initramfs", Size(bytes.len() as u64))?,
                }
                if !guest.cmdline.is_empty() {
                    row(f, "cmdline", &*guest.cmdline)?;
                }
                row(
                    f,
                    "on fault",
                    if domain.restart_on_fault {
                        "restart"
                    } else {
                        "stop"
                    },
                )?;
            }
            Software::Monitor(monitor) => {
                let (watched, period) = (&self.domains[monitor.watch].name, monitor.period);
                row(f, "payload", &monitor.payload)?;
                let access = [
                    ("memory", monitor.access.memory),
                    ("registers", monitor.access.registers),
                ];
                let access = access
                    .into_iter()
                    .filter_map(|(name, has)| has.then_some(name));
                let pace = match monitor.every {
                    Some(every) => format!(
                        "{every:?} between the proxy's runs and about {period:?} between its own"
                    ),
                    None => format!("{period:?} between checks"),
                };
                row(f, "watches", format!("{watched}, with {pace}"))?;
                let access = Vec::from_iter(access).join(", ");
                row(
                    f,
                    "access",
                    if access.is_empty() { "none" } else { &access },
                )?;
                if monitor.enforces {
                    row(f, "enforces", "write protection of the kernel")?;
                }
            }
        }

        let cores: Vec<_> = domain.cores.iter().map(u8::to_string).collect();
        match (
            domain.sandbox,
            self.base().filter(|base| base.cores.len() > 1),
        ) {
            (None, _) if cores.is_empty() => {
                row(f, "cores", "a free one, or else the base's in turn")
            }
            (None, _) => row(f, "cores", cores.join(", ")),
            (Some(_), None) => row(f, "cores", "none, and no base has one to lend"),
            (Some(sandbox), Some(base)) => {
                let (most, base) = (sandbox.max_cores, &base.name);
                row(f, "cores", format!("up to {most}, lent by {base}"))
            }
        }?;
        match domain.sandbox.map(|sandbox| sandbox.max_download) {
            None => {}
            Some(0) => row(f, "downloads", "none")?,
            Some(most) => row(f, "downloads", format!("up to {}", Size(most)))?,
        }
        if let Some(base) = self.base().filter(|_| domain.attachable) {
            row(f, "console", format!("{} can attach to it", base.name))?;
        }
        for bank in &at.ram {
            row(
                f,
                if domain.paging.is_some() {
                    "store"
                } else {
                    "memory"
                },
                format!("{} at {}", Size(bank.host.size), Addresses(bank.host)),
            )?;
        }
        for (label, value) in domain
            .paging
            .iter()
            .flat_map(|p| p.summary(domain, at.local))
        {
            row(f, label, value)?;
        }
        for device in &domain.devices {
            row(
                f,
                "device",
                format!("{}: {}", device.name, device.description),
            )?;
            for harm in Risk::ALL.iter().filter_map(|risk| risk.of(device)) {
                row(f, "accepted", format!("with {} it can {harm}", device.name))?;
            }
        }
        Ok(())
    }

    fn summarise_keys(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.monitors().next().is_none() {
            return Ok(());
        }
        write!(f, "\n\nkeys")?;
        match self.trust.is_release() {
            true => row(f, "image", "release: it refuses development keys")?,
            false => {
                row(f, "image", "development: not for devices in the field")?;
                row(f, "trusts", "the development key, which everyone has")?;
            }
        }
        if let Some(ring) = self.trust.keyring() {
            for key in ring.trusted() {
                row(f, "trusts", format!("{} ({})", key.public, key.state()))?;
            }
            row(f, "fleet", ring.fleet)?;
            row(f, "ring", ring.folder.display())?;
        }
        Ok(())
    }

    fn summarise_policy(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let access = &self.access;
        write!(f, "\n\npolicy")?;
        match access.is_derived {
            true => row(f, "rules", "the least that this system needs"),
            false => row(f, "rules", access.policy.path().display()),
        }?;
        match access.key {
            None => row(f, "loading", "none: there is no key"),
            Some(key) => row(
                f,
                "loading",
                format!(
                    "signed by {}, above version {}",
                    Public(key),
                    access.version
                ),
            ),
        }?;
        let denied = self.denied_by(&access.policy).unwrap_or_default();
        denied.iter().try_for_each(|need| row(f, "denies", need))
    }

    fn summarise_channel(
        &self,
        f: &mut Formatter<'_>,
        channel: &Channel,
        size: u64,
    ) -> fmt::Result {
        let name = channel.name();
        write!(f, "\n\nchannel {name}")?;
        row(f, "size", format!("{} each way", Size(size)))?;
        row(f, "memory", Addresses(channel.memory))?;
        channel.ends.iter().try_for_each(|end| {
            let (domain, intid) = (&self.domains[end.domain as usize].name, end.intid);
            let way = match end.guest {
                0 => format!("through the port channel.{name}"),
                address => format!("at {address:#x}, with doorbell {intid}"),
            };
            row(f, "end", format!("{domain}, {way}"))
        })
    }
}

fn row(f: &mut Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    write!(f, "\n  {label:<11}{value}")
}
