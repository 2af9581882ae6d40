//! A user's own Linux: Debian's kernel package, an initramfs that Debian's `mkinitramfs` makes, and
//! systemd on a root disk, with nothing of ours but what `bartizan install-agent` puts there.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan::initramfs::PROMPT;
use bartizan::linux::Kernel;
use bartizan::network::GATEWAY;
use bartizan::session::REFERENCE;
use bartizan::{command, debian, host, install, progress};
use bartizan_tests::{Boot, Machine, NO_CIPHER_TESTS, UNUSED_CALL, kernel_symbol};

const PACKAGES: [&str; 7] = [
    "linux-image-arm64",
    "initramfs-tools",
    "systemd-sysv",
    "udev",
    "iproute2",
    "iputils-ping",
    "mawk",
];
/// What the packages' own scripts, or an installer, would have set up.
const SETTINGS: [(&str, &str); 7] = [
    (
        "etc/bartizan/excludes",
        "\u{FEFF}^/var/tmp/\r\n\r\n^/srv/\r\n",
    ),
    ("etc/passwd", "root::0:0::/root:/bin/sh\n"),
    ("etc/group", "root:x:0:\n"),
    ("etc/machine-id", ""),
    (
        "etc/initramfs-tools/conf.d/quick",
        "MODULES=list\nCOMPRESS=gzip\nCOMPRESSLEVEL=1\nRESUME=none\n",
    ),
    (
        "etc/initramfs-tools/modules",
        "virtio_pci\nvirtio_blk\next4\n",
    ),
    (
        "etc/systemd/network/wired.network",
        "[Match]\nType=ether\n[Network]\nDHCP=ipv4\nKeepConfiguration=static\n",
    ),
];
const PATIENCE: Duration = Duration::from_secs(600);

pub fn run(rounds: u32) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [root, disk, initramfs] = ["root", "root.img", "initrd.img"].map(|n| folder.path().join(n));
    let kernel = make_root(&root)?;
    let mut mkfs = host::tool("mke2fs", "e2fsprogs")?;
    command::output(
        mkfs.args(["-q", "-t", "ext4", "-d"])
            .args([&root, &disk])
            .arg("2G"),
    )?;
    make_initramfs(&kernel, &disk, &initramfs)?;

    without_a_hypervisor(&kernel, &initramfs)?;

    let compressed = folder.path().join("Image");
    fs::copy(&kernel.image, &compressed)?;
    command::output(Command::new("gzip").arg("-1").arg(&compressed))?;
    let system = format!(
        "[domain.linux]\nrole = 'base'\nkernel = {:?}\ninitramfs = {initramfs:?}\n\
         cmdline = 'root=/dev/vda rw systemd.mask=serial-getty@ttyAMA0.service systemd.show_status=0'\n\
         memory = '512MiB'\ncores = [0, 1]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\nperiod = '5s'\n\
         [domain.app]\nkernel = 'sample:sandbox'\nmemory = '8MiB'\n\
         [channel.app]\nbetween = ['linux', 'app']\n[measurement]",
        compressed.with_extension("gz")
    );
    (0..rounds).try_for_each(|_| {
        progress("Booting", "Debian");
        let boot = Boot::new(&system)
            .patient()
            .options(|options| options.admin = true);
        use_it(&mut start(boot, &disk)?, &kernel)
    })
}

fn start(boot: Boot, disk: &Path) -> Result<Machine> {
    let boot = boot.options(|options| options.disk = Some(disk.to_owned()));
    let mut machine = boot.deadline(2 * PATIENCE.as_secs()).quiet().start()?;
    machine.patience = PATIENCE;
    Ok(machine)
}

fn make_root(root: &Path) -> Result<Kernel> {
    fs::create_dir(root)?;
    debian::system("bookworm", &PACKAGES, root)?;
    let kernel = Kernel::unpacked(root)?;
    command::output(
        host::tool("kmod", "kmod")?
            .arg0("depmod")
            .arg("-b")
            .arg(root)
            .arg(&kernel.release),
    )?;
    fs::create_dir(root.join("etc/bartizan"))?;
    symlink("mawk", root.join("usr/bin/awk"))?;
    install::run(&install::Args {
        root: root.to_owned(),
        sources: Default::default(),
    })?;

    let shell = format!(
        "[Unit]\nAfter=bartizan-serve.service\n[Service]\nEnvironment=\"PS1={PROMPT}\" TERM=dumb\n\
         ExecStartPre=systemd-sysusers\nExecStartPre=systemctl start systemd-networkd\n\
         ExecStart=bash --norc -i\nStandardInput=tty\nTTYPath=/dev/ttyAMA0\nKillSignal=SIGHUP\n\
         TimeoutStartSec=infinity\n"
    );
    let unit = "etc/systemd/system/shell.service";
    for (path, text) in SETTINGS.into_iter().chain([(unit, shell.as_str())]) {
        fs::write(root.join(path), text).with_context(|| format!("cannot write {path}"))?;
    }
    let wanted = root.join("etc/systemd/system/multi-user.target.wants/shell.service");
    symlink("../shell.service", wanted)?;
    Ok(kernel)
}

