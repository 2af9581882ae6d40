//! The kernel gate: a Linux bridge forwards a device's traffic while a lease in nftables lives.
//!
//! The proxy only renews leases and ends them early. If it is killed or frozen, they run out.

mod listener;
mod netlink;
mod packet;
mod rules;

use std::collections::{BTreeSet, HashMap};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::task::AbortHandle;
use tokio::time::{MissedTickBehavior, interval};

use self::listener::listen;
use self::netlink::{MAX_LEASES, Netlink};
use self::packet::PacketSocket;
use self::rules::Rules;
use crate::config::{BridgePort, Config, Port};
use crate::device::Move;
use crate::fleet::Fleet;
use crate::lock;

/// Renewals go to the kernel together, this often, unless a lease has less than [`URGENT`] left.
const BATCH: Duration = Duration::from_millis(50);
const URGENT: Duration = Duration::from_millis(500);
/// After so many batches, the table is checked for having been removed.
const BATCHES_PER_CHECK: u32 = 5;
/// Where `nft` is, if it is not on the path.
const SYSTEM_PATH: &str = "/usr/sbin:/sbin";

pub struct Kernel {
    table: String,
    /// `None` until a device needs it.
    state: Mutex<Option<State>>,
    /// Held while the table is being written.
    rules: tokio::sync::Mutex<Option<Rules>>,
}

struct State {
    netlink: Netlink,
    /// The end of each port's lease.
    leases: HashMap<BridgePort, Instant>,
    /// The ports whose leases the kernel has not been told of.
    untold: Vec<BridgePort>,
    /// Every interface that has had a device, so that none opens by leaving the file.
    guarded: BTreeSet<String>,
    listeners: HashMap<String, AbortHandle>,
    /// Why the last change failed, if it did.
    error: Option<String>,
    has_stopped: bool,
}

impl State {
    fn flush(&mut self) {
        let mut ports = std::mem::take(&mut self.untold);
        ports.sort_unstable_by(|a, b| (&a.interface, a.vlan).cmp(&(&b.interface, b.vlan)));
        ports.dedup();
        for ports in ports.chunks(MAX_LEASES) {
            if !self.tell(ports) {
                self.untold.extend_from_slice(ports);
            }
        }
    }

    /// Returns whether the kernel now agrees about `ports`.
    fn tell(&mut self, ports: &[BridgePort]) -> bool {
        let attempt = || {
            let now = Instant::now();
            let left = |port| {
                self.leases
                    .get(port)
                    .and_then(|end| end.checked_duration_since(now))
            };
            self.netlink
                .set(&Vec::from_iter(ports.iter().map(|port| (port, left(port)))))
        };
        // An old lease may run out in the middle of a transaction.
        self.error = attempt()
            .or_else(|_| attempt())
            .err()
            .map(|error| error.to_string());
        self.error.is_none()
    }
}

impl Kernel {
    pub fn new(table: &str) -> Self {
        Self {
            table: table.to_owned(),
            state: Mutex::default(),
            rules: Default::default(),
        }
    }

    /// Follows a door. A cut is in force when this returns.
    pub fn follow(&self, port: &BridgePort, step: Move, now: Instant) {
        let mut state = lock(&self.state);
        let Some(state) = state.as_mut().filter(|state| !state.has_stopped) else {
            return;
        };
        let is_urgent = match step {
            Move::Lease(until, before) => {
                state.leases.insert(port.clone(), until);
                before.is_some_and(|before| before < now + URGENT || until < before)
            }
            Move::Cut => state.leases.remove(port).is_some(),
        };
        if !(is_urgent && state.tell(std::slice::from_ref(port))) {
            state.untold.push(port.clone());
        }
    }

    /// Gives the kernel the leases that wait.
    pub fn flush(&self) {
        lock(&self.state).iter_mut().for_each(State::flush);
    }

    /// Ends every lease, for good.
    pub fn shut_all(&self) {
        if let Some(state) = lock(&self.state).as_mut() {
            (state.leases, state.untold, state.has_stopped) = (HashMap::new(), Vec::new(), true);
            // They run out anyway.
            let _ = state.netlink.clear();
        }
    }
}

