//! The monitor's updater, on a card in memory whose power can fail at any write.

use anyhow::Result;
use bartizan_abi::bundle::CHUNK;
use bartizan_abi::card::{BOOTING, DATA, IDENTITY, RECORDS, SEALED_IDENTITY, SECTOR, SPARE};
use bartizan_abi::detail::Detail;
use bartizan_abi::identity::Identity;
use bartizan_abi::update::{Outcome, Stage, Step};
use bartizan_abi::wire::{Finding, Source};
use bartizan_bundle::Bundle;
use bartizan_fakes::board::{Booted, Hardware};
use bartizan_fakes::device;
use bartizan_update::{Board, Row, identity};

use crate::rig::{Sample, assert_alterations_are_refused, deliver, offer, send_chunk, start};

fn secure(version: u8, security: u8) -> Sample {
    Sample::new(version).with(|it| it.security = security)
}

/// Takes `old` through a transfer and a reset. `None` if a step fails.
fn try_out(old: &mut Booted, bundle: &Bundle) -> Option<()> {
    deliver(&mut |step| old.respond(step), bundle);
    (old.respond(Step::Try).stage == Stage::RESTARTING).then_some(())?;
    old.updater.prepare_trial(&mut old.hardware).ok()
}

fn open(booted: &mut Booted, seed: u8) -> Result<Identity, identity::Error> {
    booted.updater.identity(&[seed; _], &mut booted.hardware)
}

fn enrolled(sample: &Sample) -> Result<(Hardware, Identity)> {
    let identity = device::provision(&tempfile::tempdir()?.path().join("key"))?;
    let mut hardware = sample.card();
    hardware.put(IDENTITY, &identity.encode());
    Ok((hardware, identity))
}

#[test]
fn a_release_is_tried_once_and_kept_only_if_it_is_committed() -> Result<()> {
    let bundle = Sample::new(2).bundle()?;
    let mut old = start(&mut Sample::new(1).card())?;
    try_out(&mut old, &bundle).unwrap();
    let mut trial = start(&mut old.hardware)?;
    assert_eq!(
        (trial.version, trial.respond(Step::Query).stage),
        (2, Stage::TRIAL)
    );
    // The slot that it would write is the only one that is known to work.
    let next = Sample::new(3).bundle()?;
    assert_eq!(
        offer(&mut |step| trial.respond(step), &next).outcome,
        Outcome::OUT_OF_ORDER
    );

    let mut back = start(&mut trial.hardware.clone())?;
    let standing = back.respond(Step::Query);
    assert_eq!((back.version, standing.stage), (1, Stage::FELL_BACK));
    assert!(
        standing
            .cause
            .get()
            .as_str()
            .contains("before it was admitted")
    );
    assert!(!back.hardware.table().has_files(SPARE));

    assert_eq!(trial.respond(Step::Commit).stage, Stage::COMMITTED);
    let new = start(&mut trial.hardware)?;
    assert!(new.version == 2 && !new.updater.is_trial());
    assert!(
        Sample::new(2).is_in(&new.hardware, BOOTING) && Sample::new(1).is_in(&new.hardware, SPARE)
    );
    Ok(())
}

#[test]
fn a_bundle_that_is_refused_or_altered_changes_nothing() -> Result<()> {
    let mut device = start(&mut secure(1, 1).card())?;
    let before = device.hardware.get(0, 13 << 20);
    for (sample, reason) in Sample::new(2).refused() {
        let standing = deliver(&mut |step| device.respond(step), &sample.bundle()?).0;
        assert_eq!((standing.outcome, standing.stage), (reason, Stage::IDLE));
    }
    let long = secure(2, 1).with(|it| it.boot_chunks = 9).bundle()?;
    assert_eq!(
        offer(&mut |step| device.respond(step), &long).outcome,
        Outcome::TOO_LARGE
    );
    assert_alterations_are_refused(&mut |step| device.respond(step), &secure(2, 1).bundle()?)?;
    assert!(device.hardware.get(0, 13 << 20) == before);
    Ok(())
}

#[test]
fn only_what_the_card_lacks_is_sent_even_after_a_reset() -> Result<()> {
    let bundle = Sample::new(2).bundle()?;
    let fresh = || start(&mut Sample::new(1).card());
    let mut device = fresh()?;
    assert_eq!(deliver(&mut |step| device.respond(step), &bundle).1, 4);

    let mut device = fresh()?;
    offer(&mut |step| device.respond(step), &bundle);
    send_chunk(
        &mut |step| device.respond(step),
        &bundle,
        0,
        &bundle.chunk(0)?,
    );
    device.respond(Step::Data(0, &[9; 100]));
    let resumed = offer(&mut |step| device.respond(step), &bundle);
    assert_eq!((resumed.written.get(), resumed.received.get()), (1, 100));
    let mut device = start(&mut device.hardware)?;
    let (standing, sent) = deliver(&mut |step| device.respond(step), &bundle);
    assert_eq!((standing.stage, sent), (Stage::STAGED, 3));
    Ok(())
}

