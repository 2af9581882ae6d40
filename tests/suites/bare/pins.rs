//! The safe levels of the PL061's pins.

use anyhow::Context;
use bartizan_harness::machine::Trap;
use bartizan_harness::{Boot, Machine, Result};

use crate::rig::{Rig, domain};

const GPIODATA: u64 = 0x0903_03FC;
const GPIODIR: u64 = 0x0903_0400;
const CONSOLE_FLAGS: u64 = 0x0900_0018;
/// Pins 0 and 1 are outputs, and only the second is high.
const SAFE: [u8; 2] = [0b11, 0b10];
const SPARE_CORE: u32 = 1;

/// Which pins are outputs, and which of those are high.
fn outputs(machine: &mut Machine) -> Result<[u8; 2]> {
    let mut read = |address| {
        machine
            .read_memory(address, 4)?
            .first()
            .copied()
            .context("short")
    };
    let outputs = read(GPIODIR)?;
    Ok([outputs, read(GPIODATA)? & outputs])
}

/// A subject that has found its pins safe, and has turned them round. A neighbour keeps the run going.
fn at_work() -> Result<Rig> {
    let keys = "pins = { 0 = 'low', 1 = 'high', 2 = 'input' }
on_fault = 'restart'";
    let system = domain("subject", &[0], "", keys)? + &domain("neighbour", &[2], "sleep", "")?;
    let mut rig = Rig::start(Boot::new(&system))?;
    rig.reply()?;
    turn_round(&mut rig)?;
    Ok(rig)
}

fn turn_round(rig: &mut Rig) -> Result<()> {
    assert_eq!(outputs(&mut rig.machine)?, SAFE);
    rig.send(&format!(
        "store {GPIODIR:#x} 0x87; store {GPIODATA:#x} 0x85"
    ))?;
    rig.reply()?;
    assert_eq!(outputs(&mut rig.machine)?, [0x87, 0x85]);
    Ok(())
}

#[test]
fn pins_are_safe_at_the_first_boot_after_a_fault_and_once_their_owner_has_stopped() -> Result<()> {
    let mut rig = at_work()?;
    rig.send("load 0x70000000")?;
    rig.reply()?;
    turn_round(&mut rig)?;
    rig.send("off")?;
    rig.machine.wait_for("subject powered off")?;
    assert_eq!(outputs(&mut rig.machine)?, SAFE);
    Ok(())
}

#[test]
fn pins_are_safe_before_the_hypervisor_reports_its_own_panic() -> Result<()> {
    let mut machine = at_work()?.machine;
    let mut paused = machine.pause()?;
    paused.set_register(SPARE_CORE, "pc", 0x1000)?;
    paused.run_until(&[Trap::Read(CONSOLE_FLAGS)])?;
    let outputs = paused.read_memory(GPIODIR, 4)?[0];
    assert_eq!(
        [outputs, paused.read_memory(GPIODATA, 4)?[0] & outputs],
        SAFE
    );
    Ok(())
}
