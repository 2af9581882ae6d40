//! Linux lends its cores with `bartizan-agent domain`.
//!
//! A boot is dear, so each test holds several promises, one to a function. Each of those starts
//! and ends with no core lent, and checks what Linux and the sandboxes do, not only what `list` says.

mod failures;
pub mod programs;
mod second_linux;

use std::io::{self, Read};

use anyhow::Context;
use bartizan_harness::{Boot, Machine, Result};
use serde_json::{Value, json};

use crate::device::{Device, LONG_TIMEOUTS, MONITOR_CORE};

/// The seconds that a shared boot may take, on a host that is very busy.
const DEADLINE: u64 = 900;
const DOMAIN: &str = "bartizan-agent domain";
const CPUS: &str = "/sys/devices/system/cpu";

/// Two sample sandboxes, each with a channel of its own name.
const SANDBOXES: &str = "
    [domain.a]
    kernel = 'sample:sandbox'
    memory = '4MiB'
    [domain.b]
    kernel = 'sample:sandbox'
    memory = '4MiB'
    [channel.a]
    between = ['linux', 'a']
    [channel.b]
    between = ['linux', 'b']
";

/// What the tests do in the base's shell.
trait Manage {
    /// Runs a `domain` command that must succeed.
    fn domain(&mut self, command: &str) -> Result<String>;
    /// Runs one that must fail, naming `cause`.
    fn refused(&mut self, command: &str, cause: &str) -> Result<()>;
    /// A domain's entry in `list --json`.
    fn entry(&mut self, name: &str) -> Result<Value>;
    /// The CPUs that are online, as Linux lists them.
    fn online(&mut self) -> Result<String>;
    /// Sends a sample a request on its channel, and returns the answer.
    fn ask(&mut self, name: &str, request: &str) -> Result<String>;
    /// How much work a sample has done since it booted.
    fn count(&mut self, name: &str) -> Result<u64>;
    /// Waits until a shell condition holds.
    fn until(&mut self, condition: &str) -> Result<()>;
}

impl Manage for Machine {
    fn domain(&mut self, command: &str) -> Result<String> {
        self.run(&format!("{DOMAIN} {command}"))
    }

    fn refused(&mut self, command: &str, cause: &str) -> Result<()> {
        let output = self.shell(&format!("{DOMAIN} {command}"))?;
        let named = output.text.replace('\n', "").contains(cause);
        assert!(output.status == 1 && named, "{command}: {output:?}");
        Ok(())
    }

    fn entry(&mut self, name: &str) -> Result<Value> {
        let list: Value = serde_json::from_str(&self.domain("list --json")?.replace('\n', ""))?;
        let mut domains = list["domains"].as_array().into_iter().flatten();
        let entry = domains.find(|domain| domain["name"] == name);
        entry
            .cloned()
            .with_context(|| format!("{name} is not in {list}"))
    }

    fn online(&mut self) -> Result<String> {
        Ok(self.run(&format!("cat {CPUS}/online"))?.replace('\n', ""))
    }

    fn ask(&mut self, name: &str, request: &str) -> Result<String> {
        let channel = format!("/dev/bartizan/channel.{name}");
        let answer = self.run(&format!("echo {request} >{channel}; head -n 1 {channel}"))?;
        Ok(answer.replace('\n', ""))
    }

    fn count(&mut self, name: &str) -> Result<u64> {
        Ok(self.ask(name, "count")?.parse()?)
    }

    fn until(&mut self, condition: &str) -> Result<()> {
        self.run(&format!("until {condition}; do usleep 20000; done"))
            .map(drop)
    }
}

/// The shell condition that exactly these CPUs are online.
fn online_is(cpus: &str) -> String {
    format!("grep -qx {cpus} {CPUS}/online")
}

