//! A scheduled monitor's slices. A bare-metal base runs the checks in `tests/firmware/guest/src/slices`,
//! with a count for each instruction, so none depends on the host's speed.

use bartizan_harness::promotion::{self, MAY_BORROW};
use bartizan_harness::{Boot, Result};

use crate::checks::all_passed;
use crate::rig::{domain, guest};

for_each_gic![
    a_free_core_costs_the_base_nothing,
    the_bases_cores_are_borrowed_in_turn_and_no_fixed_or_lent_one,
    no_slice_is_over_4_ms,
    the_base_cannot_interrupt_a_slice_and_loses_no_interrupt,
    a_base_with_one_core_keeps_half_of_it,
    no_register_passes_either_way,
    a_core_is_sampled_whether_running_saved_or_off,
];

/// A domain that runs `command`, and its channel to the base.
fn neighbour(name: &str, command: &str, keys: &str) -> Result<String> {
    Ok(format!(
        "[domain.{name}]\nkernel = {:?}\nmemory = '2MiB'\ncmdline = {command:?}\n{keys}\n\
         [channel.{name}]\nbetween = ['subject', {name:?}]\nsize = '4KiB'\n",
        guest()?
    ))
}

/// A system file, and the group of checks that its base runs.
struct System {
    text: String,
    group: &'static str,
}

/// A board with so many `cores`, whose base has `own`.
fn system(cores: u32, own: &[u8], group: &'static str) -> Result<System> {
    let commands = format!("timeout 1; check {group}; off");
    let base = domain(
        "subject",
        own,
        &commands,
        "role = 'base'\ndevices = ['rtc']",
    )?;
    let scheduled = neighbour("scheduled", "serve-in-slices", "")?;
    let text = format!("cores = {cores}\n{base}{scheduled}");
    Ok(System { text, group })
}

/// Runs the system to its end. Every check must pass.
fn check(gic: u32, system: &System) -> Result<()> {
    let boot = Boot::new(&system.text).gic(gic).deadline(60);
    let mut machine = boot.qemu(promotion::QEMU).start()?;
    promotion::scheduled_monitor(&mut machine, MAY_BORROW)?;
    machine.wait_for_exit()?;
    let console = machine.console();
    all_passed(system.group, console)?;
    let has = |text| console.contains(text);
    assert!(!has("panic") && !has("fault"));
    assert!(has("subject powered off"));
    Ok(())
}

fn a_free_core_costs_the_base_nothing(gic: u32) -> Result<()> {
    check(gic, &system(3, &[2, 0], "free-core")?)
}

fn the_bases_cores_are_borrowed_in_turn_and_no_fixed_or_lent_one(gic: u32) -> Result<()> {
    let mut system = system(5, &[0, 1, 3, 4], "turns")?;
    system.text += &neighbour("a", "serve", "")?;
    system.text += &neighbour("rtos", "serve", "cores = [2]")?;
    check(gic, &system)
}

fn no_slice_is_over_4_ms(gic: u32) -> Result<()> {
    check(gic, &system(1, &[0], "slices")?)?;
    check(gic, &system(3, &[2, 0, 1], "slices")?)
}

fn the_base_cannot_interrupt_a_slice_and_loses_no_interrupt(gic: u32) -> Result<()> {
    check(gic, &system(2, &[1, 0], "masking")?)
}

fn a_base_with_one_core_keeps_half_of_it(gic: u32) -> Result<()> {
    check(gic, &system(1, &[0], "half")?)
}

fn no_register_passes_either_way(gic: u32) -> Result<()> {
    check(gic, &system(1, &[0], "slice-state")?)
}

fn a_core_is_sampled_whether_running_saved_or_off(gic: u32) -> Result<()> {
    // With a free core all are running, and a base's only core is always saved.
    for (cores, own) in [(3, &[2, 0][..]), (1, &[0]), (3, &[2, 0, 1])] {
        check(gic, &system(cores, own, "samples")?)?;
    }
    Ok(())
}
