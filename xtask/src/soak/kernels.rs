//! Every kernel that Debian ships today is admitted, works with no alarm, and is cut off for one
//! flipped bit, and so is one like a vendor's. The monitor has its default permissions and makes every check.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_abi::integrity::Site;
use bartizan_emulator::network::GATEWAY;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::workload::{self, LSM, ORDINARY, TRACING};
use bartizan_harness::{Boot, Machine, UNUSED_CALL, kernel_map};
use bartizan_kernel_map::KernelMap;
use bartizan_process::progress;

use super::{integrity, vendor_kernel};

const SUITES: [&str; 6] = [
    "bullseye",
    "bookworm",
    "bookworm-backports",
    "trixie",
    "trixie-backports",
    "unstable",
];
const FLAVOURS: [&str; 3] = ["", "-rt", "-cloud"];
/// Debian's stable kernel on the Pi, and a vendor's with each kind of `debug_info`.
const OTHERS: [&str; 3] = ["raspi4", "vendor", "vendor-btf"];
const MEASURED: &str = "[measurement]";
/// Of work: longer than the slowest check waits.
const SECONDS: u32 = 35;
const TIMEOUT: Duration = Duration::from_secs(600);

/// Tries the kernels `named`, or else all. One failure does not hide the next, since a new release
/// of Linux tends to break several.
pub fn run(rounds: u32, named: &[String]) -> Result<()> {
    let flavours = |suite| FLAVOURS.map(|flavour| format!("{suite}{flavour}"));
    let all = SUITES.into_iter().flat_map(flavours);
    let names = match named {
        [] => Vec::from_iter(all.chain(OTHERS.map(String::from))),
        _ => named.to_vec(),
    };
    let mut failed = Vec::new();
    for name in (0..rounds).flat_map(|_| &names) {
        progress("Watching", name);
        let started = Instant::now();
        match try_kernel(name) {
            Ok(release) => println!("{name}: {release} passed in {:.0?}", started.elapsed()),
            Err(error) => {
                println!("{name}: {error:#}");
                failed.push(name.as_str());
            }
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

/// Returns its release.
fn try_kernel(name: &str) -> Result<String> {
    let (boot, kernel) = match name {
        "raspi4" => (
            system("stable", MEASURED).board(name),
            Kernel::debian_today("stable")?,
        ),
        "vendor" | "vendor-btf" => {
            let built = vendor_kernel::build()?;
            let file = if name == "vendor" {
                built.vmlinux
            } else {
                built.btf
            };
            let kernel = Kernel::unpacked(&built.package)?;
            let boot = system("stable", &format!("debug_info = {file:?}"));
            (
                boot.options(|it| it.sources.kernel = Some(built.package)),
                kernel,
            )
        }
        series => {
            // Debian 11's kernel has no IMA.
            let tables = if series.starts_with("bullseye") {
                ""
            } else {
                MEASURED
            };
            (system(series, tables), Kernel::debian_today(series)?)
        }
    };
    watch(boot, &kernel)?;
    Ok(kernel.release)
}

/// It does not enforce, so that the tracer's patches land at the end and are judged by a sweep.
fn system(series: &str, keys: &str) -> Boot {
    Boot::new(&format!(
        "[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '512MiB'\n\
         cores = [0, 1, 2]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n\
         period = '500ms'\nenforce = false\n{keys}"
    ))
}

fn watch(boot: Boot, kernel: &Kernel) -> Result<()> {
    let map = kernel_map(kernel)?;
    let mut jobs = Vec::from_iter(ORDINARY.split(' '));
    if map.sites().iter().any(|site| site.rule == Site::LSM_CALL) {
        jobs.push(LSM);
    }
    let mut boot = boot
        .long_timeouts()
        .quiet()
        .initramfs(workload::equipment()?);
    // This flavour has no module that tests BPF. The seccomp filters of `stress` are compiled too.
    if kernel.release.contains("-cloud-") {
        jobs.retain(|&job| job != "bpf");
        boot = boot.initramfs(|initramfs| initramfs.carry.retain(|name| name != "test_bpf"));
    }
    let mut machine = boot.deadline(2 * TIMEOUT.as_secs()).start()?;
    machine.timeout = TIMEOUT;
    integrity::work(&mut machine, SECONDS, &jobs.join(" "))
        .and_then(|()| tamper(&mut machine, kernel, &map))
        .with_context(|| format!("{}\n{}", kernel.release, machine.transcript().tail(40)))
}

fn tamper(machine: &mut Machine, kernel: &Kernel, map: &KernelMap) -> Result<()> {
    let release = machine.run("uname -r")?;
    ensure!(release == kernel.release, "{release} has booted");
    machine.run(&format!("ping -c 1 -w 60 {GATEWAY}"))?;

    let linux = machine.image().contents("linux").context("no Linux")?;
    let victim = linux.kernel.start + map.symbol(UNUSED_CALL).context(UNUSED_CALL)? + 0x10;
    machine.flip_bit(victim, 0)?;
    let verdict = machine.wait_for_proxy("quarantined")?;
    let expected = format!("kernel code changed, address {victim:#x} ({UNUSED_CALL}+0x10: ");
    ensure!(verdict.contains(&expected), "{verdict}");
    let passes = machine.run(&format!("ping -c 1 -w 2 {GATEWAY} >/dev/null; echo $?"))? == "0";
    ensure!(!passes, "the gate is open");
    every_site_is_known(machine, victim)
}

/// Has Linux patch every traceable function, which must count as tracing and as nothing worse.
fn every_site_is_known(machine: &mut Machine, victim: u64) -> Result<()> {
    machine.run(&format!(
        "cd {TRACING} && echo 0 >tracing_on && echo function >current_tracer"
    ))?;
    machine.wait_for("[kernel] finding: function tracing is in use")?;
    // Only the first changed byte of a word is reported. Each of these takes a further sweep, so
    // by the last a whole one has passed with the tracer on.
    for byte in 1..4 {
        machine.flip_bit(victim + byte, 0)?;
        machine.flip_bit(victim + byte - 1, 0)?;
        machine.wait_for(&format!("address {:#x} (", victim + byte))?;
    }
    let is_expected = |line: &&str| line.contains("function tracing") || line.contains(UNUSED_CALL);
    let console = machine.console();
    let mut findings = console.lines().filter(|line| line.contains("finding: "));
    let other = findings.find(|line| !is_expected(line));
    ensure!(other.is_none(), "{}", other.unwrap_or_default());
    Ok(())
}
