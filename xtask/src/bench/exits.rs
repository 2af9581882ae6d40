//! The cost of each kind of exit, as one guest binary sees it with no hypervisor, under Xen and
//! under Bartizan.

use std::path::Path;

use anyhow::Result;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{COUNTING, check_counter, count_instructions, numbers};
use crate::peers::{self, boot, escaped};

/// Each kind of exit, as the guest names it, and its target in instructions.
const TARGETS: [(&str, Option<u64>); 7] = [
    ("psci-call", Some(48)),
    ("distributor-read", Some(160)),
    ("redistributor-read", Some(160)),
    ("timer-interrupt", Some(50)),
    ("sgi", Some(200)),
    ("affinity-info", None),
    ("cross-core-sgi", None),
];

const COMMANDS: &str = "bench; off";

pub fn measure() -> Result<Vec<Figure>> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let xen = peers::xen()?;

    let mut figures = Vec::new();
    for gic in [2, 3] {
        progress("Measuring", format!("exits with GICv{gic}"));
        let alone = with_no_hypervisor(&guest, gic)?;
        let xen = under_xen(&guest, &xen, gic)?;
        let ours = under_bartizan(&guest, gic)?;
        for (kind, target) in TARGETS {
            if gic == 2 && kind == "redistributor-read" {
                continue;
            }
            let name = format!("exits/gicv{gic}/{kind}");
            let figure = Figure::new(name, median(&ours, kind)?, "instructions", target);
            let figure = figure.beside("no-hypervisor", median(&alone, kind)?);
            figures.push(figure.beside("xen", median(&xen, kind)?));
        }
    }
    Ok(figures)
}

/// Finds `exit KIND LEAST MEDIAN MOST` in what the guest printed.
fn median(console: &str, kind: &str) -> Result<u64> {
    check_counter(console)?;
    let [_, median] = numbers(console, &format!("exit {kind} "))?;
    Ok(median)
}

fn under_bartizan(guest: &Path, gic: u32) -> Result<String> {
    let text = format!(
        "board = 'qemu-virt'\ngic = {gic}\ncores = 2\n\
         [domain.bench]\nkernel = {guest:?}\nmemory = '4MiB'\ncores = [0, 1]\ncmdline = {COMMANDS:?}"
    );
    count_instructions(&text)
}

fn with_no_hypervisor(guest: &Path, gic: u32) -> Result<String> {
    boot(&format!("gic-version={gic}"), guest, COMMANDS, &COUNTING)
}

/// Xen keeps the PL011 out of dom0's device tree, but logs what dom0 writes at its address.
fn under_xen(guest: &Path, xen: &Path, gic: u32) -> Result<String> {
    let guest = escaped(guest);
    let commands = format!("earlycon=pl011,,0x9000000 ; {COMMANDS}");
    let dom0 = format!("guest-loader,addr=0x50000000,kernel={guest},bootargs={commands}");
    let machine = format!("virtualization=on,gic-version={gic}");
    let settings = "dom0_mem=256M dom0_vcpus_pin vwfi=native guest_loglvl=all bootscrub=off";
    boot(
        &machine,
        xen,
        settings,
        &[COUNTING, ["-device", &dom0]].concat(),
    )
}
