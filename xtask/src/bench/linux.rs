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

/// A system with a monitor measures its boot, and one without does not.
const MONITOR: &str =
    "[monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 1\nperiod = '60min'";
/// The Pi's cores lack the crypto extension.
const BOOT_TARGETS: [(&str, u64); 2] = [("qemu-virt", 250_000_000), ("raspi4", 653_000_000)];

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

/// What measuring the boot, and starting the monitor, add before Linux starts.
pub fn measure_boot() -> Result<Vec<Figure>> {
    let figure = |(board, target)| {
        progress("Measuring", format_args!("the boot of {board}"));
        let before_linux = |tables| {
            let console = under_bartizan(board, 2, tables, "cat /boot-times")?;
            anyhow::Ok(instructions(&console, "from-reset")? - instructions(&console, "boot")?)
        };
        let unmeasured = before_linux("")?;
        let added = before_linux(MONITOR)? - unmeasured;
        let figure = Figure::new(format!("boot/{board}"), added, "instructions", Some(target));
        Ok(figure.beside("unmeasured", unmeasured))
    };
    BOOT_TARGETS.into_iter().map(figure).collect()
}

/// A change to an initramfs that adds the tests, and has it run `script`.
fn equipment(script: &'static str) -> Result<impl Fn(&mut Initramfs) + Send + Sync + 'static> {
    let mut files = debian_program("rt-tests", "usr/bin/cyclictest")?;
    let program = fs::read(workspace::build("bartizan-loads", "latencies")?)?;
    files.push(File::program("/bin/latencies", program));
    Ok(move |initramfs: &mut Initramfs| {
        initramfs.files.extend(files.clone());
        initramfs.command = Some(Command::new(script));
    })
}

fn with_gic(gic: u32) -> Result<Vec<Figure>> {
    let linux = Linux::new(1, 256, CMDLINE, equipment("latencies")?)?;
    progress("Measuring", format_args!("Linux with GICv{gic}"));
    let alone = linux.alone(gic, &COUNTING_NO_SLEEP)?;
    let xen = linux.under_xen(gic, &COUNTING_NO_SLEEP)?;
    let ours = under_bartizan("qemu-virt", gic, MONITOR, "latencies")?;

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
    Ok(figures)
}

fn instructions(console: &str, name: &str) -> Result<u64> {
    Ok(number(console, &format!("latency {name} "))? / NANOSECONDS)
}

fn under_bartizan(board: &str, gic: u32, tables: &str, script: &'static str) -> Result<String> {
    let cores = if board == "qemu-virt" {
        "cores = 2\n"
    } else {
        ""
    };
    let boot = Boot::new(&format!(
        "{cores}[domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]\n\
         devices = []\ncmdline = '{CMDLINE}'\n{tables}"
    ));
    let mut machine = boot
        .board(board)
        .gic(gic)
        .qemu(COUNTING_NO_SLEEP)
        .initramfs(equipment(script)?)
        .deadline(600)
        .quiet()
        .start()?;
    machine.timeout *= 5;
    machine.wait_for_exit()?;
    Ok(machine.console().to_owned())
}