async fn install(rules: &Rules) -> Result<()> {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(format!(":{SYSTEM_PATH}"));
    let mut nft = Command::new("nft");
    nft.env("PATH", path)
        .args(["-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut nft = nft
        .spawn()
        .context("cannot run `nft`: is nftables installed?")?;
    if let Some(mut input) = nft.stdin.take() {
        // If it has gone, it says why.
        let _ = input.write_all(rules.script.as_bytes()).await;
    }
    let output = nft.wait_with_output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "nftables refused the gate: {}",
        complaint.lines().next().unwrap_or_default()
    );
    Ok(())
}

/// Guards `config`'s ports, and listens on them. If it fails, nothing has changed.
pub async fn configure(fleet: &Arc<Fleet>, config: &Config) -> Result<()> {
    let ports = Vec::from_iter(
        config
            .devices
            .iter()
            .filter_map(|device| match &device.port {
                Port::Bridge(port) => Some(port),
                Port::Sockets { .. } => None,
            }),
    );
    let (kernel, mut installed) = (&fleet.kernel, fleet.kernel.rules.lock().await);
    if installed.is_none() && ports.is_empty() {
        return Ok(());
    }
    PacketSocket::probe().context("the kernel gate needs CAP_NET_ADMIN and CAP_NET_RAW")?;
    let netlink = Netlink::open(&kernel.table)?;
    let interfaces = BTreeSet::from_iter(ports.iter().map(|port| port.interface.clone()));
    let guarded = lock(&kernel.state)
        .as_ref()
        .map_or(interfaces.clone(), |state| &state.guarded | &interfaces);
    let rules = rules::rules(&kernel.table, &ports, &guarded, &config.exceptions);
    install(&rules).await?;
    if installed.replace(rules).is_none() {
        // What an earlier proxy granted is not this one's to answer for.
        netlink.clear().context("cannot end the old leases")?;
    }

    let mut state = lock(&kernel.state);
    let state = state.get_or_insert_with(|| State {
        netlink,
        leases: HashMap::new(),
        untold: Vec::new(),
        guarded: BTreeSet::new(),
        listeners: HashMap::new(),
        error: None,
        has_stopped: false,
    });
    state.guarded = guarded;
    state
        .listeners
        .extract_if(|name, _| !interfaces.contains(name))
        .for_each(|(_, listener)| listener.abort());
    for name in interfaces {
        state.listeners.entry(name).or_insert_with_key(|name| {
            tokio::spawn(listen(fleet.clone(), name.clone())).abort_handle()
        });
    }
    Ok(())
}

/// Sends renewals, and puts the table back if somebody removes it.
pub async fn keep(fleet: Arc<Fleet>) {
    let (kernel, mut ticks, mut reported) = (&fleet.kernel, interval(BATCH), None);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        for _ in 0..BATCHES_PER_CHECK {
            ticks.tick().await;
            kernel.flush();
        }
        let Ok(installed) = kernel.rules.try_lock() else {
            continue;
        };
        let Some(rules) = &*installed else { continue };
        let count = lock(&kernel.state)
            .as_ref()
            .and_then(|state| state.netlink.count_rules().ok());
        let mut trouble = None;
        if count != Some(rules.count) {
            match install(rules).await {
                Ok(()) => fleet
                    .journal
                    .record("the gate's rules had been changed or removed, and are back"),
                Err(error) => {
                    trouble = Some(format!(
                        "the gate's rules are gone, so ports may be open: {error:#}"
                    ))
                }
            }
            lock(&kernel.state)
                .iter_mut()
                .for_each(|state| state.untold = state.leases.keys().cloned().collect());
            kernel.flush();
        }
        let refusal = lock(&kernel.state)
            .as_ref()
            .and_then(|state| state.error.clone());
        let trouble = trouble
            .or(refusal.map(|error| format!("the kernel refuses to change a lease: {error}")));
        if let Some(trouble) = trouble
            .as_ref()
            .filter(|&trouble| reported.as_ref() != Some(trouble))
        {
            fleet.journal.record(trouble);
        }
        reported = trouble;
    }
}
