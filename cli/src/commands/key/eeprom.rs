//! `bartizan key eeprom`: the configuration with which a Pi's boot EEPROM boots only signed releases.
//!
//! It only writes files. Nothing in them locks a board for good.

use std::path::Path;

use anyhow::{Context, Result};
use bartizan_files::{SHARED, create_folder, read_start};
use bartizan_keys::boot_key::BootKey;
use bartizan_keys::keyring::Keyring;
use bartizan_process::progress;

use crate::output::{Kind, Outputs, Overwrite};

const CONFIGURATION: &str = "\
# Written by Bartizan.
[all]
# Only a boot.img that the boot key has signed, and only from the card, which is tried for ever.
SIGNED_BOOT=1
BOOT_ORDER=0xf1
# A file on the card cannot replace this EEPROM.
ENABLE_SELF_UPDATE=0
# A trial that never comes as far as the hypervisor ends in a reset.
BOOT_WATCHDOG_TIMEOUT=60
BOOT_UART=1
WAKE_ON_GPIO=1
POWER_OFF_ON_HALT=0
";

pub fn run(ring: &Path, folder: &Path, sign_with: Option<&Path>) -> Result<()> {
    let key = BootKey::of(&Keyring::open(ring)?)?;
    let [configuration, signature] = ["boot.conf", "boot.conf.sig"].map(|name| folder.join(name));
    let is_ours = read_start(&configuration, 4096).is_ok_and(|old| old == CONFIGURATION.as_bytes());
    let mut outputs = Outputs::new(Overwrite::default());
    let claim = |path| outputs.claim(path, Kind::Judged { is_ours }, "choose another folder");
    let targets = [claim(&configuration)?, claim(&signature)?];
    let signed = key.sign(CONFIGURATION.as_bytes(), sign_with)?;

    create_folder(folder, 0o777).with_context(|| format!("cannot create {}", folder.display()))?;
    for (target, text) in targets.iter().zip([CONFIGURATION, &signed]) {
        outputs.add(target, SHARED, text.as_bytes())?;
    }
    outputs.commit()?;
    targets
        .iter()
        .for_each(|target| progress("Wrote", target.path.display()));
    Ok(())
}
