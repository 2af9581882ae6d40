//! What each domain's stage 2 holds: its own RAM, and whatever else the policy in force allows.

use bartizan_abi::image::{self, Mapping, Span, System, flag, role};
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_havc::Label;

use super::Kernel;
use super::domain::Domain;
use crate::access::{Action, Permit};
use crate::arch::cpu;
use crate::arch::ram::SystemRam;
use crate::drivers::Controller;
use crate::ids::{DomainId, GuestAddr, PhysAddr, bits};
use crate::tables::{Attributes, Error, Tables};
use crate::vgic::Gic;

/// The most that is mapped or unmapped between two pauses. It splits no block but the largest.
const PIECE: u64 = 2 << 20;

/// Something that a domain has mapped for as long as the policy allows.
#[derive(Clone, Copy)]
struct Share {
    mapping: Mapping,
    attributes: Attributes,
    need: Need,
}

#[derive(Clone, Copy)]
enum Need {
    /// An action on the domain with this index.
    Action(Action, u32),
    /// A bit for the label of each device.
    Devices(u64),
}

impl Share {
    fn pieces(self) -> impl Iterator<Item = (u64, Span)> {
        let (guest, host) = (self.mapping.guest_span(), self.mapping.host.start);
        (guest.start / PIECE..guest.end().div_ceil(PIECE)).map(move |index| {
            let (start, end) = (
                guest.start.max(index * PIECE),
                guest.end().min((index + 1) * PIECE),
            );
            (start, Span::new(host + (start - guest.start), end - start))
        })
    }

    /// The last of the permits that it needs, if `domain` gets them all.
    fn permit(self, kernel: &Kernel, gic: &impl Gic, domain: &Domain) -> Option<Permit<Action>> {
        let check = |action, object| kernel.check(gic, domain, action, object);
        match self.need {
            Need::Action(action, object) => check(action, DomainId::new(object as usize)?),
            Need::Devices(labels) => bits(labels).try_fold(None, |_, bit| {
                check(Action::MapDevice(Label(bit as u16)), domain.id).map(Some)
            })?,
        }
    }

    /// Maps it for `domain`, or takes it away if there is no `permit`. The caller is the one
    /// core that loads a policy, so no pause can outdate the permit.
    fn follow(self, permit: Option<Permit<Action>>, domain: &Domain, mut pause: impl FnMut()) {
        if permit.is_some() == domain.stage2.lock().lookup(self.mapping.guest).is_some() {
            return;
        }
        for (guest, host) in self.pieces() {
            let changed = match permit {
                Some(_) => domain.stage2.lock().map(guest, host, self.attributes),
                // No entry is remade, so one invalidation at the end will do.
                None => (domain.stage2.lock()).change(Span::new(guest, host.size), None, drop),
            };
            changed.expect("its tables were made at boot");
            pause();
        }
        cpu::forget_all_mappings();
    }
}

fn shares(system: &System, id: DomainId, emulated: bool) -> impl Iterator<Item = Share> {
    let config = &system.domains[id.index()];
    let share = |guest, host, attributes, need| Share {
        mapping: Mapping { guest, host },
        attributes,
        need,
    };
    let devices = config.devices.iter().zip(system.policy.devices[id.index()]);
    let devices = devices
        .filter(move |(device, _)| {
            config
                .fitted_devices(emulated)
                .any(|fitted| fitted.host == device.host)
        })
        .map(move |(device, labels)| {
            share(
                device.guest,
                device.host,
                Attributes::GUEST_DEVICE,
                Need::Devices(labels),
            )
        });

    let watched = system.domains.get(config.watch as usize);
    let watched = watched
        .filter(|_| config.flags & flag::READS_MEMORY != 0)
        .into_iter();
    let window = watched
        .flat_map(|watched| watched.ram.iter())
        .map(move |bank| {
            let need = Need::Action(Action::ReadMemory, config.watch);
            share(
                WATCH_WINDOW + bank.guest,
                bank.host,
                Attributes::GUEST_READ_ONLY,
                need,
            )
        });

    let halves = system
        .channels
        .iter()
        .enumerate()
        .filter_map(move |(index, channel)| {
            let end = channel.end_of(id.index())?;
            let (guest, own, other) = (
                channel.ends[end].guest,
                channel.half(end),
                channel.half(1 - end),
            );
            let need = Need::Action(Action::UseChannel(index), channel.ends[1 - end].domain);
            (guest != 0).then_some([
                share(guest, own, Attributes::GUEST_DATA, need),
                share(guest + own.size, other, Attributes::GUEST_READ_ONLY, need),
            ])
        });

    let is_base = config.role == role::BASE;
    let exposed = (system.domains.iter().zip(0..))
        .filter(move |(paged, _)| is_base && paged.flags & flag::EXPOSE_STORE != 0);
    let stores = exposed.flat_map(move |(paged, index)| {
        let need = Need::Action(Action::MapStore, index);
        let banks = paged.ram.iter().map(|bank| bank.host);
        banks.map(move |host| share(host.start, host, Attributes::GUEST_DATA, need))
    });
    devices.chain(window).chain(halves.flatten()).chain(stores)
}

/// Maps what the policy in force allows `domain`, and takes away the rest. One core does so at a time.
pub fn follow_policy(kernel: &Kernel, gic: &impl Gic, domain: &Domain, mut pause: impl FnMut()) {
    for share in shares(kernel.system(), domain.id, kernel.firmware.is_emulated) {
        share.follow(share.permit(kernel, gic, domain), domain, &mut pause);
    }
}

/// Whether a policy could give `domain` something at `address`.
pub fn is_shared(kernel: &Kernel, domain: &Domain, address: GuestAddr) -> bool {
    let mut shares = shares(kernel.system(), domain.id, kernel.firmware.is_emulated);
    shares.any(|share| share.mapping.guest_span().contains(Span::new(address.0, 1)))
}

fn map_ram(tables: &mut Tables, banks: &[Mapping]) -> Result<(), Error> {
    banks
        .iter()
        .try_for_each(|mapping| tables.map(mapping.guest, mapping.host, Attributes::GUEST_RAM))
}

/// Builds a domain's stage 2, and the tables for its devices' DMA if it needs them.
pub fn build(
    gic: &impl Controller,
    ram: &mut SystemRam,
    system: &System,
    id: DomainId,
    emulated: bool,
) -> Result<(Tables<'static>, Option<PhysAddr>), Error> {
    let config = &system.domains[id.index()];
    let mut stage2 = Tables::new(ram.table_pool(id), PhysAddr(config.tables.start));
    if !config.is_paged() {
        map_ram(&mut stage2, &config.ram)?;
    }
    if let Some(page) = gic.guest_interface() {
        stage2.map(config.emulated.gic_cpu, page, Attributes::GUEST_DEVICE)?;
    }
    // Their tables are made now, so that no policy can find the pool empty.
    for share in shares(system, id, emulated) {
        for (guest, host) in share.pieces() {
            stage2.map(guest, host, share.attributes)?;
            stage2.change(Span::new(guest, host.size), None, drop)?;
        }
    }
    if config.is_paged() {
        super::paging::prepare(ram, id, config, &mut stage2)?;
    }
    if config.flags & flag::OWNS_SMMU_STREAMS == 0 {
        return Ok((stage2, None));
    }
    let mut dma = stage2.split_pool(image::Domain::SPARE_TABLES as usize)?;
    map_ram(&mut dma, &config.ram)?;
    Ok((stage2, Some(dma.root())))
}
