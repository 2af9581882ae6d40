//! What a release's monitor is told.

use bartizan_abi::monitor::{self as abi, hardware};
use bartizan_abi::payload::Name;

use crate::board::ReleaseHardware;
use crate::error::{Result, error};
use crate::model::{Model, Release};
use crate::plan::DomainPlan;

/// A name that has been checked, as the formats hold it.
pub fn padded(name: &str) -> Name {
    let mut padded = [0; _];
    padded[..name.len()].copy_from_slice(name.as_bytes());
    padded
}

/// The `monitor` has room for a chunk at `buffer`.
pub(super) fn describe(
    model: &Model,
    release: &Release,
    monitor: &DomainPlan<'_>,
    buffer: u64,
) -> Result<abi::Release> {
    let board = model.hardware.board;
    let domain = monitor.domain;
    let [ram] = &monitor.placement.ram[..] else {
        let error = error!("the monitor of a release needs its RAM in one piece");
        return Err(error
            .at(&domain.memory_place)
            .help("give the domains less memory"));
    };
    let registers = |name: &str| {
        let device = domain.devices.iter().find(|device| device.name == name);
        device.expect("a board that runs releases has it").registers[0].start
    };
    Ok(abi::Release {
        version: release.version,
        security: release.security,
        hardware: match board.release.as_ref().map(|it| it.hardware) {
            Some(ReleaseHardware::RaspberryPi) => hardware::RASPBERRY_PI,
            _ => hardware::VIRTIO,
        },
        board: padded(board.name),
        name: padded(&release.name),
        deadline_ms: release.deadline.as_millis() as u64,
        card: registers("card"),
        fuses: registers("fuses"),
        physical: ram.host.start,
        buffer,
    })
}
