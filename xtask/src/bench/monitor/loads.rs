//! The paper's experiments: three parallel loads on all four cores, beside a monitor.
//!
//! QEMU runs the cores in turn, on one clock that counts the instructions of all. It holds that clock
//! to the host's, so that the real proxy's waits are the guest's too.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::Machine;
use bartizan_initramfs::{File, Initramfs};
use bartizan_pack::System;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use crate::bench::guest::numbers;
use crate::bench::{Figure, integrity};

const LOADS: [&str; 3] = ["cpu", "memory", "barrier"];
const THREADS: u32 = 4;
/// Milliseconds from a run's end to the next one's start.
const INTERVALS: [u64; 5] = [0, 100, 200, 500, 1000];
/// The most that the first two loads should lose at 100 ms, beyond the check itself.
const TARGET: u64 = 20;
const NANOSECONDS_AN_INSTRUCTION: u64 = 16;
const QEMU: [&str; 4] = [
    "-icount",
    "shift=4,align=on",
    // A turn is the time to the next timer over the number of cores, so spare ones, which are never
    // started, keep the turns short and even.
    "-smp",
    "16",
];
/// The least that is measured, and the fewest runs in it.
const WINDOW: Duration = Duration::from_secs(5);
const RUNS: u64 = 4;
const RUN: &str = "a run of monitor 0 took ";

#[derive(Clone, Copy)]
enum Monitor {
    Absent,
    /// It never rests.
    Dedicated,
    Every(u64),
}

/// What happened between two of a load's reports.
#[derive(Default)]
struct Window {
    steps: u64,
    /// The instructions in each. It is exact only with no monitor, which would share the clock.
    step: u64,
    microseconds: u64,
    runs: u64,
    /// From START to END, for all the runs together.
    run_milliseconds: u64,
}

impl Window {
    /// What these instructions come to, in thousandths of the `best` window's in the same time.
    fn share(&self, instructions: u64, best: &Self) -> u64 {
        let rate = |instructions, window: &Self| instructions as f64 / window.microseconds as f64;
        (1000.0 * rate(instructions, self) / rate(best.steps * best.step, best)).round() as u64
    }

    fn loss(&self, best: &Self) -> u64 {
        1000_u64.saturating_sub(self.share(self.steps * best.step, best))
    }

    fn run_time(&self, name: String) -> Figure {
        Figure::new(
            name,
            self.run_milliseconds / self.runs,
            "milliseconds",
            None,
        )
    }
}

pub fn measure() -> Result<Vec<Figure>> {
    let check = integrity::sweep_instructions()?;
    let alone = under_each_load(&mut boot(Monitor::Absent)?, false)?;
    let dedicated = under_each_load(&mut boot(Monitor::Dedicated)?, false)?;
    let lost = |name, value, target| Figure::new(name, value, "thousandths", target);
    let mut totals = Vec::new();
    let mut excesses = Vec::new();
    let mut times = Vec::new();
    for (load, best) in LOADS.iter().zip(&alone) {
        let own = best.steps * best.step * NANOSECONDS_AN_INSTRUCTION / best.microseconds;
        totals.push(lost(format!("monitor/unwatched/{load}/share"), own, None));
    }
    for ((load, window), best) in LOADS.iter().zip(dedicated).zip(&alone) {
        totals.push(lost(
            format!("monitor/loss/{load}/dedicated"),
            window.loss(best),
            None,
        ));
    }
    for every in INTERVALS {
        let mut machine = boot(Monitor::Every(every))?;
        for ((load, window), best) in LOADS
            .iter()
            .zip(under_each_load(&mut machine, true)?)
            .zip(&alone)
        {
            let name = |figure| format!("monitor/{figure}/{load}/{every}ms");
            let loss = window.loss(best);
            let own = window.share(window.runs * check, best);
            ensure!(
                own <= loss + 10,
                "a check cannot cost {own} thousandths if {loss} are lost"
            );
            let target = (every == 100 && *load != "barrier").then_some(TARGET);
            totals.push(lost(name("loss"), loss, None));
            excesses
                .push(lost(name("beyond"), loss.saturating_sub(own), target).beside("check", own));
            times.push(window.run_time(name("run")));
        }
        times.push(watch_runs(&mut machine)?.run_time(format!("monitor/run/idle/{every}ms")));
    }
    Ok([totals, times, excesses].into_iter().flatten().collect())
}