/// Only an arm64 machine can run Debian's tool.
fn make_initramfs(kernel: &Kernel, disk: &Path, into: &Path) -> Result<()> {
    progress("Running", "mkinitramfs");
    let linux =
        "[domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '512MiB'\ncores = [0]";
    let mut machine = start(Boot::new(linux), disk)?;
    machine.run("mkdir /mnt && mount /dev/vda /mnt && for f in dev proc sys; do mount -o bind /$f /mnt/$f; done")?;
    let release = &kernel.release;
    machine.run(&format!(
        "chroot /mnt /usr/sbin/mkinitramfs -o /initrd.img {release}"
    ))?;
    machine.run("umount /mnt/dev /mnt/proc /mnt/sys /mnt")?;
    drop(machine);
    let mut debugfs = host::tool("debugfs", "e2fsprogs")?;
    let dump = format!("dump /initrd.img {}", into.display());
    command::output(debugfs.args(["-R", &dump]).arg(disk)).map(drop)
}

/// The hook finds no ports, so it powers off, unless it is told to stand aside.
fn without_a_hypervisor(kernel: &Kernel, initramfs: &Path) -> Result<()> {
    /// What Debian's initramfs says once it is past the hook, since it is given no root.
    const WENT_ON: &str = "No root device specified";
    for (words, goes_on) in [("", false), ("bartizan=off", true)] {
        let words = format!("console=ttyAMA0 panic=-1 {NO_CIPHER_TESTS} {words}");
        let more = ["-no-reboot", "-initrd", &initramfs.to_string_lossy()];
        let console = crate::peers::boot("gic-version=2", &kernel.image, &words, &more)?;
        ensure!(
            console.contains(WENT_ON) == goes_on && console.contains("Power down") != goes_on,
            "{console}"
        );
    }
    Ok(())
}

fn use_it(machine: &mut Machine, kernel: &Kernel) -> Result<()> {
    let ping = format!("until ping -c 1 -W 1 {GATEWAY} >/dev/null 2>&1; do sleep 1; done; sync");
    machine.wait_for_proxy("admitted")?;
    machine.run(&ping)?;
    for unit in ["relay", "serve", "shutdown"] {
        machine.run(&format!("systemctl is-active bartizan-{unit}"))?;
    }
    machine.run("bartizan-agent domain start app")?;
    let channel = "/dev/bartizan/channel.app";
    let echoed = machine.run(&format!("echo echo hello >{channel}; head -n 1 {channel}"))?;
    ensure!(echoed.contains("hello"), "{echoed}");
    machine.run("bartizan-agent domain stop app")?;

    // The measurer began before udev did, and has followed Linux from the initramfs to the disk.
    let attest = format!("attest --reference {REFERENCE} --export evidence");
    let (status, said) = machine.operate("bartizan", &attest)?;
    ensure!(status == Some(0), "{said}");
    let list = fs::read_to_string(machine.session().folder().join("evidence/list.txt"))?;
    for name in ["udevadm\n", " /bin/ping\n"] {
        ensure!(list.contains(name), "{name:?} is not in:\n{list}");
    }

    let lines = machine.run("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")?;
    let measurer = "measurer --exclude=^/var/tmp/ --exclude=^/srv/ ";
    ensure!(lines.contains(measurer), "{lines}");

    machine.launch("systemctl reboot")?;
    machine.expect("[hv] linux restarting")?;
    machine.wait_for_shell()?;
    machine.run(&ping)?;
    let log = machine.proxy_log();
    ensure!(
        !log.contains("quarantined") && log.contains("has shut down"),
        "{log}"
    );

    let victim = kernel_symbol(machine.image(), kernel, UNUSED_CALL)?;
    machine.flip_bit(victim, 0)?;
    let verdict = machine.wait_for_proxy("quarantined")?;
    ensure!(verdict.contains(&format!("{victim:#x}")), "{verdict}");
    Ok(())
}
