//! Puts the proxy together: one gate, the tasks that feed and obey it, and the log.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bartizan_abi::payload::Name;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::sync::mpsc::{Sender, channel};
use tokio::task::JoinSet;

use crate::bridge::{self, Sockets};
use crate::gate::{Event, Gate, Pass, State, Timing};
use crate::heartbeat::{self, Stream};
use crate::keys::Keys;
use crate::updates::Offer;

/// The most new connections that wait for their handshake to begin.
const BACKLOG: usize = 16;

/// Everything that a proxy is told.
pub struct Config {
    /// The device's and the proxy's keys.
    pub keys: Keys,
    /// Where the device's traffic comes from and goes to.
    pub sockets: Sockets,
    /// An address of this host at which to take heartbeats as well.
    pub listen: Option<SocketAddr>,
    /// The heartbeats' timing.
    pub timing: Timing,
    /// Whether each scheduled run gets a line in the log.
    pub log_runs: bool,
    /// Where signed payloads are, or will be.
    pub payloads: Vec<PathBuf>,
    /// The least version that each of these payloads must have.
    pub floors: Vec<(Name, u64)>,
}

/// Runs a proxy, logging to standard output. It returns only on an error, with the gate shut.
pub async fn serve(config: Config) -> io::Result<Infallible> {
    let shared = Arc::new(Shared {
        gate: Mutex::new(Gate::new(config.timing).requiring(config.floors)),
        interval: config.timing.interval,
        log_runs: config.log_runs,
        offers: Mutex::default(),
        changed: Notify::new(),
    });
    let mut tasks = Tasks::new();
    let (authenticated, sessions) = channel(1);
    // Each listener has its own room for strangers, so a flood on one cannot crowd out the other.
    let greeter = |tasks: &mut Tasks| {
        let (arrive, arrivals) = channel(BACKLOG);
        tasks.spawn(heartbeat::greet(
            arrivals,
            config.keys.clone(),
            authenticated.clone(),
        ));
        arrive
    };

    if let Some(address) = config.listen {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        })?;
        log(format_args!("listening on {}", listener.local_addr()?));
        let arrivals = greeter(&mut tasks);
        tasks.spawn(accept(listener, arrivals));
    }
    log(State::Waiting);
    lock(&shared.offers).extend(config.payloads.into_iter().map(Offer::new));
    let arrivals = greeter(&mut tasks);
    bridge::start(&mut tasks, config.sockets, &shared, arrivals);
    tasks.spawn(heartbeat::challenge(sessions, shared.clone()));
    tasks.spawn(announce_silence(shared));

    tasks.join_next().await.expect("tasks were spawned")?
}

/// Tasks that run for ever. If one fails or panics, all are dropped.
pub type Tasks = JoinSet<io::Result<Infallible>>;

/// The gate, on the real clock and with each change logged, and what else the sessions share.
pub struct Shared {
    gate: Mutex<Gate>,
    changed: Notify,
    /// The time between challenges.
    pub interval: Duration,
    /// See [`Config::log_runs`].
    pub log_runs: bool,
    /// The payloads for the monitors.
    pub offers: Mutex<Vec<Offer>>,
}

impl Shared {
    /// A pass, if the gate is open at this moment.
    pub fn pass(&self) -> Option<Pass> {
        lock(&self.gate).pass(Instant::now())
    }

    /// Acts on `event`. The gate has moved by the time that the log says so.
    pub fn apply(&self, event: Event) {
        let mut gate = lock(&self.gate);
        gate.apply(event, Instant::now()).for_each(log);
        self.changed.notify_one();
    }
}

/// Logs the end of a lease. The gate shuts on time without this task.
async fn announce_silence(shared: Arc<Shared>) -> io::Result<Infallible> {
    loop {
        let state = {
            let mut gate = lock(&shared.gate);
            gate.expire(Instant::now()).into_iter().for_each(log);
            gate.state()
        };
        match state {
            State::Admitted(until) => tokio::time::sleep_until(until.into()).await,
            _ => shared.changed.notified().await,
        }
    }
}

async fn accept(
    listener: TcpListener,
    arrivals: Sender<Box<dyn Stream>>,
) -> io::Result<Infallible> {
    /// The wait after a failure, such as a lack of descriptors, that may pass.
    const PAUSE: Duration = Duration::from_millis(50);
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.set_nodelay(true).is_ok() => {
                let _ = arrivals.send(Box::new(stream)).await;
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

/// Writes one line of the log. A log that nobody reads any more does not stop the proxy.
pub fn log(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Locks state that tasks share.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a task's panic ends the proxy")
}
