//! What each profile costs a device in a tunnel: the bytes on its link, and the time to a cut.
//!
//! The devices are simulated. WireGuard, Linux's TCP and the proxy are real, and the link takes 600 ms
//! there and back.

use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Result;
use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_fakes::device::{Running, Simulated};
use bartizan_fakes::wan::Wan;
use bartizan_harness::proxy::Proxy;
use bartizan_harness::tunnel::{self, INTERFACE, Tunnel, within};
use bartizan_process::progress;

use super::{Figure, inside};

const PROFILES: [&str; 2] = ["remote", "metered"];
const DELAY: Duration = Duration::from_millis(300);
/// Whole periods of each heartbeat, and several of WireGuard's changes of key.
const WINDOW: Duration = Duration::from_secs(12 * 60);
const DAY: u64 = 24 * 3600;
const FIGURES: [(&str, &str); 4] = [
    ("admission", "bytes"),
    ("day", "bytes"),
    ("cut/finding", "milliseconds"),
    ("cut/silence", "milliseconds"),
];

pub fn measure() -> Result<Vec<Figure>> {
    let Some(runs) = inside::run("remote", tunnel::prepare, run)? else {
        return Ok(Vec::new());
    };
    let figures = PROFILES.iter().zip(runs).flat_map(|(profile, values)| {
        let figure = move |((name, unit), value)| {
            Figure::new(format!("remote/{profile}/{name}"), value, unit, None)
        };
        FIGURES.into_iter().zip(values).map(figure)
    });
    Ok(figures.collect())
}

/// Each profile's [`FIGURES`].
fn run() -> Result<Vec<[u64; 4]>> {
    progress("Measuring", "each profile, for a quarter of an hour");
    let tunnel = Tunnel::start("198.51.100.1:51820".parse()?)?;
    let mut proxy = Proxy::of(env::current_exe()?.with_file_name("bartizan-proxy"))?;
    let mut text = String::from("[defaults]\nreference = 'a.reference'\n");
    let mut files = Vec::new();
    for name in PROFILES {
        let made = tunnel.provision(name)?;
        let keys = &made.proxy;
        text += &format!(
            "[device.{name}]\nkeys = {keys:?}\ntunnel = '{INTERFACE}'\nprofile = '{name}'\n"
        );
        files.push(made);
    }
    proxy.configure(&text)?;
    proxy.start()?;

    let mut sites = Vec::new();
    for (name, files) in PROFILES.into_iter().zip(&files) {
        let wan = Tunnel::wan()?;
        wan.path().delay = DELAY;
        let device = Simulated::boot(&tunnel.connect(name, files, &wan)?, 1)?;
        let device = within(name, || Running::connect(device, TUNNEL_PROXY.into()))?;
        sites.push((name, wan, device));
    }
    let proxy = &proxy;
    thread::scope(|scope| {
        let watching = sites
            .iter()
            .map(|(name, wan, device)| scope.spawn(move || watch(proxy, name, wan, device)));
        Vec::from_iter(watching)
            .into_iter()
            .map(|thread| thread.join().expect("it does not panic"))
            .collect()
    })
}

fn watch(proxy: &Proxy, name: &str, wan: &Wan, device: &Running) -> Result<[u64; 4]> {
    let time_until = |verdict: &str, count| {
        let start = Instant::now();
        while proxy.count_unread(&format!("{name}: {verdict}")) < count {
            anyhow::ensure!(start.elapsed() < WINDOW, "{name} was never {verdict}");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(start.elapsed().as_millis() as u64)
    };
    time_until("admitted", 1)?;
    thread::sleep(4 * DELAY);
    let admission = wan.path().bytes;
    thread::sleep(WINDOW);
    let day = (wan.path().bytes - admission) * DAY / WINDOW.as_secs();
    anyhow::ensure!(
        proxy.count_unread(&format!("{name}: unreachable")) == 0,
        "a false cut"
    );

    device.send(Simulated::tamper)?;
    let finding = time_until("quarantined", 1)?;
    proxy.run(&format!("release {name}"))?;
    time_until("admitted", 2)?;
    // Its lease has just been renewed, which is the worst case.
    wan.path().lose_every = Some(1);
    Ok([admission, day, finding, time_until("unreachable", 1)?])
}
