//! Healthy kernels do all that most resembles tampering, and `kernel-integrity` must stay silent.
//!
//! Each round is a boot with a slide of its own. It ends with one real fault, so that silence cannot
//! come from a monitor that has lost its way.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::workload::{self, HOOKS, ORDINARY};
use bartizan_harness::{Boot, Machine, kernel_map, watched_address};
use bartizan_process::progress;

pub const ROUNDS: u32 = 20;
/// Of work in each round: three times as long as the slowest check waits.
const SECONDS: u32 = 90;
const TIMEOUT: Duration = Duration::from_secs(600);

const KERNELS: [&str; 4] = ["6.1", "6.12-rt", "6.12", "6.1-rt"];
/// The CPU, the GIC, the monitor's keys and the further jobs that those allow. Twenty rounds try
/// each with each kernel.
const SETUPS: [(&str, u32, &str, &str); 5] = [
    ("cortex-a72", 2, "core = 3", HOOKS),
    ("cortex-a72", 2, "core = 3", ""),
    ("max", 3, "core = 3", HOOKS),
    ("cortex-a53", 3, "every = '200ms'", HOOKS),
    ("max", 3, "every = '200ms'", ""),
];

pub fn run(rounds: u32) -> Result<()> {
    let pairs = KERNELS.iter().cycle().zip(SETUPS.iter().cycle());
    for (round, (series, &(cpu, gic, place, hooks))) in (1..=rounds).zip(pairs) {
        let jobs = format!("{ORDINARY} {hooks}");
        progress("Round", format!("{round}: {series} on {cpu}, {place}"));
        let permission = if hooks.is_empty() { "forbid" } else { "allow" };
        let system = format!(
            "[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '512MiB'\n\
             cores = [0, 1, 2]\n\
             [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\n{place}\n\
             period = '100ms'\nfunction_tracing = '{permission}'\nkprobes = '{permission}'"
        );
        let boot = Boot::new(&system).gic(gic).cpu(cpu).long_timeouts().quiet();
        let boot = boot.initramfs(workload::equipment()?);
        let mut machine = boot.deadline(2 * TIMEOUT.as_secs()).start()?;
        machine.timeout = TIMEOUT;
        (work(&mut machine, SECONDS, &jobs).and_then(|()| confirm(&mut machine, series)))
            .with_context(|| format!("in round {round}:\n{}", machine.transcript().tail(60)))?;
    }
    Ok(())
}

/// Waits for admission, and does `jobs` for that time with no alarm.
pub fn work(machine: &mut Machine, seconds: u32, jobs: &str) -> Result<()> {
    machine.wait_for_proxy("admitted")?;
    workload::run_for(machine, seconds, jobs)?;
    let transcript = machine.transcript();
    let mut lines = transcript
        .console()
        .lines()
        .chain(transcript.proxy().lines());
    let is_alarm = |line: &&str| {
        ["finding: ", "notice: ", "quarantined"]
            .iter()
            .any(|word| line.contains(word))
    };
    let alarm = lines.find(is_alarm);
    ensure!(
        alarm.is_none(),
        "a false alarm: {}",
        alarm.unwrap_or_default()
    );
    Ok(())
}

/// Makes the first page of code writable. The finding must give Linux's own address for it.
fn confirm(machine: &mut Machine, series: &str) -> Result<()> {
    const TABLE: u64 = 0b11;
    const ADDRESS: u64 = (1 << 48) - 4096;
    const READ_ONLY_BIT: u32 = 7;
    let map = kernel_map(&Kernel::debian(series)?)?;
    let text = watched_address(machine, &map)?;
    let linux = machine.image().contents("linux").context("no Linux")?;
    let mut table = linux.kernel.start + map.watched().end();

    let width = 64 - (machine.pause()?.register(0, "TCR_EL1")? >> 16 & 63);
    let mut at = table;
    for shift in (12..width as u32).step_by(9).rev() {
        at = table + 8 * ((text % (1 << width)) >> shift & 511);
        let entry = u64::from_le_bytes(machine.read_memory(at, 8)?[..].try_into()?);
        if entry & TABLE != TABLE {
            break;
        }
        table = entry & ADDRESS;
    }
    machine.flip_bit(at, READ_ONLY_BIT)?;
    let verdict = machine.wait_for_proxy("quarantined")?;
    let expected = format!("a kernel mapping changed, address {text:#x} ");
    ensure!(
        verdict.contains(&expected),
        "Linux is at {text:#x}, but: {verdict}"
    );
    Ok(())
}
