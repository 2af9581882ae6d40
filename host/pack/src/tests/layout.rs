//! How physical memory is shared out.

use bartizan_abi::image::{PAGE, Span, role};
use bartizan_abi::machine::RAM;
use proptest::prelude::*;

use super::{Folder, Packed};
use crate::System;
use crate::units::{GIB, MIB};

/// Asserts everything about an image's memory that the hypervisor relies on.
pub(super) fn assert_isolated(system: &System) {
    let packed = Packed::new(system);
    let mut used = vec![packed.image.span()];
    for (domain, wanted) in packed.system.domains.iter().zip(system.domains()) {
        let sizes = domain.ram.iter().map(|bank| bank.host.size);
        assert_eq!(sizes.sum::<u64>(), wanted.memory);
        let mut next = RAM;
        for bank in domain.ram.iter() {
            let is_base = domain.role == role::BASE;
            assert_eq!(bank.guest, if is_base { bank.host.start } else { next });
            next += bank.host.size;
            used.push(bank.host);
        }

        let watched = packed.system.domains.get(domain.watch as usize);
        assert!(domain.tables.size >= domain.table_bytes(watched));
        used.push(domain.tables);
        used.extend(Some(domain.downloads.store).filter(|store| store.size > 0));

        let loads = domain.loads.iter().map(|l| Span::new(l.guest, l.file.size));
        for span in loads.chain(domain.fills.iter().map(|fill| fill.guest)) {
            assert!(domain.ram.iter().any(|b| b.guest_span().contains(span)));
        }
    }

    used.extend(packed.system.channels.iter().map(|channel| channel.memory));

    let banks = system.board().memory.banks_of(system.memory());
    for (index, &span) in used.iter().enumerate() {
        assert!((span.start | span.size).is_multiple_of(PAGE), "{span:x?}");
        assert!(span.start >= system.board().firmware.address, "{span:x?}");
        assert!(banks.iter().any(|bank| bank.contains(span)), "{span:x?}");
        assert!(!used[..index].iter().any(|s| s.overlaps(span)), "{span:x?}");
    }
}

fn domain(name: &str, memory: u64, more: &str) -> String {
    format!("[domain.{name}]\nkernel = 'raw.bin'\nmemory = {memory}\n{more}\n")
}

#[test]
fn no_page_ever_has_two_owners_or_lies_outside_ram() {
    let folder = Folder::new();
    let hardware = prop::sample::select(vec![
        ("qemu-virt", 1),
        ("qemu-virt", 3),
        ("awkward", 1),
        ("awkward", 2),
        ("awkward", 8),
    ]);
    let pages = prop_oneof![
        16..2048u64,
        16..500_000u64,
        (1..700u64).prop_map(|n| n * 512)
    ];
    let address = prop::option::weighted(0.1, 0..0x8_0000u64);
    let domains = prop::collection::vec((pages, address), 1..6);
    proptest!(ProptestConfig::with_cases(500), |((board, gib) in hardware, domains in domains, base: bool)| {
        let mut text = format!("board = '{board}'\nmemory = '{gib}GiB'\n");
        for (index, (pages, address)) in domains.iter().enumerate() {
            text += &domain(&format!("d{index}"), pages * PAGE, match index {
                0 if base => "cores = [0]\nrole = 'base'",
                0 => "cores = [0]",
                _ => "",
            });
            text.extend(address.map(|page| format!("address = {}\n", page * PAGE)));
        }
        text += "[monitor.m]\npayload = 'payload.elf'\nwatch = 'd0'\ncore = 3";

        let total: u64 = domains.iter().map(|(pages, _)| pages * PAGE).sum();
        let fixed = domains.iter().any(|(_, address)| address.is_some());
        match folder.check(&text) {
            Ok(system) => assert_isolated(&system),
            Err(error) => prop_assert!(fixed || total + 192 * MIB > gib * GIB, "{error}"),
        }
    });
}

#[test]
fn ram_is_aligned_for_the_largest_block_that_it_can_hold() {
    let text = "board = 'qemu-virt'\nmemory = '2560MiB'\n".to_owned()
        + &domain("tiny", 17 * PAGE, "cores = [0]")
        + &domain("odd", 3 * MIB + PAGE, "")
        + &domain("huge", GIB + 2 * MIB, "");
    let system = Folder::new().check(&text).unwrap();
    for (name, block) in [("odd", 2 * MIB), ("huge", GIB)] {
        let [bank] = system.layout().domain(name).unwrap().ram[..] else {
            panic!("{name} is split");
        };
        assert!(bank.host.start.is_multiple_of(block), "{system}");
    }
}

#[test]
fn a_domain_larger_than_any_bank_is_split_around_the_gap_and_so_is_its_kernel() {
    let folder = Folder::new();
    let seam = RAM + GIB;
    let more = format!("cores = [0]\nload_address = {}", seam - 4);
    let text = "board = 'awkward'\n".to_owned() + &domain("big", 1500 * MIB, &more);
    let system = folder.check(&text).unwrap();
    assert_isolated(&system);

    let big = system.layout().domain("big").unwrap();
    assert_ne!(
        big.physical(seam - 1).unwrap() + 1,
        big.physical(seam).unwrap()
    );
    assert_eq!(
        Packed::new(&system).read("big", seam - 4, super::RAW.len()),
        super::RAW
    );
}

#[test]
fn the_owner_of_a_device_with_a_short_reach_gets_ram_that_it_reaches() {
    let folder = Folder::new();
    let owner = "role = 'base'\ncores = [0]\ndevices = ['sd']
                 accept = { dma = ['sd'], boot_medium = ['sd'] }";
    for memory in [256 * MIB, 2 * GIB] {
        let text = "board = 'awkward'\nmemory = '8GiB'\n".to_owned()
            + &domain("larger", 3 * GIB, "")
            + &domain("owner", memory, owner);
        let system = folder.check(&text).unwrap();
        assert_isolated(&system);
        let lowest = system.layout().domain("owner").unwrap().ram[0].host;
        assert!(lowest.end() <= GIB && lowest.size >= 256 * MIB, "{system}");
    }
}

#[test]
fn a_fixed_address_is_kept_and_others_make_way() {
    let text = "board = 'qemu-virt'\n".to_owned()
        + &domain("free", 64 * MIB, "cores = [0]")
        + &domain("fixed", MIB, "address = 0x7FE0_1000");
    let system = Folder::new().check(&text).unwrap();
    assert_isolated(&system);
    let fixed = system.layout().domain("fixed").unwrap();
    assert_eq!(fixed.physical(RAM), Some(0x7FE0_1000));
    assert_eq!(fixed.physical(RAM + MIB), None);
}
