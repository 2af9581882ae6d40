//! The worst interrupt latency of an RTOS, while Linux does its worst.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_abi::signed::purpose;
use bartizan_harness::Boot;
use bartizan_initramfs::{Command, File};
use bartizan_keys::lifecycle;
use bartizan_parts::Sources;
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::guest::COUNTING_NO_SLEEP;
use super::{Figure, exits, levels};
use crate::peers;

const INTERRUPTS: u64 = 1_000_000;
/// Xen's guest is alone, so its rare cases are few.
const XEN_INTERRUPTS: u64 = 50_000;
/// How many policies and programs Linux has to load. Each of its boots takes the next few.
const VERSIONS: u64 = 40;

/// What Linux does in each boot. Whatever fails ends the run.
const SCRIPT: &str = r#"set -e
yes > /dev/console &
for port in channel.first channel.second console.rtos; do
    { cat <&3 > /dev/null & yes >&3 & } 3<> /dev/bartizan/$port
done
while true; do bartizan-agent paging rtos; bartizan-agent domain list; done > /dev/null 2>&1 &
version=$(bartizan-agent policy status | sed -n 's/^version \([0-9]*\).*/\1/p')
for round in 1 2; do
    version=$((version + 1))
    bartizan-agent policy load /$version.policy
    echo 0 > /sys/devices/system/cpu/cpu1/online
    echo 1 > /sys/devices/system/cpu/cpu1/online
done
bartizan-agent domain update rtos /$version.program
reboot -f"#;

/// What the console shows of Linux's work, all of which has to happen while the RTOS is timed.
const LOADS: [(&str, &str); 3] = [
    ("policy-loads", " is in force"),
    ("reboots", "[hv] linux restarting"),
    ("updates", "[hv] rtos restarting"),
];

pub fn measure() -> Result<Vec<Figure>> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let mut figures = Vec::new();
    for gic in [2, 3] {
        progress("Measuring", format!("latency under Xen, with GICv{gic}"));
        let xen = under_xen(&guest, gic)?;
        for (kind, target) in [("unpaged", 500), ("paged", 1000)] {
            let name = format!("latency/gicv{gic}/{kind}");
            progress("Measuring", &name);
            let (worst, console) = beside_linux(&guest, gic, kind == "paged", &name)?;
            let mut figure = Figure::new(name, worst, "instructions", Some(target));
            for (load, line) in LOADS {
                figure = figure.beside(load, console.matches(line).count() as u64);
            }
            figures.push(figure.beside("xen-alone", xen));
        }
    }
    Ok(figures)
}

fn system(guest: &Path, ring: &Path, is_paged: bool) -> String {
    let paging = "paging = { local = '1152KiB', mode = 'sealed', pin = [{ address = 0x4000_0000, size = '1MiB' }] }";
    let paging = if is_paged { paging } else { "" };
    format!(
        "domain.linux = {{ role = 'base', kernel = 'debian:6.1', memory = '192MiB', cores = [0, 1], devices = [] }}
        monitor.kernel = {{ payload = 'kernel-integrity', watch = 'linux', core = 3, period = '10min' }}
        channel.first.between = ['linux', 'rtos']
        channel.second.between = ['linux', 'rtos']
        keys = {{ ring = {ring:?}, release = true }}
        policy.key = 'current'
        [domain.rtos]
        kernel = {guest:?}
        memory = '4MiB'
        cores = [2]
        cmdline = 'latency busy'
        watchdog = '1s'
        watchdog_boot = '10min'
        attachable = true
        updatable = true
        {paging}"
    )
}

/// The worst latency, and the console. The path of that latency is left in Cargo's target folder.
fn beside_linux(guest: &Path, gic: u32, is_paged: bool, name: &str) -> Result<(u64, String)> {
    let scratch = Group::new()?;
    let ring = lifecycle::create(&scratch.folder().join("keys"))?;
    let key = ring.secret_key("current")?;
    let boot = Boot::new(&system(guest, &ring.folder, is_paged)).gic(gic);
    let system = boot.system()?;
    let mut files = Vec::new();
    for version in 1..=VERSIONS {
        let policy = key.sign(purpose::POLICY, version, system.policy().bytes());
        files.push(File::data(format!("/{version}.policy"), policy));
        if version % 2 == 0 {
            let program = Sources::default().sign_program(
                &system,
                "rtos",
                fs::read(guest)?,
                &key,
                version,
            )?;
            files.push(File::data(format!("/{version}.program"), program));
        }
    }
    let boot = boot.initramfs(move |initramfs| {
        initramfs.files.extend(files.clone());
        initramfs.command = Some(Command::new(SCRIPT));
    });

    let log = workspace::target_dir()
        .join(name.replace('/', "-"))
        .with_extension("log");
    fs::write(&log, "")?;
    let boot = boot.qemu(levels::timed_to(&log)?).qemu(COUNTING_NO_SLEEP);
    let mut machine = boot.long_timeouts().deadline(3600).quiet().start()?;
    loop {
        machine.idle(Duration::from_secs(1))?;
        let [taken, worst] = read(&log)?;
        let console = machine.console();
        ensure!(!console.contains("fault in"), "a domain has faulted");
        if taken >= INTERRUPTS && LOADS.iter().all(|(_, line)| console.contains(line)) {
            return Ok((worst, console.to_owned()));
        }
    }
}

/// With the guest as dom0, and nothing else running.
fn under_xen(guest: &Path, gic: u32) -> Result<u64> {
    let scratch = Group::new()?;
    let log = scratch.folder().join("latency");
    let plugin = levels::timed_to(&log)?;
    // The first only shows the plugin which core to time.
    let commands = format!("latency alone {}", XEN_INTERRUPTS + 1);
    let more = Vec::from_iter(plugin.iter().map(String::as_str));
    let console = exits::under_xen(guest, &peers::xen()?, gic, &commands, &more)?;
    let [taken, worst] = read(&log)?;
    ensure!(
        taken >= XEN_INTERRUPTS,
        "Xen's guest took {taken} interrupts:\n{console}"
    );
    Ok(worst)
}

/// How many interrupts have been taken so far, and the worst latency.
fn read(log: &Path) -> Result<[u64; 2]> {
    let text = fs::read_to_string(log).context("QEMU has left no log")?;
    let whole = &text[..text.rfind('\n').unwrap_or(0)];
    match whole.rfind("latency ") {
        Some(last) => super::guest::numbers(&whole[last..], "latency "),
        None => Ok([0, 0]),
    }
}
