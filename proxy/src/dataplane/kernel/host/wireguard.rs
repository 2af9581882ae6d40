//! An interface's WireGuard peers, through `wg`, which knows both the kernel's driver and those in user
//! space. Keys are in its own base64.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::tool;

/// The most peers that one command changes, which keeps its arguments within Linux's limit.
const BATCH: usize = 1000;

/// An interface, as it is now.
pub struct Interface {
    pub public: String,
    pub peers: Vec<Peer>,
}

pub struct Peer {
    pub public: String,
    /// Where it was last heard from.
    pub endpoint: Option<String>,
    /// The networks that it may speak for.
    pub allowed: BTreeSet<String>,
    /// How many bytes have come from it.
    pub received: u64,
}

fn wg(arguments: &[&str]) -> Result<String> {
    Ok(String::from_utf8(tool::run(
        "wg",
        "wireguard-tools",
        arguments,
        "",
    )?)?)
}

pub fn show(name: &str) -> Result<Interface> {
    // The dump has the secret key, so no error quotes it.
    parse(&wg(&["show", name, "dump"])?).context("`wg show` has printed something unknown")
}

fn parse(dump: &str) -> Option<Interface> {
    let mut lines = dump.lines();
    let public = lines.next()?.split('\t').nth(1)?.to_owned();
    let peer = |line: &str| {
        let [public, _, endpoint, allowed, _, received, ..] = Vec::from_iter(line.split('\t'))[..]
        else {
            return None;
        };
        let is_set = |text: &&str| *text != "(none)";
        Some(Peer {
            public: public.to_owned(),
            endpoint: Some(endpoint).filter(is_set).map(str::to_owned),
            allowed: allowed
                .split(',')
                .filter(is_set)
                .map(str::to_owned)
                .collect(),
            received: received.parse().ok()?,
        })
    };
    let peers = lines.map(peer).collect::<Option<_>>()?;
    Some(Interface { public, peers })
}

pub fn remove(name: &str, keys: &[String]) -> Result<()> {
    keys.chunks(BATCH).try_for_each(|keys| {
        let words = keys.iter().flat_map(|key| ["peer", key, "remove"]);
        wg(&Vec::from_iter(["set", name].into_iter().chain(words))).map(drop)
    })
}

/// Adds these `peers`, or gives them these networks.
pub fn set(name: &str, peers: &[Peer]) -> Result<()> {
    for peers in peers.chunks(BATCH) {
        let lists = Vec::from_iter(
            peers
                .iter()
                .map(|peer| Vec::from_iter(peer.allowed.clone()).join(",")),
        );
        let mut words = vec!["set", name];
        for (peer, list) in peers.iter().zip(&lists) {
            words.extend(["peer", &peer.public, "allowed-ips", list]);
            words.extend(
                peer.endpoint
                    .iter()
                    .flat_map(|endpoint| ["endpoint", endpoint]),
            );
        }
        wg(&words)?;
    }
    Ok(())
}
