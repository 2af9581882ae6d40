//! The routed gate, with simulated devices behind real WireGuard.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_fakes::device::{Running, Simulated};
use bartizan_fakes::wan::Wan;
use bartizan_harness::namespace::{self, ip};
use bartizan_harness::proxy::{Proxy, TIMEOUT, eventually};
use bartizan_harness::tunnel::{self, INTERFACE, Tunnel, within};
use bartizan_keys::tunnel::encode_key;
use bartizan_process::command;

use crate::{DEFAULTS, assert_stands};

/// A server on the operator's network, one hop beyond the host.
const SERVER: [&str; 2] = ["192.0.2.2", "2001:db8::2"];
/// Its port that an exception leaves open. Markers take it, which show that earlier probes have had
/// their chance.
const MARKER: u16 = 123;
const PROBE: u16 = 4000;
const PASSES: [bool; 4] = [true; _];
const SHUT: [bool; 4] = [false; _];

struct Site {
    name: &'static str,
    identity: Identity,
    wan: Wan,
}

/// A running proxy, whose file has the sites `a` and `b`. That of `a` ends with these `keys`.
fn network(keys: &str) -> Result<(Tunnel, Proxy, [Site; 2])> {
    let tunnel = Tunnel::start("198.51.100.1:51820".parse()?)?;
    for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        fs::write(format!("/proc/sys/net/{switch}"), "1")?;
    }
    let [server, server6] = SERVER;
    ip(&format!(
        "netns add server; link add lan type veth peer name lan netns server;
         link set lan up; address add 192.0.2.1/24 dev lan; address add 2001:db8::1/64 dev lan nodad;
         -n server link set lan up; -n server address add {server}/24 dev lan;
         -n server address add {server6}/64 dev lan nodad;
         -n server route add default via 192.0.2.1; -n server route add default via 2001:db8::1"
    ))?;
    let mut proxy = Proxy::new()?;
    let key = |name| {
        let files = tunnel.provision(name)?;
        fs::copy(&files.proxy, proxy.folder().join(format!("{name}.key")))?;
        anyhow::Ok(files)
    };
    let files = [key("a")?, key("b")?];
    let entry = |name| format!("[device.{name}]\nkeys = '{name}.key'\ntunnel = '{INTERFACE}'\n");
    let exception = format!(
        "[exception.time]\naddress = '{server}'\nprotocol = 'udp'\nport = {MARKER}\nrate = 10000\n"
    );
    proxy.configure(&[DEFAULTS, &exception, &entry("b"), &entry("a"), keys].concat())?;
    proxy.start()?;
    expect_peers(2)?;
    let site = |name, files| {
        let wan = Tunnel::wan()?;
        let identity = tunnel.connect(name, files, &wan)?;
        anyhow::Ok(Site {
            name,
            identity,
            wan,
        })
    };
    let sites = [site("a", &files[0])?, site("b", &files[1])?];
    Ok((tunnel, proxy, sites))
}

fn wg(words: &str) -> Result<String> {
    command::output(Command::new("wg").args(words.split(' ')))
}

fn expect_peers(count: usize) -> Result<()> {
    eventually("the proxy to set the peers", || {
        let peers = wg(&format!("show {INTERFACE} peers"))?;
        Ok((peers.lines().count() == count).then_some(()))
    })
}

