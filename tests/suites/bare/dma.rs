//! A device reaches its owner's RAM and nothing else. The DMA is real, from QEMU's `edu` device.

use bartizan_harness::Result;

use crate::rig::{Rig, lines_of, number_after};

for_each_gic![a_device_reaches_only_its_owners_ram_and_only_until_a_reset];

const CARGO: &[u8] = b"my cargo";

fn transfer(rig: &mut Rig, direction: &str, address: u64) -> Result<()> {
    let reply = rig.run(&format!("dma {direction} {address:#x}; finish-dma"))?;
    assert_eq!(number_after(&reply.said, "mastering ")?, 1);
    Ok(())
}

/// Tries a transfer that must leave `address` as it was, and be reported. Eight bytes may make two
/// accesses.
fn blocked(rig: &mut Rig, direction: &str, address: u64) -> Result<()> {
    let from = rig.machine.console().rfind('\n').map_or(0, |end| end + 1);
    let is_about_it = |line: &str| {
        let reported = number_after(line, "address 0x");
        line.starts_with("blocked DMA of subject") && reported.is_ok_and(|it| it & !4 == address)
    };
    let before = rig.machine.read_memory(address, 8)?;
    transfer(rig, direction, address)?;
    assert_eq!(rig.machine.read_memory(address, 8)?, before);
    rig.machine.wait_until("a report of the DMA", |transcript| {
        let mut lines = lines_of(&transcript.console()[from..], "hv");
        lines.any(is_about_it).then_some(())
    })
}

fn a_device_reaches_only_its_owners_ram_and_only_until_a_reset(gic: u32) -> Result<()> {
    let trio = Rig::trio(gic, "role = 'base'", "witness")?;
    let mut rig = Rig::start_with_monitor(trio.qemu(["-device", "edu,dma_mask=0xffffffffff"]))?;
    rig.reply()?;
    assert_eq!(rig.neighbours_are_well()?["alarms"], 0);

    let source = rig.ram("subject")?.start + 0x20_0000;
    let destination = source + 0x1000;
    rig.machine.write_memory(source, CARGO)?;
    transfer(&mut rig, "fetch", source)?;
    transfer(&mut rig, "store", destination)?;
    assert_eq!(rig.machine.read_memory(destination, 8)?, CARGO);

    let monitor = rig.canary("monitor")?;
    let witness = rig.canary("witness")?;
    for victim in [rig.machine.image().span().start, monitor, witness] {
        blocked(&mut rig, "store", victim)?;
    }
    blocked(&mut rig, "fetch", monitor)?;
    transfer(&mut rig, "store", destination)?;
    assert_ne!(rig.machine.read_memory(destination, 8)?, b"canary!\n");
    assert!(rig.neighbours_are_well()?["alarms"] > 0);

    // A transfer that is under way at a reset must not land in the next boot's RAM.
    transfer(&mut rig, "fetch", source)?;
    rig.run(&format!("dma store {destination:#x}; reset"))?;
    assert_eq!(number_after(&rig.run("finish-dma")?.said, "mastering ")?, 0);
    assert_eq!(rig.machine.read_memory(destination, 8)?, [0; 8]);
    Ok(())
}
