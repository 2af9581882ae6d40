//! The hypervisor's virtio console ports, found by name.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_abi::control;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::wait::within;

/// Has a folder for each port, named like its device.
pub const CLASS: &str = "/sys/class/virtio-ports";
/// Ports appear, and get their names, some time after their driver loads.
pub const WAIT: Duration = Duration::from_secs(30);

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_console";

/// Whether the ports' driver has a device, and so whether they are worth waiting for.
pub fn has_device() -> bool {
    let mut entries = fs::read_dir(DRIVER).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"virtio"))
}

/// Each port's device, with its name if it has one yet.
pub fn scan(class: &Path) -> impl Iterator<Item = (PathBuf, Option<String>)> {
    let entries = fs::read_dir(class).into_iter().flatten().flatten();
    entries.map(|entry| {
        let name = fs::read_to_string(entry.path().join("name")).ok();
        let device = Path::new("/dev").join(entry.file_name());
        (device, name.map(|name| name.trim_end().to_owned()))
    })
}

/// Maps the name of each of the hypervisor's ports to its device.
pub fn all() -> Result<BTreeMap<String, PathBuf>> {
    let ports = has_device().then(|| within(WAIT, || complete(Path::new(CLASS))));
    ports.flatten().context(
        "there is no control port: does this Linux run on Bartizan, \
         with virtio_mmio and virtio_console loaded?",
    )
}

/// The ports that share a device with the control port, once all have names.
fn complete(class: &Path) -> Option<BTreeMap<String, PathBuf>> {
    // Port N of device D is vportDpN.
    let owner = |device: &Path| Some(device.to_str()?.rsplit_once('p')?.0.to_owned());
    let ports: Vec<_> = scan(class).collect();
    let is_control = |(_, name): &&(_, Option<String>)| name.as_deref() == Some(control::PORT);
    let ours = owner(&ports.iter().find(is_control)?.0);
    let ports = ports
        .into_iter()
        .filter(|(device, _)| owner(device) == ours);
    ports.map(|(device, name)| Some((name?, device))).collect()
}

/// Opens a port. Just after boot, that includes waiting for its other end, without which a read
/// would find the end of the file.
pub fn open(device: &Path) -> io::Result<File> {
    let port = File::options().read(true).write(true).open(device)?;
    await_other_end(&port)?;
    Ok(port)
}

fn await_other_end(port: &File) -> io::Result<()> {
    let connected = || {
        let mut hang_up = [PollFd::new(port.as_fd(), PollFlags::empty())];
        (poll(&mut hang_up, PollTimeout::ZERO) == Ok(0)).then_some(())
    };
    Ok(within(WAIT, connected).ok_or(ErrorKind::NotConnected)?)
}

/// Reads a port, or a socket that stands in for one, through any suspend.
///
/// The hypervisor never hangs up. But Linux takes each port for hung up from a suspend until it has
/// heard otherwise, and programs may run again before that.
pub fn read(mut port: &File, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match port.read(buffer) {
            Ok(0) if port.metadata()?.file_type().is_char_device() => await_other_end(port)?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hypervisors_own_ports_are_awaited() {
        let class = tempfile::tempdir().unwrap();
        let name = |port: &str, name| fs::write(class.path().join(port).join("name"), name);
        for port in ["vport0p0", "vport1p0", "vport1p1"] {
            fs::create_dir(class.path().join(port)).unwrap();
        }
        name("vport1p0", "control\n").unwrap();
        assert_eq!(complete(class.path()), None);
        name("vport1p1", "channel.jobs\n").unwrap();
        let ports = complete(class.path()).unwrap();
        assert_eq!(Vec::from_iter(ports.keys()), ["channel.jobs", "control"]);
        assert_eq!(ports["control"], Path::new("/dev/vport1p0"));
    }
}
