use bartizan_filters::sd::{Disk, bus_offset, find_disk, rule};

use super::Harm;
use super::attack::run_with;
use super::card::{Card, RCA, pattern};
use super::controller::{BANKS, CODE, Chip, Controller};
use super::driver::*;
use super::rig::{Lapse, Rig, SECTORS, SLOTS, START, table, usual_card};

const GUESTS: u64 = 10_000;
const RAM: u32 = BANKS[0].start as u32;

/// The bytes that choose one guest's steps, from SplitMix64.
fn guest(seed: u64) -> Vec<u8> {
    let word = |number: u64| {
        let mut z = (seed << 16 | number).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (z ^ z >> 31).to_le_bytes()
    };
    (0..40).flat_map(word).collect()
}

fn started(chip: Chip, counts_sectors: bool) -> Rig {
    let mut rig = Rig::new(chip, usual_card(counts_sectors), true, None);
    assert_eq!(rig.start_card(), Some(SECTORS));
    rig
}

fn assert_healthy(rig: &Rig) {
    assert_eq!(rig.refusals, []);
    assert_eq!(rig.controller.harm(), None);
}

#[test]
fn no_guest_reaches_hidden_sectors_or_foreign_ram() {
    for seed in 0..GUESTS {
        assert_eq!(run_with(&guest(seed), None), None, "seed {seed}");
    }
}

#[test]
fn without_any_one_measure_some_of_those_guests_do_harm() {
    for (lapse, harm) in [
        (Lapse::Rule(rule::REGISTER), Harm::Undefined),
        (Lapse::Rule(rule::MODE), Harm::ForeignRam),
        (Lapse::Rule(rule::CLOCK), Harm::GarbledCommand),
        (Lapse::Rule(rule::COMMAND), Harm::CardChanged),
        (Lapse::Rule(rule::COMMAND), Harm::HiddenSector),
        (Lapse::Rule(rule::SECTORS), Harm::HiddenSector),
        (Lapse::Rule(rule::BLOCKS), Harm::ForeignRam),
        (Lapse::Rule(rule::BUFFER), Harm::ForeignRam),
        (Lapse::Rule(rule::RESUME), Harm::ForeignRam),
        (Lapse::Offset, Harm::HiddenSector),
        (Lapse::Chip, Harm::ForeignRam),
        (Lapse::ShortWaits, Harm::HiddenSector),
        (Lapse::LongWaits, Harm::GarbledCommand),
        (Lapse::Idle, Harm::ForeignRam),
        (Lapse::Paused, Harm::ForeignRam),
        (Lapse::Ready, Harm::StaleBuffer),
    ] {
        let is_found = (0..GUESTS).any(|seed| run_with(&guest(seed), Some(lapse)) == Some(harm));
        assert!(is_found, "{lapse:?} never leads to {harm:?}");
    }
}

#[test]
fn sdma_moves_the_right_sectors_on_either_chip_and_either_kind_of_card() {
    for chip in [Chip::B0, Chip::C0] {
        for counts_sectors in [true, false] {
            let mut rig = started(chip, counts_sectors);
            // Across a boundary, the longest, and up to the last byte that a B0 reaches.
            for (address, count) in [
                (RAM + BOUNDARY - 1024, 8),
                (RAM + 512, 1024),
                ((1 << 30) - 512, 1),
            ] {
                let last = SECTORS - count;
                for (mode, sector) in [(READ | DMA, 0), (DMA, last)] {
                    rig.begin(mode, sector, count, address).unwrap();
                    rig.finish(address, |_| panic!("it is no PIO")).unwrap();
                }
                for number in 0..count {
                    let expected = pattern((START + number).into());
                    assert_eq!(
                        rig.controller.ram[&u64::from(address / 512 + number)],
                        expected
                    );
                    assert_eq!(
                        rig.controller.card.written[&u64::from(START + last + number)],
                        expected
                    );
                }
            }
            // Protected code can be saved, though not loaded.
            rig.begin(DMA, 0, 1, CODE.start as u32).unwrap();
            assert_healthy(&rig);
        }
    }
}

