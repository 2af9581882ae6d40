//! Running a guest with a count for each instruction, and reading the numbers that it prints.

use anyhow::{Context, Result, ensure};
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::Machine;
use bartizan_pack::System;

/// Each instruction takes 16 ns, which is one count of QEMU's 62.5 MHz counter.
pub const COUNTING: [&str; 2] = ["-icount", "shift=4"];
/// Likewise, and idle time is skipped, so the host's speed does not reach the guest's clock.
pub const COUNTING_NO_SLEEP: [&str; 2] = ["-icount", "shift=4,sleep=off"];

/// Boots `system` with further arguments for QEMU.
pub fn start(system: System, qemu: &[&str]) -> Result<Machine> {
    let options = Options {
        qemu_arguments: qemu.iter().map(Into::into).collect(),
        ..Options::default()
    };
    Ok(Machine::new(Session::start(system, &options)?))
}

/// Runs a system until it powers off, with a count for each instruction, and returns its console.
pub fn count_instructions(system: &str) -> Result<String> {
    counted_console(start(System::parse(system, "bench.toml")?, &COUNTING)?)
}

/// The console of a machine that counts instructions, once it has powered off.
pub fn counted_console(mut machine: Machine) -> Result<String> {
    machine.wait_for_exit()?;
    check_counter(machine.console())?;
    Ok(machine.console().to_owned())
}

/// Fails unless the guest has said that its counter runs at one count for each instruction.
pub fn check_counter(console: &str) -> Result<()> {
    let frequency = number(console, "counter frequency ")?;
    ensure!(frequency == 62_500_000, "a count is not an instruction");
    Ok(())
}

/// The first `N` numbers after the first `label`, on its line.
pub fn numbers<const N: usize>(console: &str, label: &str) -> Result<[u64; N]> {
    let line = (console.split_once(label)).and_then(|(_, rest)| rest.lines().next());
    let words = line.unwrap_or_default().split([' ', ',', '\r']);
    let numbers = Vec::from_iter(words.filter_map(|word| word.parse().ok()).take(N));
    let numbers = numbers.try_into().ok();
    numbers.with_context(|| format!("the guest printed no `{label}`:\n{console}"))
}

/// The first of them.
pub fn number(console: &str, label: &str) -> Result<u64> {
    numbers(console, label).map(|[number]| number)
}
