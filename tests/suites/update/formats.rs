//! What released versions have stored still opens. A file in `samples` never changes, and its keys are
//! throw-away ones.
//!
//! They are of `d0`, which ran [`Sample`] 1, fell back from 2, and then had a finding.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use bartizan_abi::card::Fuses;
use bartizan_abi::update::{Stage, Step};
use bartizan_abi::wire::{Finding, Source};
use bartizan_bundle::Bundle;
use bartizan_harness::proxy::Proxy;
use bartizan_keys::proxy_key::Keys;
use bartizan_program::compression;
use zerocopy::FromBytes;

use crate::backlog::{earlier_programs, is_accounted};
use crate::rig::{Sample, deliver, start};
use crate::rollout::Fleet;

fn sample(name: &str) -> Result<Vec<u8>> {
    let path = bartizan_workspace::root().join("tests/suites/update/samples");
    Ok(compression::expand(fs::read(path.join(name))?, 8 << 20)?)
}

#[test]
fn a_bundle_of_version_1_is_delivered_whole() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, sample("2.bundle.xz")?)?;
    let mut device = start(&mut Sample::new(1).card())?;
    deliver(
        &mut |step| device.respond(step),
        &Bundle::open(file.path())?,
    );
    assert!(Sample::new(2).is_in(&device.hardware, bartizan_abi::card::SPARE));
    Ok(())
}

#[test]
fn a_card_of_version_1_has_its_identity_its_verdict_and_its_last_attempt() -> Result<()> {
    let fuses = Fuses::read_from_bytes(&sample("card.fuses")?).unwrap();
    assert_eq!(fuses.magic, Fuses::MAGIC);
    let mut card = Sample::new(1).card();
    card.put(0, &sample("card-start.xz")?);
    card.fuses = [fuses.key, fuses.counter];

    let mut device = start(&mut card)?;
    let identity = device
        .updater
        .identity(&[1; _], &mut device.hardware)
        .unwrap();
    let keys = Keys::decode(&sample("d0.key")?)?;
    assert_eq!(
        bartizan_link::public_key(&identity.device_secret),
        keys.device_public
    );
    assert_eq!(
        device.updater.verdict().unwrap().0,
        Finding::new(Source::KERNEL_CODE, 0x1234)
    );
    // It was written before there was a backlog, and so has an empty one.
    assert_eq!(earlier_programs(&mut device), Some(Vec::new()));
    assert!(is_accounted(&mut device));
    let standing = device.respond(Step::Query);
    assert_eq!(
        (standing.stage, standing.version.get()),
        (Stage::FELL_BACK, 2)
    );
    assert_eq!(standing.cause.get().as_str(), "<b>no root</b>");
    Ok(())
}

#[test]
fn a_database_of_version_4_keeps_its_rollout_stopped() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let folder = proxy.folder().to_owned();
    fs::create_dir(folder.join("state"))?;
    for (name, place) in [
        ("d0.key", "d0.key"),
        ("state.db.xz", "state/db"),
        ("2.bundle.xz", "2.bundle"),
    ] {
        fs::write(folder.join(place), sample(name)?)?;
        fs::set_permissions(folder.join(place), fs::Permissions::from_mode(0o600))?;
    }
    Fleet::configure(&proxy, 1, "bundle = '2.bundle'")?;
    proxy.start()?;
    proxy.expect("The rollout of release 2 to site has stopped")?;
    let update = &proxy.json("status d0")?["update"];
    assert!(
        update["running"] == 1 && update["cause"] == "<b>no root</b>",
        "{update}"
    );
    Ok(())
}
