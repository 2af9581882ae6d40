//! The monitor's backlog, on a card in memory whose power can fail at any write.

use std::ops::Range;

use anyhow::Result;
use bartizan_abi::card::{BACKLOG, RECORDS, SECTOR};
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::measure::{Entry, MAX_NAME};
use bartizan_abi::update::Outcome;
use bartizan_abi::wire::Introduction;
use bartizan_fakes::board::Booted;
use sha2::{Digest, Sha256};

use crate::rig::{Sample, start};

fn new_device() -> Result<Booted> {
    start(&mut Sample::new(1).card())
}

/// The boot that would follow a cut now.
fn after_cut(device: &Booted) -> Result<Booted> {
    let mut hardware = device.hardware.clone();
    hardware.is_busy = false;
    hardware.power_cycle();
    start(&mut hardware)
}

/// A list of the programs with these `numbers`, whose names have this `length`, each after an entry that
/// is no program.
fn list_of(numbers: Range<usize>, length: usize) -> Vec<u8> {
    let mut list = Vec::new();
    for number in numbers {
        for name in ["refused /x", &format!("/{number:0>0$}", length - 1)] {
            let name = name.as_bytes();
            let digest = [1; _];
            Entry { digest, name }.record(|bytes| list.extend(bytes));
        }
    }
    list
}

pub fn is_accounted(device: &mut Booted) -> bool {
    device.updater.backlog().flags() & Introduction::IS_ACCOUNTED != 0
}

/// The programs that the card shows a proxy, unless it cannot show them all.
pub fn earlier_programs(device: &mut Booted) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut place = Some(0);
    while let Some(from) = place {
        let request = ManagementRequest::Backlog(from);
        let buffer = &mut [0; _];
        let response = (device.updater.backlog()).respond(request, buffer, &mut device.hardware);
        let Some(ManagementResponse::Backlog(next, mut entries)) = response else {
            return None;
        };
        while let Some(entry) = Entry::take(&mut entries) {
            names.push(String::from_utf8_lossy(entry.name).into_owned());
        }
        assert!(next.is_none_or(|next| next > from));
        place = next;
    }
    Some(names)
}

/// Their numbers, if [`list_of`] has made them.
fn earlier_numbers(device: &mut Booted) -> Vec<usize> {
    let names = earlier_programs(device).unwrap();
    Vec::from_iter(names.iter().map(|name| name[1..].parse().unwrap()))
}

fn judge(device: &mut Booted, length: usize) {
    let request = ManagementRequest::Judged(length as u64);
    (device.updater.backlog()).respond(request, &mut [0; _], &mut device.hardware);
}

#[track_caller]
fn assert_keeps(device: &Booted, numbers: Range<usize>) {
    let mut next = after_cut(device).unwrap();
    assert!(is_accounted(&mut next));
    assert_eq!(earlier_numbers(&mut next), Vec::from_iter(numbers));
}

#[track_caller]
fn assert_has_gap(device: &Booted) {
    let mut next = after_cut(device).unwrap();
    assert!(!is_accounted(&mut next));
    assert_eq!(earlier_programs(&mut next), None);
}

#[test]
fn programs_outlast_every_boot_until_they_are_judged() -> Result<()> {
    let mut device = new_device()?;
    assert!(!is_accounted(&mut device));
    device.store(&list_of(0..200, 20))?;
    let mut device = after_cut(&device)?;
    let list = list_of(200..210, MAX_NAME);
    device.store(&list)?;
    assert_keeps(&device, 0..210);

    judge(&mut device, list.len() - 1);
    device.store(&list)?;
    assert_keeps(&device, 0..210);
    judge(&mut device, list.len());
    device.store(&list_of(200..211, MAX_NAME))?;
    assert_keeps(&device, 210..211);
    Ok(())
}

#[test]
fn the_card_is_not_written_at_rest_nor_for_what_is_judged_first() -> Result<()> {
    let mut device = new_device()?;
    let assert_rests = |device: &mut Booted, list: &[u8]| {
        let writes = device.hardware.writes;
        device.store(list).unwrap();
        assert_eq!(device.hardware.writes, writes);
    };
    let [short, long] = [5, 9].map(|count| list_of(0..count, 20));
    device.store(&short)?;
    assert_rests(&mut device, &short);
    judge(&mut device, short.len());
    device.store(&short)?;
    assert_rests(&mut device, &short);
    judge(&mut device, long.len());
    assert_rests(&mut device, &long);
    judge(&mut device, usize::MAX);
    assert_rests(&mut device, &list_of(0..99, 20));
    assert_eq!(after_cut(&device)?.hardware.writes, device.hardware.writes);
    Ok(())
}

