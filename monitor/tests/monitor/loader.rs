//! Updates, and each reason to refuse one.

use bartizan_abi::identity::{self, Identity};
use bartizan_abi::monitor::flag;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, MAX_FILE, Outcome};
use bartizan_abi::wire::{Piece, Report, Request};
use bartizan_loader::{development_key, open, seal};
use bartizan_monitor_runtime::{Exit, Job};
use ed25519_dalek::SigningKey;

use crate::rig::{
    FLEET_KEY, FakePlatform, JOB, PERIOD, Rig, config, image, monitor, sealed, signer,
};
use crate::{TAMPERED, checks, count};

fn send(rig: &mut Rig, offset: usize, total: usize, bytes: &[u8]) -> Outcome {
    let offset = offset as u32;
    let total = total as u32;
    rig.ask(Request::Payload(Piece {
        offset,
        total,
        bytes,
    }));
    loop {
        if let Report::Payload(outcome, _) = rig.next_report() {
            return outcome;
        }
    }
}

fn upload(rig: &mut Rig, file: &[u8]) -> Outcome {
    let pieces = file.chunks(Piece::MAX).zip((0..).step_by(Piece::MAX));
    let mut outcomes = pieces.map(|(bytes, offset)| send(rig, offset, file.len(), bytes));
    outcomes.find(|&outcome| outcome != Outcome::MORE).unwrap()
}

#[test]
fn an_update_inherits_the_baseline_and_the_verdict_and_redoes_the_job_in_hand() {
    let mut rig = Rig::watching();
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    rig.next_report();
    rig.run_for(PERIOD / 2);
    rig.run_into_job();
    rig.platform.work = PERIOD;
    let before = checks(&rig);

    assert_eq!(upload(&mut rig, &sealed(6)), Outcome::LOADED);
    assert_eq!(rig.platform.installed, [image(|_| ()), image(|_| ())]);
    rig.run_for(2 * JOB);
    assert_eq!(checks(&rig), before + 1);
    assert_eq!(count(&rig, Job::TakeBaseline), 1);
    let status = rig.heartbeat();
    assert_eq!(
        (status.reference, status.finding, status.payload_version),
        (true, Some(TAMPERED), 6)
    );
    assert_eq!(upload(&mut rig, &sealed(5)), Outcome::NOT_NEWER);
}

#[test]
fn an_update_checks_at_once_and_its_version_counts_only_then() {
    let mut config = config();
    config.period_ms = 3_600_000;
    let mut rig = Rig::configured(config);
    rig.request_baseline();
    assert_eq!(upload(&mut rig, &sealed(6)), Outcome::LOADED);
    rig.run_into_job();
    rig.platform.work = PERIOD;
    assert_eq!(rig.heartbeat().payload_version, 5);
    rig.run_for(2 * PERIOD);
    assert_eq!((checks(&rig), rig.heartbeat().payload_version), (1, 6));
}

#[test]
fn each_refusal_has_its_reason_and_the_running_payload_carries_on() {
    let good = sealed(6);
    let usual = image(|_| ());
    let by = |key: &SigningKey, fleet_key| seal(&usual, 6, key, fleet_key).unwrap();
    let of = |image: Vec<u8>| seal(&image, 6, &signer(), &FLEET_KEY).unwrap();
    let mut altered = good.clone();
    altered[5000] ^= 1;
    let mut rig = Rig::watching();
    for (file, reason) in [
        (altered, Outcome::ALTERED),
        ([&good[..], b"x"].concat(), Outcome::ALTERED),
        (good[..good.len() - 1].to_vec(), Outcome::TRUNCATED),
        (good[..20].to_vec(), Outcome::TRUNCATED),
        (usual.clone(), Outcome::FOREIGN),
        (
            by(&SigningKey::from_bytes(&[1; 32]), &FLEET_KEY),
            Outcome::WRONG_KEY,
        ),
        (by(&development_key(), &FLEET_KEY), Outcome::DEVELOPMENT),
        (by(&signer(), &[1; 32]), Outcome::OTHER_FLEET),
        (sealed(5), Outcome::NOT_NEWER),
        (sealed(4), Outcome::NOT_NEWER),
        (
            of(image(|header| header.name[0] = b'q')),
            Outcome::OTHER_PAYLOAD,
        ),
        (
            of(image(|header| header.reference_format = 2)),
            Outcome::OTHER_REFERENCE,
        ),
        (vec![0; MAX_FILE + 1], Outcome::TOO_LARGE),
    ] {
        assert_eq!(upload(&mut rig, &file), reason);
        assert_eq!(
            rig.platform.log.pop(),
            Some(format!("payload refused: {reason}"))
        );
    }
    assert_eq!(send(&mut rig, 0, 9, b"1234"), Outcome::MORE);
    assert_eq!(send(&mut rig, 5, 9, b"6789"), Outcome::INTERRUPTED);
    assert_eq!(send(&mut rig, 0, 3, b"1234"), Outcome::INTERRUPTED);
    rig.platform.denies_payloads = true;
    assert_eq!(upload(&mut rig, &good), Outcome::DENIED);

    rig.run_for(2 * PERIOD);
    let status = rig.heartbeat();
    assert_eq!((status.finding, status.payload_version), (None, 5));
    assert!(status.check_age_ms < Some(600) && rig.platform.installed.len() == 1);
    rig.platform.denies_payloads = false;
    assert_eq!(upload(&mut rig, &good), Outcome::LOADED);
}

#[test]
fn no_byte_of_a_file_can_change_and_none_shows_the_payload() {
    let file = sealed(6);
    let signers = [signer().verifying_key().to_bytes()];
    assert!(!file.windows(8).any(|bytes| bytes == [0xC0; 8]));
    assert_ne!(
        file[200..300],
        sealed(7)[200..300],
        "a nonce was used twice"
    );
    for at in (0..110).chain(file.len() - 82..file.len()).step_by(3) {
        let mut altered = file.clone();
        altered[at] ^= 0x10;
        assert!(
            open(&mut altered, &signers, &FLEET_KEY).is_err(),
            "byte {at}"
        );
    }
}

#[test]
fn a_boot_images_payload_is_verified_too_and_a_release_needs_a_fleets_identity() {
    let mut distrustful = config();
    let mut release = config();
    distrustful.signers[1] = [0; _];
    release.flags = flag::RELEASE;
    assert!(monitor(&mut release.clone(), &mut FakePlatform::default()).is_ok());
    let identity = Identity {
        fleet_key: DEVELOPMENT_FLEET_KEY,
        ..Identity::decode(&release.identity).unwrap()
    };
    release.identity[..identity::LENGTH].copy_from_slice(&identity.encode());
    for (mut config, why) in [
        (distrustful, "not trusted"),
        (release, "development identity"),
    ] {
        let mut platform = FakePlatform::default();
        let refusal = monitor(&mut config, &mut platform)
            .err()
            .unwrap()
            .to_string();
        assert!(
            refusal.contains(why) && platform.installed.is_empty(),
            "{refusal}"
        );
    }
}
