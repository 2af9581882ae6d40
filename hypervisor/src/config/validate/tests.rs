use bartizan_abi::image::{Fill, Load, NO_DOMAIN};
use bartizan_abi::pager::{Local, Policy, Primitive};
use zerocopy::FromZeros;

use super::*;
use crate::testing::{mapping, watched_system};

const MIB: u64 = 1 << 20;
const IMAGE: Span = Span::new(2 * MIB, 4 * MIB);

/// Validates the usual system after `change` to its base and its monitor, on a board with 64 MiB.
fn verdict(change: impl FnOnce(&mut Domain, &mut Domain)) -> Result<(), String> {
    let mut system = watched_system();
    let [mut base, mut monitor] = [system.domains[0], system.domains[1]];
    change(&mut base, &mut monitor);
    system.domains.zero();
    system.domains.push(base).unwrap();
    system.domains.push(monitor).unwrap();
    let firmware = Firmware {
        memory: [Span::new(0, 64 * MIB)].into(),
        entropy: [1; MIN_ENTROPY - 1].into(),
        ..Firmware::default()
    };
    validate(&system, IMAGE, &firmware)
        .map(drop)
        .map_err(|refusal| refusal.to_string())
}

#[track_caller]
fn refused(words: &str, change: impl FnOnce(&mut Domain, &mut Domain)) {
    let refusal = verdict(change).unwrap_err();
    assert!(refusal.contains(words), "{refusal}");
}

fn fill(kind: u64) -> Fill {
    let guest = Span::new(0x4000_0000, 8);
    Fill { kind, guest }
}

#[test]
fn a_sound_system_starts() {
    assert_eq!(
        verdict(|_, monitor| monitor.fills.push(fill(fill::IDENTITY)).unwrap()),
        Ok(())
    );
}

#[test]
fn an_extent_holds_its_owners_memory_and_none_that_the_hypervisor_refers_to() {
    let mut system = watched_system();
    let mut paged = system.domains[0];
    let local = Local::new(32 * MIB, MIB, 24 * PAGE);
    paged.role = role::GUEST;
    paged.paging.local = local.whole();
    paged.paging.frames = 24;
    paged.paging.worker = Span::new(MIB, PAGE);
    paged.paging.primitive = Primitive::AesGcm as u32;
    paged.paging.policy = Policy::Lru as u32;
    let mut neighbour = system.domains[1];
    neighbour.role = role::GUEST;
    neighbour.watch = NO_DOMAIN;
    system.domains.zero();
    system.domains.push(paged).unwrap();
    system.domains.push(neighbour).unwrap();
    let firmware = Firmware {
        memory: [Span::new(0, 64 * MIB)].into(),
        entropy: [1; MIN_ENTROPY].into(),
        ..Firmware::default()
    };

    let extent = validate(&system, IMAGE, &firmware)
        .unwrap()
        .domain(DomainId::FIRST);
    for own in [paged.ram[0].host, local.pool] {
        assert!(extent.contains(own));
        assert!(!extent.contains(Span::new(own.start, own.size + 1)));
        assert!(!extent.contains(Span::new(own.start - 1, 2)));
    }
    let policy = system.policy.memory;
    let theirs = neighbour.ram[0].host;
    for other in [
        IMAGE,
        policy,
        paged.tables,
        local.entries,
        local.stack,
        theirs,
    ] {
        assert!(!extent.contains(Span::new(other.start, 1)), "{other:x?}");
    }
}

#[test]
fn what_the_board_lacks_is_named() {
    let beyond = mapping(0, 64 * MIB - PAGE, 2 * PAGE);
    refused("base needs RAM from 0x3fff000 to 0x4001000", |base, _| {
        base.ram.push(beyond).unwrap()
    });
    refused("random seed", |base, _| {
        base.fills.push(fill(fill::SEED)).unwrap()
    });
    refused("base needs an SMMU", |base, _| {
        base.flags = flag::OWNS_SMMU_STREAMS
    });
}

#[test]
fn domains_share_nothing() {
    let page = |host| mapping(0, host, PAGE);
    refused("base overlaps", |base, _| {
        base.ram.push(page(IMAGE.end() - PAGE)).unwrap()
    });
    refused("eyes overlaps", |base, eyes| {
        base.ram.push(page(eyes.tables.start)).unwrap()
    });
    refused("eyes overlaps", |base, eyes| {
        base.devices.push(page(eyes.ram[0].host.start)).unwrap()
    });
    refused("base overlaps", |base, _| {
        base.ram.push(mapping(0, base.tables.start, PAGE)).unwrap()
    });
    refused("base overlaps", |base, _| {
        base.downloads.store = base.ram[0].host
    });
    refused("the boot image overlaps", |base, _| {
        base.devices.push(page(IMAGE.start)).unwrap()
    });
    refused("eyes overlaps", |base, eyes| {
        base.devices.push(page(128 * MIB)).unwrap();
        eyes.devices.push(page(128 * MIB)).unwrap();
    });
    refused("eyes overlaps", |base, _| base.cores.push(1).unwrap());
    refused("eyes overlaps", |base, eyes| {
        base.interrupts[1] = 4;
        eyes.interrupts[1] = 6;
    });
}

#[test]
fn a_description_that_makes_no_sense_is_refused() {
    let load = |guest, file| Load { guest, file };
    refused("damaged", |base, _| {
        base.fills.push(fill(fill::IDENTITY)).unwrap()
    });
    refused("damaged", |base, _| base.cores.push(2).unwrap());
    refused("damaged", |_, monitor| monitor.watch = 2);
    refused("damaged", |base, _| {
        base.loads.push(load(0x400F_FFFF, Span::new(0, 2))).unwrap()
    });
    refused("damaged", |base, _| {
        base.loads
            .push(load(0x4000_0000, Span::new(4 * MIB, 2)))
            .unwrap()
    });
}