#[test]
fn a_cut_at_any_write_loses_no_stored_program_and_leaves_the_rest_readable() -> Result<()> {
    let lists = [3, 90, 100, 190].map(|count| list_of(0..count, 40));
    let counts = [0, 3, 90, 100, 190];
    for writes in 0.. {
        let mut device = new_device()?;
        device.hardware.power = Some(writes);
        let done = lists.iter().enumerate().position(|(step, list)| {
            if step == 3 {
                judge(&mut device, lists[2].len());
            }
            device.store(list).is_err()
        });
        let Some(done) = done else {
            assert!(writes > 30, "{writes}");
            assert_keeps(&device, 100..190);
            break;
        };
        let mut next = after_cut(&device)?;
        assert!(is_accounted(&mut next), "after {writes} writes");
        let kept = earlier_numbers(&mut next);
        let is_from = |first| kept.iter().copied().eq(first..first + kept.len());
        assert!(
            (is_from(0) && kept.len() >= counts[done]) || (done == 3 && is_from(100)),
            "after {writes} writes: {kept:?}"
        );
    }
    Ok(())
}

#[test]
fn a_flood_leaves_a_gap_that_only_a_judgement_closes() -> Result<()> {
    let mut device = new_device()?;
    let list = list_of(0..1000, MAX_NAME);
    device.store(&list)?;
    assert_has_gap(&device);
    let outside = [BACKLOG.start - SECTOR as u64, BACKLOG.end + SECTOR as u64];
    assert!(outside.map(|at| device.hardware.get(at, SECTOR)) == [[0; SECTOR]; 2]);

    // A boot that adds nothing does not close it.
    let mut next = after_cut(&device)?;
    next.store(&[])?;
    assert_has_gap(&next);

    judge(&mut device, list.len());
    device.store(&list)?;
    assert_keeps(&device, 0..0);
    Ok(())
}

#[test]
fn a_list_that_has_overflowed_is_a_gap_whatever_was_judged() -> Result<()> {
    let mut device = new_device()?;
    judge(&mut device, 0);
    let writes = device.hardware.writes;
    for _ in 0..3 {
        (device.updater.backlog()).store(None, false, &mut device.hardware)?;
        assert_has_gap(&device);
    }
    assert_eq!(device.hardware.writes, writes + 1);
    Ok(())
}

#[test]
fn a_card_that_was_busy_has_a_gap_until_it_has_caught_up() -> Result<()> {
    let mut device = new_device()?;
    let list = list_of(0..10, MAX_NAME);
    device.hardware.is_busy = true;
    assert_eq!(device.store(&list), Err(Outcome::BUSY));
    device.hardware.is_busy = false;
    while device.store_batch(&list, true)? {
        assert_has_gap(&device);
    }
    assert_keeps(&device, 0..10);
    Ok(())
}

#[test]
fn a_batch_counts_only_once_it_is_read_back_and_one_that_is_wiped_is_missed() -> Result<()> {
    let mut device = new_device()?;
    let list = list_of(0..2, 20);
    device.hardware.worn = Some(BACKLOG.start);
    assert_eq!(device.store(&list), Err(Outcome::READ_BACK));
    device.hardware.worn = None;
    device.store(&list)?;
    assert_keeps(&device, 0..2);
    device.hardware.put(BACKLOG.start, &[0; SECTOR]);
    assert_eq!(earlier_programs(&mut after_cut(&device)?), None);
    Ok(())
}

#[test]
fn a_record_keeps_the_fields_of_a_later_release() -> Result<()> {
    const CHECKSUM: usize = SECTOR - 32;
    let mut hardware = new_device()?.hardware;
    let mut record = hardware.get(RECORDS[1], SECTOR);
    record[CHECKSUM - 1] = 0xA5;
    let sum = Sha256::digest(&record[..CHECKSUM]);
    record[CHECKSUM..].copy_from_slice(&sum);
    hardware.put(RECORDS[1], &record);

    let mut device = start(&mut hardware)?;
    device.store(&list_of(0..1, 20))?;
    let next = device.hardware.get(RECORDS[0], SECTOR);
    assert!(next.starts_with(b"BARTIZAN STATE 1") && next[CHECKSUM - 1] == 0xA5);
    Ok(())
}
