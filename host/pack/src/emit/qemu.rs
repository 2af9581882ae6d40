//! The QEMU arguments that emulate the hardware which a system was laid out for.

use crate::board::DeviceQemu;
use crate::model::{Domain, Hardware};
use crate::units::MIB;

/// The machine, its cores and its memory.
pub(crate) fn arguments(hardware: &Hardware) -> Vec<String> {
    let fill = |argument: &String| {
        argument
            .replace("{gic}", &hardware.gic.to_string())
            .replace("{cores}", &hardware.cores.to_string())
            .replace("{memory}", &format!("{}M", hardware.memory / MIB))
    };
    hardware.board.qemu.arguments.iter().map(fill).collect()
}

/// The `-device` of the network card, if one of `domains` can use one.
pub(crate) fn network_device(domains: &[Domain]) -> Option<&'static str> {
    devices(domains).find_map(|qemu| qemu.network.as_deref())
}

/// The `-device` of a disk, if one of `domains` can use one.
pub(crate) fn disk_device(domains: &[Domain]) -> Option<&'static str> {
    devices(domains).find_map(|qemu| qemu.disk.as_deref())
}

/// What the devices of `domains` need after all other arguments.
pub(crate) fn trailing_arguments(domains: &[Domain]) -> Vec<String> {
    let arguments = devices(domains).flat_map(|qemu| &qemu.trailing_arguments);
    arguments.cloned().collect()
}

fn devices(domains: &[Domain]) -> impl Iterator<Item = &'static DeviceQemu> {
    let devices = domains.iter().flat_map(Domain::all_devices);
    devices.map(|device| &device.qemu)
}
