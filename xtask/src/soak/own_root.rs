//! A user's own Linux: Debian 13's kernel package, an initramfs that its `mkinitramfs` makes, and
//! systemd on a root disk, with nothing of ours but what `bartizan install-agent` puts there.

pub mod card;
pub mod update;

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan::commands::install_agent;
use bartizan_emulator::network::GATEWAY;
use bartizan_emulator::session::REFERENCE;
use bartizan_fetch::linux::Kernel;
use bartizan_fetch::{debian, host};
use bartizan_harness::{Boot, Machine, NO_CIPHER_TESTS, UNUSED_CALL, kernel_symbol};
use bartizan_initramfs::PROMPT;
use bartizan_process::{command, progress};

const RELEASE: &str = "trixie";
const PACKAGES: [&str; 10] = [
    "linux-image-arm64",
    "initramfs-tools",
    // With this, `mkinitramfs` uses its default compression.
    "zstd",
    "systemd-sysv",
    // With this, systemd attaches a BPF LSM program.
    "libbpf1",
    "udev",
    "iproute2",
    "iputils-ping",
    "mawk",
    "crun",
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
        "MODULES=list\nRESUME=none\n",
    ),
    (
        "etc/initramfs-tools/modules",
        // The second row is for the Pi, and its stand-in for Ethernet.
        "virtio_pci\nvirtio_blk\next4\n\
         sdhci-iproc\nmmc_block\nphy-generic\ncdc_ether\ndwc2\n",
    ),
    (
        "etc/systemd/network/wired.network",
        "[Match]\nType=ether\n[Network]\nDHCP=ipv4\nKeepConfiguration=static\n",
    ),
];
/// While this file exists, the boot stops at a shell before `sysinit.target`.
const STOP_EARLY: &str = "/stop-early";
const TIMEOUT: Duration = Duration::from_secs(600);
const KERNEL_WORDS: &str = "rw systemd.mask=serial-getty@ttyAMA0.service systemd.show_status=0";

/// The files of an installed Debian.
struct Debian {
    kernel: Kernel,
    initramfs: PathBuf,
    disk: PathBuf,
    /// The allow-list of the disk's programs.
    allowed: PathBuf,
}

impl Debian {
    fn make(folder: &Path) -> Result<Self> {
        let [root, disk, initramfs, allowed] =
            ["root", "root.img", "initrd.img", "root.sha256"].map(|name| folder.join(name));
        let kernel = make_root(&root)?;
        let mut mkfs = host::tool("mke2fs", "e2fsprogs")?;
        mkfs.args(["-q", "-t", "ext4", "-d"]).args([&root, &disk]);
        command::output(mkfs.arg("2G"))?;
        make_initramfs(&kernel, &disk, &initramfs)?;
        let mut tool = Command::new(bartizan_harness::binary("bartizan", "bartizan")?);
        let listed = command::output(tool.args(["attest", "allow-list"]).arg(&disk))?;
        fs::write(&allowed, listed)?;
        Ok(Self {
            kernel,
            initramfs,
            disk,
            allowed,
        })
    }
}

pub fn run(rounds: u32) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let Debian {
        kernel,
        initramfs,
        disk,
        allowed,
    } = Debian::make(folder.path())?;
    const ZSTD: [u8; 4] = 0xFD2F_B528_u32.to_le_bytes();
    ensure!(
        fs::read(&initramfs)?.windows(4).any(|bytes| bytes == ZSTD),
        "the initramfs is not compressed with zstd"
    );

    without_a_hypervisor(&kernel, &initramfs)?;

    let compressed = folder.path().join("Image");
    fs::copy(&kernel.image, &compressed)?;
    command::output(Command::new("gzip").arg("-1").arg(&compressed))?;
    let system = format!(
        "[domain.linux]\nrole = 'base'\nkernel = {:?}\ninitramfs = {initramfs:?}\n\
         cmdline = 'root=/dev/vda {KERNEL_WORDS}'\n\
         memory = '512MiB'\ncores = [0, 1]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n\
         module_files = {:?}\n\
         [domain.app]\nkernel = 'sample:sandbox'\nmemory = '8MiB'\n\
         [channel.app]\nbetween = ['linux', 'app']\n[measurement]\nallow = {allowed:?}\nenforce = true",
        compressed.with_extension("gz"),
        kernel.modules,
    );
    (0..rounds).try_for_each(|_| {
        progress("Booting", "Debian");
        let boot = Boot::new(&system)
            .long_timeouts()
            .options(|options| options.admin = true);
        use_it(&mut start(boot, &disk)?, &kernel)
    })
}

