//! The base domain's network under QEMU: the arguments that put the proxy in its only path.
//!
//! ```text
//! card - device.sock - bartizan-proxy - uplink.sock - hub - QEMU's user network
//! ```
//!
//! QEMU listens on both sockets and the proxy connects, so either may start first. Nothing here
//! takes a TCP port, so runs in parallel cannot collide.

mod capture;

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use capture::Packet;
use capture::packets;

/// The user network's gateway, which answers pings.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// Where the guest finds [`Options::host_ports`].
pub const HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 100);
/// The card's Ethernet address.
pub const MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
/// How QEMU's harmless complaint about a gated network ends: the card is not on the hub, on purpose.
pub const HUB_WARNING: &str = "warning: hub 0 with no nics";
/// How QEMU's harmless complaint starts when Linux asks the USB card for an optional descriptor.
pub const USB_WARNING: &str = "usbnet: failed control transaction: request 0x8006";

const DEVICE_SOCKET: &str = "device.sock";
const UPLINK_SOCKET: &str = "uplink.sock";
const CONTROL_SOCKET: &str = "control";
const CAPTURE: &str = "uplink.pcap";

/// The network card that the base domain gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Nic {
    /// virtio on PCI, in the one form that an SMMU can confine.
    #[default]
    VirtioPci,
    /// CDC Ethernet, for a board that has a USB controller.
    Usb,
}

/// How to wire the network.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The card.
    pub nic: Nic,
    /// Whether the proxy carries the traffic. With no monitor to admit it, a system goes without.
    pub gated: bool,
    /// Two TAP interfaces on one Linux bridge, the device's and the uplink's, which take the
    /// sockets' place. The gate is then the kernel's.
    pub bridge_ports: Option<[String; 2]>,
    /// Whether the uplink reaches all that this machine can, with a default route and DNS.
    pub open: bool,
    /// TCP ports on this machine's loopback that the guest reaches at [`HOST`]. A closed uplink
    /// reaches no others, since a service on loopback may well lead further.
    pub host_ports: Vec<u16>,
    /// Whether to record the uplink's frames for [`Network::captured`].
    pub capture: bool,
}

/// One run's network.
#[derive(Clone, Debug)]
pub struct Network {
    directory: String,
    proxy: String,
    options: Options,
}

impl Network {
    /// Plans a network whose sockets are in `directory`, which only this run may be able to enter.
    /// `proxy` is the `bartizan-proxy` program, which a gate and host ports need.
    pub fn new(
        directory: impl AsRef<Path>,
        proxy: impl AsRef<Path>,
        mut options: Options,
    ) -> Result<Self> {
        let text = |path: &Path| {
            let text = path.to_str().map(str::to_owned);
            text.with_context(|| format!("QEMU needs a UTF-8 path, not {}", path.display()))
        };
        let directory = text(directory.as_ref())?;
        ensure!(
            !options.gated
                || SocketAddr::from_pathname(format!("{directory}/{DEVICE_SOCKET}")).is_ok(),
            "{directory} is too long a path for a Unix socket; set TMPDIR to a shorter one"
        );
        ensure!(
            !options.host_ports.contains(&0),
            "0 is not a port that a guest can reach"
        );
        options.host_ports.sort_unstable();
        options.host_ports.dedup();
        Ok(Self {
            directory,
            proxy: text(proxy.as_ref())?,
            options,
        })
    }

    /// The arguments that give QEMU the card and the uplink.
    pub fn qemu_args(&self) -> Vec<String> {
        let mut args = Vec::new();
        let mut add = |flag: &str, value: String| args.extend([flag.to_owned(), value]);
        add("-netdev", self.user_network());
        if self.options.gated {
            for (side, id, socket) in [(0, "device", DEVICE_SOCKET), (1, "uplink", UPLINK_SOCKET)] {
                let path = escaped(&self.path(socket));
                add(
                    "-netdev",
                    match &self.options.bridge_ports {
                        Some(ports) => format!(
                            "tap,id={id},ifname={},script=no,downscript=no",
                            escaped(&ports[side])
                        ),
                        None => format!("stream,id={id},server=on,addr.type=unix,addr.path={path}"),
                    },
                );
            }
            for end in ["uplink", "user"] {
                add(
                    "-netdev",
                    format!("hubport,id={end}-port,hubid=0,netdev={end}"),
                );
            }
        }
        add("-device", self.card());
        if self.options.nic == Nic::Usb {
            let path = escaped(&self.path(CONTROL_SOCKET));
            add(
                "-chardev",
                format!("socket,id=control,path={path},server=on,wait=off"),
            );
            add("-mon", "control".to_owned());
        }
        if self.options.capture {
            let file = escaped(&self.path(CAPTURE));
            add(
                "-object",
                format!("filter-dump,id=capture,netdev=user,file={file}"),
            );
        }
        args
    }

