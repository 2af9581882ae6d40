//! A busy, watched Linux lends a core and takes it back, again and again.
//!
//! In each round the sandbox must work on from where it was, and Linux must then run on the core.

use anyhow::{Context, Result, ensure};
use bartizan_harness::{Boot, Machine};
use bartizan_process::progress;

pub const ROUNDS: u32 = 1000;
/// How many rounds one shell command makes.
const BATCH: u32 = 10;

const SYSTEM: &str = "
[domain.linux]
role = 'base'
kernel = 'debian:6.1'
memory = '256MiB'
cores = [0, 1, 2]
[monitor.kernel]
payload = 'kernel-integrity'
watch = 'linux'
core = 3
[domain.sandbox]
kernel = 'sample:sandbox'
memory = '4MiB'
[channel.sandbox]
between = ['linux', 'sandbox']";

/// Starts the load, and defines one round on the core `$1`, which prints only if it fails.
pub const SETUP: &str = r#"
(sh -c 'while :; do cat /proc/stat >/dev/null; done' & renice 10 $!)
exec 3<>/dev/bartizan/channel.sandbox
last=0
round() {
    bartizan-agent domain start sandbox --core $1 >/dev/null || return
    echo count >&3 && read -r count <&3
    [ $count -gt $last ] || { echo "the count went from $last to $count"; return 1; }
    last=$count
    bartizan-agent domain stop sandbox >/dev/null || return
    taskset $((1 << $1)) grep -qx 0-2 /sys/devices/system/cpu/online ||
        { echo "a core is lost"; return 1; }
}"#;

pub fn run(rounds: u32) -> Result<()> {
    let boot = Boot::new(SYSTEM).long_timeouts().quiet();
    let mut machine = boot.deadline(600 + 10 * u64::from(rounds)).start()?;
    machine.wait_for_proxy("admitted")?;
    machine.run(SETUP)?;

    for first in (1..=rounds).step_by(BATCH as usize) {
        let last = rounds.min(first.saturating_add(BATCH - 1));
        let batch = Vec::from_iter((first..=last).map(|round| format!("round {}", 1 + round % 2)));
        (machine
            .run(&batch.join(" && "))
            .and_then(|_| check_health(&mut machine)))
        .with_context(|| format!("in rounds {first} to {last}"))?;
        if last.is_multiple_of(10 * BATCH) {
            progress("Soaked", format!("{last} of {rounds}"));
        }
    }
    Ok(())
}

pub fn check_health(machine: &mut Machine) -> Result<()> {
    let complaints = machine
        .shell("dmesg -c | grep -E 'rcu.*(stall|starved)|WARNING|BUG'")?
        .text;
    ensure!(complaints.is_empty(), "Linux complains:\n{complaints}");
    let boots = machine.console().matches("[sandbox] ready").count();
    ensure!(boots == 1, "the sandbox has booted {boots} times");
    let log = machine.proxy_log();
    let cut_off = log.contains("quarantined") || log.contains("unreachable");
    ensure!(!cut_off, "the proxy shut its gate:\n{log}");
    Ok(())
}
