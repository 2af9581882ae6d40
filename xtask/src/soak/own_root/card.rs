//! The same Debian on the Pi, with its root on the card.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use bartizan_fetch::host;
use bartizan_harness::card::{self, Transfers};
use bartizan_process::{command, progress};

use super::{Debian, KERNEL_WORDS, reboot, start};

pub fn run(rounds: u32) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let debian = Debian::make(folder.path())?;
    let Debian {
        kernel,
        initramfs,
        allowed,
        ..
    } = &debian;
    let system = format!(
        "[domain.linux]\nrole = 'base'\nkernel = {:?}\ninitramfs = {initramfs:?}\n\
         cmdline = 'root=/dev/mmcblk0 {KERNEL_WORDS}'\nmemory = '512MiB'\ncores = [0, 1]\n\
         devices = ['ethernet', 'sd']\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n\
         period = '10s'\n\
         module_files = {:?}\n[measurement]\nallow = {allowed:?}\nenforce = true",
        kernel.image, kernel.modules,
    );
    for _ in 0..rounds {
        for transfers in [Transfers::Sdma, Transfers::Pio] {
            progress(
                "Booting",
                format!("Debian from the card, by {}", transfers.name()),
            );
            write_and_find_again(&system, &debian.disk, transfers)?;
        }
    }
    Ok(())
}

fn write_and_find_again(system: &str, disk: &Path, transfers: Transfers) -> Result<()> {
    const SUM: &str = "sha256sum </root/data";
    let mut machine = start(card::boot(system, disk, transfers)?.long_timeouts(), disk)?;
    machine.wait_for(&format!("by {}", transfers.name()))?;
    machine.expect_proxy("admitted")?;
    let root = machine.run("findmnt -no SOURCE /")?;
    ensure!(root.ends_with("/dev/mmcblk0"), "the root is {root}");
    let written = machine.run(&format!("head -c 4M /dev/urandom >/root/data && {SUM}"))?;

    reboot(&mut machine)?;
    let found = machine.run(SUM)?;
    ensure!(found == written, "{written} has become {found}");
    machine.launch("systemctl poweroff")?;
    machine.expect("[hv] linux powered off")?;
    machine.wait_for_exit()?;
    ensure!(!machine.console().contains("[hv] refused"), "a false alarm");
    drop(machine);

    command::output(host::tool("e2fsck", "e2fsprogs")?.arg("-fn").arg(disk))?;
    let copy = disk.with_extension("data");
    let dump = format!("dump /root/data {}", copy.display());
    command::output(
        host::tool("debugfs", "e2fsprogs")?
            .args(["-R", &dump])
            .arg(disk),
    )?;
    let sum = command::output(std::process::Command::new("sha256sum").arg(&copy))?;
    ensure!(written.contains(&sum[..64]), "the file on the host differs");
    Ok(fs::remove_file(copy)?)
}
