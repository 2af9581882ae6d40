//! The QEMU arguments that emulate the hardware which a system was laid out for.

use crate::board::DeviceQemu;
use crate::system::{Domain, System};
use crate::units::MIB;

impl System {
    /// The machine, its cores and its memory. The caller adds the image, console and network.
    pub fn qemu_arguments(&self) -> Vec<String> {
        let fill = |argument: &String| {
            argument
                .replace("{gic}", &self.gic().to_string())
                .replace("{cores}", &self.cores().to_string())
                .replace("{memory}", &format!("{}M", self.memory() / MIB))
        };
        self.board().qemu.arguments.iter().map(fill).collect()
    }

    /// The `-device` of the network card, without its `netdev`, if a domain can use one.
    pub fn qemu_network_device(&self) -> Option<&'static str> {
        self.qemu_devices().find_map(|qemu| qemu.network.as_deref())
    }

    /// The `-device` of a disk, without its `drive`, if a domain can use one.
    pub fn qemu_disk_device(&self) -> Option<&'static str> {
        self.qemu_devices().find_map(|qemu| qemu.disk.as_deref())
    }

    /// Defaults that go after the user's own arguments, so that those come first.
    pub fn qemu_trailing_arguments(&self) -> Vec<String> {
        let arguments = self
            .qemu_devices()
            .flat_map(|qemu| &qemu.trailing_arguments);
        arguments.cloned().collect()
    }

    fn qemu_devices(&self) -> impl Iterator<Item = &'static DeviceQemu> {
        let devices = self.domains.iter().flat_map(Domain::all_devices);
        devices.map(|device| &device.qemu)
    }
}
