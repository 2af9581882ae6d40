//! `iperf3` between two hosts on a bridge, in turn with no filter or table at all and through the gate.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use bartizan_fetch::host;
use bartizan_harness::namespace::{self, ip, nft, tc};
use bartizan_harness::proxy::eventually;
use bartizan_process::cleanup::Group;
use bartizan_process::{command, progress};
use serde_json::Value;

/// One run differs from the next by a tenth on a shared host, so there are many short pairs.
const PAIRS: usize = 60;
const SECONDS: &str = "1";

/// `iperf3` in the namespace of that `end`, on a core of its own.
fn iperf(end: &str, core: &str) -> Result<Command> {
    let tool = host::tool("iperf3", "iperf3")?;
    let mut command = Command::new("ip");
    command
        .args(["netns", "exec", end, "taskset", "-c", core])
        .arg(tool.get_program());
    command.envs(
        tool.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    Ok(command)
}

/// Each pair's megabits a second, plain and gated.
pub fn measure() -> Result<Vec<[u64; 2]>> {
    progress("Measuring", "throughput");
    // The names of namespaces are kept there.
    command::output(Command::new("mount").args(["-t", "tmpfs", "none", "/run"]))?;
    namespace::bridge(&["probe", "uplink"])?;
    for (end, host) in [("probe", 1), ("uplink", 2)] {
        ip(&format!(
            "netns add {end}; link set {end}-end netns {end}; -n {end} address add 10.0.0.{host}/24 dev {end}-end;
             -n {end} link set {end}-end up"
        ))?;
    }
    let group = Group::new()?;
    group.spawn(
        iperf("uplink", "0")?
            .arg("--server")
            .stdin(Stdio::null())
            .stdout(Stdio::null()),
    )?;
    let rate = || {
        eventually("iperf3", || {
            let output = iperf("probe", "1")?
                .args(["--client", "10.0.0.2", "--json", "--time", SECONDS])
                .output()?;
            let report: Value =
                serde_json::from_slice(&output.stdout).context("iperf3 gave no report")?;
            Ok(report["end"]["sum_received"]["bits_per_second"]
                .as_f64()
                .map(|bits| (bits / 1e6) as u64))
        })
    };

    let plain = || {
        nft("flush ruleset")?;
        // The first pair finds no qdisc to delete.
        tc("qdisc replace dev probe clsact")?;
        tc("qdisc delete dev probe clsact")?;
        rate()
    };
    let gated = || {
        let (mut proxy, identity) = super::proxy("")?;
        proxy.start()?;
        let _device = proxy.boot(&identity)?;
        proxy.expect("admitted")?;
        rate()
    };
    let pair = |number: usize| match number % 2 {
        0 => Ok([plain()?, gated()?]),
        _ => gated().and_then(|gated| Ok([plain()?, gated])),
    };
    (0..PAIRS).map(pair).collect()
}
