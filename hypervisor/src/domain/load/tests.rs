use std::collections::HashSet;

use super::*;
use crate::testing::{FakeMemory, mapping};

const RAM: u64 = 0x4000_0000;

/// What a guest with its MMU off finds in the 128 KiB around its 64 KiB of RAM.
fn boot(id: usize, generation: u64, entropy: u8) -> Vec<u8> {
    let mut domain = Domain::empty();
    domain.ram.push(mapping(RAM, 0x8000, 0x1_0000)).unwrap();
    let file = Span::new(0, 0x5001);
    domain
        .loads
        .push(Load {
            guest: RAM + 0x1000,
            file,
        })
        .unwrap();
    let fills = [
        (fill::SEED, 0, 64),
        (fill::SEED, 64, 32),
        (fill::IDENTITY, 0x1000, 4),
        (fill::MAC_ADDRESS, 0x1004, 6),
    ];
    for (kind, offset, size) in fills {
        let guest = Span::new(RAM + offset, size);
        domain.fills.push(Fill { kind, guest }).unwrap();
    }
    let firmware = Firmware {
        entropy: [entropy; 32].into(),
        identity: (*b"id").into(),
        ..Firmware::default()
    };
    let boot = Boot {
        id: DomainId::new(id).unwrap(),
        generation,
        domain: &domain,
        downloaded: None,
        firmware: &firmware,
    };
    let memory = FakeMemory::new(0x2_0000, 0xEE);
    boot.load::<()>(&memory, |_| &[7; 0x5001], || Ok(()))
        .unwrap();
    memory.coherent.take()
}

#[test]
fn a_guest_with_its_mmu_off_finds_its_files_and_otherwise_zeros() {
    let memory = boot(0, 0, 1);
    let all = |range: core::ops::Range<usize>, byte| memory[range].iter().all(|&b| b == byte);
    assert_eq!(memory[0x9000..0x9004], *b"id\0\0");
    assert!(
        all(0x9004..0xE001, 7),
        "a missing MAC address leaves the file's"
    );
    assert!(all(0x8060..0x9000, 0) && all(0xE001..0x1_8000, 0));
    assert!(all(0..0x8000, 0xEE) && all(0x1_8000..0x2_0000, 0xEE));
}

#[test]
fn no_two_seeds_are_alike() {
    let boots = [boot(0, 0, 1), boot(1, 0, 1), boot(0, 2, 1), boot(0, 0, 2)];
    let seeds: HashSet<_> = boots
        .iter()
        .flat_map(|memory| memory[0x8000..0x8060].chunks(32))
        .collect();
    assert_eq!(seeds.len(), 12);
}
