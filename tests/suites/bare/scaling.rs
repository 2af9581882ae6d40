//! Core lending and channels. A bare-metal base runs the checks in `tests/firmware/guest/src/scaling`.

use std::path::{Path, PathBuf};

use bartizan_fetch::host;
use bartizan_harness::{Boot, Result};
use bartizan_process::command;
use bartizan_workspace as workspace;

use crate::checks::all_passed;
use crate::rig::{Rig, domain, guest};

for_each_gic![
    cores_move_and_counters_continue,
    no_state_is_lost_or_leaks,
    a_core_always_comes_back,
    only_a_sound_download_replaces_a_program,
    channels_carry_streams_between_hostile_ends,
    the_c_guest_and_the_sample_use_their_channels,
    sixteen_domains_share_eight_cores,
    a_lent_core_stays_lent_through_the_bases_reboot,
];

/// The base, which numbers its cores unlike the board.
const BASE_CORES: [u8; 3] = [2, 0, 3];

fn base(cores: &[u8]) -> Result<String> {
    domain("subject", cores, "", "role = 'base'\ndevices = ['rtc']")
}

fn channel(name: &str, between: [&str; 2]) -> String {
    format!("[channel.{name}]\nbetween = {between:?}\nsize = '4KiB'\n")
}

/// A sandbox with further `keys`, and its channel to the base.
fn sandbox(name: &str, kernel: &Path, keys: &str) -> String {
    format!("[domain.{name}]\nkernel = {kernel:?}\n{keys}\n") + &channel(name, ["subject", name])
}

/// A sandbox that runs the base's jobs.
fn servant(name: &str, memory: &str, keys: &str) -> Result<String> {
    let keys = format!("memory = {memory:?}\ncmdline = 'serve'\nmax_download = '64KiB'\n{keys}");
    Ok(sandbox(name, &guest()?, &keys))
}

fn start(gic: u32, system: &str) -> Result<Rig> {
    let mut rig = Rig::start(Boot::new(system).gic(gic))?;
    rig.reply()?;
    Ok(rig)
}

/// The domains that the checks expect.
fn usual_system() -> Result<String> {
    let tables = [
        base(&BASE_CORES)?,
        servant("a", "1MiB", "")?,
        servant("b", "1MiB", "")?,
        servant("host", "1MiB", "")?,
        servant("wide", "1MiB", "max_cores = 2")?,
        servant("big", "128MiB", "")?,
        domain("rtos", &[1], "serve", "")?,
        channel("rtos", ["subject", "rtos"]),
        channel("pair", ["a", "b"]),
    ];
    Ok(tables.concat())
}

/// Runs a group of the base's checks. The hypervisor reports each boot and fault meanwhile.
fn check(rig: &mut Rig, group: &str) -> Result<()> {
    let said = rig.run(&format!("check {group}"))?.said;
    all_passed(group, &said)
}

fn cores_move_and_counters_continue(gic: u32) -> Result<()> {
    check(&mut start(gic, &usual_system()?)?, "transitions")
}

fn no_state_is_lost_or_leaks(gic: u32) -> Result<()> {
    check(&mut start(gic, &usual_system()?)?, "lent-state")
}

fn a_core_always_comes_back(gic: u32) -> Result<()> {
    check(&mut start(gic, &usual_system()?)?, "hand-over")
}

fn only_a_sound_download_replaces_a_program(gic: u32) -> Result<()> {
    check(&mut start(gic, &usual_system()?)?, "downloads")
}

fn channels_carry_streams_between_hostile_ends(gic: u32) -> Result<()> {
    check(&mut start(gic, &usual_system()?)?, "channels")
}

/// Builds the example as its comment says.
fn c_guest(gic: u32) -> Result<PathBuf> {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("shout-{gic}.elf"));
    let mut compiler = host::tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")?;
    compiler.current_dir(workspace::root().join("guests/client"));
    compiler.args([
        "-std=c99",
        "-O2",
        "-Iinclude",
        "-ffreestanding",
        "-mgeneral-regs-only",
    ]);
    compiler.args(["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]);
    compiler.args(["-nostdlib", "-static", "-Wl,-Ttext-segment=0x40000000"]);
    compiler.args(["examples/c/start.S", "examples/c/shout.c", "-o"]);
    command::output(compiler.arg(&program))?;
    Ok(program)
}

fn the_c_guest_and_the_sample_use_their_channels(gic: u32) -> Result<()> {
    let tables = [
        base(&BASE_CORES)?,
        sandbox("c", &c_guest(gic)?, "memory = '256KiB'"),
        sandbox("sample", Path::new("sample:sandbox"), "memory = '1MiB'"),
    ];
    check(&mut start(gic, &tables.concat())?, "examples")
}

fn sixteen_domains_share_eight_cores(gic: u32) -> Result<()> {
    let mut system = format!("cores = 8\n{}", base(&[0, 1, 2, 3, 4, 5, 6, 7])?);
    for number in 1..16 {
        system += &servant(&format!("s{number}"), "1MiB", "")?;
    }
    check(&mut start(gic, &system)?, "crowd")
}

fn a_lent_core_stays_lent_through_the_bases_reboot(gic: u32) -> Result<()> {
    let mut rig = start(gic, &usual_system()?)?;
    check(&mut rig, "before-reboot")?;
    assert!(
        rig.run("reset")?
            .hypervisor
            .contains(&"subject restarting".to_owned())
    );
    check(&mut rig, "after-reboot")
}
