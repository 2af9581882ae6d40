//! Runs a guest with no hypervisor or under Xen, for comparison.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_emulator::qemu::Qemu;
use bartizan_fetch::debian;
use bartizan_process::cleanup::Group;

const TIMEOUT: Duration = Duration::from_secs(600);

/// Debian's Xen.
pub fn xen() -> Result<PathBuf> {
    Ok(debian::package("xen-hypervisor-4.17-arm64")?.join("boot/xen-4.17-arm64"))
}

/// `path` as part of one of QEMU's comma-separated options.
pub fn escaped(path: &Path) -> String {
    bartizan_emulator::network::escaped(&path.to_string_lossy())
}

/// Runs QEMU until the guest powers off, and returns the console.
pub fn boot(machine: &str, kernel: &Path, command_line: &str, more: &[&str]) -> Result<String> {
    let mut qemu = Qemu::find(None)?.command();
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    qemu.args(["-machine", &format!("virt,highmem=off,{machine}")]);
    qemu.args([
        "-cpu",
        "cortex-a72",
        "-smp",
        "2",
        "-m",
        "1G",
        "-serial",
        "stdio",
    ]);
    qemu.args(more);
    qemu.arg("-kernel").arg(kernel);
    qemu.args(["-append", command_line]);

    let group = Group::new()?;
    let mut qemu = group.spawn(qemu.stdin(Stdio::null()).stdout(Stdio::piped()))?;
    let mut output = qemu.stdout.take().context("QEMU has no output")?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let read = output.read_to_end(&mut bytes);
        sender.send(read.map(|_| String::from_utf8_lossy(&bytes).into_owned()))
    });
    let console = receiver.recv_timeout(TIMEOUT);
    qemu.kill()?;
    qemu.wait()?;
    Ok(console.or_else(|_| receiver.recv())??)
}