fn start(boot: Boot, disk: &Path) -> Result<Machine> {
    let boot = boot.options(|options| options.disk = Some(disk.to_owned()));
    let mut machine = boot.deadline(4 * TIMEOUT.as_secs()).quiet().start()?;
    machine.timeout = TIMEOUT;
    Ok(machine)
}

fn make_root(root: &Path) -> Result<Kernel> {
    fs::create_dir(root)?;
    debian::system(RELEASE, &PACKAGES, root)?;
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
    install_agent::run(&install_agent::Args {
        root: root.to_owned(),
        overwrite: Default::default(),
        sources: Default::default(),
    })?;

    for (path, text) in SETTINGS {
        fs::write(root.join(path), text).with_context(|| format!("cannot write {path}"))?;
    }
    add_shell(
        root,
        "shell",
        "multi-user.target",
        "After=bartizan-serve.service\n[Service]\n\
         ExecStartPre=systemd-sysusers\nExecStartPre=systemctl start systemd-networkd",
    )?;
    let early = format!(
        "DefaultDependencies=no\nConditionPathExists={STOP_EARLY}\nConflicts=shutdown.target\n\
         Before=sysinit.target shutdown.target\n[Service]\nType=oneshot"
    );
    add_shell(root, "early-shell", "sysinit.target", &early)?;
    Ok(kernel)
}

/// Adds a unit that runs a shell on the console. `settings` start in `[Unit]` and end in `[Service]`.
fn add_shell(root: &Path, name: &str, target: &str, settings: &str) -> Result<()> {
    let text = format!(
        "[Unit]\n{settings}\nEnvironment=\"PS1={PROMPT}\" TERM=dumb\nExecStart=bash --norc -i\n\
         StandardInput=tty\nTTYPath=/dev/ttyAMA0\nKillSignal=SIGHUP\nTimeoutStartSec=infinity\n"
    );
    let units = root.join("etc/systemd/system");
    let unit = format!("{name}.service");
    let wants = units.join(format!("{target}.wants"));
    fs::create_dir_all(&wants)?;
    fs::write(units.join(&unit), text)?;
    Ok(symlink(format!("../{unit}"), wants.join(unit))?)
}