fn assert_kernel_is_content(machine: &mut Machine) -> Result<()> {
    let complaints =
        machine.shell("dmesg | grep -E 'rcu.*stall|WARNING|BUG|not have shut down'")?;
    assert_eq!(complaints.text, "");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_watched_linux_lends_its_cores_and_no_others() -> Result<()> {
    let mut device =
        LONG_TIMEOUTS.admitted_with(|boot| boot.tables(SANDBOXES).deadline(DEADLINE))?;
    cores_move_under_load(&mut device)?;
    failures::an_impossible_request_changes_nothing(&mut device)?;
    failures::concurrent_commands_queue(&mut device)?;
    failures::a_killed_agent_loses_no_core(&mut device)?;
    failures::failed_hotplug_loses_no_core(&mut device)?;
    assert_no_alarm(&mut device)
}

#[test]
#[ignore = "slow"]
fn cores_move_under_load_on_the_raspberry_pi() -> Result<()> {
    let setup = crate::device::Setup {
        board: "raspi4",
        ..LONG_TIMEOUTS
    };
    let mut device = setup.admitted_with(|boot| boot.tables(SANDBOXES).deadline(DEADLINE))?;
    cores_move_under_load(&mut device)?;
    assert_no_alarm(&mut device)
}

#[test]
#[ignore = "slow"]
fn an_unwatched_linux_manages_programs_and_a_second_linux() -> Result<()> {
    let boot = Boot::new(&LONG_TIMEOUTS.linux()).gic(3).tables(SANDBOXES);
    let boot = programs::add_files(boot.tables(second_linux::TABLES))?;
    let mut machine = boot.deadline(DEADLINE).start()?;
    programs::a_console_shows_output_and_takes_keys(&mut machine)?;
    programs::each_kind_of_file_loads(&mut machine)?;
    second_linux::auto_follows_the_load(&mut machine)?;
    second_linux::it_grows_and_shrinks(&mut machine)?;
    programs::a_channel_outlives_either_end(&mut machine)?;
    assert_kernel_is_content(&mut machine)
}

/// The three transitions, while every CPU is busy and a stream of numbers crosses the network.
fn cores_move_under_load(device: &mut Device) -> Result<()> {
    let netcat = device.netcat()?;
    device.run(&format!(
        "for job in 1 2 3; do (sh -c 'while :; do :; done' & echo $! >>/tmp/load); done; \
         ({netcat} -e seq 1000000000 & echo $! >>/tmp/load); renice 10 $(cat /tmp/load)"
    ))?;
    let mut stream = io::BufReader::new(device.accept()?);
    let (progress, received) = std::sync::mpsc::channel();
    let reader = std::thread::spawn(move || {
        // It ends at the first number out of order, or when the test stops listening.
        (1u64..).find(|number| {
            let expected = format!("{number}\n");
            let mut line = vec![0; expected.len()];
            let right = stream.read_exact(&mut line).is_ok() && line == expected.as_bytes();
            !right || number % 1000 == 0 && progress.send(()).is_err()
        })
    });

    assert_eq!(
        device.domain("start a")?.replace('\n', ""),
        "core 2: linux -> a"
    );
    assert_eq!(device.online()?, "0-1");
    let mut counts = [device.count("a")?, 0];
    assert_ne!(
        device.shell(&format!("echo 1 >{CPUS}/cpu2/online"))?.status,
        0
    );
    assert_eq!(device.online()?, "0-1");

    // The last two are on another core than the first.
    for (command, index) in [
        ("switch b", 1),
        ("switch a", 0),
        ("start b", 1),
        ("stop a", 1),
        ("switch a", 0),
    ] {
        device.domain(command)?;
        let count = device.count(["a", "b"][index])?;
        assert!(count > counts[index], "{command}: {count} after {counts:?}");
        counts[index] = count;
    }
    let a = device.entry("a")?;
    let b = device.entry("b")?;
    assert_eq!((&a["cores"], &a["boots"]), (&json!([1]), &json!(1)));
    assert_eq!((&b["state"], &b["boots"]), (&json!("suspended"), &json!(1)));
    device.domain("stop a")?;
    assert!(device.entry("a")?["seconds"].as_f64() > a["seconds"].as_f64());
    assert_eq!(device.entry("b")?["seconds"], b["seconds"]);

    // Field 39 of `stat` is the CPU that a process last ran on.
    let cpus = "for mask in 1 2 4; do taskset $mask cut -d ' ' -f 39 /proc/self/stat; done";
    assert_eq!(device.run(cpus)?, "0\n1\n2");
    received.try_iter().count();
    received.recv().context("the stream broke")?;
    device.run("kill $(cat /tmp/load)")?;
    drop(received);
    assert!(reader.join().is_ok_and(|last| last > Some(1000)));
    Ok(())
}

/// A finding is latched, so one from any earlier check would stand in the way of this one.
fn assert_no_alarm(device: &mut Device) -> Result<()> {
    assert_kernel_is_content(device)?;
    device.expect_admitted()?;
    assert_eq!(device.entry("kernel")?["cores"], json!([MONITOR_CORE]));
    let address = device.unused_table_entry()?;
    device.flip_bit(address, 0)?;
    device.expect_finding(bartizan_abi::wire::Source::KERNEL_DATA, address)
}