fn boot(monitor: Monitor) -> Result<Machine> {
    let table = "[monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'";
    // The monitor's own runs are put off, so that the proxy hears of every check.
    let (what, cores, table) = match monitor {
        Monitor::Absent => ("no monitor".into(), "0-3", String::new()),
        Monitor::Dedicated => (
            "a dedicated monitor".into(),
            "0-2",
            format!("{table}\ncore = 3\nperiod = '1ms'"),
        ),
        Monitor::Every(ms) => (
            format!("a run every {ms} ms"),
            "0-3",
            format!("{table}\nevery = '{ms}ms'\nperiod = '60min'"),
        ),
    };
    progress("Measuring", format!("the loads with {what}"));
    // Linux would go on testing its ciphers for long after it has booted.
    let text = format!(
        "board = 'qemu-virt'\ngic = 3\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\n\
         cores = '{cores}'\ncmdline = 'cryptomgr.notests'\n{table}"
    );
    let program = File::program(
        "/bin/loads",
        fs::read(workspace::build("bartizan-loads", "loads")?)?,
    );
    let proxy = [
        "--log-runs",
        "--timeout=1h",
        "--max-check-age=1h",
        "--run-timeout=1h",
    ];
    let mut options = Options {
        qemu_arguments: QEMU.map(Into::into).into(),
        proxy_arguments: proxy.map(Into::into).into(),
        ..Options::default()
    };
    let edit = move |initramfs: &mut Initramfs| initramfs.files.push(program.clone());
    options.sources.edits.push(Arc::new(edit));
    let system = System::parse(&text, "bench.toml")?;
    let mut machine = Machine::new(Session::start(system, &options)?);
    machine.timeout = Duration::from_secs(600);
    machine.wait_for_shell()?;
    if !table.is_empty() {
        machine.wait_for_proxy("admitted")?;
    }
    Ok(machine)
}

fn under_each_load(machine: &mut Machine, has_runs: bool) -> Result<Vec<Window>> {
    let mut windows = Vec::new();
    for load in LOADS {
        machine.launch(&format!("loads {load} {THREADS}"))?;
        let [step] = numbers(&machine.expect("step ")?, "step ")?;
        let window = steady_window(machine, step / NANOSECONDS_AN_INSTRUCTION, has_runs);
        windows.push(window.with_context(|| format!("under {load}"))?);
        machine.send("end\n")?;
    }
    Ok(windows)
}

/// The first window in which the guest's clock kept to the host's. It runs fast after it has lagged.
fn steady_window(machine: &mut Machine, step: u64, has_runs: bool) -> Result<Window> {
    let pass_time = |machine: &mut Machine| {
        if has_runs {
            watch_runs(machine)
        } else {
            let end = Instant::now() + WINDOW;
            machine.wait_until("time to pass", |_| {
                (Instant::now() > end).then(Window::default)
            })
        }
    };
    let report = |machine: &mut Machine| -> Result<([u64; 2], Instant)> {
        machine.send("\n")?;
        Ok((numbers(&machine.expect("work ")?, "work ")?, Instant::now()))
    };
    pass_time(machine)?;
    for _ in 0..20 {
        let ([steps, microseconds], began) = report(machine)?;
        let mut window = pass_time(machine)?;
        let (after, ended) = report(machine)?;
        (window.steps, window.step) = (after[0] - steps, step);
        window.microseconds = after[1] - microseconds;
        let host = (ended - began).as_micros() as u64;
        if host.abs_diff(window.microseconds) < host / 50 {
            return Ok(window);
        }
    }
    bail!("this host cannot keep QEMU to {NANOSECONDS_AN_INSTRUCTION} ns an instruction")
}

/// Returns just after an END.
fn watch_runs(machine: &mut Machine) -> Result<Window> {
    let times = |log: &str| -> Vec<u64> {
        let time = |line: &str| line.split_once(RUN)?.1.strip_suffix(" ms")?.parse().ok();
        log.lines().filter_map(time).collect()
    };
    let end = Instant::now() + WINDOW;
    let earlier = times(machine.proxy_log()).len();
    let mut window = Window::default();
    while window.runs < RUNS || Instant::now() < end {
        let next = earlier + window.runs as usize;
        window.run_milliseconds +=
            machine.wait_until("a run", |seen| times(seen.proxy()).get(next).copied())?;
        window.runs += 1;
    }
    Ok(window)
}