/// Only an arm64 machine can run Debian's tool.
fn make_initramfs(kernel: &Kernel, disk: &Path, into: &Path) -> Result<()> {
    progress("Running", "mkinitramfs");
    let linux =
        "[domain.linux]\nrole = 'base'\nkernel = 'debian:6.12'\nmemory = '512MiB'\ncores = [0]";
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
        let more = ["-initrd", &initramfs.to_string_lossy()];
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
    machine.expect_proxy("admitted")?;
    machine.run(&ping)?;
    systemd_has_a_bpf_lsm_program(machine)?;
    for unit in ["relay", "serve", "shutdown"] {
        machine.run(&format!("systemctl is-active bartizan-{unit}"))?;
    }
    machine.run("bartizan-agent domain start app")?;
    let channel = "/dev/bartizan/channel.app";
    let echoed = machine.run(&format!("echo echo hello >{channel}; head -n 1 {channel}"))?;
    ensure!(echoed.contains("hello"), "{echoed}");
    machine.run("bartizan-agent domain stop app")?;

    containers_run_only_what_is_listed(machine)?;

    // The measurer began before udev did, and has followed Linux from the initramfs to the disk.
    let attest = format!("attest --reference {REFERENCE} --export evidence");
    let (status, said) = machine.operate("bartizan", &attest)?;
    ensure!(status == Some(0), "{said}");
    let list = fs::read_to_string(machine.session().folder().join("evidence/list.txt"))?;
    for name in [
        "udevadm\n",
        " /usr/bin/ping\n",
        " refused /in-a-container\n",
        " refused /mnt/in-a-service\n",
    ] {
        ensure!(list.contains(name), "{name:?} is not in:\n{list}");
    }

    let lines = machine.run("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")?;
    let measurer = "measurer --exclude=^/var/tmp/ --exclude=^/srv/ ";
    ensure!(lines.contains(measurer), "{lines}");

    machine.run(&format!("touch {STOP_EARLY}"))?;
    reboot(machine)?;
    let state = machine.shell("systemctl is-active basic.target")?;
    ensure!(state.text.contains("inactive"), "{state:?}");
    machine.run(&format!("rm {STOP_EARLY}"))?;
    // This one comes after admission, and before the units that systemd would start in their turn.
    reboot(machine)?;
    machine.run(&ping)?;
    systemd_has_a_bpf_lsm_program(machine)?;

    let victim = kernel_symbol(machine.image(), kernel, UNUSED_CALL)?;
    machine.flip_bit(victim, 0)?;
    let verdict = machine.wait_for_proxy("quarantined")?;
    ensure!(verdict.contains(&format!("{victim:#x}")), "{verdict}");
    Ok(())
}

/// In a container on an overlay, and in a service with a mount of its own.
fn containers_run_only_what_is_listed(machine: &mut Machine) -> Result<()> {
    const SET_UP: &str = r#"mkdir -p /run/box && cd /run/box && mkdir lower upper work rootfs &&
        mkdir lower/dev && ln -s usr/lib lower/lib && mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work o rootfs &&
        echo '{"ociVersion": "1.0.0", "root": {"path": "rootfs"},
            "process": {"args": ["/in-a-container"], "cwd": "/"},
            "mounts": [{"destination": "/usr", "source": "/usr", "options": ["rbind", "ro"]},
                {"destination": "/proc", "type": "proc", "source": "proc"}],
            "linux": {"namespaces": [{"type": "mount"}, {"type": "pid"}]}}' >config.json &&
        printf '%s\n' '[Service]' Type=oneshot TemporaryFileSystem=/mnt \
            'ExecStart=sh -c "cp /run/box/program /mnt/in-a-service && /mnt/in-a-service"' \
            >/run/systemd/system/private.service"#;
    machine.run(SET_UP)?;
    for (make, is_listed) in [
        ("cp /usr/bin/true program", true),
        ("echo >>program", false),
    ] {
        machine.run(&format!("{make} && cp program rootfs/in-a-container"))?;
        for start in ["crun run box </dev/null", "systemctl start private"] {
            let output = machine.shell(start)?;
            ensure!((output.status == 0) == is_listed, "{start}: {output:?}");
        }
    }
    machine.run("cd /").map(drop)
}

/// Reboots, and waits until the next boot is admitted with nothing held against the last.
fn reboot(machine: &mut Machine) -> Result<()> {
    machine.launch("systemctl reboot")?;
    machine.expect("[hv] linux restarting")?;
    machine.wait_for_shell()?;
    machine.expect_proxy("has shut down")?;
    machine.expect_proxy("admitted")?;
    let log = machine.proxy_log();
    ensure!(!log.contains("quarantined"), "{log}");
    Ok(())
}

/// Without one, the soak would not show that the monitor accepts it.
fn systemd_has_a_bpf_lsm_program(machine: &mut Machine) -> Result<()> {
    const BPF_LSM_MAC: &str = "27";
    let links = machine.run("cat /proc/1/fdinfo/* 2>/dev/null | grep attach_type || true")?;
    ensure!(
        links.split_whitespace().any(|word| word == BPF_LSM_MAC),
        "systemd has attached no BPF LSM program:\n{links}"
    );
    Ok(())
}