#[test]
fn a_chunk_waits_for_a_busy_card_and_counts_only_once_it_is_read_back() -> Result<()> {
    let bundle = Sample::new(2).bundle()?;
    let mut device = start(&mut Sample::new(1).card())?;
    offer(&mut |step| device.respond(step), &bundle);
    device.hardware.is_busy = true;
    let busy = send_chunk(
        &mut |step| device.respond(step),
        &bundle,
        0,
        &bundle.chunk(0)?,
    );
    assert_eq!(busy.outcome, Outcome::BUSY);
    device.hardware.is_busy = false;
    assert_eq!(
        send_chunk(&mut |step| device.respond(step), &bundle, 0, &[]).written,
        1
    );

    device.hardware.worn = Some(device.hardware.table().span(SPARE).start + 3 * CHUNK as u64);
    let (standing, _) = deliver(&mut |step| device.respond(step), &bundle);
    assert_eq!(
        (standing.outcome, standing.written.get()),
        (Outcome::READ_BACK, 3)
    );
    Ok(())
}

#[test]
fn a_commit_raises_the_counter_and_the_superseded_release_never_runs_again() -> Result<()> {
    let mut old = start(&mut Sample::new(1).card())?;
    try_out(&mut old, &secure(2, 3).bundle()?).unwrap();
    let mut trial = start(&mut old.hardware)?;
    assert_eq!(trial.respond(Step::Query).counter, 0);
    assert_eq!(trial.respond(Step::Commit).counter, 3);

    let mut card = Sample::new(1).card();
    card.fuses = trial.hardware.fuses;
    let refusal = start(&mut card).err().unwrap().to_string();
    assert!(refusal.contains("takes none below 3"), "{refusal}");
    Ok(())
}

#[test]
fn an_identity_opens_only_on_the_board_that_sealed_it_and_only_once_a_boot() -> Result<()> {
    let (mut card, identity) = enrolled(&Sample::new(1))?;
    let mut first = start(&mut card)?;
    assert_eq!(open(&mut first, 1).unwrap().encode(), identity.encode());
    assert_eq!(first.hardware.fuses(Row::Key), Err(Outcome::FUSES_FAILED));
    assert_eq!(
        memchr::memmem::find(&first.hardware.get(0, 4 << 20), &identity.device_secret),
        None
    );
    assert_eq!(
        open(&mut start(&mut first.hardware)?, 2).unwrap().encode(),
        identity.encode()
    );

    for key in [0, 5] {
        let mut copy = first.hardware.clone();
        copy.fuses[0] = [key; _];
        assert_eq!(
            open(&mut start(&mut copy)?, 3).err(),
            Some(identity::Error::OtherBoard)
        );
    }
    let mut sealed = first.hardware.get(SEALED_IDENTITY, SECTOR);
    sealed[400] ^= 1;
    first.hardware.put(SEALED_IDENTITY, &sealed);
    assert_eq!(
        open(&mut start(&mut first.hardware)?, 3).err(),
        Some(identity::Error::OtherBoard)
    );
    assert_eq!(
        open(&mut start(&mut Sample::new(1).card())?, 3).err(),
        Some(identity::Error::NotEnrolled)
    );
    Ok(())
}

#[test]
fn a_verdict_outlasts_a_reset_and_a_torn_write_of_the_next() -> Result<()> {
    let verdict = Some((
        Finding::new(Source::KERNEL_CODE, 0x1234),
        Detail::new("why"),
    ));
    let mut device = start(&mut Sample::new(1).card())?;
    device
        .updater
        .store_verdict(verdict, &mut device.hardware)?;
    device.hardware.power = Some(1);
    assert!(
        device
            .updater
            .store_verdict(None, &mut device.hardware)
            .is_err()
    );
    device.hardware.power_cycle();
    assert!(
        RECORDS
            .iter()
            .all(|&at| device.hardware.get(at, SECTOR) != [0; SECTOR])
    );
    assert_eq!(start(&mut device.hardware)?.updater.verdict(), verdict);
    Ok(())
}

/// From a card's first boot to the commit of its first update. Returns whether it came that far.
fn live(hardware: &mut Hardware, bundle: &Bundle, seed: u8) -> bool {
    for _ in 0..2 {
        let Ok(mut booted) = start(hardware) else {
            return false;
        };
        let went_on = open(&mut booted, seed).is_ok()
            && match booted.version {
                1 => try_out(&mut booted, bundle).is_some(),
                _ => booted.respond(Step::Commit).outcome == Outcome::DONE,
            };
        *hardware = booted.hardware;
        if !went_on || booted.version == 2 {
            return went_on;
        }
    }
    false
}

#[test]
fn the_power_can_fail_at_every_write() -> Result<()> {
    let releases = [Sample::new(1), secure(2, 40)];
    let bundle = releases[1].bundle()?;
    let (mut card, identity) = enrolled(&releases[0])?;
    let data = card.table().span(DATA).start;
    card.put(data, &[0xDA; 1 << 20]);
    let mut came_back = [0; 2];
    for writes in 0.. {
        let mut hardware = card.clone();
        hardware.power = Some(writes);
        if live(&mut hardware, &bundle, 1) {
            break;
        }
        hardware.power_cycle();
        let mut back = start(&mut hardware)?;
        let which = back.version as usize - 1;
        came_back[which] += 1;
        assert!(
            releases[which].is_in(&back.hardware, BOOTING),
            "after {writes} writes"
        );
        assert_eq!(open(&mut back, 2).unwrap().encode(), identity.encode());
        assert!(
            live(&mut back.hardware, &bundle, 3),
            "after {writes} writes"
        );
        assert_eq!(start(&mut back.hardware)?.respond(Step::Query).counter, 40);
        assert!(back.hardware.get(data, 1 << 20) == [0xDA; 1 << 20]);
    }
    assert!(came_back[0] > 15 && came_back[1] > 5, "{came_back:?}");
    Ok(())
}
