//! A busy, watched Linux on the stressed hypervisor, which keeps moving each virtual core to another
//! real one, and keeps taking pages away and putting them back.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bartizan_emulator::network::GATEWAY;
use bartizan_harness::{Boot, Machine};
use bartizan_workspace as workspace;

use crate::firmware;

pub const ROUNDS: u32 = 5;
/// For a boot or a round. Every move stops all of the emulator's cores.
const TIMEOUT: Duration = Duration::from_secs(600);

const SYSTEM: &str = "
[domain.linux]
role = 'base'
kernel = 'debian:6.1'
memory = '256MiB'
cores = [0, 1, 2]
[monitor.kernel]
payload = 'kernel-integrity'
watch = 'linux'
core = 3";

pub fn run(rounds: u32) -> Result<()> {
    let folder = tempfile::tempdir()?;
    firmware::gather(folder.path())?;
    let stressed = workspace::build("bartizan-qemu-virt", "qemu-virt-gicv2-stressed")?;
    fs::copy(stressed, folder.path().join("qemu-virt-gicv2"))?;

    let boot = Boot::new(SYSTEM).gic(2).long_timeouts().quiet();
    let mut machine = boot
        .options(|options| options.sources.firmware = Some(folder.path().to_owned()))
        .deadline(TIMEOUT.as_secs() * (2 + u64::from(rounds)))
        .start()?;
    machine.timeout = TIMEOUT;
    machine.wait_for_proxy("admitted")?;
    machine.run(&format!("until ping -c 1 {GATEWAY}; do sleep 1; done"))?;
    (1..=rounds)
        .try_for_each(|round| work(&mut machine).with_context(|| format!("in round {round}")))
}

/// Computes, uses the network and unplugs a CPU, all at once.
fn work(machine: &mut Machine) -> Result<()> {
    let online = "/sys/devices/system/cpu/cpu2/online";
    machine.run(&format!(
        "(gzip </bin/busybox | gunzip | cmp - /bin/busybox & copy=$!; \
          ping -c 3 -W 600 {GATEWAY} & ping=$!; \
          echo 0 >{online} && echo 1 >{online} && wait $copy && wait $ping)"
    ))?;
    ensure!(machine.run("nproc")? == "3", "a core is lost");
    if machine.run("cat /proc/sys/kernel/tainted")? != "0" {
        bail!("Linux complains:\n{}", machine.run("dmesg | tail -n 60")?);
    }
    let log = machine.proxy_log();
    ensure!(!log.contains("quarantined"), "a false alarm:\n{log}");
    Ok(())
}
