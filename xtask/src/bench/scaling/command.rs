//! The whole of `domain start` and `domain stop`, beside two processes that do plain hotplug
//! with no hypervisor.
//!
//! The same kernel and initramfs boot both ways. Linux stops at a mark between batches of cycles,
//! where QEMU is asked how many instructions all cores have executed.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use bartizan_emulator::qemu::Qemu;
use bartizan_fetch::linux::{self, Kernel};
use bartizan_initramfs::{self as initramfs, Initramfs};
use bartizan_pack::System;
use bartizan_parts::Sources;
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;
use serde_json::Value;

use crate::bench::Figure;
use crate::bench::guest::COUNTING_NO_SLEEP;
use crate::peers::escaped;

const CYCLES: u64 = 40;
const CMDLINE: &str = "nokaslr cryptomgr.notests";
const TIMEOUT: Duration = Duration::from_secs(900);

/// One cycle each way. With its path, `echo` is a process and not the shell's built-in.
const PLAIN: &str = "/bin/echo 0 >$switch; /bin/echo 1 >$switch";
const AGENT: &str = "bartizan-agent domain start idle; bartizan-agent domain stop idle";

/// What a cycle costs on average.
#[derive(Clone, Copy, Default)]
struct Cost {
    instructions: u64,
    /// At 16 ns an instruction. It includes the time in which every core sleeps.
    microseconds: u64,
}

pub fn measure() -> Result<Vec<Figure>> {
    progress("Measuring", "the whole command, and plain hotplug");
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let text = format!(
        "board = 'qemu-virt'\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\n\
         cores = '0-3'\ndevices = []\ncmdline = '{CMDLINE}'\n\
         [domain.idle]\nkernel = {guest:?}\nmemory = '1MiB'\ncmdline = 'sleep'"
    );
    let mut system = System::parse(&text, "bench.toml")?;
    let alone = with_no_hypervisor(&system)?;
    let [plain, agent] = under_bartizan(&mut system)?;

    let figure = |name: &str, unit, part: fn(Cost) -> u64| {
        let name = format!("scaling/command/{name}");
        let target = part(alone) * 5 / 4;
        Figure::new(name, part(agent), unit, Some(target))
            .beside("no-hypervisor", part(alone))
            .beside("hotplug-only", part(plain))
    };
    Ok(vec![
        figure("executed", "instructions", |cost| cost.instructions),
        figure("elapsed", "microseconds", |cost| cost.microseconds),
    ])
}

/// A script that runs a batch of each kind of cycle between two marks, after one to warm up. It first
/// lets Linux end what it does in the background of a boot.
fn script(cycles: &[&str]) -> initramfs::Command {
    let mut script = "set -e; sleep 30; switch=/sys/devices/system/cpu/cpu3/online
        mark() {
            read -r now rest </proc/uptime; echo; echo mark $began $now
            read -r go </dev/console; read -r began rest </proc/uptime
        }; began=0\n"
        .to_owned();
    for cycle in cycles {
        let repeat =
            |times| format!("for n in $(seq {times}); do {cycle}; done >/tmp/said; mark\n");
        script += &(repeat(1) + &repeat(CYCLES));
    }
    initramfs::Command::new(script)
}

fn with_no_hypervisor(system: &System) -> Result<Cost> {
    let group = Group::new()?;
    let kernel = Kernel::debian("6.1")?;
    let agent = workspace::build("bartizan-agent", "bartizan-agent")?;
    let mut initramfs = Initramfs::new(agent, linux::busybox()?);
    (initramfs.module_dir, initramfs.command) = (Some(kernel.modules), Some(script(&[PLAIN])));
    let path = group.folder().join("initramfs");
    fs::write(&path, initramfs.build()?)?;

    let mut qemu = qemu(system, &kernel.image)?;
    qemu.args(["-machine", "virtualization=off", "-m", "256M"]);
    let words = format!("console=ttyAMA0 quiet panic=-1 {CMDLINE}");
    qemu.args(["-append", &words, "-initrd"]);
    let [cost] = batches(&group, qemu.arg(path))?;
    Ok(cost)
}

fn under_bartizan(system: &mut System) -> Result<[Cost; 2]> {
    let edit = |initramfs: &mut Initramfs| initramfs.command = Some(script(&[PLAIN, AGENT]));
    let sources = Sources {
        edits: vec![Arc::new(edit)],
        ..Sources::default()
    };
    let group = Group::new()?;
    let image = group.folder().join("image");
    sources.pack(system)?.write(&image)?;
    batches(&group, &mut qemu(system, &image)?)
}

fn qemu(system: &System, kernel: &Path) -> Result<Command> {
    let mut qemu = Qemu::find(None)?.command();
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    qemu.args(system.qemu_arguments())
        .arg("-kernel")
        .arg(kernel);
    qemu.args(COUNTING_NO_SLEEP).args(["-serial", "stdio"]);
    Ok(qemu)
}

/// Runs QEMU through `N` batches of the [`script`].
fn batches<const N: usize>(group: &Group, qemu: &mut Command) -> Result<[Cost; N]> {
    let socket = group.folder().join("qmp");
    let address = escaped(&socket);
    qemu.args(["-qmp", &format!("unix:{address},server=on,wait=off")]);
    let mut qemu = group.spawn(qemu.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let keys = qemu.stdin.take();
    let console = qemu.stdout.take();
    let (mut keys, console) = keys.zip(console).context("QEMU has no console")?;
    let (sender, lines) = mpsc::channel();
    let mut console = BufReader::new(console).lines().map_while(Result::ok);
    thread::spawn(move || console.try_for_each(|line| sender.send(line)));

    let mut seen = String::new();
    let mut mark = || loop {
        let line = lines.recv_timeout(TIMEOUT);
        let line = line.with_context(|| format!("Linux reached no mark:\n{seen}"))?;
        if let ["mark", began, ended] = Vec::from_iter(line.split_whitespace())[..] {
            let count = instructions(&socket)?;
            keys.write_all(b"\n")?;
            return anyhow::Ok((count, ended.parse::<f64>()? - began.parse::<f64>()?));
        }
        seen += &(line + "\n");
    };
    let mut costs = [Cost::default(); N];
    for cost in &mut costs {
        let (before, _) = mark()?;
        let (after, seconds) = mark()?;
        cost.instructions = (after - before) / CYCLES;
        cost.microseconds = (seconds * 1e6) as u64 / CYCLES;
    }
    qemu.kill()?;
    qemu.wait()?;
    Ok(costs)
}

/// How many instructions QEMU has executed.
fn instructions(socket: &Path) -> Result<u64> {
    let mut monitor = UnixStream::connect(socket)?;
    monitor.set_read_timeout(Some(TIMEOUT))?;
    monitor.write_all(br#"{"execute":"qmp_capabilities"}{"execute":"query-replay"}"#)?;
    let mut replies = serde_json::Deserializer::from_reader(monitor).into_iter::<Value>();
    let count = replies.find_map(|reply| {
        let count = reply.map(|reply| reply["return"]["icount"].as_u64());
        count.transpose()
    });
    Ok(count.context("QEMU gave no count")??)
}
