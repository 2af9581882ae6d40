//! `cargo xtask soak`: runs that are too long for the tests. Each fails at its first fault.

mod ethernet;
mod everything;
mod install;
mod integrity;
mod kernels;
mod modules;
mod own_root;
mod package;
mod scaling;
mod stressed;
mod update;
mod vendor_kernel;

use std::time::Instant;

use anyhow::{Context, Result};
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;
use clap::ValueEnum;

#[derive(clap::Args)]
pub struct Args {
    /// The soak [default: all]
    name: Option<Soak>,
    /// How many times to repeat its operation [default: its own number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// For `kernels`, `modules`, `ethernet` or `update`, one to try in place of them all, such as 6.18-rt, raspi4 or vendor. It can be repeated
    #[arg(long, value_name = "SERIES")]
    series: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Soak {
    /// Linux lends a core and takes it back, 1,000 times
    Scaling,
    /// Linux works while the hypervisor keeps moving its cores and pages
    Stressed,
    /// Twenty boots of Debian's kernels work for 30 minutes in all, with no alarm
    Integrity,
    /// Each kernel that Debian ships today works with no alarm, and is cut off for a flipped bit
    Kernels,
    /// Hundreds of modules are loaded in each of four kernels, and all match their files
    Modules,
    /// Each series of Debian's kernels drives a model of the Pi's Ethernet through its filter
    Ethernet,
    /// The exhaustive searches, with their greater bounds
    Interleavings,
    /// Scaling, paging, scheduled checks, policy reloads, attestation and traffic, for 30 minutes
    Everything,
    /// Debian's own root, initramfs and systemd, with the agent installed in them
    OwnRoot,
    /// That Debian boots from the Pi's card by SDMA and by PIO, writes, reboots and finds its data
    CardRoot,
    /// That Debian takes an update over the network
    OwnUpdate,
    /// A device takes update after update, and its power is cut 200 times, at random
    Update,
    /// The release archive and `cargo install --git` each run a system, with the same firmware
    Install,
    /// The proxy's Debian package passes lintian, and has the program that its units start
    Package,
    /// `cargo test`, twenty times in a row
    Tests,
    /// The tests, with their slow repeats on a second kernel or board, or at greater length
    Variants,
}

fn tests(rounds: u32, arguments: &[&str]) -> Result<()> {
    (1..=rounds).try_for_each(|round| {
        progress("Testing", format_args!("{round} of {rounds}"));
        command::shown(workspace::cargo("test").args(arguments))
    })
}

/// One search at a time, so that the largest bounds the memory.
fn interleavings(rounds: u32) -> Result<()> {
    let packages = ["domain-scaler", "hypervisor", "interleave", "model"];
    let packages = packages.map(|name| format!("--package=bartizan-{name}"));
    let filter = [
        "--lib",
        "--",
        "--ignored",
        "--nocapture",
        "--test-threads=1",
        "_at_depth",
    ];
    tests(
        rounds,
        &[&packages.each_ref().map(String::as_str)[..], &filter].concat(),
    )
}

pub fn run(args: &Args) -> Result<()> {
    let chosen = (args.name.as_ref()).map_or(Soak::value_variants(), std::slice::from_ref);
    for soak in chosen {
        let (usual, run): (_, &dyn Fn(u32) -> Result<()>) = match soak {
            Soak::Scaling => (scaling::ROUNDS, &scaling::run),
            Soak::Stressed => (stressed::ROUNDS, &stressed::run),
            Soak::Integrity => (integrity::ROUNDS, &integrity::run),
            Soak::Kernels => (1, &|rounds| kernels::run(rounds, &args.series)),
            Soak::Modules => (1, &|rounds| modules::run(rounds, &args.series)),
            Soak::Ethernet => (ethernet::ROUNDS, &|n| ethernet::run(n, &args.series)),
            Soak::Interleavings => (1, &interleavings),
            Soak::Everything => (everything::MINUTES, &everything::run),
            Soak::OwnRoot => (1, &own_root::run),
            Soak::CardRoot => (1, &own_root::card::run),
            Soak::OwnUpdate => (1, &own_root::update::run),
            Soak::Update => (update::ROUNDS, &|n| update::run(n, &args.series)),
            Soak::Install => (1, &install::run),
            Soak::Package => (1, &package::run),
            Soak::Tests => (20, &|rounds| tests(rounds, &[])),
            Soak::Variants => (1, &|rounds| {
                tests(rounds, &["--workspace", "--", "--include-ignored"])
            }),
        };
        let name = soak.to_possible_value().context("it has no name")?;
        let name = name.get_name();
        let rounds = args.rounds.unwrap_or(usual);
        let started = Instant::now();
        progress("Soaking", format!("{name}, {rounds} rounds"));
        run(rounds).with_context(|| format!("the soak `{name}` failed"))?;
        println!(
            "{name}: {rounds} rounds passed in {} s",
            started.elapsed().as_secs()
        );
    }
    Ok(())
}
