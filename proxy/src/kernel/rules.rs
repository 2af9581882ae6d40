//! The kernel gate's nftables table, as a script that `nft` applies at once or not at all.
//!
//! A frame is known by its port and its VLAN alone, which no device can change. It has to pass the
//! gate of the port that it comes in by, and that of the port that it leaves by.

use std::collections::BTreeSet;

use bartizan_abi::wire::PROXY;

use crate::config::{BridgePort, Exceptions, Protocol};
use crate::filter::{ARP_RATE, PROXY_MAC};

/// The sets of the leases on whole ports and on VLANs.
pub const OPEN_PORTS: &str = "open_ports";
pub const OPEN_VLANS: &str = "open_vlans";
/// Before any other table's rules, which could accept nothing that these drop anyway.
const PRIORITY: i32 = -400;
const CHAINS: [&str; 7] = [
    "prerouting",
    "input",
    "forward",
    "postrouting",
    "from_device",
    "to_device",
    "between",
];

/// What the table should hold.
#[derive(Clone)]
pub struct Rules {
    /// Makes the table, or brings it up to date. It keeps the leases.
    pub script: String,
    /// How many rules that leaves there.
    pub count: usize,
}

/// A kind of packet that passes a shut gate: what it looks like on the way out and on the way in, its
/// rate, and its burst.
type Pass = ([String; 2], u32, u32);

fn passes(exceptions: &Exceptions) -> Vec<Pass> {
    const WHOLE: &str = "meta protocol ip ip frag-off & 0x3fff == 0";
    let mut passes = Vec::new();
    if exceptions.dhcp {
        let request = format!(
            "ether daddr ff:ff:ff:ff:ff:ff meta length <= 604 {WHOLE} ip daddr 255.255.255.255 udp sport 68 udp dport 67"
        );
        passes.push((
            [request, format!("{WHOLE} udp sport 67 udp dport 68")],
            1,
            8,
        ));
    }
    for server in &exceptions.servers {
        let (address, port) = (server.address, server.port);
        let protocol = if server.protocol == Protocol::Tcp {
            "tcp"
        } else {
            "udp"
        };
        let ways = ['d', 's']
            .map(|end| format!("{WHOLE} ip {end}addr {address} {protocol} {end}port {port}"));
        passes.push((ways, server.rate, server.rate));
    }
    let hops = BTreeSet::from_iter(
        exceptions
            .servers
            .iter()
            .map(|server| server.next_hop().to_string()),
    );
    if !hops.is_empty() {
        let hops = Vec::from_iter(hops).join(", ");
        passes.push((
            ['d', 's'].map(|end| format!("meta protocol arp arp {end}addr ip {{ {hops} }}")),
            ARP_RATE,
            ARP_RATE,
        ));
    }
    passes
}

/// The rules for `ports`. Each of `guarded` is shut unless it has a lease, and stays so.
pub fn rules(
    table: &str,
    ports: &[&BridgePort],
    guarded: &BTreeSet<String>,
    exceptions: &Exceptions,
) -> Rules {
    let table = format!("bridge {table}");
    let mut lines = vec![format!("add table {table}")];
    for chain in CHAINS {
        let is_hook = CHAINS[..4].contains(&chain);
        let hook = format!("{{ type filter hook {chain} priority {PRIORITY}; policy accept; }}");
        lines.push(format!(
            "add chain {table} {chain} {}",
            if is_hook { &hook } else { "" }
        ));
        lines.push(format!("flush chain {table} {chain}"));
    }
    let (port_key, vlan_key) = ("type ifname", "typeof iifname . vlan id");
    let mut set = |name: &str, key: &str, flags: &str, is_refilled: bool, elements: Vec<String>| {
        lines.push(format!("add set {table} {name} {{ {key}; {flags} }}"));
        lines.extend(is_refilled.then(|| format!("flush set {table} {name}")));
        lines.extend(
            (!elements.is_empty())
                .then(|| format!("add element {table} {name} {{ {} }}", elements.join(", "))),
        );
    };
    let whole = ports
        .iter()
        .filter(|port| port.vlan.is_none())
        .map(|port| format!("{:?}", port.interface));
    let vlans = ports
        .iter()
        .filter_map(|port| Some(format!("{:?} . {}", port.interface, port.vlan?)));
    set(
        "guarded",
        port_key,
        "",
        false,
        guarded.iter().map(|name| format!("{name:?}")).collect(),
    );
    set("ports", port_key, "", true, whole.collect());
    set("vlans", vlan_key, "", true, vlans.collect());
    set(OPEN_PORTS, port_key, "flags timeout;", false, Vec::new());
    set(OPEN_VLANS, vlan_key, "flags timeout;", false, Vec::new());

    let (proxy, mac) = (
        PROXY.ip(),
        PROXY_MAC.0.map(|byte| format!("{byte:02x}")).join(":"),
    );
    let mut rules = vec![
        "prerouting iifname @guarded jump from_device".to_owned(),
        // These addresses go straight to the host, past `prerouting`.
        "input iifname @guarded ether daddr 01:80:c2:00:00:00-01:80:c2:00:00:0f jump from_device"
            .into(),
        "forward iifname @guarded oifname @guarded jump between".into(),
        "postrouting oifname @guarded jump to_device".into(),
        // Heartbeats reach the proxy before the bridge sees them, and nobody else speaks for it.
        format!("from_device ether daddr {mac} drop"),
        format!("from_device meta protocol arp arp daddr ip {proxy} drop"),
        format!("to_device ether saddr {mac} drop"),
        format!("to_device meta protocol arp arp saddr ip {proxy} drop"),
        format!("to_device meta protocol ip ip saddr {proxy} drop"),
    ];
    let keys = |side: &str| {
        [
            (format!("{side}ifname"), "ports", port_key),
            (format!("{side}ifname . vlan id"), "vlans", vlan_key),
        ]
    };
    // No exception leads from one device to another.
    for ((from, from_set, _), (to, to_set, _)) in keys("i")
        .iter()
        .flat_map(|from| keys("o").map(|to| (from, to)))
    {
        rules.push(format!(
            "between {from} @open_{from_set} {to} @open_{to_set} accept"
        ));
    }
    rules.push("between drop".into());
    for (way, (chain, side)) in [("from_device", "i"), ("to_device", "o")]
        .into_iter()
        .enumerate()
    {
        rules.extend(keys(side).map(|(key, name, _)| format!("{chain} {key} @open_{name} accept")));
        for (number, (looks, rate, burst)) in passes(exceptions).iter().enumerate() {
            for (key, name, kind) in keys(side) {
                let meter = format!("meter_{chain}_{name}_{number}");
                set(
                    &meter,
                    kind,
                    "flags dynamic, timeout; timeout 1m; size 65536;",
                    true,
                    Vec::new(),
                );
                let limit = format!(
                    "update @{meter} {{ {key} limit rate {rate}/second burst {burst} packets }}"
                );
                rules.push(format!(
                    "{chain} {key} @{name} {} {limit} accept",
                    looks[way]
                ));
            }
        }
        rules.push(format!("{chain} drop"));
    }
    let count = rules.len();
    lines.extend(rules.iter().map(|rule| format!("add rule {table} {rule}")));
    Rules {
        script: lines.join("\n") + "\n",
        count,
    }
}
