//! Runs a guest with no hypervisor or under Xen, for comparison.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_emulator::qemu::Qemu;
use bartizan_fetch::debian;
use bartizan_fetch::linux::{self, Kernel};
use bartizan_harness::NO_CIPHER_TESTS;
use bartizan_initramfs::Initramfs;
use bartizan_process::cleanup::Group;
use bartizan_workspace as workspace;
use tempfile::NamedTempFile;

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
    // Otherwise a Xen that panics starts again until the time-out.
    qemu.arg("-no-reboot");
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

/// Debian's 6.1, with an initramfs that is made as a base's is.
pub struct Linux {
    kernel: PathBuf,
    initramfs: NamedTempFile,
    cores: String,
    memory: String,
    command_line: String,
}

impl Linux {
    /// One whose initramfs `equip` has changed.
    pub fn new(
        cores: u32,
        mebibytes: u32,
        words: &str,
        equip: impl Fn(&mut Initramfs),
    ) -> Result<Self> {
        let kernel = Kernel::debian("6.1")?;
        let agent = workspace::build("bartizan-agent", "bartizan-agent")?;
        let mut initramfs = Initramfs::new(agent, linux::busybox()?);
        initramfs.module_dir = Some(kernel.modules);
        equip(&mut initramfs);
        let archive = NamedTempFile::new()?;
        fs::write(&archive, initramfs.build()?)?;
        Ok(Self {
            kernel: kernel.image,
            initramfs: archive,
            cores: cores.to_string(),
            memory: format!("{mebibytes}M"),
            command_line: format!("quiet panic=-1 {words} {NO_CIPHER_TESTS}"),
        })
    }

    /// [Boots](boot) it with no hypervisor.
    pub fn alone(&self, gic: u32, more: &[&str]) -> Result<String> {
        let words = format!("console=ttyAMA0 {}", self.command_line);
        let initramfs = self.initramfs.path().display().to_string();
        let own = [
            "-smp",
            &self.cores,
            "-m",
            &self.memory,
            "-initrd",
            &initramfs,
        ];
        boot(
            &format!("gic-version={gic}"),
            &self.kernel,
            &words,
            &[&own, more].concat(),
        )
    }

    /// [Boots](boot) it as Xen's dom0, which has every core and device.
    pub fn under_xen(&self, gic: u32, more: &[&str]) -> Result<String> {
        let kernel = format!(
            "guest-loader,addr=0x50000000,kernel={},bootargs=console=hvc0 {}",
            escaped(&self.kernel),
            self.command_line
        );
        let initramfs = escaped(self.initramfs.path());
        let initramfs = format!("guest-loader,addr=0x58000000,initrd={initramfs}");
        let own = [
            "-smp",
            &self.cores,
            "-device",
            &kernel,
            "-device",
            &initramfs,
        ];
        let settings = format!(
            "dom0_mem={} dom0_vcpus_pin vwfi=native bootscrub=off",
            self.memory
        );
        let machine = format!("virtualization=on,gic-version={gic}");
        boot(&machine, &xen()?, &settings, &[&own, more].concat())
    }
}
