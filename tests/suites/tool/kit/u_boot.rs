//! Debian's U-Boot for QEMU's `virt`, as it comes.

use bartizan_fetch::debian;
use bartizan_harness::{Boot, Result};

fn file(name: &str) -> Result<String> {
    let folder = debian::package("u-boot-qemu")?.join("usr/lib/u-boot/qemu_arm64");
    Ok(format!("{:?}", folder.join(name)))
}

#[test]
fn u_boot_reaches_its_prompt_and_again_after_a_reset() -> Result<()> {
    let u_boot = file("u-boot.bin")?;
    let system = format!("domain.boot = {{ kernel = {u_boot}, memory = '36MiB', cores = [0] }}");
    let mut machine = Boot::new(&system).interleaved().deadline(60).start()?;
    for command in ["reset", "poweroff"] {
        machine.expect("Net:")?;
        machine.send(" echo $kernel_addr_r\r")?;
        machine.expect("0x40400000")?;
        machine.send(format!("{command}\r"))?;
    }
    assert!(machine.wait_for_exit()?.success());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn u_boot_boots_linux_with_its_command_line_and_its_initramfs() -> Result<()> {
    for (board, gic, name) in [("qemu-virt", 3, "uboot.elf"), ("raspi4", 2, "u-boot.bin")] {
        let boot = Boot::new(&format!(
            "[domain.linux]
             boot_loader = {}
             kernel = 'debian:6.12'
             cmdline = 'a-word'
             memory = '256MiB'
             cores = [0, 1]",
            file(name)?
        ));
        let mut machine = boot.board(board).gic(gic).interleaved().start()?;
        machine.expect("Starting kernel")?;
        machine.expect("built-in shell")?;
        machine.send("echo $(nproc) cores, $(grep -o a-word /proc/cmdline)\r")?;
        machine.expect("2 cores, a-word")?;
    }
    Ok(())
}
