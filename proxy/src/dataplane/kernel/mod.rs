//! The kernel gate: a guarded port drops every frame, both ways, unless it has a live lease.
//!
//! The dropping is done by tc filters on the port ([`ebpf`]), which stay when the proxy ends. The
//! proxy only gives out leases ([`leases`]), each of which the kernel ends by its own clock, and
//! keeps the filters on the right interfaces ([`guard`]). It hears the devices through
//! [`listener`]. A WireGuard interface is a port too, whose devices are its [`peers`], and are heard
//! through [`tunnel`].

mod ebpf;
mod guard;
mod host;
mod leases;
mod listener;
mod packet;
mod peers;
mod remembered;
mod tunnel;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_netlink::Netlink;
use bartizan_proxy_api::{Event, Kind};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, spawn_blocking};

use self::ebpf::Programs;
use self::guard::{Guard, PortStatus, Survey};
use self::host::changes::Changes;
use self::leases::Leases;
use self::packet::PacketSocket;
use self::peers::Tunnels;
use crate::base::lock;
use crate::config::{BridgePort, Config, Outline, Port, Seat};
use crate::fleet::{Fleet, GateStatus};
use crate::journal::Journal;

/// The least time between two rounds, so that a link which flaps cannot keep the host busy.
const PAUSE: Duration = Duration::from_millis(100);
/// How soon a round that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// How often the host is asked for the changes that the kernel does not announce. If that takes long,
/// as with many thousands of peers, it gets no more than this share of the time.
const POLL_PERIOD: Duration = Duration::from_secs(5);
const POLL_SHARE: u32 = 20;

/// Has every port of `outline`, and each that was guarded before, drop whatever has no lease. It
/// needs no key and no database, and writes no file.
///
/// Returns a line about each port. A failure to read the list of earlier ports comes second, since
/// the database may make up for it.
pub fn shut(outline: &Outline) -> Result<(Vec<String>, Result<()>)> {
    let mut guard = Guard::new(outline);
    let recalled = guard.recall();
    let survey = guard.enforce(None)?;
    let context = "cannot shut the ports, which takes CAP_NET_ADMIN and nftables";
    ensure!(
        survey.errors.is_empty(),
        "{context}: {}",
        survey.errors.join("; ")
    );
    let ports = survey
        .ports
        .into_iter()
        .map(|(name, status)| match status.problem {
            Some(problem) if !status.is_guarded => format!("unguarded: {problem}"),
            _ => format!("{name} is guarded"),
        });
    let vacant = survey
        .vacant
        .into_iter()
        .map(|name| format!("{name} is guarded, and has no device"));
    Ok((ports.chain(vacant).collect(), recalled))
}

/// Every name of every interface of this host.
pub fn interface_names() -> Result<HashSet<String>> {
    let links = host::links::list(&Netlink::open()?)?;
    Ok(links
        .iter()
        .flat_map(|link| link.names())
        .cloned()
        .collect())
}

pub struct Kernel {
    /// Held for the whole of a round.
    guard: Arc<tokio::sync::Mutex<Guard>>,
    state: Mutex<KernelState>,
    /// Asks [`Self::follow_host`] for a round.
    wanted: Notify,
}

#[derive(Default)]
struct KernelState {
    /// `None` until a port needs it.
    leases: Option<Leases>,
    /// Each name in the file, with the task that listens there.
    ports: BTreeMap<String, (watch::Sender<PortStatus>, JoinSet<()>)>,
    tunnels: Arc<Tunnels>,
    vacant: BTreeSet<String>,
    /// There are ports from an earlier run, whose programs have to be replaced.
    has_old_ports: bool,
    /// What the journal was last given.
    remembered: BTreeSet<String>,
    /// What failed in the last round.
    error: Option<String>,
    /// Why a map could not be changed since then.
    map_error: Option<io::Error>,
    has_stopped: bool,
}

impl Kernel {
    /// `stored` is the database's list of guarded ports. A port that is in either list is guarded.
    pub fn new(outline: &Outline, stored: BTreeSet<String>, journal: &Journal) -> Self {
        let mut guard = Guard::new(outline);
        if let Err(error) = guard.recall() {
            journal.record(format_args!(
                "{error:#}; it is written anew from the database"
            ));
        }
        guard.remembered.extend(stored.iter().cloned());
        let state = KernelState {
            has_old_ports: !guard.remembered.is_empty(),
            remembered: stored,
            ..KernelState::default()
        };
        Self {
            guard: Arc::new(guard.into()),
            state: Mutex::new(state),
            wanted: Notify::new(),
        }
    }

