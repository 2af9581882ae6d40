//! Each series of Debian's kernels drives the model of the Pi's Ethernet controller through its
//! filter with no refusal, and is then cut off for aiming it at the monitor.

use anyhow::{Context, Result};
use bartizan_harness::genet;
use bartizan_process::progress;

pub const ROUNDS: u32 = 5;
const SERIES: [&str; 5] = ["5.10", "6.1", "6.12", "stable-backports", "unstable"];

/// Tries the series `named`, or else all.
pub fn run(rounds: u32, named: &[String]) -> Result<()> {
    let names = match named {
        [] => SERIES.map(String::from).to_vec(),
        _ => named.to_vec(),
    };
    for name in names {
        progress("Driving", &name);
        let release = try_series(&name, rounds).with_context(|| format!("with {name}"))?;
        println!("{name}: {release} passed");
    }
    Ok(())
}

/// Returns its release.
fn try_series(series: &str, rounds: u32) -> Result<String> {
    let mut linux = genet::boot(series)?.deadline(600).start()?;
    genet::carry_traffic(&mut linux, rounds)?;
    let release = linux.run("uname -r")?;
    genet::aim_at_others(&mut linux)?;
    Ok(release)
}
