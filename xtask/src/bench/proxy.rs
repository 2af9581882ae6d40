//! The proxy and its kernel gate, in network namespaces of their own.
//!
//! The simulated devices have to be optimised too, so this runs again as a release build, inside.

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
use bartizan_harness::proxy::{Proxy, eventually};
use bartizan_process::{command, progress};

use self::crowd::{Crowd, PER_TRUNK};
use super::{Figure, median};
use crate::optimised;

/// How many devices, and for how many seconds.
const FLEETS: [(usize, u64); 2] = [(1000, 60), (10_000, 300)];
const TRUNKS: [&str; 3] = ["trunk0", "trunk1", "trunk2"];
const MEMORY_TARGET: u64 = 200;
const CUT_TARGET: u64 = 10_000;
const CUTS: usize = 300;
/// What the kernel counts a process's time in.
const TICK: u64 = 10_000_000;
/// Where the figures come back in.
const RESULTS: &str = "BARTIZAN_BENCH_RESULTS";

/// What one fleet came to.
#[derive(serde::Serialize, serde::Deserialize)]
struct Run {
    false_cuts: u64,
    megabytes: u64,
    thousandths_of_a_core: u64,
    nanoseconds_a_heartbeat: u64,
    /// The median and the 99th percentile, in microseconds.
    cut: [u64; 2],
}

pub fn measure() -> Result<Vec<Figure>> {
    if let Some(results) = env::var_os(RESULTS) {
        namespace::ip("link set lo up")?;
        let runs = FLEETS
            .map(|(devices, seconds)| run(devices, seconds))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        fs::write(
            results,
            serde_json::to_vec(&(runs, throughput::measure()?))?,
        )?;
        return Ok(Vec::new());
    }
    optimised("bartizan-proxy")?;
    host::tool("iperf3", "iperf3")?;
    let results = tempfile::NamedTempFile::new()?;
    command::shown(
        namespace::enter(&optimised("xtask")?)?
            .args(["bench", "proxy"])
            .env(RESULTS, results.path()),
    )?;
    let ([small, large], pairs): ([Run; 2], Vec<[u64; 2]>) = serde_json::from_reader(results)?;

    let figure = |name: &str, unit, value: fn(&Run) -> u64, target| {
        Figure::new(format!("proxy/{name}"), value(&large), unit, target)
            .beside("with 1,000", value(&small))
    };
    let mut kept = Vec::from_iter(pairs.iter().map(|[plain, gated]| 1000 * gated / plain));
    kept.sort_unstable();
    let [low, middle, high] = [1, 2, 3].map(|quarter| kept[kept.len() * quarter / 4]);
    let loss = 1000_u64.saturating_sub(middle);
    let plain = median(pairs.iter().map(|[plain, _]| *plain).collect());
    Ok(vec![
        figure("false-cuts", "cuts", |run| run.false_cuts, Some(0)),
        figure(
            "memory",
            "megabytes",
            |run| run.megabytes,
            Some(MEMORY_TARGET),
        ),
        figure(
            "load",
            "thousandths of a core",
            |run| run.thousandths_of_a_core,
            Some(1000),
        ),
        figure(
            "heartbeat",
            "nanoseconds",
            |run| run.nanoseconds_a_heartbeat,
            Some(small.nanoseconds_a_heartbeat * 5 / 4),
        ),
        figure("cut/median", "microseconds", |run| run.cut[0], None),
        figure(
            "cut/99th",
            "microseconds",
            |run| run.cut[1],
            Some(CUT_TARGET),
        ),
        Figure::new(
            "proxy/throughput-lost".into(),
            loss,
            "thousandths",
            Some(50),
        )
        .beside("plain Mbit/s", plain)
        .beside("kept, worse", low)
        .beside("kept, better", high),
    ])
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

fn pin(process: u32, core: u32) -> Result<()> {
    let mut taskset = Command::new("taskset");
    command::output(taskset.args(["-a", "-p", "-c", &core.to_string(), &process.to_string()]))
        .map(drop)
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

/// What the proxy says of the first few devices that have not been admitted exactly once.
fn stragglers(proxy: &Proxy) -> String {
    let describe = || {
        let status = proxy.json("status")?;
        let devices = status["devices"].as_array().into_iter().flatten();
        let stragglers = Vec::from_iter(devices.filter(|device| {
            device["name"] != "probe" && (device["openings"] != 1 || device["open"] != true)
        }));
        let mut text = format!("{} devices were not admitted just once", stragglers.len());
        for name in stragglers
            .iter()
            .take(3)
            .filter_map(|it| it["name"].as_str())
        {
            text += &format!("\n{}", proxy.json(&format!("report {name}"))?);
        }
        anyhow::Ok(text)
    };
    describe().unwrap_or_else(|error| format!("{error:#}"))
}

fn run(devices: usize, seconds: u64) -> Result<Run> {
    progress(
        "Measuring",
        format_args!("{devices} devices for {seconds} s"),
    );
    namespace::bridge(&[&TRUNKS[..], &["probe", "uplink"]].concat())?;
    let entry = |n| {
        format!(
            "[device.d{n}]\nkeys = 'd{n}.key'\nport = '{}'\nvlan = {}\n",
            TRUNKS[n / PER_TRUNK],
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
    proxy.start()?;
    pin(proxy.id()?, 0)?;
    pin(std::process::id(), 1)?;

    let stop = &AtomicBool::new(false);
    let run = thread::scope(|scope| {
        for (trunk, identities) in TRUNKS.into_iter().zip(identities.chunks(PER_TRUNK)) {
            scope.spawn(move || {
                Crowd::new(trunk, identities)
                    .and_then(|crowd| crowd.run(stop))
                    .expect("the crowd runs")
            });
        }
        let run = watch(&mut proxy, &probe, seconds);
        stop.store(true, Ordering::Relaxed);
        run
    });
    for link in TRUNKS.into_iter().chain(["probe", "uplink", "br0"]) {
        namespace::ip(&format!("link delete {link}"))?;
    }
    run
}

fn watch(proxy: &mut Proxy, probe: &Identity, seconds: u64) -> Result<Run> {
    eventually("every device to be admitted", || {
        thread::sleep(Duration::from_secs(1));
        Ok((usage(proxy)?[2] == 0).then_some(()))
    })
    .with_context(|| stragglers(proxy))?;
    let before = usage(proxy)?;
    let start = Instant::now();
    thread::sleep(Duration::from_secs(seconds));
    let after = usage(proxy)?;
    let elapsed = start.elapsed();
    let cut = cuts(proxy, probe)?;
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.id()?))?;
    let peak = status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u64>().ok());
    Ok(Run {
        false_cuts: usage(proxy)?[2],
        megabytes: (peak.context("no peak memory")? * 1024).div_ceil(1_000_000),
        thousandths_of_a_core: (after[0] - before[0]) / elapsed.as_micros() as u64,
        nanoseconds_a_heartbeat: (after[0] - before[0]) / (after[1] - before[1]),
        cut,
    })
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
