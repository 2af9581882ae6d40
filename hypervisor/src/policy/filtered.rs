//! The devices that a domain reaches through the board's [`Filters`]. As with one that is mapped, it
//! has each for exactly as long as the policy in force allows.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::image::{self, Span};
use bartizan_havc::Label;

use super::Caller;
use crate::access::Action;
use crate::domain::Domain;
use crate::ids::{GuestAddr, bits};
use crate::platform::{Filters, Platform, SharedDevices};

/// The index of each of a domain's filtered devices, and its filter. One for which the board has no
/// filter is left out, and so cannot be reached at all.
fn owned<P: Platform>(config: &image::Domain) -> impl Iterator<Item = (usize, u32)> {
    bits(config.filtered.into()).filter_map(|index| {
        let address = GuestAddr(config.devices.get(index)?.guest);
        let (filter, _) = P::Filters::find(address).or(P::Shared::find(address))?;
        Some((index, filter))
    })
}

/// Gives `caller` those that the policy in force allows, and takes away the rest.
pub(super) fn follow_policy<P: Platform>(caller: Caller<P>) {
    let Caller { domain, policy } = caller;
    let labels = &policy.system.policy.devices[domain.id.index()];
    let may_map = |label| caller.may(Action::MapDevice(Label(label as u16))).is_some();
    let allowed = owned::<P>(domain.config).filter(|&(index, _)| bits(labels[index]).all(may_map));
    let filters = allowed.fold(0, |filters, (_, filter)| filters | 1 << filter);
    domain.filters.store(filters, Relaxed);
}

/// The filter and the offset that `address` leads `domain` to, if it has that device now.
#[inline(always)]
pub fn find<P: Platform>(domain: &Domain<P>, address: GuestAddr) -> Option<(u32, usize)> {
    P::Filters::find(address).filter(|&(filter, _)| has(domain, filter))
}

/// Whether `domain` now has the device with that filter, or the shared device with that number.
#[inline(always)]
pub fn has<P: Platform>(domain: &Domain<P>, filter: u32) -> bool {
    domain.filters.load(Relaxed) & 1 << filter != 0
}

/// [Resets](Filters::reset) the filters of `caller`, whatever the policy.
pub fn reset<P: Platform>(caller: Caller<P>, mut pause: impl FnMut()) {
    let Caller { domain, policy } = caller;
    // Every monitor that enforces on one kernel has the same pages.
    let monitors = domain.monitors.iter();
    let mut pages = monitors.map(|id| policy.system.domains[id.index()].protection.pages);
    let code = pages.find(|pages| pages.size != 0);
    let code = code.unwrap_or(Span::new(0, 0));
    for (_, filter) in owned::<P>(domain.config) {
        P::Filters::reset(filter, &domain.config.ram, code, &mut pause, |line| {
            domain.log(line)
        });
    }
}
