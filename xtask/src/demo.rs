//! The demo: traffic flows, a bit flips, the monitor reports, and traffic stops.
//!
//! It runs the board's default system as it ships, and fails if any step does not happen.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bartizan_emulator::network::GATEWAY;
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Machine, UNUSED_CALL, kernel_symbol};
use bartizan_pack::{Board, System};

const PINGS: usize = 3;

/// Runs the demo.
pub fn run() -> Result<()> {
    let system = System::default_for(Board::find("qemu-virt")?)?;
    let series = system.debian_series().pop_first();
    let kernel = Kernel::debian(series.context("the default system has no Debian kernel")?)?;
    let mut options = Options::default();
    options.network.capture = true;
    let mut machine = Machine::new(Session::start(system, &options)?);
    let victim = kernel_symbol(machine.image(), &kernel, UNUSED_CALL)?;

    step(
        1,
        "Debian's Linux boots. A monitor watches it from a core of its own.",
    );
    machine.echo = true;
    machine.wait_for_proxy("admitted")?;
    machine.echo = false;
    println!("The proxy has had a good reply from the monitor, and has opened the gate.");

    step(2, "Traffic flows.");
    machine.run(&format!(
        "until ping -c 1 -W 1 {GATEWAY} >/dev/null 2>&1; do usleep 100000; done"
    ))?;
    let (passed, answered) = ping(&mut machine)?;
    ensure!(passed >= PINGS && answered, "traffic did not flow");

    step(
        3,
        "One bit of kernel code flips, as a stray DMA write might flip it.",
    );
    let before = machine.read_memory(victim, 1)?[0];
    machine.flip_bit(victim, 0)?;
    let flipped = Instant::now();
    let after = machine.read_memory(victim, 1)?[0];
    println!("{victim:#x}, in {UNUSED_CALL}: {before:08b} -> {after:08b}");
    ensure!(after == before ^ 1, "the bit did not flip");

    step(4, "The monitor finds it, and tells the proxy.");
    let verdict = machine.wait_for_proxy("quarantined")?;
    println!("[proxy] {verdict}");
    println!("That took {:.1} s.", flipped.elapsed().as_secs_f32());
    ensure!(
        verdict.contains(&format!(
            "address {victim:#x} ({UNUSED_CALL}+0x0: expected "
        )),
        "the report does not name the flipped bit"
    );

    step(5, "Traffic stops. Linux still runs, and has no say in it.");
    let (passed, answered) = ping(&mut machine)?;
    ensure!(passed == 0 && !answered, "traffic did not stop");
    Ok(())
}

/// Runs the demo, and draws what it printed.
pub fn draw(path: &Path) -> Result<()> {
    const COLOURS: [(&str, &str); 4] = [
        ("===", "#79c0ff"),
        ("[proxy] quarantined", "#ff7b72"),
        ("[proxy] admitted", "#7ee787"),
        ("[", "#8b949e"),
    ];
    let printed =
        bartizan_process::command::output(Command::new(std::env::current_exe()?).arg("demo"))?;
    print!("{printed}");
    let lines = printed
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| {
            let colour = COLOURS.iter().find(|(start, _)| line.starts_with(start));
            (line, colour.map_or("#e6edf3", |(_, colour)| colour))
        });
    bartizan_files::replace(
        path,
        crate::picture::terminal(lines),
        bartizan_files::SHARED,
    )
    .with_context(|| format!("cannot write {}", path.display()))
}

fn step(number: u32, text: &str) {
    println!("\n=== {number}. {text}\n");
}

/// Pings from Linux. Returns how many of its frames passed the gate, and if any was answered.
fn ping(machine: &mut Machine) -> Result<(usize, bool)> {
    let command = format!("ping -c {PINGS} -W 1 {GATEWAY}");
    println!("{}{command}", bartizan_initramfs::PROMPT);
    let before = frames_beyond_the_gate(machine)?;
    let output = machine.shell(&command)?;
    let passed = frames_beyond_the_gate(machine)? - before;
    println!("{}", output.text.trim());
    println!("\nA capture beyond the gate saw {passed} frames from Linux.");
    ensure!(
        output
            .text
            .contains(&format!("{PINGS} packets transmitted")),
        "Linux could not send"
    );
    Ok((passed, output.status == 0))
}

fn frames_beyond_the_gate(machine: &Machine) -> Result<usize> {
    let network = machine.session().network().context("no network")?;
    let packets = network.captured()?.into_iter();
    Ok(packets
        .filter(|packet| packet.is_from_device() && !packet.is_dhcp())
        .count())
}
