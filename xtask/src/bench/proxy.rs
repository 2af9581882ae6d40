//! The proxy and its kernel gate, in network namespaces of their own.

mod crowd;
mod throughput;

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result};
use bartizan_abi::identity::Identity;
use bartizan_fakes::device::Simulated;
use bartizan_fakes::wire::{End, ethernet};
use bartizan_fetch::host;
use bartizan_harness::namespace;
use bartizan_harness::proxy::Proxy;
use bartizan_process::{command, progress};

use self::crowd::{Crowd, PER_TRUNK};
use super::{Figure, inside, median};

/// How many devices, and for how many seconds.
const FLEETS: [(usize, u64); 4] = [(1000, 60), (20_000, 300), (25_000, 300), (50_000, 300)];
const MEMORY_TARGET: u64 = 500;
const RETURN_TARGET: u64 = 60_000;
/// The longest wait for a fleet to be admitted.
const PATIENCE: Duration = Duration::from_secs(150);
const CUT_TARGET: u64 = 10_000;
const CUTS: usize = 300;
/// What the kernel counts a process's time in.
const TICK: u64 = 10_000_000;

/// What one fleet came to.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
enum Outcome {
    Carried(Run),
    /// So many devices were shut out when the wait for them ended.
    Overloaded {
        shut: u64,
        megabytes: u64,
    },
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
struct Run {
    false_cuts: u64,
    megabytes: u64,
    /// In thousandths of a core.
    load: u64,
    nanoseconds_a_heartbeat: u64,
    heartbeats_a_second: u64,
    /// The median and the 99th percentile, in microseconds.
    cut: [u64; 2],
    /// The milliseconds from killing the proxy until a new one has admitted every device.
    restart: u64,
}

pub fn measure() -> Result<Vec<Figure>> {
    let prepare = || host::tool("iperf3", "iperf3").map(drop);
    let work = || {
        let outcomes = FLEETS
            .into_iter()
            .map(|(devices, seconds)| run(devices, seconds));
        Ok((
            outcomes.collect::<Result<Vec<_>>>()?,
            throughput::measure()?,
        ))
    };
    let Some((outcomes, pairs)) = inside::run("proxy", prepare, work)? else {
        return Ok(Vec::new());
    };
    let mut figures = Vec::new();
    for ((devices, _), outcome) in FLEETS.into_iter().zip(outcomes) {
        figures.extend(
            outcome
                .rows()
                .into_iter()
                .map(|(name, value, unit, target)| {
                    Figure::new(format!("proxy/{devices}/{name}"), value, unit, target)
                }),
        );
    }
    let mut kept = Vec::from_iter(pairs.iter().map(|[plain, gated]| 1000 * gated / plain));
    kept.sort_unstable();
    let [low, middle, high] = [1, 2, 3].map(|quarter| kept[kept.len() * quarter / 4]);
    let loss = 1000_u64.saturating_sub(middle);
    let plain = median(pairs.iter().map(|[plain, _]| *plain).collect());
    figures.push(
        Figure::new(
            "proxy/throughput-lost".into(),
            loss,
            "thousandths",
            Some(50),
        )
        .beside("plain Mbit/s", plain)
        .beside("kept, worse", low)
        .beside("kept, better", high),
    );
    Ok(figures)
}

impl Outcome {
    /// Each figure's name, value, unit and target.
    fn rows(&self) -> Vec<(&'static str, u64, &'static str, Option<u64>)> {
        let memory = |megabytes| ("memory", megabytes, "megabytes", Some(MEMORY_TARGET));
        match *self {
            Self::Overloaded { shut, megabytes } => {
                vec![("shut-out", shut, "devices", Some(0)), memory(megabytes)]
            }
            Self::Carried(ref run) => vec![
                ("false-cuts", run.false_cuts, "cuts", Some(0)),
                memory(run.megabytes),
                ("load", run.load, "thousandths of a core", Some(1000)),
                (
                    "heartbeat",
                    run.nanoseconds_a_heartbeat,
                    "nanoseconds",
                    None,
                ),
                ("rate", run.heartbeats_a_second, "heartbeats a second", None),
                ("cut/median", run.cut[0], "microseconds", None),
                ("cut/99th", run.cut[1], "microseconds", Some(CUT_TARGET)),
                ("restart", run.restart, "milliseconds", Some(RETURN_TARGET)),
            ],
        }
    }
}

/// A release build of the proxy, whose file has the device `probe`, on a port of that name, and then
/// these `lines`.
fn proxy(lines: &str) -> Result<(Proxy, Identity)> {
    let proxy = Proxy::of(env::current_exe()?.with_file_name("bartizan-proxy"))?;
    let identity = proxy.provision("probe")?;
    let probe = "[device.probe]\nkeys = 'probe.key'\nport = 'probe'";
    proxy.configure(&format!(
        "[defaults]\nreference = 'a.reference'\n{probe}\n{lines}"
    ))?;
    Ok((proxy, identity))
}

fn pin(flags: &str, process: u32, core: u32) -> Result<()> {
    let mut taskset = Command::new("taskset");
    command::output(taskset.args([flags, "-c", &core.to_string(), &process.to_string()])).map(drop)
}

/// The processor time that it has used, and the sum of each of two fields over the crowd.
fn usage(proxy: &Proxy) -> Result<[u64; 3]> {
    let status = proxy.json("status")?;
    let crowd = || {
        status["devices"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|device| device["name"] != "probe")
    };
    let heartbeats = crowd()
        .filter_map(|device| device["heartbeats"].as_u64())
        .sum();
    let cuts = crowd()
        .map(|device| {
            device["openings"].as_u64().unwrap_or(0).abs_diff(1) + u64::from(device["open"] != true)
        })
        .sum();
    let stat = fs::read_to_string(format!("/proc/{}/stat", proxy.id()?))?;
    let ticks: u64 = stat
        .split(' ')
        .skip(13)
        .take(2)
        .filter_map(|field| field.parse::<u64>().ok())
        .sum();
    Ok([ticks * TICK, heartbeats, cuts])
}

fn run(devices: usize, seconds: u64) -> Result<Outcome> {
    progress(
        "Measuring",
        format_args!("{devices} devices for {seconds} s"),
    );
    let trunks = Vec::from_iter((0..devices.div_ceil(PER_TRUNK)).map(|n| format!("trunk{n}")));
    let ports = Vec::from_iter(trunks.iter().map(String::as_str).chain(["probe", "uplink"]));
    namespace::bridge(&ports)?;
    let entry = |n| {
        format!(
            "[device.d{n}]\nkeys = 'd{n}.key'\nport = '{}'\nvlan = {}\n",
            trunks[n / PER_TRUNK],
            1 + n % PER_TRUNK
        )
    };
    let (mut proxy, probe) = proxy(&format!(
        "interval = '20ms'\n{}",
        String::from_iter((0..devices).map(entry))
    ))?;
    let identities = (0..devices)
        .map(|n| proxy.provision(&format!("d{n}")))
        .collect::<Result<Vec<_>>>()?;
    let crowd = Crowd::new(&trunks, &identities)?;
    start(&mut proxy)?;

    let stop = &AtomicBool::new(false);
    let run = thread::scope(|scope| {
        scope.spawn(|| crowd.run(stop).expect("the crowd runs"));
        let run = watch(&mut proxy, &probe, devices, seconds);
        stop.store(true, Ordering::Relaxed);
        run
    });
    for link in ports.into_iter().chain(["br0"]) {
        namespace::ip(&format!("link delete {link}"))?;
    }
    run.inspect(|outcome| progress("Measured", format_args!("{outcome:?}")))
}

/// Starts the proxy on core 0, and leaves this process on core 1.
fn start(proxy: &mut Proxy) -> Result<()> {
    // A child starts on the cores of the thread that makes it.
    pin("-p", std::process::id(), 0)?;
    proxy.start()?;
    pin("-ap", std::process::id(), 1)
}

/// Whether every device is admitted in time.
fn are_admitted(proxy: &Proxy, devices: usize) -> bool {
    let start = Instant::now();
    // The log has a line for each, and asking the proxy would take its time.
    while proxy.count_unread(": admitted") < devices && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(500));
    }
    start.elapsed() < PATIENCE
}

