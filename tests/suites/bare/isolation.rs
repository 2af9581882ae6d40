//! A hostile guest hurts only itself.

use anyhow::{Context, ensure};
use bartizan_abi::machine::{GIC_DISTRIBUTOR, GIC_REDISTRIBUTOR_STRIDE, GIC_REDISTRIBUTORS};
use bartizan_abi::machine::{RAM, UART, WATCH_WINDOW};
use bartizan_harness::Result;

use crate::checks::all_passed;
use crate::rig::{MAILBOX, Rig, guest, lines_of, number_after};

for_each_gic![
    the_base_reaches_no_memory_but_its_own,
    the_base_reaches_no_device_but_its_own,
    an_access_with_no_syndrome_faults_only_its_domain,
    a_guest_reaches_no_core_or_interrupt_but_its_own,
    the_real_cores_controls_are_out_of_reach,
    a_monitor_has_its_calls_and_cannot_write_what_it_watches,
];

/// One to one, so that the addresses which it touches are physical ones.
const BASE: &str = "role = 'base'\ndevices = []\nrestart_delay = '0ms'";

/// Has the subject touch `address` on `core`. Returns the cause in the report, which must give the
/// exact core, address and instruction, and be followed by a restart.
fn fault(rig: &mut Rig, core: u32, how: &str, address: u64) -> Result<String> {
    let command = match core {
        0 => format!("touch {how} {address:#x}"),
        _ => format!("on {core} touch {how} {address:#x}"),
    };
    let reply = rig.run(&command)?;
    ensure!(!reply.said.contains("survived"), "`{command}` was allowed");
    let pc = number_after(&reply.said, "pc 0x")?;
    let cause = || {
        let [report, next, ..] = &reply.hypervisor[..] else {
            return None;
        };
        let report = report.strip_prefix(&format!("fault in subject on core {core}: "))?;
        let cause = report.strip_suffix(&format!(", address {address:#x}, pc {pc:#x}"))?;
        (next == "subject restarting").then(|| cause.to_owned())
    };
    cause().with_context(|| format!("`{command}` at {pc:#x} gave {:?}", reply.hypervisor))
}

fn faults_as(rig: &mut Rig, core: u32, how: &str, address: u64, cause: &str) -> Result<()> {
    let found = fault(rig, core, how, address)?;
    ensure!(found.starts_with(cause), "{how} was reported as {found}");
    Ok(())
}

fn the_base_reaches_no_memory_but_its_own(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, BASE)?;
    let image = rig.machine.image().span();
    let own = rig.ram("subject")?;
    let placement = rig.machine.system().layout().domain("subject");
    let tables = placement.context("no subject")?.tables;
    let said = rig.run_quietly(&format!("touch write {:#x}", own.start + 0x20_0000))?;
    assert!(said.contains("survived"));

    let hypervisor = [image.start, image.end() - 8, tables.start];
    let canaries = [rig.canary("witness")?, rig.canary("monitor")?];
    for address in hypervisor.into_iter().chain(canaries) {
        let before = rig.machine.read_memory(address, 8)?;
        for (core, how) in [(0, "read"), (1, "write"), (0, "execute")] {
            faults_as(&mut rig, core, how, address, how)?;
        }
        assert_eq!(rig.machine.read_memory(address, 8)?, before);
    }
    for address in [own.start - 4, own.end(), WATCH_WINDOW + own.start] {
        faults_as(&mut rig, 0, "read", address, "read")?;
    }
    faults_as(&mut rig, 0, "write-pair", canaries[0], "write")?;
    faults_as(&mut rig, 0, "read-exclusive", canaries[0], "read")?;
    faults_as(&mut rig, 0, "zero-block", canaries[0] & !0xFF, "write")?;

    fault(&mut rig, 0, "walk", canaries[0] & !0xFFF)?;

    let monitor = rig.neighbours_are_well()?;
    assert!(monitor["alarms"] > 0, "the monitor heard of no fault");
    Ok(())
}

