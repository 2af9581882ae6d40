//! What a domain has mapped beyond its own RAM: devices, channels, a watched domain's memory and
//! exposed stores. Each is in its stage 2 for exactly as long as the policy in force allows it.

use bartizan_abi::image::{Mapping, Span, System, flag, role};
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_havc::Label;

use super::{Caller, filtered};
use crate::access::{Action, Permit};
use crate::ids::{DomainId, GuestAddr, bits};
use crate::memory::tables::{Attributes, Error, Tables};
use crate::platform::{Filters, Platform, Tlb};

/// The most that is mapped or unmapped between two pauses. It splits no block but the largest.
const PIECE: u64 = 2 << 20;

/// Something that a domain has mapped for as long as the policy allows.
#[derive(Clone, Copy)]
struct Share {
    guest: u64,
    host: Span,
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
    fn pieces(self) -> impl Iterator<Item = (u64, Span)> {
        let guest = Span::new(self.guest, self.host.size);
        let host = self.host.start;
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

    /// Maps it for `caller` if that is allowed, or else takes it away. This is the one core that
    /// loads a policy, so no pause can outdate the permit.
    fn follow<P: Platform>(self, caller: Caller<P>, mut pause: impl FnMut()) {
        let domain = caller.domain;
        let permit = self.permit(caller);
        if permit.is_some() == domain.stage2.lock().lookup(self.guest).is_some() {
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

/// Passes `each` all that some policy could give domain `id`.
fn shares(system: &System, id: DomainId, emulated: bool, each: &mut dyn FnMut(Share)) {
    let config = &system.domains[id.index()];
    let mut share = |guest, host, attributes, need| {
        each(Share {
            guest,
            host,
            attributes,
            need,
        })
    };
    let withheld = u64::from(config.filtered) | if emulated { 0 } else { config.stand_ins };
    for (index, device) in config.devices.iter().enumerate() {
        if withheld & 1 << index == 0 {
            let need = Need::Devices(system.policy.devices[id.index()][index]);
            share(device.guest, device.host, Attributes::GUEST_DEVICE, need);
        }
    }
    // An end writes its own half, and only reads the other.
    for (index, channel) in system.channels.iter().enumerate() {
        if let Some(end) = channel.end_of(id.index())
            && let guest @ 1.. = channel.ends[end].guest
        {
            let [own, other] = [end, 1 - end].map(|end| channel.half(end));
            let need = Need::Action(Action::UseChannel(index), channel.ends[1 - end].domain);
            share(guest, own, Attributes::GUEST_DATA, need);
            share(guest + own.size, other, Attributes::GUEST_READ_ONLY, need);
        }
    }
    for (other, index) in system.domains.iter().zip(0..) {
        for &Mapping { guest, host } in other.ram.iter() {
            if config.watch == index && config.flags & flag::READS_MEMORY != 0 {
                let need = Need::Action(Action::ReadMemory, index);
                share(
                    WATCH_WINDOW + guest,
                    host,
                    Attributes::GUEST_READ_ONLY,
                    need,
                );
            }
            if config.role == role::BASE && other.flags & flag::EXPOSE_STORE != 0 {
                let need = Need::Action(Action::MapStore, index);
                share(host.start, host, Attributes::GUEST_DATA, need);
            }
        }
    }
}

/// Makes the tables for all of them at boot, so that no policy can find the pool empty. It leaves
/// nothing mapped, and no core has used `stage2` yet.
pub fn reserve_tables(
    system: &System,
    id: DomainId,
    emulated: bool,
    stage2: &mut Tables,
) -> Result<(), Error> {
    let mut result = Ok(());
    shares(system, id, emulated, &mut |share| {
        result = result.and(share.pieces().try_for_each(|(guest, host)| {
            stage2.map(guest, host, share.attributes)?;
            stage2.change(Span::new(guest, host.size), None, drop)
        }));
    });
    result
}

/// Maps what the policy in force allows `caller`, and takes away the rest. One core does so at a time.
pub fn follow_policy<P: Platform>(caller: Caller<P>, mut pause: impl FnMut()) {
    let Caller { domain, policy } = caller;
    shares(policy.system, domain.id, policy.is_emulated, &mut |share| {
        share.follow(caller, &mut pause)
    });
    if P::Filters::ANY {
        filtered::follow_policy(caller);
    }
}

/// Whether a policy could give `caller` something at `address`.
pub fn could_map<P: Platform>(caller: Caller<P>, address: GuestAddr) -> bool {
    let Caller { domain, policy } = caller;
    let mut found = false;
    shares(policy.system, domain.id, policy.is_emulated, &mut |share| {
        found |= Span::new(share.guest, share.host.size).contains(Span::new(address.0, 1))
    });
    found
}
