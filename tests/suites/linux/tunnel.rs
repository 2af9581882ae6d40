//! A device at a far site: the real agent and Linux's own WireGuard, behind two NATs and a poor link.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use bartizan_emulator::network::GATEWAY;
use bartizan_emulator::qemu::Qemu;
use bartizan_emulator::session::REFERENCE;
use bartizan_fakes::wan::Wan;
use bartizan_harness::proxy::Proxy;
use bartizan_harness::tunnel::{self, INTERFACE, Tunnel};
use bartizan_harness::{Boot, Result, Turn, binary, namespace};
use bartizan_parts::Sources;

use crate::device::{Device, LONG_TIMEOUTS, Setup};

const PING: &str = "ping -I bartizan -c1 -W3 192.0.2.1 || ping -I bartizan -c1 -W3 192.0.2.1";
const PING6: &str = "ping -I bartizan -c1 -W3 2001:db8::1 || ping -I bartizan -c1 -W3 2001:db8::1";
const AWAIT_TUNNEL: &str = "until ping -I bartizan -c1 -W1 192.0.2.1; do sleep 1; done";

fn prepare() -> Result<Turn> {
    Sources::default()
        .pack(&mut Boot::new(&(LONG_TIMEOUTS.linux() + &Setup::monitor())).system()?)?;
    Qemu::find(None)?;
    binary("bartizan-proxy", "bartizan-proxy")?;
    tunnel::prepare()?;
    Ok(Turn::wait_interleaved())
}

/// A device that has been admitted through its tunnel, whose entry has that `timeout`.
fn admitted(timeout: &str) -> Result<(Device, Proxy, Wan, Tunnel)> {
    let wan = Tunnel::wan()?;
    wan.path().delay = Duration::from_millis(300);
    wan.path().lose_every = Some(20);
    // QEMU's user network takes its gateway's address for the host's loopback.
    let tunnel = Tunnel::start(SocketAddr::from((GATEWAY, wan.address.port())))?;
    namespace::ip("address add 192.0.2.1 dev lo; address add 2001:db8::1 dev lo")?;
    let files = tunnel.provision("far")?;
    let mut proxy = Proxy::new()?;
    fs::copy(&files.proxy, proxy.folder().join("far.key"))?;
    let mut device = LONG_TIMEOUTS.start(|boot| {
        boot.interleaved().options(|options| {
            options.device = Some(files);
            options.network.open = true;
        })
    })?;
    proxy.configure(&format!(
        "[device.far]\nkeys = 'far.key'\ntunnel = '{INTERFACE}'\nreference = {:?}\n\
         interval = '1s'\ntimeout = '{timeout}'\nmax_check_age = '2m'",
        device.session().folder().join(REFERENCE)
    ))?;
    proxy.start()?;
    device.wait_for_shell()?;
    proxy.expect("far: admitted")?;
    Ok((device, proxy, wan, tunnel))
}

fn life() -> Result<()> {
    let (mut device, mut proxy, wan, _tunnel) = admitted("2m")?;
    device.run(PING)?;
    device.run(PING6)?;

    wan.renumber(2)?;
    device.run(PING)?;
    assert_eq!(proxy.json("status far")?["openings"], 1);

    let address = device.unused_code()?;
    device.flip_bit(address, 0)?;
    proxy.expect("far: quarantined: kernel code changed")?;
    device.run("! ping -c2 -W1 192.0.2.1 && ! ping -c2 -W1 2001:db8::1")?;
    // The site's own network is beyond the gate's reach.
    device.run(&format!("ping -c1 {GATEWAY}")).map(drop)
}

#[test]
fn the_agent_brings_its_tunnel_up_and_a_finding_shuts_it() -> Result<()> {
    namespace::test(prepare, life)
}

/// WireGuard refuses a handshake that is dated before the last.
#[test]
#[ignore = "slow"]
fn a_device_whose_clock_goes_back_at_a_boot_gets_its_tunnel_again() -> Result<()> {
    namespace::test(prepare, || {
        let (mut device, _proxy, _wan, _tunnel) = admitted("30s")?;
        device.timeout *= 2;
        // The agent makes the interface anew, and so shakes hands with that date.
        device.run("date -s 2099-01-01 && ip link delete bartizan")?;
        device.run(AWAIT_TUNNEL)?;
        device.send("reboot\n")?;
        device.expect("[hv] linux restarting")?;
        device.wait_for_shell()?;
        device.run("[ $(date +%Y) != 2099 ]")?;
        device.run(AWAIT_TUNNEL).map(drop)
    })
}