fn overloaded(proxy: &Proxy) -> Result<Outcome> {
    let status = proxy.json("status")?;
    let devices = status["devices"].as_array().context("no devices")?.iter();
    let shut = devices.filter(|it| it["name"] != "probe" && it["open"] != true);
    Ok(Outcome::Overloaded {
        shut: shut.count() as u64,
        megabytes: peak_megabytes(proxy)?,
    })
}

fn peak_megabytes(proxy: &Proxy) -> Result<u64> {
    Ok(proxy.peak_memory()?.div_ceil(1_000_000))
}

fn watch(proxy: &mut Proxy, probe: &Identity, devices: usize, seconds: u64) -> Result<Outcome> {
    if !are_admitted(proxy, devices) {
        return overloaded(proxy);
    }
    let before = usage(proxy)?;
    let began = Instant::now();
    thread::sleep(Duration::from_secs(seconds));
    let after = usage(proxy)?;
    let elapsed = began.elapsed();
    let cut = cuts(proxy, probe)?;
    let false_cuts = usage(proxy)?[2];
    let megabytes = peak_megabytes(proxy)?;

    let killed = Instant::now();
    start(proxy)?;
    if !are_admitted(proxy, devices) {
        return overloaded(proxy);
    }
    let restart = killed.elapsed().as_millis() as u64;
    Ok(Outcome::Carried(Run {
        false_cuts: false_cuts + usage(proxy)?[2],
        megabytes: megabytes.max(peak_megabytes(proxy)?),
        restart,
        heartbeats_a_second: (after[1] - before[1]) * 1000 / elapsed.as_millis() as u64,
        load: (after[0] - before[0]) / elapsed.as_micros() as u64,
        nanoseconds_a_heartbeat: (after[0] - before[0]) / (after[1] - before[1]),
        cut,
    }))
}