#[test]
fn only_the_two_windows_that_the_firmware_writes_name_a_chip() {
    let offset = |cells: &[u32]| {
        bus_offset(&Vec::from_iter(
            cells.iter().flat_map(|cell| cell.to_be_bytes()),
        ))
    };
    assert_eq!(
        offset(&[0, 0xC000_0000, 0, 0, 0x4000_0000]),
        Some(Chip::B0.bus_offset())
    );
    assert_eq!(
        offset(&[0, 0, 0, 0, 0xFC00_0000]),
        Some(Chip::C0.bus_offset())
    );
    for unknown in [
        &[][..],
        &[0, 0x8000_0000, 0, 0, 1 << 30],
        &[0, 0, 0, 4096, 1 << 30],
        &[0, 0, 0, 0, 4096],
    ] {
        assert_eq!(offset(unknown), None);
    }
}

#[test]
fn where_the_chip_is_not_known_there_is_only_pio() {
    let mut rig = Rig::new(Chip::C0, usual_card(true), false, None);
    rig.start_card().unwrap();
    assert_eq!(rig.read(0x40) & 0x1858_0000, 0);
    rig.begin(0, 7, 2, 0).unwrap();
    rig.finish(0, |rig| (0..128).for_each(|word| rig.write(0x20, word)))
        .unwrap();
    let mut words = Vec::new();
    rig.begin(READ, 8, 2, 0).unwrap();
    rig.finish(0, |rig| words.extend((0..128).map(|_| rig.read(0x20))))
        .unwrap();
    assert_eq!(words[..128], Vec::from_iter(0..128));
    assert_eq!(words[128], START + 9);
    assert_healthy(&rig);

    assert_eq!(rig.begin(READ | DMA, 0, 1, RAM), None);
    assert_eq!(rig.refusals, [rule::BUFFER]);
}

#[test]
fn what_linux_asks_of_a_modern_card_succeeds_and_changes_nothing_else() {
    let mut rig = started(Chip::B0, true);
    assert_eq!(rig.read(0x40) & 0x1858_0000, 1 << 22, "SDMA, and no ADMA");
    for (is_application, index, argument, size) in [
        (true, 51, 0, 8),
        (true, 13, 0, 64),
        (false, 6, 0x00FF_FFF0, 64),
        (false, 6, 0x80FF_FFF1, 64),
        (false, 48, 511, 512),
        // This turns the card's cache on.
        (false, 49, 2 << 27 | 260 << 9, 512),
        (true, 22, 0, 4),
    ] {
        if is_application {
            rig.command(55, R1, RCA).unwrap();
        }
        rig.write(0x00, RAM);
        rig.write(0x04, 0x1_7000 | size);
        let direction = if index == 49 { 0 } else { READ };
        rig.command(index, WITH_DATA | DMA | direction, argument)
            .unwrap();
        rig.finish(RAM, |_| {}).unwrap();
    }
    for (index, flags, argument) in [(32, R1, 0), (33, R1, SECTORS - 1), (38, R1B, 0)] {
        rig.command(index, flags, argument).unwrap();
    }
    let whole = (START.into(), (START + SECTORS - 1).into());
    assert_eq!(rig.controller.card.erased, [whole]);
    assert_healthy(&rig);
}

#[test]
fn a_refused_command_times_out_and_the_next_one_works() {
    let mut rig = started(Chip::C0, true);
    assert_eq!(rig.begin(READ | DMA, SECTORS - 1, 2, RAM), None);
    assert_eq!(rig.begin(READ | DMA, 0, 1, CODE.start as u32), None);
    assert_eq!(rig.command(42, R1, 0), None);
    assert_eq!(rig.refusals, [rule::SECTORS, rule::BUFFER, rule::COMMAND]);
    rig.begin(READ | DMA, 0, 1, RAM).unwrap();
    rig.finish(RAM, |_| {}).unwrap();
}

#[test]
fn a_card_with_no_disk_does_not_answer_and_that_is_no_finding() {
    let card = Card::new(true, table([SLOTS[0], SLOTS[1], (0, 0), (0, 0)]));
    let mut rig = Rig::new(Chip::B0, card, true, None);
    assert_eq!(rig.start_card(), None);
    // The card itself is still selected.
    assert_eq!(rig.begin(READ, 0, 1, 0), None);
    assert_healthy(&rig);
}