    /// Changes the maps. A failure shuts a gate, or keeps it shut, so it is only reported.
    fn change(&self, change: impl FnOnce(&mut Leases) -> io::Result<()>) {
        let state = &mut *lock(&self.state);
        let leases = state.leases.as_mut().filter(|_| !state.has_stopped);
        if let Some(Err(error)) = leases.map(change) {
            state.map_error = Some(error);
            self.wanted.notify_one();
        }
    }

    /// Gives `port` a lease, or cuts it. That is in force when this returns.
    pub fn set_lease(&self, port: Seat<'_>, until: Option<Instant>) {
        self.change(|leases| leases.set(port, until));
    }

    /// Ends every lease, for good.
    pub fn shut_all(&self) {
        self.change(Leases::end_all);
        lock(&self.state).has_stopped = true;
    }

    /// Asks the kernel where the gate of `port` stands.
    pub fn gate_status(&self, port: Seat<'_>) -> GateStatus {
        let state = lock(&self.state);
        let status = state
            .ports
            .get(port.interface)
            .map(|(status, _)| status.borrow().clone());
        let status = status.unwrap_or_default();
        let is_leased = state
            .leases
            .as_ref()
            .map_or(Ok(false), |leases| leases.is_open(port));
        GateStatus {
            is_guarded: status.is_guarded,
            is_open: !(status.is_guarded && matches!(is_leased, Ok(false))),
            problem: status.problem,
        }
    }

    /// Whether every frame of `interface` goes through the gate.
    pub fn is_guarded(&self, interface: &str) -> bool {
        let state = lock(&self.state);
        state
            .ports
            .get(interface)
            .is_some_and(|(status, _)| status.borrow().is_guarded)
    }

    /// The guarded ports that have no device.
    pub fn vacant(&self) -> Vec<String> {
        lock(&self.state).vacant.iter().cloned().collect()
    }

    /// What is wrong, beyond any one port.
    pub fn error(&self) -> Option<String> {
        lock(&self.state).error.clone()
    }

    /// Takes up `config`'s ports. Those that have left it are shut when this returns, and new ones
    /// are guarded by the next [`Self::enforce`].
    pub fn configure(self: &Arc<Self>, fleet: &Arc<Fleet>, config: &Config) -> Result<()> {
        let names = config.interfaces();
        let tunnels = Arc::new(peers::of(config));
        let mut state = lock(&self.state);
        let old = std::mem::replace(&mut state.tunnels, tunnels.clone());
        let stays = |name: &String| {
            names.contains(name) && old.contains_key(name) == tunnels.contains_key(name)
        };
        state.ports.retain(|name, _| stays(name));
        for name in names {
            state.ports.entry(name).or_insert_with_key(|name| {
                let (status, watcher) = watch::channel(PortStatus::default());
                let mut task = JoinSet::new();
                if tunnels.contains_key(name) {
                    task.spawn(tunnel::listen(fleet.clone(), name.clone(), watcher));
                } else {
                    task.spawn(listener::listen(
                        self.clone(),
                        fleet.clone(),
                        name.clone(),
                        watcher,
                    ));
                }
                (status, task)
            });
        }
        if state.leases.is_none() && (state.has_old_ports || !state.ports.is_empty()) {
            PacketSocket::probe().context("the kernel gate needs CAP_NET_RAW")?;
            state.leases = Some(Leases::new(Programs::load()?));
            self.wanted.notify_one();
        }
        drop(state);
        let ports = HashSet::from_iter(
            config
                .devices
                .iter()
                .filter_map(|device| device.port.seat()),
        );
        self.change(|leases| leases.configure(&ports, &config.exceptions));
        Ok(())
    }

    /// One round: makes the host agree with the file, and records what has changed.
    pub async fn enforce(&self, fleet: &Fleet) {
        self.round(fleet, |_| Ok(()))
            .await
            .expect("there was nothing to fail");
    }

    /// Stops guarding a port that has no device.
    pub async fn free(&self, fleet: &Fleet, name: String, reason: String, by: &str) -> Result<()> {
        let port = name.clone();
        self.round(fleet, move |guard| guard.free(&port)).await?;
        let message = format_args!("the port {name} was freed by an operator: {reason}");
        fleet.journal.write(None, vec![Event::order(by, message)]);
        Ok(())
    }

