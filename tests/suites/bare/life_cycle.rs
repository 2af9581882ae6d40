//! Booting, resetting, stopping and powering off one domain among others.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bartizan_abi::machine::RAM;
use bartizan_harness::{Boot, Result, elf};

use crate::rig::{Rig, domain, guest, lines_of, number_after};

for_each_gic![
    a_hundred_resets_leave_the_neighbours_alone,
    every_boot_finds_the_machine_as_the_first_did,
    a_guest_that_ends_leaves_its_neighbours_running,
];

/// Bao had this fault (its bug 157).
fn a_hundred_resets_leave_the_neighbours_alone(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, "")?;
    let ways = ["reset", "reset warm", "reset warm32", "on 1 reset"];
    for command in ways.iter().cycle().take(100) {
        let reply = rig.run(command)?;
        assert_eq!(reply.hypervisor[0], "subject restarting");
    }
    rig.neighbours_are_well().map(drop)
}

/// hvisor had this fault (its bug 261).
fn every_boot_finds_the_machine_as_the_first_did(gic: u32) -> Result<()> {
    let system = domain("subject", &[2, 0, 3, 1], "snapshot", "on_fault = 'restart'")?;
    let mut rig = Rig::start(Boot::new(&system).gic(gic))?;
    let split = |said: &str| {
        let (_, snapshot) = said.split_once("state uart").expect("a snapshot");
        let (state, seed) = snapshot.split_once("seed ").expect("a seed");
        (state.to_owned(), seed.to_owned())
    };
    let (first, seed) = split(&rig.reply()?.said);
    assert!(first.contains("ram has 0 soiled words"), "{first}");
    let mut seeds = BTreeSet::from([seed]);

    for ending in ["reset", "reset warm", "touch write 0"] {
        let reply = rig.run(&format!("dirty; {ending}"))?;
        assert!(reply.said.contains("dirty"));
        let (state, seed) = split(&reply.said);
        for (now, then) in state.split("state ").zip(first.split("state ")) {
            assert_eq!(now, then, "after `{ending}`");
        }
        assert_eq!(state.len(), first.len());
        assert!(seeds.insert(seed), "a seed came twice");
    }
    // The real timers' interrupts were active on every core.
    rig.check("lines routing storm")
}

fn a_guest_that_ends_leaves_its_neighbours_running(gic: u32) -> Result<()> {
    for (command, line) in [
        ("on 1 off", "[hv] subject powered off"),
        ("dirty; touch read 0", "[hv] subject stopped"),
    ] {
        let mut rig = Rig::with_neighbours(gic, "")?;
        rig.send(command)?;
        rig.machine.wait_for(line)?;
        rig.neighbours_are_well()?;
        let (_, afterwards) = rig.machine.console().split_once(line).expect("it came");
        assert!(!afterwards.contains("subject"), "{afterwards}");
    }
    Ok(())
}

#[test]
fn elf_image_and_raw_guests_boot_where_they_should_with_their_own_seeds() -> Result<()> {
    let image = fs::read(guest()?)?;
    let mut raw = image.clone();
    raw[8..64].fill(0);
    let guests = [
        ("image", image.clone(), RAM, ""),
        ("elf", elf(&image, RAM + 0x20_0000), RAM + 0x20_0000, ""),
        ("raw", raw, RAM + 0x10_1000, "load_address = 0x4010_1000"),
    ];
    let mut system = String::new();
    for (core, (name, bytes, _, keys)) in guests.iter().enumerate() {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("guest.{name}"));
        fs::write(&path, bytes)?;
        system += &format!(
            "[domain.{name}]\nkernel = {path:?}\nmemory = '4MiB'\ncores = [{core}]\n\
             cmdline = 'snapshot; touch read {RAM}; off'\n{keys}\n"
        );
    }
    let mut machine = Boot::new(&system).start()?;
    assert!(machine.wait_for_exit()?.success());

    let console = machine.console();
    let mut seeds = BTreeSet::new();
    for (name, _, address, _) in guests {
        let said = |start| lines_of(console, name).find(|line| line.starts_with(start));
        let pc = number_after(said("pc ").unwrap_or_default(), "pc 0x")?;
        assert!((address..address + image.len() as u64).contains(&pc));
        assert!(seeds.insert(said("seed ")), "two domains share a seed");
    }
    Ok(())
}
