//! The virtual machine keeps to Arm's specifications, as the guest's own checks judge.

use std::fs;
use std::path::Path;

use bartizan_abi::machine::GIC_DISTRIBUTOR;
use bartizan_harness::{Boot, Result, binary};

use crate::rig::{Rig, domain, number_after};

for_each_gic![
    the_checks_pass_with_no_hypervisor,
    interrupts_keep_their_state,
    interrupts_arrive_by_priority,
    interrupts_nest_beyond_the_list_registers,
    interrupts_reach_the_right_core,
    timers_and_level_interrupts_follow_their_lines,
    a_storm_of_sgis_loses_none,
    psci_and_our_calls_work_by_hvc_and_smc,
    exits_keep_every_register,
    emulated_loads_extend_their_sign,
    the_base_has_the_same_machine,
    a_real_devices_interrupt_reaches_its_owner_even_after_a_reset,
    no_guest_notices_its_cores_and_pages_being_moved,
];

/// What shows that the checks ask for the architecture, and not for this hypervisor.
fn the_checks_pass_with_no_hypervisor(gic: u32) -> Result<()> {
    let mut rig = Rig::without_hypervisor(gic)?;
    rig.check("state priority nesting sgi routing lines device storm psci")?;
    if gic == 3 {
        rig.check("migration")?;
    }
    Ok(())
}

fn interrupts_keep_their_state(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("state")
}

fn interrupts_arrive_by_priority(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("priority")
}

fn interrupts_nest_beyond_the_list_registers(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("nesting")
}

fn interrupts_reach_the_right_core(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("sgi routing migration")
}

fn timers_and_level_interrupts_follow_their_lines(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("lines")
}

fn a_storm_of_sgis_loses_none(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("storm")
}

fn psci_and_our_calls_work_by_hvc_and_smc(gic: u32) -> Result<()> {
    let mut rig = Rig::alone(gic)?;
    rig.check("psci psci-options calls")?;
    rig.run("use-smc")?;
    rig.check("psci psci-options calls")
}

fn exits_keep_every_register(gic: u32) -> Result<()> {
    Rig::alone(gic)?.check("registers")
}

fn emulated_loads_extend_their_sign(gic: u32) -> Result<()> {
    // The guest gives every interrupt the priority 0x80.
    let priority = GIC_DISTRIBUTOR + 0x400 + 40;
    let mut rig = Rig::alone(gic)?;
    for (how, value) in [
        ("read", 0x8080_8080),
        ("read-signed-byte", 0xFFFF_FFFF_FFFF_FF80),
        ("read-signed-byte-narrow", 0xFFFF_FF80),
    ] {
        let said = rig.run_quietly(&format!("touch {how} {priority}"))?;
        assert_eq!(number_after(&said, "survived 0x")?, value, "{how}");
    }
    Ok(())
}

fn the_base_has_the_same_machine(gic: u32) -> Result<()> {
    let system = domain("subject", &[0, 1, 2, 3], "", "role = 'base'\ndevices = []")?;
    let mut rig = Rig::start(Boot::new(&system).gic(gic))?;
    rig.reply()?;
    rig.check("state lines psci calls")
}

fn a_real_devices_interrupt_reaches_its_owner_even_after_a_reset(gic: u32) -> Result<()> {
    let mut rig = Rig::alone(gic)?;
    rig.check("device")?;
    rig.run("leave-clock-active; reset")?;
    rig.check("device")
}

/// The stressed hypervisor keeps moving each virtual core to another real one, and keeps taking
/// pages away and putting them back.
fn no_guest_notices_its_cores_and_pages_being_moved(gic: u32) -> Result<()> {
    let name = format!("qemu-virt-gicv{gic}");
    let stressed = binary("bartizan-qemu-virt", &format!("{name}-stressed"))?;
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stressed");
    fs::create_dir_all(&folder)?;
    fs::copy(stressed, folder.join(name))?;
    let mut rig = Rig::alone_with(gic, |boot| {
        boot.options(|options| options.sources.firmware = Some(folder))
    })?;
    rig.check("state priority nesting sgi routing migration lines device storm")?;
    rig.check("psci psci-options calls registers")
}
