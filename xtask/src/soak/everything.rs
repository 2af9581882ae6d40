//! Every mechanism at once, on one boot: a core moves, an RTOS thrashes its pager, a scheduled monitor
//! borrows cores, policies are loaded, the proxy attests, and traffic flows.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_abi::signed::purpose;
use bartizan_emulator::network::GATEWAY;
use bartizan_emulator::session::REFERENCE;
use bartizan_harness::{Boot, Machine};
use bartizan_initramfs::File;
use bartizan_keys::keyring::CURRENT;
use bartizan_keys::lifecycle;
use bartizan_process::progress;

use super::scaling::{SETUP, check_health};

/// A round is a minute.
pub const MINUTES: u32 = 30;
/// No turn of the loop is shorter, which bounds how many policies it needs.
const TURN: Duration = Duration::from_secs(2);

const SYSTEM: &str = "
[domain.linux]
role = 'base'
kernel = 'debian:6.1'
memory = '512MiB'
cores = [0, 1, 2]
[domain.rtos]
kernel = 'sample:rtos'
memory = '4MiB'
cores = [3]
cmdline = 'busy'
paging = { local = '256KiB', mode = 'sealed', pin = ['.text', '.rodata', '.data', '.bss', '.stack'] }
[domain.sandbox]
kernel = 'sample:sandbox'
memory = '4MiB'
[channel.sandbox]
between = ['linux', 'sandbox']
[monitor.kernel]
payload = 'kernel-integrity'
watch = 'linux'
every = '500ms'
[measurement]
judge = false
[policy]
key = 'current'
";

pub fn run(minutes: u32) -> Result<()> {
    let length = Duration::from_secs(60) * minutes;
    let folder = tempfile::tempdir()?;
    let ring = lifecycle::create(folder.path())?;
    let boot =
        Boot::new(SYSTEM).tables(&format!("[keys]\nring = {:?}\nrelease = true", ring.folder));
    let system = boot.system()?;
    let key = ring.secret_key(CURRENT)?;
    let policies = Vec::from_iter((1..=length.as_secs() / TURN.as_secs() + 1).map(|version| {
        let signed = key.sign(purpose::POLICY, version, system.policy().bytes());
        File::data(format!("/policies/{version}"), signed)
    }));
    let mut machine = boot
        .long_timeouts()
        .proxy(["--attest-every=2s"])
        .options(|options| options.admin = true)
        .initramfs(move |initramfs| initramfs.files.extend(policies.clone()))
        .deadline(length.as_secs() + 600)
        .quiet()
        .start()?;
    machine.wait_for_proxy("admitted")?;
    machine.run(SETUP)?;
    machine.run(&format!(
        "until ping -c 1 -W 1 {GATEWAY} >/dev/null 2>&1; do sleep 1; done"
    ))?;
    machine.run(&format!("(ping -q -i 0.01 -s 1400 {GATEWAY} >/dev/null &)"))?;

    let start = Instant::now();
    let mut turns = 0;
    let mut counts = [0; 3];
    while start.elapsed() < length {
        turns += 1;
        turn(&mut machine, turns, &mut counts).with_context(|| format!("in turn {turns}"))?;
        std::thread::sleep((TURN * turns).saturating_sub(start.elapsed()));
    }
    let [packets, faults, entries] = counts;
    progress(
        "Soaked",
        format_args!(
            "{turns} turns: {packets} packets, {faults} page faults, {entries} measurements"
        ),
    );
    Ok(())
}

/// Moves a core, loads a policy and runs a new program. Each of `counts` has to rise.
fn turn(machine: &mut Machine, number: u32, counts: &mut [u64; 3]) -> Result<()> {
    machine.run(&format!(
        "bartizan-agent policy load /policies/{number} & round {} && wait $!",
        1 + number % 2
    ))?;
    machine.run(&format!(
        "printf '#!/bin/sh\\n: {number}' >/tmp/new && sh /tmp/new"
    ))?;
    let packets = machine.run("cat /sys/class/net/eth0/statistics/rx_packets")?;
    let faults = machine.run("bartizan-agent paging rtos | grep faults")?;
    let (status, entries) =
        machine.operate("bartizan", &format!("attest --reference {REFERENCE}"))?;
    ensure!(status == Some(0), "{entries}");
    for (count, text) in counts.iter_mut().zip([packets, faults, entries]) {
        let now = text.split_whitespace().find_map(|word| word.parse().ok());
        ensure!(now > Some(*count), "it was {count}, and is now {text:?}");
        *count = now.unwrap_or_default();
    }
    ensure!(
        !machine.console().contains("[hv] fault"),
        "a domain has faulted"
    );
    check_health(machine)
}