    /// Returns what became of `first`, which runs before the round.
    async fn round(
        &self,
        fleet: &Fleet,
        first: impl FnOnce(&mut Guard) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut guard = self.guard.clone().lock_owned().await;
        let gate = {
            let state = lock(&self.state);
            guard.configured = state.ports.keys().cloned().collect();
            guard.tunnels = state.tunnels.clone();
            state.leases.as_ref().map(|leases| leases.gate.clone())
        };
        let work = spawn_blocking(move || {
            let outcome = first(&mut guard);
            let survey = guard.enforce(gate.as_deref());
            let stored = guard.store();
            (guard, outcome, survey, stored)
        });
        let (guard, outcome, survey, stored) = work.await.expect("a panic ends the proxy");

        let mut errors = match survey {
            Ok(survey) => self.take_up(fleet, survey),
            Err(error) => vec![format!("cannot look at the host's interfaces: {error:#}")],
        };
        errors.extend(stored.err().map(|error| format!("{error:#}")));
        let mut state = lock(&self.state);
        errors.extend(
            state
                .map_error
                .take()
                .map(|error| format!("the kernel refuses to change a lease: {error}")),
        );
        let error = (!errors.is_empty()).then(|| errors.join("; "));
        if error != state.error {
            fleet.journal.record(
                error
                    .as_deref()
                    .unwrap_or("the kernel gate is in order again"),
            );
            state.error = error;
        }
        if state.remembered != guard.remembered {
            state.remembered = guard.remembered.clone();
            fleet.journal.set_ports(guard.remembered.clone());
        }
        outcome
    }

    /// Acts on what a round found, and returns its errors.
    fn take_up(&self, fleet: &Fleet, survey: Survey) -> Vec<String> {
        let binding_of = |name: &str| survey.ports.get(name)?.binding;
        self.change(|leases| leases.rebind(binding_of));

        let mut news = Vec::new();
        let mut state = lock(&self.state);
        for (name, new) in survey.ports {
            // A reload may have come in the middle of the round.
            let Some((status, _)) = state.ports.get(&name) else {
                continue;
            };
            let old = status.send_replace(new.clone());
            if old.problem != new.problem {
                let message = match new.problem {
                    Some(problem) if new.is_guarded => problem,
                    Some(problem) => format!("unguarded: {problem}"),
                    None if state.tunnels.contains_key(&name) => {
                        format!("the tunnel {name} is guarded")
                    }
                    None => format!("{name} is guarded, and in a bridge"),
                };
                news.push((name, message));
            }
        }
        state.vacant = survey.vacant;
        // A device is locked before the kernel's state, and the roster before a device.
        drop(state);

        for (interface, message) in news {
            let member = fleet.roster().on_port(&Port::Bridge(BridgePort {
                interface,
                vlan: None,
            }));
            let device = member.as_ref().map(|member| member.name.as_str());
            fleet
                .journal
                .write(None, vec![Event::new(device, Kind::Port, message)]);
        }
        for repair in survey.repairs {
            fleet.journal.record(repair);
        }
        survey.errors
    }

    async fn unannounced_change(&self) {
        let mut period = POLL_PERIOD;
        loop {
            tokio::time::sleep(period).await;
            let mut guard = self.guard.clone().lock_owned().await;
            let start = Instant::now();
            // The query waits for the kernel's lock on all interfaces.
            let has_changed = spawn_blocking(move || guard.needs_round());
            if has_changed.await.expect("a panic ends the proxy") {
                return;
            }
            period = POLL_PERIOD.max(POLL_SHARE * start.elapsed());
        }
    }

    /// Follows the host, from the time that there is anything to guard.
    pub async fn follow_host(self: Arc<Self>, fleet: Arc<Fleet>) {
        while lock(&self.state).leases.is_none() {
            self.wanted.notified().await;
        }
        let changes = Changes::subscribe();
        if let Err(error) = &changes {
            fleet.journal.record(format_args!(
                "cannot follow the host's interfaces, so they are polled: {error}"
            ));
        }
        loop {
            self.enforce(&fleet).await;
            tokio::time::sleep(PAUSE).await;
            let changed = async {
                match &changes {
                    Ok(changes) => changes.wait().await,
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
            };
            tokio::select! {
                () = changed => {}
                () = self.wanted.notified() => {}
                () = self.unannounced_change() => {}
                () = tokio::time::sleep(RETRY), if self.error().is_some() => {}
            }
        }
    }
}
