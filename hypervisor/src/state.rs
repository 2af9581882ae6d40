//! All that the cores share, and how it is put together at boot.
//!
//! A [`Hypervisor`] is only a collection of parts, each with its own locks. The modules that
//! dispatch hold it, and pass each handler the parts that it needs.

use core::sync::atomic::AtomicU32;

use bartizan_abi::image::{self, MAX_CHANNELS, MAX_DOMAINS, Mapping, flag, role};
use heapless::Vec;
use spin::once::Once;

use crate::config::firmware::Firmware;
use crate::config::image::BootImage;
use crate::domain::{CoreFlags, Domain, DomainStorage, Domains, ServiceCore, SharedScaler};
use crate::ids::{CoreId, DomainId, PhysAddr};
use crate::introspect::enforcement::Enforcement;
use crate::introspect::samples::Samples;
use crate::ipc::ring;
use crate::lock::Yield;
use crate::measure::Measurements;
use crate::memory::tables::{self, Attributes, Tables};
use crate::pager::Pagers;
use crate::platform::features::IdRegisters;
use crate::platform::gic::Controller;
use crate::platform::{Platform, Processor, SystemMemory};
use crate::policy::{Policy, PolicyStorage, mappings};

/// What all cores share. The fields that exits use most come first, where one instruction reaches them.
#[repr(C)]
pub struct Hypervisor<P: Platform> {
    /// The policy in force.
    pub policy: Policy<P>,
    /// Every domain.
    pub domains: &'static Domains<P>,
    /// The core that serves the console.
    pub service: &'static ServiceCore<P>,
    /// Who has which core.
    pub scaler: &'static SharedScaler<P>,
    /// The paged domains' pagers.
    pub pagers: &'static Pagers<P>,
    /// The protection of a watched kernel's code.
    pub enforcement: &'static Enforcement,
    /// The cores that have yet to answer the watchdog's last ping.
    pub unanswered: CoreFlags,
    /// Has every bit set but those of the domains that [keep the run going](keeps_run_going) now.
    pub stopped: AtomicU32,
    /// The samples of the cores' control registers.
    pub samples: Samples,
    /// The first core's ID registers. All cores are alike.
    pub real_features: IdRegisters,
    /// The ID registers that guests are shown, if those trap.
    pub shown_features: Option<IdRegisters>,
    /// The memory of each channel.
    pub channels: Vec<P::Ram, MAX_CHANNELS>,
    /// The measurement log.
    pub measurements: Measurements<P>,
    /// The boot image.
    pub image: BootImage,
    /// What the firmware said about the board.
    pub firmware: Firmware,
}

/// The run ends when the last such domain has stopped.
pub fn keeps_run_going(config: &image::Domain) -> bool {
    config.role != role::MONITOR && !config.is_sandbox()
}

/// Room for all of it. EL2 has no heap and small stacks, so a board's binary has one as a static.
#[repr(C)]
pub struct Storage<P: Platform> {
    /// Who has which core, from before any domain is built.
    pub scaler: Once<SharedScaler<P>, Yield>,
    hypervisor: Once<Hypervisor<P>, Yield>,
    service: Once<ServiceCore<P>, Yield>,
    table: Once<Domains<P>, Yield>,
    domains: [Once<Domain<P>, Yield>; MAX_DOMAINS],
    large_parts: [DomainStorage<P>; MAX_DOMAINS],
    policy: PolicyStorage,
    pagers: Pagers<P>,
    enforcement: Enforcement,
}

