//! A scheduled monitor's slices. A bare-metal base runs the checks in `tests/firmware/guest/src/slices`,
//! with a count for each instruction, so none depends on the host's speed.

use bartizan_harness::promotion::{self, MAY_BORROW};
use bartizan_harness::{Boot, Result};

use crate::checks::all_passed;
use crate::rig::{domain, guest, lines_of};

for_each_gic![
    a_free_core_costs_the_base_nothing,
    the_bases_cores_are_borrowed_in_turn_and_no_fixed_or_lent_one,
    no_slice_is_over_4_ms,
    the_base_cannot_interrupt_a_slice_and_loses_no_interrupt,
    a_base_with_one_core_keeps_half_of_it,
    no_register_passes_either_way,
    a_monitor_that_may_not_borrow_is_kept_off_and_logged,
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

/// Runs the system to its end, and returns the console. Every check must pass.
fn check_under(gic: u32, system: &System, rules: &str) -> Result<String> {
    let boot = Boot::new(&system.text).gic(gic).deadline(60);
    let mut machine = boot.qemu(promotion::QEMU).start()?;
    promotion::scheduled_monitor(&mut machine, rules)?;
    machine.wait_for_exit()?;
    let console = machine.console();
    all_passed(system.group, console)?;
    let has = |text| console.contains(text);
    assert!(!has("panic") && !has("fault"));
    assert!(has("subject powered off"));
    Ok(console.to_owned())
}

fn check(gic: u32, system: &System) -> Result<()> {
    check_under(gic, system, MAY_BORROW).map(drop)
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

fn a_monitor_that_may_not_borrow_is_kept_off_and_logged(gic: u32) -> Result<()> {
    let console = check_under(gic, &system(1, &[0], "denied")?, "")?;
    let words = ["denied", "borrow", "scheduled_t", "subject_t"];
    let is_denial = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(lines_of(&console, "hv").any(is_denial));
    // A free core needs no permission.
    check_under(gic, &system(3, &[2, 0], "free-core")?, "").map(drop)
}

fn a_core_is_sampled_whether_running_saved_or_off(gic: u32) -> Result<()> {
    // With a free core all are running, and a base's only core is always saved.
    for (cores, own) in [(3, &[2, 0][..]), (1, &[0]), (3, &[2, 0, 1])] {
        check(gic, &system(cores, own, "samples")?)?;
    }
    Ok(())
}
