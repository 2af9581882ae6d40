//! What access control costs in the real firmware, and how often its caches hit.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::Machine;
use bartizan_pack::{Board, System};
use bartizan_process::progress;
use bartizan_workspace as workspace;
use object::{Object, ObjectSymbol};

use super::Figure;
use super::guest::{self, COUNTING};

const SIZES: [u32; 4] = [32, 64, 128, 256];
/// The benchmark's policy has a rule for each pair of this many sources and targets.
const TYPES: usize = 100;

/// What Linux does in the running system: manage a sandbox, and talk to it.
const WORKLOAD: &str = "bartizan-agent domain start sandbox; c=/dev/bartizan/channel.sandbox; \
    for i in $(seq 100); do echo count > $c; head -n 1 $c; done > /dev/null; \
    bartizan-agent domain list; bartizan-agent domain stop sandbox";

pub fn measure() -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::write(folder.join("bench.te"), policy(folder)?)?;
    let count = |name: &str, value, target| {
        Figure::new(format!("havc/{name}"), value, "instructions", target)
    };

    progress("Measuring", "a hit, an insert and a miss");
    let [hit, insert, check] = trace(folder)?;
    let cached = run(folder, 256, "time-ring; policy time-miss", &COUNTING)?;
    let uncached = run(folder, 0, "time-ring", &COUNTING)?;
    let doorbell = measured(&cached, "ring")?;
    let mut figures = vec![
        count("hit", hit, Some(14)),
        count("insert", insert, Some(35)),
        count("miss", hit + measured(&cached, "miss")?, None),
        count("doorbell/cached", doorbell, None),
        count("doorbell/uncached", measured(&uncached, "ring")?, None),
        count("doorbell/check", check + hit, None),
    ];

    let rate = |name: String, part: u64, whole| {
        Figure::new(
            format!("havc/{name}"),
            part * 1000 / whole,
            "thousandths",
            None,
        )
    };
    figures.push(rate("doorbell/check-share".into(), check + hit, doorbell));
    for entries in SIZES {
        progress("Measuring", format!("hit rates with {entries} entries"));
        let [hits, misses] = running_system(entries)?;
        figures.push(rate(
            format!("hits/{entries}/running-system"),
            hits,
            hits + misses,
        ));
        let console = run(folder, entries, "traces", &[])?;
        let questions = measured(&console, "questions")?;
        for trace in ["uniform", "skewed"] {
            let hits = questions.saturating_sub(measured(&console, trace)?);
            figures.push(rate(
                format!("hits/{entries}/1000-keys-{trace}"),
                hits,
                questions,
            ));
        }
    }
    Ok(figures)
}

/// A guest that runs `commands`, with a channel to a sandbox that never runs.
fn system(folder: &Path, commands: &str, policy: &str) -> Result<System> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let guest = format!("kernel = {guest:?}\nmemory = '4MiB'");
    let text = format!(
        "board = 'qemu-virt'\ncores = 1\n\
         [domain.base]\n{guest}\nrole = 'base'\ncores = [0]\ncmdline = 'policy {commands}; off'\n\
         [domain.idle]\n{guest}\n[channel.link]\nbetween = ['base', 'idle']\n[policy]\n{policy}"
    );
    Ok(System::parse(&text, folder.join("bench.toml"))?)
}

/// That system's own policy, and 10,000 rules more.
fn policy(folder: &Path) -> Result<String> {
    let mut text = system(folder, "", "")?.policy().text().to_owned();
    text += "class thing class thing { decide use } allow base_t hypervisor_t:thing decide;\n";
    for source in 0..TYPES {
        text += &format!("type s{source}; type t{source};\n");
        text.extend((0..TYPES).map(|target| format!("allow s{source} t{target}:thing use;\n")));
    }
    Ok(text)
}

fn run(folder: &Path, entries: u32, commands: &str, qemu: &[&str]) -> Result<String> {
    let system = system(
        folder,
        commands,
        &format!("file = 'bench.te'\ncache = {entries}"),
    )?;
    let mut machine = guest::start(system, qemu)?;
    machine.wait_for_exit()?;
    Ok(machine.console().to_owned())
}

fn measured(console: &str, name: &str) -> Result<u64> {
    guest::number(console, &format!("measured {name} "))
}

/// The most instructions that a call of each of three functions executed in itself: the lookup, the
/// insert, and the rest of a doorbell's check. A hit is the longest way through the lookup.
fn trace(folder: &Path) -> Result<[u64; 3]> {
    let elf = fs::read(workspace::build("bartizan-qemu-virt", "qemu-virt-gicv2")?)?;
    let elf = object::File::parse(&*elf)?;
    let function = |module: &str, name: &str| -> Result<Range<u64>> {
        let is_it = |symbol: &&str| symbol.contains(module) && symbol.contains(name);
        let found = Vec::from_iter(
            elf.symbols()
                .filter(|s| s.name().ok().filter(is_it).is_some()),
        );
        ensure!(
            found.len() == 1,
            "the hypervisor has {} functions called {name}",
            found.len()
        );
        Ok(found[0].address()..found[0].address() + found[0].size())
    };
    let functions = [
        function("bartizan_havc", "6search")?,
        function("bartizan_havc", "6insert")?,
        function("bartizan_hypervisor", "10may_notify")?,
    ];
    let ranges = functions
        .each_ref()
        .map(|range| format!("{:#x}..{:#x}", range.start, range.end - 1));
    let log = folder.join("trace");
    let ranges = ranges.join(",");
    let log_name = log.to_string_lossy();
    let qemu = [
        "-accel",
        "tcg,one-insn-per-tb=on",
        "-d",
        "exec,nochain",
        "-dfilter",
        &ranges,
        "-D",
        &log_name,
    ];
    run(folder, 256, "time-ring; policy time-miss", &qemu)?;

    // A line is `Trace CORE: HOST [BASE/PC/FLAGS/FLAGS]`, or else says that the last did not run.
    let mut executed = Vec::new();
    for line in fs::read_to_string(&log)?.lines() {
        match line.split('/').nth(1).filter(|_| line.starts_with("Trace")) {
            Some(pc) => executed.push(u64::from_str_radix(pc, 16)?),
            None => drop(executed.pop()),
        }
    }
    Ok(functions.map(|function| {
        let own = Vec::from_iter(executed.iter().filter(|pc| function.contains(pc)));
        let calls = own.chunk_by(|_, &&next| next != function.start);
        calls
            .map(|call| call.len() as u64)
            .max()
            .unwrap_or(u64::MAX)
    }))
}

/// The hits and misses of all cores of the default system, from boot to the end of [`WORKLOAD`].
fn running_system(entries: u32) -> Result<[u64; 2]> {
    let text = Board::find("qemu-virt")?.default_system;
    let system = System::parse(
        &format!("{text}\n[policy]\ncache = {entries}"),
        "bench.toml",
    )?;
    let mut machine = Machine::new(Session::start(system, &Options::default())?);
    machine.wait_for_shell()?;
    machine.run(WORKLOAD)?;
    let status = machine.run("bartizan-agent policy status")?;
    let mut totals = [0; 2];
    for line in status.lines() {
        let numbers: Result<Vec<u64>, _> = line.split_whitespace().map(str::parse).collect();
        if let Ok([_, hits, misses, _]) = numbers.as_deref() {
            totals = [totals[0] + hits, totals[1] + misses];
        }
    }
    ensure!(totals[1] > 0, "there are no counters in:\n{status}");
    Ok(totals)
}