#[test]
fn the_disk_is_the_third_partition_and_only_above_the_boot_slots() {
    let find = |table| {
        let disk = find_disk(&mut Controller::new(Chip::B0, Card::new(false, table)), 0);
        disk.map(|disk: Disk| (disk.start(), disk.sectors()))
    };
    let [a, b] = SLOTS;
    let none = (0, 0);
    let own = (START, SECTORS);
    assert_eq!(find(table([b, a, own, none])), Ok(own), "after an update");
    assert_eq!(find(table([a, b, (START, 1), none])), Ok((START, 1024)));
    assert_eq!(find(table([a, b, own, (START + SECTORS, 8)])), Ok(own));
    let rest = (START, (1 << 22) - START);
    assert_eq!(find(table([a, b, rest, none])), Ok(rest));

    let mut foreign = table([a, b, own, none]);
    foreign[440] = 0;
    for (table, reason) in [
        (foreign, "did not write"),
        (table([a, b, none, own]), "no third partition"),
        (table([a, own, b, none]), "above its boot slots"),
        (
            table([a, b, (START - 1, SECTORS), none]),
            "above its boot slots",
        ),
        (
            table([none, none, (0, SECTORS), none]),
            "above its boot slots",
        ),
        (table([a, b, (START, rest.1 + 1), none]), "does not fit"),
        (table([a, b, (u32::MAX, u32::MAX), none]), "does not fit"),
        (table([a, b, (START, 1), (START + 1, 1)]), "does not fit"),
    ] {
        assert!(find(table).unwrap_err().contains(reason), "{reason}");
    }
}

#[test]
fn a_pause_whose_clearing_could_be_lost_does_not_pass_for_the_next_transfers() {
    let mut rig = started(Chip::B0, true);
    rig.begin(READ | DMA, 0, 2, RAM + BOUNDARY - 512).unwrap();
    rig.wait(20_000);
    rig.read(0x30);
    rig.write(0x00, RAM + BOUNDARY);
    rig.wait(20_000);

    rig.controller.loses_acknowledgements = true;
    let end = super::controller::BANKS[0].end() as u32;
    for (offset, value) in [
        (0x00, end - BOUNDARY),
        (0x04, 1024 << 16 | SECTOR_BLOCKS),
        (0x08, 0),
        (0x30, 0),
    ] {
        rig.write(offset, value);
    }
    rig.write(
        0x0C,
        18 << 24 | WITH_DATA | READ | DMA | MULTIPLE | AUTO_CMD12,
    );
    rig.wait(2000);
    rig.read(0x30);
    rig.write(0x00, end);
    rig.wait(20_000);
    assert_eq!(rig.controller.harm(), None);
}

#[test]
fn the_monitor_writes_hidden_sectors_between_two_requests_and_the_driver_notices_nothing() {
    const HIDDEN: u32 = 1 << 11;
    let bytes = Vec::from_iter((0..2048).map(|n: u32| (n % 251) as u8));
    for counts_sectors in [true, false] {
        let mut rig = Rig::new(Chip::C0, usual_card(counts_sectors), true, None);
        assert_eq!(
            rig.borrow(false, HIDDEN, &bytes, |_| ()).as_ref(),
            Ok(&bytes)
        );
        rig.start_card().unwrap();
        let read = |rig: &mut Rig| {
            rig.begin(READ | DMA, 0, 8, RAM)
                .and_then(|_| rig.finish(RAM, |_| ()))
        };
        read(&mut rig).unwrap();

        // Its next command comes during the loan, and waits.
        let asks = |rig: &mut Rig| {
            rig.write(0x08, RCA);
            rig.write(0x0C, 13 << 24 | R1);
            rig.wait(1000);
            assert_eq!(rig.read(0x30), 0);
        };
        assert_eq!(rig.borrow(false, HIDDEN, &bytes, asks).as_ref(), Ok(&bytes));
        rig.wait(1000);
        assert_eq!(rig.read(0x30), 1);
        rig.write(0x30, 1);
        read(&mut rig).unwrap();

        // An erase is three commands, which nothing may come between.
        rig.command(32, R1, 0).unwrap();
        assert!(rig.borrow(false, HIDDEN, &bytes, |_| ()).is_err());
        assert_eq!(
            rig.borrow(true, HIDDEN, &bytes, |_| ()).as_ref(),
            Ok(&bytes)
        );
        assert_eq!((rig.controller.harm(), &rig.refusals[..]), (None, &[][..]));
    }
}