/// Times each cut from just before the alert is sent to the first frame that does not cross.
fn cuts(proxy: &mut Proxy, identity: &Identity) -> Result<[u64; 2]> {
    let device = proxy.boot(identity)?;
    let mut times = Vec::new();
    for round in 0..CUTS {
        proxy.expect("probe: admitted")?;
        let mut near = End::interface("probe-end")?;
        let mut far = End::interface("uplink-end")?;
        far.hurry(Duration::from_millis(20))?;
        // The far end speaks first, so that the bridge floods no trunk with what follows.
        far.send(&ethernet(1, 0x88B5, &[0; 46]))?;
        let frame = [
            &[2, 0, 0, 0, 0, 1],
            &ethernet(0, 0x88B5, &round.to_be_bytes())[6..],
        ]
        .concat();
        let mut crosses = || {
            near.send(&frame)?;
            anyhow::Ok(
                std::iter::from_fn(|| far.receive().ok())
                    .any(|received| received.starts_with(&frame)),
            )
        };
        anyhow::ensure!(crosses()?, "the gate did not open");
        let start = Instant::now();
        device.send(Simulated::tamper)?;
        let shut = loop {
            let sent = Instant::now();
            if crosses()? {
                thread::sleep(Duration::from_micros(20))
            } else {
                break sent;
            }
        };
        times.push((shut - start).as_micros() as u64);
        proxy.run("release probe")?;
    }
    times.sort_unstable();
    Ok([times[CUTS / 2], times[CUTS * 99 / 100]])
}
