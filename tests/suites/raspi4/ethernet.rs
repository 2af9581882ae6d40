//! The Ethernet controller's filter, with a model of the controller behind it.

use bartizan_harness::genet::{self, GENET};
use bartizan_harness::{Boot, Machine, Result};

use crate::rig::{Folder, boot, guest, register};

#[test]
fn debians_driver_carries_traffic_and_root_cannot_aim_a_frame_at_the_monitor() -> Result<()> {
    let mut linux = genet::boot("6.12")?.start()?;
    genet::carry_traffic(&mut linux, 2)?;
    genet::aim_at_others(&mut linux)
}

/// The test guest as the base, with the controller.
fn owner(keys: &str) -> Result<String> {
    Ok(guest(0, "")? + "role = 'base'\ndevices = ['ethernet']\n" + keys)
}

/// What the guest and the hypervisor say, until the guest waits for its next command.
fn ask(machine: &mut Machine, command: &str) -> Result<String> {
    let from = machine.console().len();
    machine.send(format!("{command}\n"))?;
    machine.wait_until("the guest's answer", |transcript| {
        let said = &transcript.console()[from..];
        said.contains("ready").then(|| said.to_owned())
    })
}

#[test]
fn only_listed_words_reach_the_controller_and_a_restart_undoes_what_they_did() -> Result<()> {
    /// Where that hypervisor has the controller's registers.
    const INERT: u64 = 0x3B40_0000;
    const FIRST_BUFFER: u64 = 0x2004;
    let board = genet::board("raspi4-genet-inert")?;
    let mut machine = Boot::new(&owner("")?).own_board(board).start()?;
    machine.wait_for("ready")?;
    let spare = machine.system().layout().domains[0].ram[0].host.end() as u32 - 0x1000;

    for (access, offset, outcome) in [
        ("read", 0x300, "survived 0x55"),
        ("read", 0x040, "the register or bit is not listed"),
        ("write", 0x040, "the register or bit is not listed"),
        ("read-signed-byte", 0x300, "the access is not of one word"),
        ("write", FIRST_BUFFER, "the buffer is outside the domain"),
    ] {
        machine.write_memory(INERT + offset, &0x55u32.to_le_bytes())?;
        let said = ask(
            &mut machine,
            &format!("touch {access} {:#x}", GENET + offset),
        )?;
        let is_refused = said.contains("[hv] refused");
        assert!(said.contains(outcome), "{said}");
        assert_eq!(said.contains("survived 0x55"), !is_refused, "{said}");
        assert_eq!(register(&mut machine, INERT + offset)?, 0x55);
    }

    let said = ask(&mut machine, &format!("touch write-pair {GENET:#x}"))?;
    assert!(said.contains("write that cannot be emulated"), "{said}");
    assert!(said.contains("guest restarting"), "{said}");
    assert_eq!(register(&mut machine, INERT + FIRST_BUFFER)?, spare);
    Ok(())
}

#[test]
fn an_owner_whose_policy_denies_the_controller_cannot_reach_its_filter() -> Result<()> {
    let folder = Folder::new()?;
    let needed = boot(&owner("")?).system()?.policy().text().to_owned();
    let lines = needed
        .lines()
        .filter(|line| !line.ends_with(":device map;"));
    let policy = folder.put("no.te", Vec::from_iter(lines).join("\n").as_bytes())?;
    let text = owner(&format!("[policy]\nfile = {policy:?}"))?;
    let board = genet::board("raspi4-genet-inert")?;
    let mut machine = Boot::new(&text).own_board(board).start()?;
    machine.wait_for("ready")?;
    let said = ask(&mut machine, &format!("touch read {GENET:#x}"))?;
    assert!(said.contains("[hv] fault in guest"), "{said}");
    Ok(())
}

#[test]
fn the_hypervisor_that_ships_does_not_touch_the_controller_that_qemu_lacks() -> Result<()> {
    let mut machine = boot(&owner("")?).start()?;
    machine.wait_for("ready")?;
    let said = ask(&mut machine, &format!("touch read {GENET:#x}"))?;
    assert!(said.contains("the device cannot be used here"), "{said}");
    assert!(said.contains("survived 0x0"), "{said}");
    Ok(())
}
