//! A key ring with a tunnel, and both ends of that tunnel. The caller is in [namespaces](crate::namespace)
//! of its own, which stand for the proxy's host.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::route::{KEEPALIVE, MTU};
use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_fakes::wan::Wan;
use bartizan_fetch::host;
use bartizan_keys::device_files::DeviceFiles;
use bartizan_keys::devices::{self, Names};
use bartizan_keys::lifecycle;
use bartizan_keys::tunnel::{self, Way, encode_key};
use bartizan_process::cleanup::Group;
use bartizan_process::command;
use nix::sched::{CloneFlags, setns};

use crate::namespace::{self, ip};

/// The host's interface.
pub const INTERFACE: &str = "wg0";
/// The operator's network, which lies through the tunnel: that of IPv4, and that of IPv6.
pub const NETWORKS: [&str; 2] = ["192.0.2.0/24", "2001:db8::/64"];
const PORT: u16 = 51820;

fn wireguard_go() -> Result<Command> {
    host::tool("wireguard-go", "wireguard-go")
}

/// Fetches what a [`Tunnel`] needs, which cannot be done from inside.
pub fn prepare() -> Result<()> {
    wireguard_go().map(drop)
}

/// Runs `work` in the network namespace of that `name`. A socket that it makes stays there.
pub fn within<T: Send>(name: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let namespace = File::open(Path::new("/run/netns").join(name))?;
    let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter it");
    thread::scope(|scope| scope.spawn(|| enter().and_then(|()| work())).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The ring, and every WireGuard process.
pub struct Tunnel(Group);

impl Tunnel {
    /// Makes the ring, for devices that find the host at `endpoint`, and starts the host's end.
    pub fn start(endpoint: SocketAddr) -> Result<Self> {
        ensure!(
            namespace::is_inside(),
            "this would hide the host's own /run"
        );
        command::output(Command::new("mount").args(["-t", "tmpfs", "none", "/run"]))?;
        let this = Self(Group::new()?);
        lifecycle::create(&this.ring())?;
        let routes = NETWORKS.map(str::parse).into_iter();
        let file = tunnel::create(
            &this.ring(),
            INTERFACE,
            endpoint.to_string().parse()?,
            None,
            routes.collect::<Result<_, _>>()?,
        )?;
        // As on a host whose router forwards another port to it.
        let port = |port| format!("ListenPort = {port}\n");
        let text = fs::read_to_string(&file)?.replace(&port(endpoint.port()), &port(PORT));
        fs::write(file, text)?;
        this.raise()?;
        Ok(this)
    }

    /// A new site's way to the host.
    pub fn wan() -> Result<Wan> {
        Wan::to((Ipv4Addr::LOCALHOST, PORT).into())
    }

    /// The ring's folder.
    pub fn ring(&self) -> PathBuf {
        self.0.folder().join("ring")
    }

    /// Starts the host's end from the ring's file, as an operator does.
    pub fn raise(&self) -> Result<()> {
        self.up(&self.ring().join(format!("tunnels/{INTERFACE}.conf")))
    }

    /// `wg-quick` takes the kernel's driver if there is one.
    fn up(&self, file: &Path) -> Result<()> {
        let mut quick = Command::new("wg-quick");
        quick.arg("up").arg(file).stdin(Stdio::null());
        quick.env(
            "WG_QUICK_USERSPACE_IMPLEMENTATION",
            wireguard_go()?.get_program(),
        );
        let status = self.0.spawn(&mut quick)?.wait()?;
        ensure!(status.success(), "wg-quick has failed: {status}");
        Ok(())
    }

    /// Makes a device that uses the tunnel.
    pub fn provision(&self, name: &str) -> Result<DeviceFiles> {
        let names = Names::Given(vec![name.into()]);
        let homes = devices::provision(&self.ring(), names, &Way::Tunnel(INTERFACE.into()))?;
        Ok(DeviceFiles::in_dir(&homes[0]))
    }

    /// Does for a simulated device what the agent does for a real one, in a new namespace of that `name`.
    /// Its interface is `wg-NAME`.
    pub fn connect(&self, name: &str, files: &DeviceFiles, wan: &Wan) -> Result<Identity> {
        let identity = Identity::decode(&fs::read(&files.identity)?)?;
        let route = &identity.route;
        let link = format!("wg-{name}");
        let file = self.0.folder().join(format!("{link}.conf"));
        let text = format!(
            "[Interface]\nPrivateKey = {}\nMTU = {MTU}\nTable = off\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0, ::/0\n",
            encode_key(&route.secret),
            encode_key(&route.peer),
        );
        fs::write(&file, text)?;
        self.up(&file)?;
        // Its UDP socket stays here, and so reaches the relay.
        let (own, own6) = route.addresses();
        let proxy = TUNNEL_PROXY.ip();
        ip(&format!(
            "netns add {name}; link set {link} netns {name}; -n {name} link set {link} up;
             -n {name} address add {own}/32 dev {link}; -n {name} address add {own6}/128 dev {link};
             -n {name} route add {proxy} dev {link}; -n {name} route add default dev {link};
             -n {name} -6 route add default dev {link}"
        ))?;
        let words = format!(
            "set {link} peer {} endpoint {} persistent-keepalive {KEEPALIVE}",
            encode_key(&route.peer),
            wan.address
        );
        within(name, || {
            command::output(Command::new("wg").args(words.split(' ')))
        })?;
        Ok(identity)
    }
}