    /// The proxy for this network, with the key file `keys`, if the network has a gate.
    pub fn proxy_command(&self, keys: &Path) -> Option<Command> {
        self.options.gated.then(|| {
            let mut command = Command::new(&self.proxy);
            command.arg("serve").arg("--keys").arg(keys);
            match &self.options.bridge_ports {
                Some([port, _]) => command.args(["--port", port]),
                None => command.args([
                    "--device",
                    &self.path(DEVICE_SOCKET),
                    "--uplink",
                    &self.path(UPLINK_SOCKET),
                ]),
            };
            command
        })
    }

    /// Every frame that the uplink has carried so far, in either direction, beyond the gate.
    pub fn captured(&self) -> Result<Vec<Packet>> {
        ensure!(self.options.capture, "this network records no frames");
        let path = self.path(CAPTURE);
        let file = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        Ok(packets(&file).collect())
    }

    /// Whether a proxy carries its traffic.
    pub fn is_gated(&self) -> bool {
        self.options.gated
    }

    /// The kind of card.
    pub fn nic(&self) -> Nic {
        self.options.nic
    }

    /// Pulls a USB card out and plugs it in again.
    pub fn replug(&self) -> io::Result<()> {
        let mut control = UnixStream::connect(self.path(CONTROL_SOCKET))?;
        write!(control, "device_del card\ndevice_add {}\n", self.card())?;
        control.shutdown(Shutdown::Write)?;
        io::copy(&mut control, &mut io::sink()).map(drop)
    }

    fn card(&self) -> String {
        let model = match self.options.nic {
            Nic::VirtioPci => "virtio-net-pci,disable-legacy=on,iommu_platform=on,romfile=",
            // On the root port, or QEMU adds a hub.
            Nic::Usb => "usb-net,id=card,port=1",
        };
        let peer = if self.options.gated { "device" } else { "user" };
        let mac = MAC.map(|byte| format!("{byte:02x}")).join(":");
        format!("{model},netdev={peer},mac={mac}")
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.directory)
    }

    fn user_network(&self) -> String {
        // `restrict` also stops name look-ups, which QEMU would pass to the host's resolver.
        let mut netdev = String::from(if self.options.open {
            "user,id=user"
        } else {
            "user,id=user,restrict=on,ipv6=off"
        });
        // QEMU splits the command into words as a shell would, and runs it for each connection.
        let program = escaped(&format!("'{}'", self.proxy.replace('\'', r"'\''")));
        for port in &self.options.host_ports {
            netdev += &format!(",guestfwd=tcp:{HOST}:{port}-cmd:{program} splice {port}");
        }
        netdev
    }
}

/// `value` as part of one of QEMU's comma-separated options.
pub fn escaped(value: &str) -> String {
    value.replace(',', ",,")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gated() -> Options {
        Options {
            gated: true,
            ..Options::default()
        }
    }

    fn args(options: Options) -> String {
        Network::new("/run/a,b", "/it's/proxy", options)
            .unwrap()
            .qemu_args()
            .join(" ")
    }

    #[test]
    fn a_gated_card_has_no_path_but_the_proxy() {
        assert!(args(gated()).contains("romfile=,netdev=device,"));
        assert!(!args(gated()).contains("hubid=0,netdev=device"));
        assert!(args(Options::default()).contains("romfile=,netdev=user,"));
    }

    #[test]
    fn only_the_flag_opens_the_uplink() {
        assert!(args(gated()).contains("restrict=on"));
        assert!(args(Options::default()).contains("restrict=on"));
        assert!(
            !args(Options {
                open: true,
                ..gated()
            })
            .contains("restrict")
        );
    }

    #[test]
    fn a_path_cannot_add_options_or_words() {
        let args = args(Options {
            host_ports: vec![80, 80],
            ..gated()
        });
        assert!(args.contains("addr.path=/run/a,,b/device.sock "));
        assert_eq!(
            args.matches(r":80-cmd:'/it'\''s/proxy' splice 80").count(),
            1
        );
    }

    #[test]
    fn a_folder_too_deep_for_a_socket_is_refused_with_the_remedy() {
        let error = Network::new("/deep".repeat(30), "proxy", gated()).unwrap_err();
        assert!(error.to_string().contains("TMPDIR"));
    }

    #[test]
    fn a_record_still_being_written_is_left_for_later() {
        let record = |bytes: &[u8]| {
            let length = (bytes.len() as u32).to_ne_bytes();
            [&[0; 8], &length[..], &length, bytes].concat()
        };
        let file = [vec![0; 24], record(b"first"), record(b"second")].concat();
        let lengths = |file| {
            packets(file)
                .map(|packet| packet.bytes.len())
                .collect::<Vec<_>>()
        };
        assert_eq!(lengths(&file), [5, 6]);
        assert_eq!(lengths(&file[..file.len() - 1]), [5]);
        assert_eq!(lengths(&file[..3]), [0; 0]);
    }
}
