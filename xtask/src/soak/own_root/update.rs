//! The same Debian takes an update over the network, for which systemd has to reboot it cleanly.

use std::fs;

use anyhow::{Result, ensure};
use bartizan_harness::Boot;
use bartizan_harness::site::{DEVICE, Site};
use bartizan_keys::device_files::DeviceFiles;
use bartizan_process::progress;

use super::{Debian, KERNEL_WORDS, start};

pub fn run(rounds: u32) -> Result<()> {
    let site = Site::new("qemu-virt")?;
    let Debian {
        kernel,
        initramfs,
        disk,
        allowed,
    } = Debian::make(&site.path(""))?;
    let system = |version: u32| {
        format!(
            "keys = {{ ring = {:?}, release = true }}\nrelease = {{ name = 'pump', version = {version} }}\n\
             [domain.linux]\nrole = 'base'\nkernel = {:?}\ninitramfs = {initramfs:?}\n\
             cmdline = 'root=/dev/vda {KERNEL_WORDS}'\nmemory = '512MiB'\ncores = [0]\n\
             [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n\
             period = '10s'\nmodule_files = {:?}\n[measurement]\nallow = {allowed:?}\nenforce = true",
            site.path("ring"),
            kernel.image,
            kernel.modules,
        )
    };
    fs::write(
        site.path("2.toml"),
        format!("board = 'qemu-virt'\n{}", system(2)),
    )?;
    site.tool("bundle 2.toml")?;
    (0..rounds).try_for_each(|_| {
        progress("Booting", "Debian");
        let boot = Boot::new(&system(1)).long_timeouts().interleaved();
        let boot = boot.proxy(["--bundle".into(), site.path("pump-2.bundle")]);
        let device = DeviceFiles::in_dir(&site.path(DEVICE));
        let mut machine = start(boot.options(|options| options.device = Some(device)), &disk)?;
        machine.expect_proxy("has shut down")?;
        machine.expect_proxy("release 2 is committed")?;
        let log = machine.proxy_log();
        ensure!(!log.contains("quarantined"), "{log}");
        Ok(())
    })
}
