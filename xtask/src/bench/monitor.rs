//! What a monitor takes from the domain that it watches.

mod loads;

use std::fs::File;
use std::io::BufReader;

use anyhow::{Result, ensure};
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::{Machine, promotion};
use bartizan_pack::System;
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::exceptions::{self, Log, Tally};
use super::guest::{counted_console, numbers};

const SWEEPS: u64 = 20;
/// In counts.
const MILLISECOND: u64 = 62_500;

pub fn measure() -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for gic in [2, 3] {
        figures.extend([
            visit(gic, "next-slice", 0)?,
            visit(gic, "woken", MILLISECOND)?,
        ]);
    }
    figures.extend(sampling_exits()?);
    figures.extend(loads::measure()?);
    Ok(figures)
}

/// Borrowing and returning one of a base's four cores, `pause` counts after the last.
fn visit(gic: u32, name: &str, pause: u64) -> Result<Figure> {
    progress("Measuring", format!("a visit with GICv{gic}: {name}"));
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let guest = format!("kernel = {guest:?}\nmemory = '2MiB'");
    let text = format!(
        "board = 'qemu-virt'\ngic = {gic}\n\
         [domain.subject]\n{guest}\nrole = 'base'\ncores = '0-3'\ncmdline = 'bench-slices {pause}; off'\n\
         [domain.scheduled]\n{guest}\ncmdline = 'serve-in-slices'\n\
         [channel.scheduled]\nbetween = ['subject', 'scheduled']"
    );
    let options = Options {
        qemu_arguments: promotion::QEMU.map(Into::into).into(),
        ..Options::default()
    };
    let system = System::parse(&text, "bench.toml")?;
    let mut machine = Machine::new(Session::start(system, &options)?);
    promotion::scheduled_monitor(&mut machine, promotion::MAY_BORROW)?;
    let [cost] = numbers(&counted_console(machine)?, "cost slice ")?;
    let name = format!("monitor/visit/gicv{gic}/{name}");
    Ok(Figure::new(name, cost, "instructions", Some(2500)))
}

/// The exits that a dedicated monitor forces on each core of a busy Linux.
fn sampling_exits() -> Result<Vec<Figure>> {
    const MONITOR: usize = 2;
    /// The physical interrupts that Linux brings on itself: the SGI that carries its own SGIs to
    /// another core, the GIC's maintenance interrupt, and its timer.
    const LINUXS_OWN: [u32; 3] = [1, 25, 27];
    progress("Measuring", "the exits that a dedicated monitor causes");
    let text = format!(
        "board = 'qemu-virt'\ngic = 3\ncores = 3\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\n\
         cores = [0, 1]\ndevices = []\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = {MONITOR}"
    );
    let scratch = Group::new()?;
    let path = scratch.folder().join("exceptions");
    let options = Options {
        qemu_arguments: exceptions::logged_to(&path),
        ..Options::default()
    };
    let system = System::parse(&text, "bench.toml")?;
    let mut machine = Machine::new(Session::start(system, &options)?);
    machine.run("for mask in 1 2; do taskset $mask sh -c 'while :; do :; done' & done")?;

    // The payload's first call asks for a job, as it does from the same place after each sweep.
    let mut log = Log::new(BufReader::new(File::open(&path)?));
    let first = |_: &_| log.find(|it| it.core == MONITOR && it.kind == "SVC");
    let next_job = machine.wait_until("the payload", first)?.link;
    log.by_ref().for_each(drop);
    let mut tallies = [Tally::default(); MONITOR + 1];
    for sweeps in [2, SWEEPS] {
        tallies = Default::default();
        log.acknowledged.clear();
        for _ in 0..sweeps {
            machine.wait_until("a sweep", |_| {
                log.find(|exception| {
                    tallies[exception.core].count(exception);
                    (exception.core, &*exception.kind, &exception.link)
                        == (MONITOR, "SVC", &next_job)
                })
            })?;
        }
    }
    let has_other_calls = tallies[MONITOR].system_calls > SWEEPS;
    ensure!(has_other_calls, "the payload's calls cannot be told apart");
    let figure = |core: usize| {
        let name = format!("monitor/dedicated/core-{core}");
        let mut acknowledged = log.acknowledged.clone();
        acknowledged.retain(|&(on, intid), _| on == core && !LINUXS_OWN.contains(&intid));
        let exits = acknowledged.values().sum();
        Figure::new(name, exits, "exits", Some(SWEEPS)).beside("sweeps", SWEEPS)
    };
    Ok((0..MONITOR).map(figure).collect())
}
