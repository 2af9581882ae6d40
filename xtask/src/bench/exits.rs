//! The cost of each kind of exit, as one guest binary sees it with no hypervisor, under Xen and
//! under Bartizan.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan::machine::Machine;
use bartizan::session::{Options, Session};
use bartizan::{progress, workspace};
use bartizan_pack::System;

use super::Figure;
use super::peers::{self, boot, escaped};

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

/// Each instruction takes 16 ns, which is one count at [`FREQUENCY`].
const COUNT_INSTRUCTIONS: [&str; 2] = ["-icount", "shift=4"];
const FREQUENCY: u64 = 62_500_000;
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
    let number = |after: &str, index| {
        let (_, rest) = console.split_once(after)?;
        rest.split_whitespace().nth(index)?.parse::<u64>().ok()
    };
    let median = number(&format!("exit {kind} "), 1);
    let median = median.with_context(|| format!("the guest measured no {kind}:\n{console}"))?;
    ensure!(
        number("counter frequency ", 0) == Some(FREQUENCY),
        "the counter does not run at {FREQUENCY} Hz, so its counts are not instructions"
    );
    Ok(median)
}

fn under_bartizan(guest: &Path, gic: u32) -> Result<String> {
    let text = format!(
        "board = 'qemu-virt'\ngic = {gic}\ncores = 2\n\
         [domain.bench]\nkernel = {guest:?}\nmemory = '4MiB'\ncores = [0, 1]\ncmdline = {COMMANDS:?}"
    );
    let system = System::parse(&text, Path::new("bench.toml"))?;
    let options = Options {
        qemu_arguments: COUNT_INSTRUCTIONS.map(Into::into).into(),
        ..Options::default()
    };
    let mut machine = Machine::new(Session::start(system, &options)?);
    machine.wait_for_exit()?;
    Ok(machine.console().to_owned())
}

fn with_no_hypervisor(guest: &Path, gic: u32) -> Result<String> {
    boot(
        &format!("gic-version={gic}"),
        guest,
        COMMANDS,
        &COUNT_INSTRUCTIONS,
    )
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
        &[COUNT_INSTRUCTIONS, ["-device", &dom0]].concat(),
    )
}
