//! The cost of each kind of exit, as one guest binary sees it with no hypervisor, under Xen and
//! under Bartizan.

use std::path::Path;

use anyhow::Result;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{COUNTING, check_counter, count_instructions, numbers};
use crate::peers::{self, boot, escaped};

/// Each kind of exit, as the guest names it, and the target for its median in instructions.
const TARGETS: [(&str, u64); 10] = [
    ("any-query", 120),
    ("any-write", 300),
    ("busy-interrupt", 150),
    ("busy-sgi", 300),
    ("cross-core-sgi", 400),
    ("psci-call", 48),
    ("distributor-read", 160),
    ("redistributor-read", 160),
    ("timer-interrupt", 50),
    ("sgi", 200),
];

/// With up to six other interrupts, for four list registers.
const COMMANDS: &str = "bench 6; off";
/// Xen never delivers some of the interrupts that find its list registers full.
const XEN_COMMANDS: &str = "bench 3; off";

pub fn measure() -> Result<Vec<Figure>> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let xen = peers::xen()?;

    let mut figures = Vec::new();
    for gic in [2, 3] {
        progress("Measuring", format!("exits with GICv{gic}"));
        let alone = with_no_hypervisor(&guest, gic)?;
        let xen = under_xen(&guest, &xen, gic, XEN_COMMANDS, &[])?;
        let ours = under_bartizan(&guest, gic)?;
        for (kind, target) in TARGETS {
            if gic == 2 && kind == "redistributor-read" {
                continue;
            }
            let name = format!("exits/gicv{gic}/{kind}");
            let [median, worst] = counts(&ours, kind)?;
            let figure = Figure::new(name, median, "instructions", Some(target));
            let figure = figure.beside("no-hypervisor", counts(&alone, kind)?[0]);
            let figure = figure.beside("xen", counts(&xen, kind)?[0]);
            figures.push(figure.beside("our-worst", worst));
        }
    }
    Ok(figures)
}

/// Finds `exit KIND LEAST MEDIAN MOST` in what the guest printed, and returns the last two.
fn counts(console: &str, kind: &str) -> Result<[u64; 2]> {
    check_counter(console)?;
    let [_, median, worst] = numbers(console, &format!("exit {kind} "))?;
    Ok([median, worst])
}

fn under_bartizan(guest: &Path, gic: u32) -> Result<String> {
    let text = format!(
        "board = 'qemu-virt'\ngic = {gic}\ncores = 2\n\
         [domain.bench]\nkernel = {guest:?}\nmemory = '4MiB'\ndevices = ['rtc']\ncores = [0, 1]\ncmdline = {COMMANDS:?}"
    );
    count_instructions(&text)
}

fn with_no_hypervisor(guest: &Path, gic: u32) -> Result<String> {
    boot(&format!("gic-version={gic}"), guest, COMMANDS, &COUNTING)
}

/// Xen keeps the PL011 out of dom0's device tree, but logs what dom0 writes at its address.
pub fn under_xen(
    guest: &Path,
    xen: &Path,
    gic: u32,
    commands: &str,
    more: &[&str],
) -> Result<String> {
    let guest = escaped(guest);
    let commands = format!("earlycon=pl011,,0x9000000 ; {commands}");
    let dom0 = format!("guest-loader,addr=0x50000000,kernel={guest},bootargs={commands}");
    let machine = format!("virtualization=on,gic-version={gic}");
    let settings = "dom0_mem=256M dom0_vcpus_pin vwfi=native guest_loglvl=all bootscrub=off";
    boot(
        &machine,
        xen,
        settings,
        &[&COUNTING, &["-device", &dom0], more].concat(),
    )
}
