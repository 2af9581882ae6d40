//! What only the kernel gate has: trunks, neighbours, and a firewall that it shares.

use std::process::Command;

use anyhow::Result;
use bartizan_abi::wire::PROXY;
use bartizan_fakes::device::Simulated;
use bartizan_fakes::wire::{End, arp, ethernet, tagged};
use bartizan_harness::namespace::{self, nft};
use bartizan_harness::proxy::{Proxy, eventually};
use bartizan_process::command;
use nix::sys::signal::Signal;

use crate::DEFAULTS;
use crate::gates::{EXCEPTIONS, MARKER, PROBE, Way, between, count, marker, probes};

const FIREWALL: &str = "table bridge theirs { chain forward { type filter hook forward priority 0; ether type 0x1234 drop; }; }";

fn file(names: &[&str]) -> String {
    let entry = |name: &&str| match name.strip_prefix("vlan") {
        Some(vlan) => {
            format!("[device.{name}]\nkeys = '{name}.key'\nport = 'trunk'\nvlan = {vlan}\n")
        }
        None => format!("[device.{name}]\nkeys = '{name}.key'\nport = '{name}'\n"),
    };
    format!(
        "{DEFAULTS}{EXCEPTIONS}{}",
        String::from_iter(names.iter().map(entry))
    )
}

/// Whether frames cross between the trunk's `vlan` and the uplink, out and in.
fn crosses(vlan: u16) -> Result<[bool; 2]> {
    let attempt = |way, from, to| {
        let frames = Vec::from_iter(probes(way).iter().map(|frame| tagged(frame, vlan)));
        let crossed = count(
            &mut End::interface(from)?,
            &mut End::interface(to)?,
            &frames,
            |round| tagged(&marker(way, round), 10),
        )?;
        assert!(crossed == 0 || crossed == frames.len(), "{crossed}");
        anyhow::Ok(crossed != 0)
    };
    Ok([
        attempt(Way::Out, "trunk-end", "uplink-end")?,
        attempt(Way::In, "uplink-end", "trunk-end")?,
    ])
}

/// How many frames from the port `from` reach the port `to`. Among them is one that an exception
/// lets out, and one that an exception lets in.
fn reaching(from: &str, to: &str) -> Result<usize> {
    let [mut from, mut to, mut uplink] =
        [from, to, "uplink"].map(|port| End::interface(&format!("{port}-end")).unwrap());
    let excepted = |way| between(17, MARKER, way, PROBE);
    for frame in [
        probes(Way::Out).remove(2),
        excepted(Way::Out),
        excepted(Way::In),
    ] {
        from.send(&frame)?;
    }
    count(&mut uplink, &mut to, &[], |round| marker(Way::In, round))
}

fn body() -> Result<()> {
    namespace::bridge(&["trunk", "left", "right", "uplink"])?;
    nft(FIREWALL)?;
    let theirs = nft("list table bridge theirs")?;
    let mut proxy = Proxy::new()?;
    let names = ["vlan10", "vlan20", "left", "right"];
    let identities = names.map(|name| proxy.provision(name).unwrap());
    proxy.configure(&file(&names))?;
    proxy.start()?;
    let mut devices = Vec::new();
    for (name, identity) in names.iter().zip(&identities) {
        devices.push(proxy.boot(identity)?);
        proxy.expect(&format!("{name}: admitted"))?;
    }
    assert_eq!(
        [crosses(10)?, crosses(20)?, crosses(30)?],
        [[true; 2], [true; 2], [false; 2]]
    );
    assert_eq!(reaching("left", "right")?, 3);

    for (name, device) in [("vlan20", &devices[1]), ("left", &devices[2])] {
        device.send(Simulated::tamper)?;
        proxy.expect(&format!("{name}: quarantined"))?;
    }
    assert_eq!([crosses(10)?, crosses(20)?], [[true; 2], [false; 2]]);
    assert_eq!(
        [reaching("left", "right")?, reaching("right", "left")?],
        [0, 0]
    );

    // A cut device still finds the proxy, in its own VLAN.
    let mut trunk = End::interface("trunk-end")?;
    let request = arp(1, [169, 254, 66, 2], PROXY.ip().octets());
    let request = tagged(&ethernet(1, 0x0806, &request), 20);
    trunk.send(&request)?;
    while trunk.receive()?.get(28..32) != Some(&PROXY.ip().octets()) {}

    // One that floods is dropped by the kernel, until it stops. Its trunk goes on being heard.
    let filters = || command::output(Command::new("ss").args(["--packet", "--bpf"]));
    let is_muted = || filters().map(|filters| filters.contains("0x15 0 1 20,"));
    assert!(!is_muted()?);
    eventually("the flood to be muted", || {
        (0..5000).try_for_each(|_| trunk.send(&request))?;
        Ok(is_muted()?.then_some(()))
    })?;
    let heartbeats = || anyhow::Ok(proxy.json("status vlan10")?["heartbeats"].clone());
    let before = heartbeats()?;
    eventually("a neighbour's heartbeat", || {
        (0..5000).try_for_each(|_| trunk.send(&request))?;
        Ok((heartbeats()? != before).then_some(()))
    })?;
    eventually("the end of it", || Ok((!is_muted()?).then_some(())))?;

    assert_eq!(nft("list table bridge theirs")?, theirs);
    for removal in ["flush ruleset", "flush table bridge bartizan"] {
        nft(removal)?;
        proxy.expect("are back")?;
        assert_eq!([crosses(10)?, crosses(20)?], [[true; 2], [false; 2]]);
    }

    // Neither leaving the file nor the proxy's orderly end opens a port.
    proxy.configure(&file(&["vlan10", "left"]))?;
    proxy.run("reload")?;
    let [mut right, mut uplink] =
        ["right-end", "uplink-end"].map(|end| End::interface(end).unwrap());
    probes(Way::Out)
        .iter()
        .try_for_each(|frame| right.send(frame))?;
    assert_eq!(
        count(&mut trunk, &mut uplink, &[], |round| tagged(
            &marker(Way::Out, round),
            10
        ))?,
        0
    );
    assert_eq!(crosses(10)?, [true; 2]);
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    assert_eq!(crosses(10)?, [false; 2]);
    Ok(())
}

#[test]
fn each_vlan_has_its_own_gate_and_a_cut_device_reaches_no_neighbour() -> Result<()> {
    namespace::test(Proxy::new, body)
}
