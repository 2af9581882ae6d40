//! Three monitors on one Linux, one of them built from the manual, and updates from the proxy.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bartizan_abi::monitor::SETTINGS;
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, Outcome};
use bartizan_abi::wire::Source;
use bartizan_files::{SHARED, replace};
use bartizan_harness::{Result, binary};
use bartizan_loader::{development_key, seal};
use bartizan_pack::payload_image;
use bartizan_process::command;
use bartizan_workspace as workspace;
use bartizan_workspace::toolchain::Target;
use ed25519_dalek::SigningKey;
use tempfile::TempDir;

use crate::device::{Device, GICV3};

/// Builds the manual's payload in `folder`, which is outside the workspace.
fn build_from_the_manual(folder: &Path) -> Result<PathBuf> {
    let root = workspace::root();
    let manual = fs::read_to_string(root.join("docs/how-to/payloads.md"))?;
    let project = folder.join("vectors");
    fs::create_dir_all(project.join("src"))?;
    symlink(root, folder.join("bartizan"))?;
    for name in ["Cargo.toml", "build.rs", "src/main.rs"] {
        let (_, rest) = manual
            .split_once(&format!("`{name}`:\n\n```"))
            .context(name)?;
        let block = rest
            .split_once('\n')
            .and_then(|(_, text)| text.split("```").next());
        fs::write(project.join(name), block.context(name)?)?;
    }
    // With the workspace's versions and profile, its built dependencies serve again.
    let [own, ours] = [&project, root].map(|folder| fs::read_to_string(folder.join("Cargo.toml")));
    let ours = ours?;
    let profiles = &ours[ours.find("[profile.release]").context("no profile")?..];
    let profiles = profiles
        .split("[profile.firmware.package")
        .next()
        .unwrap_or_default();
    fs::write(project.join("Cargo.toml"), own? + profiles)?;
    fs::copy(root.join("Cargo.lock"), project.join("Cargo.lock"))?;

    let target = Target::SoftFloat;
    let into = workspace::target_dir();
    let mut cargo = target.cargo("build")?;
    command::output(
        cargo
            .current_dir(project)
            .args(["--offline", "--profile=firmware"])
            .arg("--target-dir")
            .arg(&into),
    )?;
    Ok(into.join(target.triple()).join("firmware/vectors"))
}

fn signed(elf: &Path, version: u64, key: &SigningKey) -> Result<Vec<u8>> {
    Ok(seal(
        &payload_image(&fs::read(elf)?)?,
        version,
        key,
        &DEVELOPMENT_FLEET_KEY,
    )?)
}

/// The physical address of the workspace of a monitor that has no settings.
fn workspace_of(device: &Device, monitor: &str) -> Result<u64> {
    let placement = device.system().layout().domain(monitor);
    placement
        .and_then(|at| at.physical(SETTINGS))
        .context("no workspace")
}

#[test]
fn monitors_are_updated_in_place_and_keep_their_reference_and_findings() -> Result<()> {
    let folder = TempDir::new()?;
    let key = development_key();
    let vectors = build_from_the_manual(folder.path())?;
    let probe = binary("bartizan-probe", "probe")?;
    let integrity = binary("bartizan-kernel-integrity", "kernel-integrity")?;
    let [first, update] = ["first", "update"].map(|name| folder.path().join(name));
    fs::write(&first, signed(&vectors, 5, &key)?)?;
    let monitors = format!(
        "[monitor.vectors]
         payload = {first:?}
         watch = 'linux'
         every = '200ms'
         access = ['memory', 'registers']
         [monitor.probe]
         payload = {probe:?}
         watch = 'linux'
         every = '1s'
         access = []
        "
    );
    let mut device = GICV3.start(|boot| {
        let flags = ["--interval=100ms", "--run-timeout=120s", "--payload"];
        boot.tables(&monitors).proxy(flags).proxy([&update])
    })?;
    device.wait_for("[probe] ready")?;
    let orders = workspace_of(&device, "probe")?;
    device.write_memory(orders, &bartizan_probe::BEHAVE.to_le_bytes())?;
    device.expect_admitted()?;

    let good = signed(&vectors, 6, &key)?;
    let mut altered = good.clone();
    altered[good.len() / 2] ^= 1;
    for (file, reason) in [
        (altered, Outcome::ALTERED),
        (good[..good.len() - 100].to_vec(), Outcome::TRUNCATED),
        (
            signed(&vectors, 6, &SigningKey::from_bytes(&[1; 32]))?,
            Outcome::WRONG_KEY,
        ),
        (signed(&vectors, 4, &key)?, Outcome::NOT_NEWER),
    ] {
        replace(&update, &file, SHARED)?;
        let line = device.expect_proxy("monitor vectors refused vectors")?;
        assert!(line.ends_with(&reason.to_string()), "{line}");
        device.wait_for(&format!("[vectors] payload refused: {reason}"))?;
    }
    // The probe panics if it finds anything that its predecessor left.
    for (file, news) in [
        (
            signed(&probe, 2, &key)?,
            "monitor probe runs probe version 2",
        ),
        (
            signed(&integrity, 2, &key)?,
            "monitor kernel runs kernel-integrity version 2",
        ),
        (good, "monitor vectors runs vectors version 6"),
    ] {
        replace(&update, &file, SHARED)?;
        device.expect_proxy(news)?;
    }
    device.expect_admitted()?;
    assert!(!device.proxy_log().contains("unreachable"));

    // The last word of the vectors is padding. Both references are still the first payloads'.
    let address = workspace_of(&device, "vectors")?;
    let address = u64::from_le_bytes(device.read_memory(address, 8)?[..].try_into()?) + 0x7F8;
    device.flip_bit(address, 0)?;
    device.wait_for(&format!(
        "[vectors] finding: {}, address {address:#x}",
        Source::custom(1)
    ))?;
    device.wait_for("[kernel] finding")?;
    device.expect_cut_off("quarantined")?;
    assert_eq!(device.console().matches("reference taken").count(), 3);
    assert!(!device.console().contains("[probe] finding"));

    device.flip_bit(address, 0)?;
    for (elf, version) in [(&vectors, 7), (&integrity, 3)] {
        replace(&update, &signed(elf, version, &key)?, SHARED)?;
        device.expect_proxy(" runs ")?;
    }
    device.replace_proxy()?;
    device.expect_cut_off("quarantined").map(drop)
}
