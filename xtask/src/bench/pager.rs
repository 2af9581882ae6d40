//! What paging costs a guest, with and without the crypto extension.

use anyhow::Result;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{count_instructions, number};

/// The pages that the hackbench load writes.
const PAGES: u64 = 45;
/// The fewest of them that the paper's Table 3 has resident.
const FEWEST: u64 = 34;
const LATENCY_TARGET: u64 = 1000;
const SLOWDOWN_TARGET: u64 = 15;

/// Whether the extension is used, and the worst fault's targets with the default primitives.
const CPUS: [(&str, bool, [u64; 2]); 2] = [
    ("crypto", true, [55_000; 2]),
    ("plain", false, [65_000, 110_000]),
];

pub fn measure() -> Result<Vec<Figure>> {
    let mut faults = Vec::new();
    let mut latencies = Vec::new();
    let mut table = Vec::new();
    for (cpu, extension, targets) in CPUS {
        for (mode, target) in ["hashed", "sealed"].into_iter().zip(targets) {
            progress("Measuring", format!("{mode} pages, {cpu}"));
            let keys = format!("mode = '{mode}', crypto_extension = {extension}");
            let console = run(FEWEST, &keys, "time-faults; paging time-interrupts 400")?;
            let figure = |what: &str, label, target| -> Result<Figure> {
                let name = format!("pager/{cpu}/{mode}/{what}");
                let value = number(&console, label)?;
                Ok(Figure::new(name, value, "instructions", Some(target)))
            };
            faults.push(figure("fault", "worst fault ", target)?);
            latencies.push(figure("interrupt", "worst latency ", LATENCY_TARGET)?);
        }
    }
    for primitive in ["blake2b", "sha-256"] {
        let keys = format!("mode = 'hashed', primitive = '{primitive}', crypto_extension = false");
        let value = number(&run(FEWEST, &keys, "time-faults")?, "worst fault ")?;
        let name = format!("pager/plain/{primitive}/fault");
        faults.push(Figure::new(name, value, "instructions", None));
    }

    progress("Measuring", "hackbench");
    let resident = number(&run(PAGES, "mode = 'hashed'", "hackbench")?, "hackbench ")?;
    let mut row = |name: &str, frames, keys: &str, has_target: bool| -> Result<()> {
        let console = run(frames, keys, "hackbench")?;
        let name = format!("pager/{name}/{frames}");
        let cost = number(&console, "hackbench ")?;
        let target = has_target.then_some(100 * SLOWDOWN_TARGET);
        let percent = (100 * cost).div_ceil(resident);
        let figure = Figure::new(name, percent, "percent of all resident", target);
        let figure = figure.beside("faults", number(&console, "faults ")?);
        table.push(figure.beside("instructions", cost));
        Ok(())
    };
    for frames in (FEWEST..=PAGES).rev() {
        row(
            "hackbench/hashed",
            frames,
            "mode = 'hashed'",
            frames == FEWEST,
        )?;
    }
    for (name, keys, has_target) in [
        ("sealed", "mode = 'sealed'", true),
        ("hashed-lru", "mode = 'hashed', policy = 'lru'", false),
        (
            "hashed-plain",
            "mode = 'hashed', crypto_extension = false",
            false,
        ),
        (
            "sealed-plain",
            "mode = 'sealed', crypto_extension = false",
            false,
        ),
    ] {
        row(&format!("hackbench/{name}"), FEWEST, keys, has_target)?;
    }
    Ok([faults, latencies, table].into_iter().flatten().collect())
}

/// Runs the test guest's `paging` commands, with its program pinned beside that many `frames`.
fn run(frames: u64, keys: &str, commands: &str) -> Result<String> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let local = (1 << 20) + frames * 4096;
    count_instructions(&format!(
        "board = 'qemu-virt'\ncores = 2\n\
         [domain.bench]\nkernel = {guest:?}\nmemory = '4MiB'\ncores = [1]\n\
         cmdline = 'paging frequency; paging {commands}; off'\n\
         paging = {{ local = {local}, pin = [{{ address = 0x4000_0000, size = '1MiB' }}], {keys} }}"
    ))
}
