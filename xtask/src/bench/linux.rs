//! lmbench's latencies, the boot and `cyclictest`, in one kernel and initramfs: with no hypervisor, as
//! Xen's dom0, and as a watched base.

use std::fs;
use std::path::Path;

use anyhow::Result;
use bartizan_fetch::linux::{self, Kernel};
use bartizan_harness::workload::debian_program;
use bartizan_harness::{Boot, NO_CIPHER_TESTS};
use bartizan_initramfs::{Command, File, Initramfs};
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{COUNTING_NO_SLEEP, number};
use crate::peers::{self, escaped};

const NANOSECONDS: u64 = 16;
/// Without KASLR, each boot has the same code and takes the same paths.
const CMDLINE: &str = "rdinit=/bin/latencies nokaslr";
/// An interval that divided Linux's tick would meet it at one phase, which differs from boot to boot
/// and decides the worst wake-up. This one passes through every phase.
const SCRIPT: &str = "set -e; latencies; mkdir /dev/shm
    cyclictest --quiet --nsecs --mlockall --priority=90 --interval=1001 --loops=8000 >/tmp/cyclic
    awk '/Avg:/ { gsub(/:/, \" \"); print \"latency wake-up\", $(NF - 2); print \"latency worst-wake-up\", $NF }' /tmp/cyclic";

/// Each test, and by how many hundredths it may exceed the figure with no hypervisor.
const TESTS: [(&str, u64); 12] = [
    ("null-call", 1),
    ("stat", 1),
    ("open-close", 1),
    ("signal-install", 1),
    ("signal-catch", 1),
    ("fork", 1),
    ("exec", 1),
    ("pipe", 1),
    ("context-switches", 1),
    ("wake-up", 5),
    ("worst-wake-up", 5),
    ("boot", 5),
];

pub fn measure() -> Result<Vec<Figure>> {
    Ok([with_gic(2)?, with_gic(3)?].into_iter().flatten().collect())
}

fn with_gic(gic: u32) -> Result<Vec<Figure>> {
    let mut files = debian_program("rt-tests", "usr/bin/cyclictest")?;
    let program = fs::read(workspace::build("bartizan-loads", "latencies")?)?;
    files.push(File::program("/bin/latencies", program));
    let equip = |script: &'static str| {
        let files = files.clone();
        move |initramfs: &mut Initramfs| {
            initramfs.files.extend(files.clone());
            initramfs.command = Some(Command::new(script));
        }
    };
    let kernel = Kernel::debian("6.1")?;
    let archive = tempfile::NamedTempFile::new()?;
    let agent = workspace::build("bartizan-agent", "bartizan-agent")?;
    let mut initramfs = Initramfs::new(agent, linux::busybox()?);
    initramfs.module_dir = Some(kernel.modules);
    equip(SCRIPT)(&mut initramfs);
    fs::write(&archive, initramfs.build()?)?;

    progress("Measuring", format_args!("Linux with GICv{gic}"));
    let alone = with_no_hypervisor(gic, &kernel.image, archive.path())?;
    let xen = under_xen(gic, &kernel.image, archive.path())?;
    // A system with a monitor measures its boot, and one without does not.
    let monitor = "[monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 1\nperiod = '60min'";
    let ours = under_bartizan(gic, monitor, equip(SCRIPT))?;
    let unmeasured = under_bartizan(gic, "", equip("cat /boot-times"))?;

    let mut figures = Vec::new();
    for (name, allowance) in TESTS {
        let alone = instructions(&alone, name)?;
        let xen = instructions(&xen, name)?;
        let target = xen.min(alone + alone * allowance / 100);
        let figure = Figure::new(
            format!("linux/gicv{gic}/{name}"),
            instructions(&ours, name)?,
            "instructions",
            Some(target),
        );
        figures.push(figure.beside("no-hypervisor", alone).beside("xen", xen));
    }
    let before =
        |console| anyhow::Ok(instructions(console, "from-reset")? - instructions(console, "boot")?);
    let figure = Figure::new(
        format!("linux/gicv{gic}/before-linux"),
        before(&ours)?,
        "instructions",
        None,
    );
    figures.push(
        figure
            .beside("no-hypervisor", before(&alone)?)
            .beside("unmeasured", before(&unmeasured)?),
    );
    Ok(figures)
}

fn instructions(console: &str, name: &str) -> Result<u64> {
    Ok(number(console, &format!("latency {name} "))? / NANOSECONDS)
}

fn with_no_hypervisor(gic: u32, kernel: &Path, initramfs: &Path) -> Result<String> {
    let words = format!("console=ttyAMA0 quiet panic=-1 {CMDLINE} {NO_CIPHER_TESTS}");
    let initramfs = initramfs.display().to_string();
    let more = [
        COUNTING_NO_SLEEP,
        ["-smp", "1"],
        ["-m", "256M"],
        ["-initrd", &initramfs],
    ]
    .concat();
    peers::boot(&format!("gic-version={gic}"), kernel, &words, &more)
}

fn under_xen(gic: u32, kernel: &Path, initramfs: &Path) -> Result<String> {
    let words = format!("console=hvc0 quiet panic=-1 {CMDLINE} {NO_CIPHER_TESTS}");
    let kernel = format!(
        "guest-loader,addr=0x50000000,kernel={},bootargs={words}",
        escaped(kernel)
    );
    let initramfs = format!("guest-loader,addr=0x58000000,initrd={}", escaped(initramfs));
    let more = [
        COUNTING_NO_SLEEP,
        ["-smp", "1"],
        ["-device", &kernel],
        ["-device", &initramfs],
    ]
    .concat();
    let settings = "dom0_mem=256M dom0_vcpus_pin vwfi=native bootscrub=off";
    peers::boot(
        &format!("virtualization=on,gic-version={gic}"),
        &peers::xen()?,
        settings,
        &more,
    )
}

fn under_bartizan(
    gic: u32,
    tables: &str,
    equip: impl Fn(&mut Initramfs) + Send + Sync + 'static,
) -> Result<String> {
    let boot = Boot::new(&format!(
        "cores = 2\n[domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]\n\
         devices = []\ncmdline = '{CMDLINE}'\n{tables}"
    ));
    let mut machine = boot
        .gic(gic)
        .qemu(COUNTING_NO_SLEEP)
        .initramfs(equip)
        .deadline(600)
        .quiet()
        .start()?;
    machine.timeout *= 5;
    machine.wait_for_exit()?;
    Ok(machine.console().to_owned())
}
