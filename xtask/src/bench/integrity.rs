//! What `kernel-integrity` costs on Debian's kernels, and how soon it finds a write.

mod stopwatch;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Machine, UNUSED_CALL, kernel_map, kernel_symbol};
use bartizan_pack::System;
use bartizan_process::progress;

use self::stopwatch::Stopwatch;
use super::Figure;

const KERNELS: [&str; 4] = ["6.1", "6.1-rt", "6.12", "6.12-rt"];
const CORE: u32 = 3;
/// The longest that the monitor sleeps: its period, or twice that if it is scheduled.
const SLEEP_US: u64 = 500_000;
const DEDICATED: &str = "core = 3\nperiod = '500ms'";
const SCHEDULED: &str = "every = '60min'\nperiod = '250ms'";
/// A reply that takes longer is late: the proxy's default time-out, less its interval.
const SLACK_US: u64 = 3_000_000 - 1_000_000;
const ROUNDS: u32 = 10;
/// Instructions for a KiB: 0.40 a byte.
const SWEEP_TARGET: u64 = 409;
const SPARE_KIB: u64 = 16 << 10;

/// What one boot shows. Times are microseconds, at 16 ns an instruction.
struct Run {
    checked_kib: u64,
    memory_kib: u64,
    /// In rising order.
    sweeps: Vec<u64>,
    slowest_finding: u64,
    /// From the end of one sweep to the start of the next.
    longest_pause: u64,
    mailbox_unread: u64,
}

impl Run {
    fn longest_sweep(&self) -> u64 {
        self.sweeps[self.sweeps.len() - 1]
    }

    fn cost(&self, name: &str) -> Figure {
        let per_kib = |microseconds: u64| microseconds * 1000 / 16 / self.checked_kib;
        let median = per_kib(self.sweeps[self.sweeps.len() / 2]);
        Figure::new(
            format!("integrity/{name}/sweep"),
            per_kib(self.longest_sweep()),
            "instructions/KiB",
            Some(SWEEP_TARGET),
        )
        .beside("median", median)
    }

    /// The pauses and orders are secret, so this is the worst of a sample. The target is the worst
    /// that can happen: the longest pause, and a page that is the first of one sweep and the last
    /// of the next. It has 1% of margin, since a sweep that is not timed can be the longest.
    fn latency(&self, name: &str, is_scheduled: bool) -> Figure {
        let name = format!("integrity/{name}/finding");
        let sweep = self.longest_sweep();
        let saved = self.sweeps[0].min(SLEEP_US / 2);
        let target = SLEEP_US - if is_scheduled { 0 } else { saved } + 2 * sweep;
        Figure::new(
            name,
            self.slowest_finding,
            "microseconds",
            Some(target * 101 / 100),
        )
        .beside("sweep", sweep)
        .beside("pause", self.longest_pause)
    }

    fn heartbeat(&self, name: &str) -> Figure {
        let name = format!("integrity/{name}/heartbeat");
        Figure::new(name, self.mailbox_unread, "microseconds", Some(SLACK_US))
            .beside("sweep", self.longest_sweep())
    }

    fn memory(&self, name: &str) -> Figure {
        let name = format!("integrity/{name}/memory");
        let target = self.checked_kib + SPARE_KIB;
        Figure::new(name, self.memory_kib, "KiB", Some(target)).beside("checked", self.checked_kib)
    }
}

pub fn measure() -> Result<Vec<Figure>> {
    let mut runs = Vec::new();
    for series in KERNELS {
        runs.push((series, run(series, DEDICATED, ROUNDS)?));
    }
    let scheduled = run("6.1", SCHEDULED, ROUNDS)?;
    let each =
        |figure: fn(&Run, &str) -> Figure| runs.iter().map(move |(name, run)| figure(run, name));
    let figures = (each(Run::cost).chain([scheduled.cost("scheduled")]))
        .chain(each(|run, name| run.latency(name, false)))
        .chain([scheduled.latency("scheduled", true)])
        .chain(each(Run::memory))
        .chain(each(Run::heartbeat))
        .chain([scheduled.heartbeat("scheduled")]);
    Ok(figures.collect())
}

/// The instructions in the cheapest sweep of an idle Linux 6.1.
pub fn sweep_instructions() -> Result<u64> {
    Ok(run("6.1", DEDICATED, 1)?.sweeps[0] * 1000 / 16)
}

fn run(series: &str, keys: &str, rounds: u32) -> Result<Run> {
    progress("Measuring", format!("sweeps of Linux {series}"));
    let text = format!(
        "board = 'qemu-virt'\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '256MiB'\n\
         cores = [0, 1, 2]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\n{keys}"
    );
    let options = Options {
        qemu_arguments: stopwatch::QEMU_ARGUMENTS
            .split(' ')
            .map(Into::into)
            .collect(),
        proxy_arguments: vec![
            "--timeout=1h".into(),
            "--max-check-age=1h".into(),
            "--run-timeout=1h".into(),
        ],
        ..Options::default()
    };
    let mut machine = Machine::new(Session::start(
        System::parse(&text, "bench.toml")?,
        &options,
    )?);
    machine.timeout = Duration::from_secs(600);
    machine.set_deadline(2 * machine.timeout);
    machine.wait_for_proxy("admitted")?;
    machine.run("until ip route | grep -q 10.0.2; do sleep 1; done")?;
    // Linux's instructions count too, and it tests its ciphers for some time after it has booted.
    // Of three cores, more than two and a half must be idle.
    machine.run(
        "until { cat /proc/uptime; sleep 2; cat /proc/uptime; } | xargs | \
         awk '{ exit ($4 - $2 < 2.5 * ($3 - $1)) }'; do :; done",
    )?;

    let kernel = Kernel::debian(series)?;
    let map = kernel_map(&kernel)?;
    let victim = kernel_symbol(machine.image(), &kernel, UNUSED_CALL)?;
    let monitor = machine.system().monitors().next().context("no monitor")?;
    let checked_kib = map.watched().size >> 10;
    let memory_kib = monitor.memory >> 10;

    let mut watch = Stopwatch::new(&mut machine, CORE)?;
    let mut sweeps = Vec::new();
    let mut slowest_finding = 0;
    let mut longest_pause = 0;
    watch.end_of_sweep()?;
    // The first round stops at every call, to learn where each is made.
    for round in 0..=rounds {
        if round == 1 {
            (sweeps, slowest_finding, longest_pause) = (Vec::new(), 0, 0);
        }
        // In any order, the worst moment for a write is just after the sweep has read that word.
        let began = watch.start_of_sweep()?;
        let written = watch.just_after_reading(victim)?;
        watch.flip_bit(victim)?;
        let ended = watch.end_of_sweep()?;
        sweeps.push(ended - began);

        let began = watch.start_of_sweep()?;
        longest_pause = longest_pause.max(began - ended);
        slowest_finding = slowest_finding.max(watch.finding(victim)? - written);
        watch.flip_bit(victim)?;
        sweeps.push(watch.end_of_sweep()? - began);
    }
    watch.start_of_sweep()?;
    let mailbox_unread = watch.longest_time_away_from_mailbox()?;
    drop(watch);

    let verdict = machine.wait_for_proxy("quarantined")?;
    ensure!(
        verdict.contains(&format!("address {victim:#x} ")),
        "{verdict}"
    );
    sweeps.sort_unstable();
    Ok(Run {
        checked_kib,
        memory_kib,
        sweeps,
        slowest_finding,
        longest_pause,
        mailbox_unread,
    })
}
