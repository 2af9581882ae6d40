//! What a domain has mapped beyond its own RAM: devices, channels, a watched domain's memory and
//! exposed stores. Each is in its stage 2 for exactly as long as the policy in force allows it.

use bartizan_abi::image::{Mapping, Span, System, flag, role};
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_havc::Label;

use super::Caller;
use crate::access::{Action, Permit};
use crate::domain::Domain;
use crate::ids::{DomainId, GuestAddr, bits};
use crate::memory::tables::{Attributes, Error, Tables};
use crate::platform::{Platform, Tlb};

/// The most that is mapped or unmapped between two pauses. It splits no block but the largest.
const PIECE: u64 = 2 << 20;

/// Something that a domain has mapped for as long as the policy allows.
#[derive(Clone, Copy)]
struct Share {
    mapping: Mapping,
    attributes: Attributes,
    need: Need,
}

/// What the policy has to allow.
#[derive(Clone, Copy)]
enum Need {
    /// An action on the domain with this index.
    Action(Action, u32),
    /// A bit for the label of each device.
    Devices(u64),
}

impl Share {
    fn new(guest: u64, host: Span, attributes: Attributes, need: Need) -> Self {
        Self {
            mapping: Mapping { guest, host },
            attributes,
            need,
        }
    }

    fn pieces(self) -> impl Iterator<Item = (u64, Span)> {
        let guest = self.mapping.guest_span();
        let host = self.mapping.host.start;
        (guest.start / PIECE..guest.end().div_ceil(PIECE)).map(move |index| {
            let start = guest.start.max(index * PIECE);
            let end = guest.end().min((index + 1) * PIECE);
            (start, Span::new(host + (start - guest.start), end - start))
        })
    }

    /// The last of the permits that it needs, if `caller` gets them all.
    fn permit<P: Platform>(self, caller: Caller<P>) -> Option<Permit<Action>> {
        match self.need {
            Need::Action(action, object) => caller.may_do(action, DomainId::new(object as usize)?),
            Need::Devices(labels) => bits(labels).try_fold(None, |_, bit| {
                caller.may(Action::MapDevice(Label(bit as u16))).map(Some)
            })?,
        }
    }

    /// Maps it for `domain`, or takes it away if there is no `permit`. The caller is the one
    /// core that loads a policy, so no pause can outdate the permit.
    fn follow<P: Platform>(
        self,
        permit: Option<Permit<Action>>,
        domain: &Domain<P>,
        mut pause: impl FnMut(),
    ) {
        if permit.is_some() == domain.stage2.lock().lookup(self.mapping.guest).is_some() {
            return;
        }
        for (guest, host) in self.pieces() {
            let mut stage2 = domain.stage2.lock();
            let changed = match permit {
                Some(_) => stage2.map(guest, host, self.attributes),
                // No entry is remade, so one invalidation at the end will do.
                None => stage2.change(Span::new(guest, host.size), None, drop),
            };
            drop(stage2);
            changed.expect("its tables were made at boot");
            pause();
        }
        // What was taken away leaves the TLBs, and the table walkers see what was added.
        P::Cpu::invalidate_all();
    }
}

/// All that some policy could give domain `id`.
fn shares(system: &System, id: DomainId, emulated: bool) -> impl Iterator<Item = Share> {
    devices(system, id, emulated)
        .chain(watched_memory(system, id))
        .chain(channels(system, id))
        .chain(exposed_stores(system, id))
}

fn devices(system: &System, id: DomainId, emulated: bool) -> impl Iterator<Item = Share> {
    let config = &system.domains[id.index()];
    let labelled = config.devices.iter().zip(system.policy.devices[id.index()]);
    labelled.filter_map(move |(device, labels)| {
        let is_fitted = config
            .fitted_devices(emulated)
            .any(|fitted| fitted.host == device.host);
        let need = Need::Devices(labels);
        is_fitted.then(|| Share::new(device.guest, device.host, Attributes::GUEST_DEVICE, need))
    })
}

fn watched_memory(system: &System, id: DomainId) -> impl Iterator<Item = Share> {
    let config = &system.domains[id.index()];
    let watched = system.domains.get(config.watch as usize);
    let watched = watched.filter(|_| config.flags & flag::READS_MEMORY != 0);
    let need = Need::Action(Action::ReadMemory, config.watch);
    let banks = watched.into_iter().flat_map(|watched| watched.ram.iter());
    banks.map(move |bank| {
        Share::new(
            WATCH_WINDOW + bank.guest,
            bank.host,
            Attributes::GUEST_READ_ONLY,
            need,
        )
    })
}

/// An end writes its own half, and only reads the other.
fn channels(system: &System, id: DomainId) -> impl Iterator<Item = Share> {
    let halves = system
        .channels
        .iter()
        .zip(0..)
        .filter_map(move |(channel, index)| {
            let end = channel.end_of(id.index())?;
            let guest = channel.ends[end].guest;
            let own = channel.half(end);
            let other = channel.half(1 - end);
            let need = Need::Action(Action::UseChannel(index), channel.ends[1 - end].domain);
            (guest != 0).then_some([
                Share::new(guest, own, Attributes::GUEST_DATA, need),
                Share::new(guest + own.size, other, Attributes::GUEST_READ_ONLY, need),
            ])
        });
    halves.flatten()
}

fn exposed_stores(system: &System, id: DomainId) -> impl Iterator<Item = Share> {
    let is_base = system.domains[id.index()].role == role::BASE;
    let domains = system.domains.iter().zip(0..);
    let exposed =
        domains.filter(move |(paged, _)| is_base && paged.flags & flag::EXPOSE_STORE != 0);
    exposed.flat_map(|(paged, index)| {
        let need = Need::Action(Action::MapStore, index);
        let banks = paged.ram.iter().map(|bank| bank.host);
        banks.map(move |host| Share::new(host.start, host, Attributes::GUEST_DATA, need))
    })
}

/// Makes the tables for all of them at boot, so that no policy can find the pool empty. It leaves
/// nothing mapped, and no core has used `stage2` yet.
pub fn reserve_tables(
    system: &System,
    id: DomainId,
    emulated: bool,
    stage2: &mut Tables,
) -> Result<(), Error> {
    for share in shares(system, id, emulated) {
        for (guest, host) in share.pieces() {
            stage2.map(guest, host, share.attributes)?;
            stage2.change(Span::new(guest, host.size), None, drop)?;
        }
    }
    Ok(())
}

/// Maps what the policy in force allows `caller`, and takes away the rest. One core does so at a time.
pub fn follow_policy<P: Platform>(caller: Caller<P>, mut pause: impl FnMut()) {
    for share in shares(
        caller.policy.system,
        caller.domain.id,
        caller.policy.is_emulated,
    ) {
        share.follow(share.permit(caller), caller.domain, &mut pause);
    }
}

/// Whether a policy could give `caller` something at `address`.
pub fn could_map<P: Platform>(caller: Caller<P>, address: GuestAddr) -> bool {
    let mut shares = shares(
        caller.policy.system,
        caller.domain.id,
        caller.policy.is_emulated,
    );
    shares.any(|share| share.mapping.guest_span().contains(Span::new(address.0, 1)))
}