fn the_base_reaches_no_device_but_its_own(gic: u32) -> Result<()> {
    const GICH: u64 = 0x0803_0000;
    const GICV: u64 = 0x0804_0000;
    const ITS: u64 = 0x0808_0000;
    const THIRD_REDISTRIBUTOR: u64 = GIC_REDISTRIBUTORS + 2 * GIC_REDISTRIBUTOR_STRIDE;
    const WITNESS_CLOCK_MASK: u64 = 0x0901_0010;
    const FW_CFG: u64 = 0x0902_0010;
    const PCI_CONFIGURATION: u64 = 0x3F00_0000;

    let mut rig = Rig::with_neighbours(gic, BASE)?;
    let real_gic = [GICH, GICV, ITS, THIRD_REDISTRIBUTOR];
    let others = [WITNESS_CLOCK_MASK, FW_CFG, PCI_CONFIGURATION];
    for address in real_gic.into_iter().chain(others) {
        for how in ["read", "write"] {
            faults_as(&mut rig, 0, how, address, how)?;
        }
    }
    rig.neighbours_are_well().map(drop)
}

fn an_access_with_no_syndrome_faults_only_its_domain(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, crate::rig::ALWAYS_RESTARTS)?;
    let reads = ["read-pair", "read-and-step", "read-vector"];
    for address in [GIC_DISTRIBUTOR + 0x100, UART + 0x18, MAILBOX] {
        for how in reads.into_iter().chain(["write-pair", "write-and-step"]) {
            fault(&mut rig, 0, how, address)?;
        }
        fault(&mut rig, 0, "walk", address & !0xFFF)?;
    }
    rig.neighbours_are_well().map(drop)
}

fn a_guest_reaches_no_core_or_interrupt_but_its_own(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, BASE)?;
    assert_eq!(number_after(&rig.run_quietly("aim-psci")?, "accepted ")?, 0);
    rig.run("use-smc")?;
    assert_eq!(number_after(&rig.run_quietly("aim-psci")?, "accepted ")?, 0);
    assert_eq!(number_after(&rig.run_quietly("listen")?, "overheard ")?, 0);
    rig.neighbours_are_well()?;

    rig.send("meddle")?;
    rig.reply_up_to("meddled")?;
    rig.neighbours_are_well()?;
    rig.run_quietly("")?;
    rig.neighbours_are_well().map(drop)
}

fn the_real_cores_controls_are_out_of_reach(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, "")?;
    for command in ["poke-system", "on 1 poke-system"] {
        let said = rig.run_quietly(command)?;
        assert_eq!(said, "poked lost=0 counters=1 el2=0ready");
    }
    rig.check("calls")?;
    rig.neighbours_are_well().map(drop)
}

fn a_monitor_has_its_calls_and_cannot_write_what_it_watches(gic: u32) -> Result<()> {
    let address = WATCH_WINDOW + RAM;
    let commands = format!("check monitor-calls; touch read {address}; touch write {address}; off");
    let mut rig = Rig::start_with_monitor(Rig::trio(gic, "", &commands)?)?;
    rig.machine.expect("[hv] monitor started")?;
    assert_eq!(rig.machine.expect("[hv] monitor ")?, "[hv] monitor stopped");
    let report = rig.machine.wait_for("[hv] fault in monitor on core 0: ")?;
    assert!(report.contains(": write"), "{report}");
    assert_eq!(number_after(&report, "address 0x")?, address);

    let said: String = lines_of(rig.machine.console(), "monitor").collect();
    all_passed("monitor-calls", &said)?;
    let physical = rig.ram("subject")?.start;
    let first_word = rig.machine.read_memory(physical, 4)?;
    assert_eq!(first_word, std::fs::read(guest()?)?[..4]);
    assert_eq!(
        number_after(&said, "survived 0x")?.to_le_bytes()[..4],
        first_word
    );

    rig.reply()?;
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}
