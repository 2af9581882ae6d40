//! Releases made with a key ring, from the real firmware.

use std::fs;
use std::path::Path;

use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_harness::{Boot, Result, binary};
use bartizan_keys::device_files::{self, DeviceFiles};
use bartizan_keys::devices::{self, Names};
use bartizan_keys::keyring::{CURRENT, INDEX};
use bartizan_keys::lifecycle;
use bartizan_pack::{KERNEL_INTEGRITY, payload_image};
use bartizan_parts::Sources;

/// `wfi`, for ever.
const IDLE: [u32; 2] = [0xD503_207F, 0x17FF_FFFF];

fn provision(ring: &Path) -> Result<DeviceFiles> {
    let homes = devices::provision(ring, Names::Given(vec!["a".into()]), &Default::default())?;
    Ok(DeviceFiles::in_dir(&homes[0]))
}

#[test]
fn a_release_starts_its_monitor_only_with_an_identity_of_its_fleet() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [ring, other, bench, idle] =
        ["ring", "other", "bench", "idle"].map(|name| folder.path().join(name));
    lifecycle::create(&ring)?;
    lifecycle::create(&other)?;
    fs::write(&idle, IDLE.map(u32::to_le_bytes).concat())?;
    let probe = binary("bartizan-probe", "probe")?;
    let boot = Boot::new(&format!(
        "domain.idle = {{ kernel = {idle:?}, memory = '2MiB', cores = [0] }}
         monitor.m = {{ payload = {probe:?}, watch = 'idle', core = 1 }}
         keys = {{ ring = {ring:?}, release = true }}"
    ));
    let development = device_files::generate(&bench, DEVELOPMENT_FLEET_KEY)?;
    for (device, outcome) in [
        (Some(provision(&ring)?), "running probe, version 1"),
        (None, "running probe, version 1"),
        (
            Some(development),
            "refusing to start: a release image takes no development identity",
        ),
        (
            Some(provision(&other)?),
            "refusing to start: the payload is refused: it is encrypted for another fleet",
        ),
    ] {
        let boot = boot.clone().options(|options| options.device = device);
        let line = boot.deadline(60).start()?.expect("[m] ")?;
        assert!(line.contains(outcome), "{line}");
    }
    Ok(())
}

#[test]
fn the_public_half_and_a_signed_payload_pack_the_same_image_as_the_ring() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [public, signed] = ["public", "signed"].map(|name| folder.path().join(name));
    let ring = lifecycle::create(&folder.path().join("ring"))?;
    let sources = Sources::default();
    let image = payload_image(&sources.payload(KERNEL_INTEGRITY)?)?;
    fs::write(
        &signed,
        ring.secret_key(CURRENT)?
            .seal(&image, 1, &ring.fleet_key()?)?,
    )?;
    fs::create_dir(&public)?;
    fs::copy(ring.folder.join(INDEX), public.join(INDEX))?;
    let pack = |ring: &Path, payload: &Path| {
        let boot = Boot::new(&format!(
            "domain.linux = {{ role = 'base', kernel = 'debian:6.1', initramfs = false, memory = '256MiB', cores = [0] }}
             monitor.m = {{ payload = {payload:?}, watch = 'linux', core = 1 }}
             keys = {{ ring = {ring:?}, release = true }}"
        ));
        sources.pack(&mut boot.system()?)
    };
    let whole = pack(&ring.folder, KERNEL_INTEGRITY.as_ref())?;
    assert!(pack(&public, &signed)?.bytes() == whole.bytes());
    let unsigned = pack(&public, KERNEL_INTEGRITY.as_ref()).err();
    assert!(unsigned.is_some_and(|error| error.to_string().contains("secret half")));
    Ok(())
}