fn bind(place: &str, address: IpAddr, port: u16) -> Result<UdpSocket> {
    let socket = within(place, || Ok(UdpSocket::bind((address, port))?))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn has_heard(socket: &UdpSocket) -> bool {
    socket.recv(&mut [0]).is_ok()
}

impl Site {
    fn addresses(&self) -> [IpAddr; 2] {
        let (own, own6) = self.identity.route.addresses();
        [own.into(), own6.into()]
    }

    /// Connects a new boot of `identity` from here.
    fn dial(&self, identity: &Identity) -> Result<Running> {
        let device = Simulated::boot(identity, 1)?;
        within(self.name, || Running::connect(device, TUNNEL_PROXY.into()))
    }

    fn admit(&self, proxy: &mut Proxy) -> Result<Running> {
        let device = self.dial(&self.identity)?;
        proxy.expect(&format!("{}: admitted", self.name))?;
        Ok(device)
    }

    /// Sends markers to the server and back, a few times over.
    fn flush(&self) -> Result<()> {
        let near = bind(self.name, self.addresses()[0], 0)?;
        let far = bind("server", SERVER[0].parse()?, MARKER)?;
        for (from, to) in [[(&near, &far), (&far, &near)]; 2].concat() {
            eventually("a marker", || {
                from.send_to(b"m", to.local_addr()?)?;
                Ok(has_heard(to).then_some(()))
            })?;
        }
        Ok(())
    }

    /// Whether datagrams pass between its `own` addresses and those of `place`: out and in by IPv4,
    /// and then by IPv6.
    fn exchange(&self, own: [IpAddr; 2], place: &str, other: [IpAddr; 2]) -> Result<[bool; 4]> {
        self.flush()?;
        let mut ends = Vec::new();
        for (own, other) in own.into_iter().zip(other) {
            let (near, far) = (bind(self.name, own, PROBE)?, bind(place, other, PROBE)?);
            near.send_to(b"p", far.local_addr()?)?;
            far.send_to(b"p", near.local_addr()?)?;
            ends.extend([far, near]);
        }
        self.flush()?;
        Ok(std::array::from_fn(|index| has_heard(&ends[index])))
    }

    fn reach(&self) -> Result<[bool; 4]> {
        let server = [SERVER[0].parse()?, SERVER[1].parse()?];
        self.exchange(self.addresses(), "server", server)
    }

    /// A router takes a moment to find its neighbours.
    fn expect(&self, reach: [bool; 4]) -> Result<()> {
        eventually(&format!("{} to reach {reach:?}", self.name), || {
            Ok((self.reach()? == reach).then_some(()))
        })
    }
}

#[test]
fn a_peer_passes_only_while_it_has_a_lease() -> Result<()> {
    namespace::test(tunnel::prepare, || {
        let (tunnel, mut proxy, [a, b]) = network("")?;
        let _neighbour = b.admit(&mut proxy)?;
        b.expect(PASSES)?;
        assert_eq!(a.reach()?, SHUT);
        let between = || a.exchange(a.addresses(), "b", b.addresses());
        assert_eq!(between()?, SHUT);

        let device = a.admit(&mut proxy)?;
        a.expect(PASSES)?;
        eventually("neighbours", || Ok((between()? == PASSES).then_some(())))?;
        let server = within("server", || Ok(TcpListener::bind((SERVER[1], PROBE))?))?;
        let mut flow = within("a", || Ok(TcpStream::connect(server.local_addr()?)?))?;
        let (mut far, _) = server.accept()?;

        device.send(Simulated::tamper)?;
        proxy.expect("a: quarantined")?;
        flow.write_all(b"secret")?;
        assert_eq!([a.reach()?, between()?, b.reach()?], [SHUT, SHUT, PASSES]);
        far.set_nonblocking(true)?;
        assert!(far.read(&mut [0]).is_err(), "an established flow went on");
        // Nor is the host itself within reach.
        let host = IpAddr::from(Ipv4Addr::new(10, 66, 0, 1));
        let service = UdpSocket::bind((host, PROBE))?;
        service.set_nonblocking(true)?;
        bind("a", a.addresses()[0], 0)?.send_to(b"p", (host, PROBE))?;
        a.flush()?;
        assert!(!has_heard(&service));

        // An interface that is made anew has no peers until the gate is on it.
        proxy.kill();
        ip(&format!("link delete {INTERFACE}"))?;
        eventually("WireGuard to end", || {
            Ok(wg(&format!("show {INTERFACE}")).err().map(drop))
        })?;
        tunnel.raise()?;
        assert_eq!(wg(&format!("show {INTERFACE} peers"))?.trim(), "");
        proxy.start()?;
        expect_peers(2)
    })
}

#[test]
fn a_dead_proxy_leaves_the_tunnel_shut() -> Result<()> {
    namespace::test(tunnel::prepare, || {
        let (_tunnel, mut proxy, [a, b]) = network("timeout = '3s'")?;
        let mut device = a.admit(&mut proxy)?;
        a.expect(PASSES)?;
        proxy.kill();
        a.expect(SHUT)?;
        assert_eq!(b.reach()?, SHUT);
        proxy.start()?;
        within("a", || device.reconnect(TUNNEL_PROXY.into()))?;
        proxy.expect("a: admitted")?;
        a.expect(PASSES)
    })
}

#[test]
fn one_device_cannot_pass_for_another() -> Result<()> {
    namespace::test(tunnel::prepare, || {
        let (_tunnel, mut proxy, [a, b]) = network("")?;
        // Not with the other's keys for the heartbeat, from its own end of the tunnel.
        let impostor = a.dial(&b.identity)?;
        eventually("the proxy to hang up", || {
            Ok(impostor.is_cut_off().then_some(()))
        })?;
        assert_stands(&proxy, "b", "waiting", false);

        // Nor with the other's addresses, once those have a lease.
        let _neighbour = b.admit(&mut proxy)?;
        b.expect(PASSES)?;
        let [stolen, stolen6] = b.addresses();
        ip(&format!(
            "-n a address add {stolen}/32 dev wg-a; -n a address add {stolen6}/128 dev wg-a"
        ))?;
        let server = [SERVER[0].parse()?, SERVER[1].parse()?];
        assert_eq!(a.exchange(b.addresses(), "server", server)?, SHUT);

        // A peer that an operator adds by hand would take the address from its owner.
        let stranger = encode_key(&[9; _]);
        wg(&format!(
            "set {INTERFACE} peer {stranger} allowed-ips {stolen}/32"
        ))?;
        proxy.expect(&format!("the peers of {INTERFACE} had been changed"))?;
        expect_peers(2)?;
        b.expect(PASSES)
    })
}

#[test]
fn a_slow_lossy_link_whose_address_changes_keeps_its_lease() -> Result<()> {
    namespace::test(tunnel::prepare, || {
        let (_tunnel, mut proxy, [a, _]) = network("")?;
        a.flush()?;
        a.wan.path().delay = Duration::from_millis(300);
        a.wan.path().lose_every = Some(10);
        let device = a.admit(&mut proxy)?;

        a.wan.renumber(2)?;
        let server = within("server", || Ok(TcpListener::bind((SERVER[0], PROBE))?))?;
        let address: SocketAddr = server.local_addr()?;
        within("a", || Ok(TcpStream::connect_timeout(&address, TIMEOUT)?))?;
        assert!(wg(&format!("show {INTERFACE} endpoints"))?.contains("127.0.9.2:"));
        assert_eq!(proxy.json("status a")?["openings"], 1);

        device.send(Simulated::tamper)?;
        proxy.expect("a: quarantined: kernel code changed")?;
        a.wan.path().delay = Duration::ZERO;
        a.wan.path().lose_every = None;
        assert_eq!(a.reach()?, SHUT);
        Ok(())
    })
}
