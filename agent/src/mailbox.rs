//! The mailbox as Linux sees it: a virtio console port for each monitor.
//!
//! One `write` is one datagram, and so is one `read`. Linux lets one process at a time open a port.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::mailbox::{Buffer, ToAgent, ToMonitor};

use crate::wait::within;
use crate::{local_socket, multiplexer, port};

/// What comes before a monitor's name in its port's.
pub const PORT_PREFIX: &str = "monitor.";

/// An open port.
pub struct Mailbox {
    /// The name of the monitor at the other end.
    pub monitor: String,
    port: File,
    /// Where to read in place of `port`, if that is shared.
    incoming: Option<File>,
}

impl Mailbox {
    /// Opens the ports of `monitors`, or of every monitor if none is named.
    pub fn open_all(monitors: &[String]) -> Result<Vec<Self>> {
        let ports = Self::ports(monitors)?.into_iter();
        ports.map(|(name, path)| Self::open(name, &path)).collect()
    }

    /// Connects to this domain's first monitor: through its relay, or else by its port.
    pub fn connect() -> Result<Self> {
        let (monitor, path) = Self::ports(&[])?
            .pop_first()
            .context("there is no monitor")?;
        Self::reach(monitor, &path)
    }

    /// Connects in the same way to each of `monitors`, or to every monitor if none is named.
    pub fn connect_all(monitors: &[String]) -> Result<Vec<Self>> {
        let ports = Self::ports(monitors)?.into_iter();
        ports.map(|(name, path)| Self::reach(name, &path)).collect()
    }

    fn reach(monitor: String, path: &Path) -> Result<Self> {
        match multiplexer::connect(Path::new(local_socket::FOLDER), &monitor) {
            Ok(socket) => Ok(Self::new(monitor, socket)),
            Err(_) => Self::open(monitor, path),
        }
    }

    /// Lets [`Self::connect`] reach the monitor while this keeps the port.
    pub fn share(&mut self) -> io::Result<()> {
        let folder = Path::new(local_socket::FOLDER);
        self.incoming = Some(multiplexer::share(&self.port, folder, &self.monitor)?);
        Ok(())
    }

    fn new(monitor: String, port: File) -> Self {
        let incoming = None;
        Self {
            monitor,
            port,
            incoming,
        }
    }

    fn ports(monitors: &[String]) -> Result<BTreeMap<String, PathBuf>> {
        let Some(ports) = within(port::WAIT, || find(Path::new(port::CLASS), monitors)) else {
            let wanted = match monitors {
                [] => "any monitor".to_owned(),
                names => format!("monitor `{}`", names.join("`, `")),
            };
            bail!("no mailbox port for {wanted}: are virtio_mmio and virtio_console loaded?");
        };
        Ok(ports)
    }

    fn open(monitor: String, path: &Path) -> Result<Self> {
        let port = match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                bail!("the mailbox of monitor `{monitor}` is in use: is a relay running?")
            }
            opened => opened.with_context(|| format!("cannot open {}", path.display()))?,
        };
        Ok(Self::new(monitor, port))
    }

    /// Sends one datagram, sleeping until there is room.
    pub fn send(&mut self, message: ToMonitor<'_>) -> Result<()> {
        self.write(message.encode(&mut [0; _]))
    }

    /// As [`Self::send`], for any datagram.
    pub fn write(&mut self, datagram: &[u8]) -> Result<()> {
        (self.port.write_all(datagram))
            .with_context(|| format!("cannot write to monitor `{}`", self.monitor))
    }

    /// Sleeps until a datagram comes. Returns `None` for one that this agent does not understand.
    pub fn receive<'a>(&mut self, buffer: &'a mut Buffer) -> Result<Option<ToAgent<'a>>> {
        Ok(ToAgent::decode(self.read(buffer)?))
    }

    /// As [`Self::receive`], for any datagram.
    pub fn read<'a>(&mut self, buffer: &'a mut Buffer) -> Result<&'a [u8]> {
        let length = port::read(self.incoming.as_ref().unwrap_or(&self.port), buffer)
            .with_context(|| format!("cannot read from monitor `{}`", self.monitor))?;
        ensure!(length > 0, "monitor `{}` has hung up", self.monitor);
        Ok(&buffer[..length])
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.incoming.as_ref().unwrap_or(&self.port).as_fd()
    }
}

/// A tag that an earlier agent in this boot is unlikely to have used. It need not be secret.
pub fn fresh_tag() -> u32 {
    RandomState::new().hash_one(std::process::id()) as u32
}

/// Maps each of `monitors`, or all if none is named, to its device. Gives `None` until the answer
/// is complete.
fn find(class: &Path, monitors: &[String]) -> Option<BTreeMap<String, PathBuf>> {
    let mut ports = BTreeMap::new();
    let mut unnamed = false;
    for (device, name) in port::scan(class) {
        unnamed |= name.is_none();
        if let Some(monitor) = name
            .as_ref()
            .and_then(|name| name.strip_prefix(PORT_PREFIX))
        {
            ports.insert(monitor.to_owned(), device);
        }
    }
    if monitors.is_empty() {
        return (!unnamed && !ports.is_empty()).then_some(ports);
    }
    let wanted = monitors.iter();
    wanted
        .map(|name| Some((name.clone(), ports.get(name)?.clone())))
        .collect()
}

#[cfg(test)]
pub mod fake {
    //! The monitor's end of a mailbox made from a pair of datagram sockets.

    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;
    use std::time::Duration;

    use super::*;

    pub const DEADLINE: Duration = Duration::from_secs(60);

    pub struct Monitor(pub UnixDatagram, Buffer);

    pub fn pair() -> (Mailbox, Monitor) {
        let (near, far) = UnixDatagram::pair().unwrap();
        far.set_read_timeout(Some(DEADLINE)).unwrap();
        let monitor = "kernel".into();
        let port = OwnedFd::from(near).into();
        (Mailbox::new(monitor, port), Monitor(far, [0; _]))
    }

    impl Monitor {
        pub fn send(&self, message: ToAgent<'_>) {
            self.0.send(message.encode(&mut [0; _])).unwrap();
        }

        pub fn receive(&mut self) -> ToMonitor<'_> {
            let length = self.0.recv(&mut self.1).unwrap();
            ToMonitor::decode(&self.1[..length]).unwrap()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn ports_are_found_by_name_and_only_once_all_are_there() {
        let class = tempfile::tempdir().unwrap();
        let add = |port: &str, name: Option<&str>| {
            fs::create_dir_all(class.path().join(port)).unwrap();
            if let Some(name) = name {
                fs::write(class.path().join(port).join("name"), name).unwrap();
            }
        };
        let devices = |monitors: &[&str]| {
            let monitors: Vec<_> = monitors.iter().map(|&name| name.to_owned()).collect();
            find(class.path(), &monitors).map(|ports| Vec::from_iter(ports.into_values()))
        };
        assert_eq!(devices(&[]), None);
        add("vport0p0", Some("org.example.other\n"));
        add("vport1p1", Some("monitor.a\n"));
        add("vport1p2", None);
        assert_eq!(devices(&["a"]).unwrap(), [Path::new("/dev/vport1p1")]);
        assert_eq!(devices(&["a", "b"]), None);
        assert_eq!(devices(&[]), None);
        add("vport1p2", Some("monitor.b\n"));
        let both = ["/dev/vport1p1", "/dev/vport1p2"].map(Path::new);
        assert_eq!(devices(&[]).unwrap(), both);
    }
}