/// A domain whose address space could not be built.
#[derive(Debug)]
pub struct Unmappable(pub &'static image::Domain, pub tables::Error);

impl<P: Platform> Storage<P> {
    /// With nothing in it.
    pub const fn empty() -> Self {
        Self {
            scaler: Once::new(),
            hypervisor: Once::new(),
            service: Once::new(),
            table: Once::new(),
            domains: [const { Once::new() }; _],
            large_parts: [const { DomainStorage::empty() }; _],
            policy: PolicyStorage::empty(),
            pagers: Pagers::none(),
            enforcement: Enforcement::none(),
        }
    }

    /// The first step: builds each domain, and formats the channels. Returns the tables that DMA
    /// goes through, if a domain owns the SMMU's streams.
    #[inline(never)]
    pub fn build_domains(
        &'static self,
        image: &BootImage,
        ram: &mut impl SystemMemory<Ram = P::Ram>,
        is_emulated: bool,
    ) -> Result<Option<PhysAddr>, Unmappable> {
        let system = image.system;
        let service_core = CoreId::new(system.service_core as usize).unwrap_or_default();
        let service = self.service.call_once(|| ServiceCore::new(service_core));
        let scaler = self.scaler.call_once(|| SharedScaler::new(system));
        let mut dma_root = None;
        for id in DomainId::all(system.domains.len()) {
            let spaces = self.build_spaces(image, id, ram, is_emulated);
            let (stage2, dma) =
                spaces.map_err(|error| Unmappable(&system.domains[id.index()], error))?;
            dma_root = dma_root.or(dma);
            let storage = &self.large_parts[id.index()];
            storage.reset_vgic(&system.domains[id.index()]);
            let new = || Domain::new(system, id, stage2, ram.domain(id), storage, service, scaler);
            self.domains[id.index()].call_once(new);
        }
        for (index, channel) in system.channels.iter().enumerate() {
            ring::format(channel, &ram.channel(index));
        }
        // The cores' and the SMMU's table walkers must see the tables.
        P::Cpu::complete_writes();
        Ok(dma_root)
    }

    /// Builds a domain's stage 2, and the tables for its devices' DMA if it needs them.
    fn build_spaces(
        &self,
        image: &BootImage,
        id: DomainId,
        ram: &mut impl SystemMemory,
        is_emulated: bool,
    ) -> Result<(Tables<'static>, Option<PhysAddr>), tables::Error> {
        let config = &image.system.domains[id.index()];
        let mut stage2 = Tables::new(ram.table_pool(id), PhysAddr(config.tables.start));
        if !config.is_paged() {
            map_ram(&mut stage2, &config.ram)?;
        }
        if let Some(page) = P::GIC.guest_interface() {
            stage2.map(config.emulated.gic_cpu, page, Attributes::GUEST_DEVICE)?;
        }
        mappings::reserve_tables(image.system, id, is_emulated, &mut stage2)?;
        if config.is_paged() {
            self.pagers.set_up(image, id, ram, &mut stage2)?;
        }
        if config.flags & flag::OWNS_SMMU_STREAMS == 0 {
            return Ok((stage2, None));
        }
        let mut dma = stage2.split_pool(config.spare_tables() as usize)?;
        map_ram(&mut dma, &config.ram)?;
        Ok((stage2, Some(dma.root())))
    }

    /// The second step: measures the image, and puts its policy in force. `None` if it is damaged.
    #[inline(never)]
    pub fn build(
        &'static self,
        image: BootImage,
        firmware: Firmware,
        mut ram: impl SystemMemory<Ram = P::Ram>,
        real_features: IdRegisters,
    ) -> Option<&'static Hypervisor<P>> {
        let system = image.system;
        let domains = self
            .table
            .call_once(|| Domains(self.domains.each_ref().map(Once::get)));
        let measurements = Measurements::new(&image, ram.measurements())?;
        let banks = ram.policy_banks()?;
        let policy = Policy::new(&image, domains, banks, &self.policy, firmware.is_emulated)?;
        policy.renew_standing();
        let live = domains
            .iter()
            .filter(|domain| keeps_run_going(domain.config));
        let live: u32 = live.map(|domain| 1 << domain.id.index()).sum();
        Some(self.hypervisor.call_once(|| {
            Hypervisor {
                policy,
                domains,
                service: self.service.wait(),
                pagers: &self.pagers,
                enforcement: &self.enforcement,
                unanswered: CoreFlags::default(),
                stopped: AtomicU32::new(!live),
                samples: Samples::default(),
                real_features,
                scaler: self.scaler.wait(),
                shown_features: real_features.for_guests(),
                channels: (0..system.channels.len())
                    .map(|index| ram.channel(index))
                    .collect(),
                measurements,
                image,
                firmware,
            }
        }))
    }

    /// Waits until another core has built it.
    pub fn wait(&self) -> &Hypervisor<P> {
        self.hypervisor.wait()
    }
}

fn map_ram(tables: &mut Tables, banks: &[Mapping]) -> Result<(), tables::Error> {
    for bank in banks {
        tables.map(bank.guest, bank.host, Attributes::GUEST_RAM)?;
    }
    Ok(())
}
