//! lmbench's latencies, the boot and `cyclictest`, in one kernel and initramfs: with no hypervisor, as
//! Xen's dom0, and as a watched base.

use std::fs;

use anyhow::Result;
use bartizan_harness::Boot;
use bartizan_harness::workload::debian_program;
use bartizan_initramfs::{Command, File, Initramfs};
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{COUNTING_NO_SLEEP, number};
use crate::peers::Linux;

const NANOSECONDS: u64 = 16;
/// Without KASLR, each boot has the same code and takes the same paths.
const CMDLINE: &str = "rdinit=/bin/latencies nokaslr";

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
    ("wake-up-99.9", 5),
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
    let linux = Linux::new(1, 256, CMDLINE, equip("latencies"))?;

    progress("Measuring", format_args!("Linux with GICv{gic}"));
    let alone = linux.alone(gic, &COUNTING_NO_SLEEP)?;
    let xen = linux.under_xen(gic, &COUNTING_NO_SLEEP)?;
    // A system with a monitor measures its boot, and one without does not.
    let monitor = "[monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 1\nperiod = '60min'";
    let ours = under_bartizan(gic, monitor, equip("latencies"))?;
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
