//! What every folder under `boards/` must satisfy.

use bartizan_abi::image::{ADDRESS_LIMIT, MAX_CORES, MAX_INTIDS, PAGE, Span};

use super::Folder;
use crate::{Board, System};

#[test]
fn every_boards_default_system_is_accepted_without_firmware() {
    assert!(Board::find("qemu-virt").is_ok());
    for board in Board::all() {
        assert_eq!(System::default_for(board).unwrap().board().name, board.name);
    }
}

#[test]
fn every_board_keeps_within_the_boot_images_limits() {
    for board in Board::all().iter().chain(super::boards()) {
        let name = board.name;
        let banks = &board.memory.banks;
        assert!(!board.firmware.binaries.is_empty(), "{name}");
        assert!(
            board.cores.max.unwrap_or(board.cores.default) as usize <= MAX_CORES,
            "{name}"
        );
        assert!(banks.is_sorted_by(|a, b| a.end() <= b.start), "{name}");
        assert!(
            banks
                .iter()
                .all(|b| (b.start | b.size).is_multiple_of(PAGE)),
            "{name}"
        );

        for device in &board.devices {
            let name = format!("{name}'s {}", device.name);
            let shared = 32..MAX_INTIDS as u32;
            assert!(
                device.interrupts.iter().all(|i| shared.contains(i)),
                "{name}"
            );
            assert!(
                device.dma.iter().all(|dma| dma.master < u32::BITS),
                "{name}"
            );
            if device.filtered {
                let [own] = device.pages().collect::<Vec<_>>()[..] else {
                    panic!("{name} has several ranges");
                };
                // The same registers under another name are refused as a conflict, or are lent.
                let others = board
                    .devices
                    .iter()
                    .filter(|other| other.registers != device.registers);
                let mut pages = others.flat_map(|other| other.pages());
                assert!(
                    !pages.any(|pages| pages.overlaps(own)),
                    "{name} shares a page"
                );
            }
            for pages in device.pages() {
                assert!(Span::new(0, ADDRESS_LIMIT).contains(pages), "{name}");
                assert!(
                    !banks.iter().any(|bank| bank.overlaps(pages)),
                    "{name} is in RAM"
                );
            }
        }
    }
}

#[test]
fn qemu_emulates_the_hardware_that_was_chosen() {
    let system = Folder::new().check(
        "board = 'qemu-virt'\ngic = 3\ncores = 6\nmemory = '1.5GiB'
         domain.a = { kernel = 'raw.bin', memory = '1MiB', cores = [5], devices = ['uart1'] }",
    );
    let system = system.unwrap();
    let arguments = system.qemu_arguments().join(" ");
    for expected in ["gic-version=3", "-smp 6", "-m 1536M"] {
        assert!(arguments.contains(expected), "{arguments}");
    }
    assert_eq!(system.qemu_trailing_arguments(), ["-serial", "null"]);
    assert_eq!(system.qemu_network_device(), None);
}

#[test]
fn qemus_network_card_cannot_bypass_the_smmu() {
    let system = System::default_for(Board::find("qemu-virt").unwrap()).unwrap();
    let card = system.qemu_network_device().unwrap();
    assert!(card.contains("iommu_platform=on") && card.contains("disable-legacy=on"));
}
