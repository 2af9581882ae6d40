//! The checks that keep the parts of a paged domain's local memory in place, and its pager sound.

use bartizan_abi::image::{ADDRESS_LIMIT, Domain, Mapping, PAGE, Span, System, flag, role};
use bartizan_abi::machine::RAM;
use bartizan_abi::pager::{MIN_FRAMES, Policy, Primitive, worker};

/// Whether `mappings` follow one another from `start` on, at the addresses that `address` gives.
fn are_adjacent(mappings: &[Mapping], mut start: u64, address: fn(&Mapping) -> u64) -> bool {
    mappings.iter().all(|mapping| {
        let end = start.saturating_add(mapping.host.size);
        address(mapping) == core::mem::replace(&mut start, end)
    })
}

pub(super) fn is_sound(system: &System, domain: &Domain, image: Span) -> bool {
    let paging = &domain.paging;
    if !domain.is_paged() {
        // So its pool is empty.
        return domain.flags & flag::EXPOSE_STORE == 0 && domain.local().pool.size == 0;
    }
    let is_watched = |other: &Domain| {
        (system.domains.get(other.watch as usize)).is_some_and(|to| core::ptr::eq(to, domain))
    };
    let alone = domain.role == role::GUEST
        && domain.cores.len() == 1
        && domain.bus_masters == 0
        && domain.flags & flag::OWNS_SMMU_STREAMS == 0
        && !system.domains.iter().any(is_watched);
    let ram = Span::new(RAM, domain.memory());
    let sizes = ram.end() <= ADDRESS_LIMIT / 4
        && (MIN_FRAMES..=ram.size / PAGE).contains(&paging.frames)
        && are_adjacent(&domain.ram, RAM, |bank| bank.guest)
        && paging.pins.iter().all(|pin| ram.contains(pin.guest_span()));
    let local = || {
        let first_pin = paging.local.start.saturating_add(paging.frames * PAGE);
        domain.local().whole() == paging.local
            && are_adjacent(&paging.pins, first_pin, |pin| pin.host.start)
    };
    let program = Span::new(0, image.size).contains(paging.worker)
        && (1..=worker::PROGRAM.size).contains(&paging.worker.size)
        && Primitive::from_code(paging.primitive).is_some()
        && Policy::from_code(paging.policy).is_some();
    alone && sizes && local() && program
}

#[cfg(test)]
mod tests {
    use bartizan_abi::pager::Local;

    use super::*;
    use crate::testing::{mapping, watched_system};

    const MIB: u64 = 1 << 20;

    fn accepts(change: impl FnOnce(&mut Domain)) -> bool {
        let system = watched_system();
        let mut domain = system.domains[0];
        domain.role = role::GUEST;
        let local = Local::new(32 * MIB, MIB, 25 * PAGE);
        let paging = &mut domain.paging;
        let pin = local.pool.end() - PAGE;
        paging.local = local.whole();
        paging.frames = 24;
        paging.pins.push(mapping(RAM, pin, PAGE)).unwrap();
        paging.worker = Span::new(MIB, PAGE);
        paging.primitive = Primitive::AesGcm as u32;
        paging.policy = Policy::Lru as u32;
        change(&mut domain);
        is_sound(&system, &domain, Span::new(2 * MIB, 4 * MIB))
    }

    #[test]
    fn a_paged_domain_that_makes_no_sense_is_refused() {
        assert!(accepts(|_| {}));
        let changes: [fn(&mut Domain); 10] = [
            |domain| domain.role = role::BASE,
            |domain| domain.cores.push(1).unwrap(),
            |domain| domain.bus_masters = 1,
            |domain| domain.paging.local.size = 0,
            |domain| domain.paging.frames = u64::MAX,
            |domain| domain.paging.local.size -= PAGE,
            |domain| domain.paging.pins.push(mapping(RAM, 16 * MIB, 0)).unwrap(),
            |domain| domain.paging.worker.start = 4 * MIB,
            |domain| domain.paging.primitive = 0,
            |domain| {
                domain.paging = zerocopy::FromZeros::new_zeroed();
                domain.flags = flag::EXPOSE_STORE;
            },
        ];
        for (index, change) in changes.into_iter().enumerate() {
            assert!(!accepts(change), "change {index}");
        }
    }
}
