//! `cargo xtask bench`: runs benchmarks, and prints their figures beside their targets.

mod devices;
mod exceptions;
mod exits;
mod guest;
mod havc;
mod inside;
mod integrity;
mod latency;
mod levels;
mod linux;
mod linux_exits;
mod linux_loads;
mod measure;
mod monitor;
mod pager;
mod proxy;
mod remote;
mod scaling;
mod size;
mod sources;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

use crate::picture;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmark [default: all]
    name: Option<Benchmark>,
    /// Print a list of JSON objects in place of the table
    #[arg(long)]
    json: bool,
    /// Also draw the figures that stand beside others, as NAME.svg in this folder
    #[arg(long, value_name = "DIR")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Instructions for each kind of exit, beside no hypervisor and Xen
    Exits,
    /// lmbench's latencies, the boot and cyclictest, beside no hypervisor and Xen
    Linux,
    /// Instructions to measure the boot, on each board
    Boot,
    /// Exits, other than for its interrupts, that a busy Linux takes
    LinuxExits,
    /// EL2's share of all instructions under network, disk and hackbench load, beside Xen
    LinuxLoads,
    /// What the Pi's register filters cost
    Devices,
    /// Moving a core between domains
    Scaling,
    /// Instructions for an access check, and the caches' hit rates
    Havc,
    /// Faults, interrupt latency and hackbench in a paged domain
    Pager,
    /// An RTOS's worst interrupt latency while Linux does its worst, beside Xen
    Latency,
    /// What a sweep of a kernel costs, and how soon it finds a write
    Integrity,
    /// What a dedicated or scheduled monitor takes from Linux
    Monitor,
    /// What measuring a file costs, and how fast a list is replayed
    Measure,
    /// Fleets of up to fifty thousand devices, the time to a cut, and throughput through the kernel gate
    Proxy,
    /// The bytes a day that a device costs in a tunnel, and the time to a cut, for each profile
    Remote,
    /// The lines and bytes that run at EL2
    Size,
}

/// One result.
#[derive(Serialize)]
struct Figure {
    name: String,
    value: u64,
    unit: &'static str,
    /// The most that `value` should be, if it has a limit.
    target: Option<u64>,
    /// False only if `value` is over the target.
    met: bool,
    /// Other numbers from the same run that put `value` in its place.
    beside: BTreeMap<&'static str, u64>,
}

impl Figure {
    fn new(name: String, value: u64, unit: &'static str, target: Option<u64>) -> Self {
        Self {
            name,
            value,
            unit,
            target,
            met: target.is_none_or(|target| value <= target),
            beside: BTreeMap::new(),
        }
    }

    fn beside(mut self, name: &'static str, value: u64) -> Self {
        self.beside.insert(name, value);
        self
    }
}

pub fn run(args: &Args) -> Result<()> {
    let chosen = (args.name.as_ref()).map_or(Benchmark::value_variants(), std::slice::from_ref);
    let mut all = Vec::new();
    for benchmark in chosen {
        let figures = match benchmark {
            Benchmark::Exits => exits::measure()?,
            Benchmark::Linux => linux::measure()?,
            Benchmark::Boot => linux::measure_boot()?,
            Benchmark::Devices => devices::measure()?,
            Benchmark::Size => size::measure()?,
            Benchmark::LinuxExits => linux_exits::measure()?,
            Benchmark::LinuxLoads => linux_loads::measure()?,
            Benchmark::Scaling => scaling::measure()?,
            Benchmark::Havc => havc::measure()?,
            Benchmark::Pager => pager::measure()?,
            Benchmark::Latency => latency::measure()?,
            Benchmark::Integrity => integrity::measure()?,
            Benchmark::Monitor => monitor::measure()?,
            Benchmark::Measure => measure::measure()?,
            Benchmark::Proxy => proxy::measure()?,
            Benchmark::Remote => remote::measure()?,
        };
        if !args.json {
            for alike in figures.chunk_by(|one, next| {
                one.unit == next.unit && one.beside.keys().eq(next.beside.keys())
            }) {
                println!("{}", table(alike));
            }
        }
        if let Some((folder, name)) = args.plot.as_ref().zip(benchmark.to_possible_value()) {
            let path = folder.join(name.get_name()).with_extension("svg");
            (fs::create_dir_all(folder).and_then(|()| {
                bartizan_files::replace(&path, plot(&figures), bartizan_files::SHARED)
            }))
            .with_context(|| format!("cannot write {}", path.display()))?;
        }
        all.extend(figures);
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&all)?);
    }
    Ok(())
}

fn plot(figures: &[Figure]) -> String {
    let compared = Vec::from_iter(figures.iter().filter(|figure| !figure.beside.is_empty()));
    let mut units = Vec::from_iter(compared.iter().map(|figure| figure.unit));
    units.dedup();
    let groups = compared.iter().map(|figure| {
        let others = figure.beside.iter().map(|(&name, &value)| (name, value));
        (
            figure.name.as_str(),
            others.chain([("bartizan", figure.value)]).collect(),
        )
    });
    let title = format!("In {}; each group has its own scale", units.join(", then "));
    picture::bars(&title, &Vec::from_iter(groups))
}

fn median(mut values: Vec<u64>) -> u64 {
    values.sort_unstable();
    values[values.len() / 2]
}

/// Lays out figures that share a unit and what they stand beside.
fn table(figures: &[Figure]) -> String {
    let Some(first) = figures.first() else {
        return String::new();
    };
    let mut text = format!("{:<34}", first.unit);
    for heading in first.beside.keys().chain(&["bartizan", "target"]) {
        text += &format!("{heading:>15}");
    }
    for figure in figures {
        text += &format!("\n{:<34}", figure.name);
        for value in figure.beside.values().chain([&figure.value]) {
            text += &format!("{value:>15}");
        }
        if let Some(target) = figure.target {
            text += &format!(
                "{target:>15}  {}",
                if figure.met { "met" } else { "MISSED" }
            );
        }
    }
    text + "\n"
}
