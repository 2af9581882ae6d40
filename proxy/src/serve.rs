//! Puts the proxy together: the fleet, the tasks that feed and obey it, and reloads.

use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use crate::config::{Config, Fixed};
use crate::fleet::Fleet;
use crate::journal::{Journal, Store};
use crate::kernel::Kernel;
use crate::log::{self, log};
use crate::updates::Offer;
use crate::{admin, heartbeat, kernel};

/// How many connections the kernel holds for a listener.
const BACKLOG: u32 = 4096;
/// How long a proxy that is told to stop waits for its log's reader.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// A running proxy.
pub struct Service {
    pub fleet: Arc<Fleet>,
    pub fixed: Fixed,
    /// What is in force, locked for the whole of a reload.
    config: Mutex<Config>,
}

/// Runs a proxy, logging to standard output, until it is told to stop. Its gates shut when it ends,
/// however it does.
pub async fn serve(config: Config) -> Result<()> {
    bartizan_keys::random::<1>()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (mut reloads, mut stops, mut interrupts) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    log::set_format(config.log);

    let fixed = config.fixed.clone();
    let open = || {
        Store::open(fixed.state.as_deref())
            .and_then(|store| Ok((store.devices()?, store.ports()?, store)))
    };
    let (stored, ports, store) = open().with_context(|| {
        format!(
            "cannot use the database {}",
            fixed.state.clone().unwrap_or_default().display()
        )
    })?;
    let heartbeats = fixed.listen.map(listen).transpose()?;
    let admin = fixed.admin.as_ref().map(|(address, token)| {
        anyhow::Ok((
            listen(*address)?,
            bartizan_proxy_api::Token::load_or_create(token)?,
        ))
    });
    let admin = admin.transpose()?;

    let (journal, progress) = Journal::start(store);
    let kernel = Kernel::new(&config.outline(), ports, &journal);
    let fleet = Arc::new(Fleet::new(journal, stored, kernel));
    let service = Arc::new(Service {
        fleet: fleet.clone(),
        fixed,
        config: Mutex::new(config.clone()),
    });
    // No reload may come before this is in force.
    let starting = service.config.lock().await;
    let gate = kernel::configure(&fleet, &config);
    // Even if no gate can ever open, its port is remembered.
    kernel::enforce(&fleet).await;
    gate?;
    if let Some(listener) = heartbeats {
        log(format_args!("listening on {}", listener.local_addr()?));
        tokio::spawn(heartbeat::listen(listener, fleet.clone()));
    }
    if let Some((listener, token)) = admin {
        let file = service
            .fixed
            .admin
            .iter()
            .map(|(_, file)| file.display().to_string());
        log(format_args!(
            "status page at http://{}/ (the token is in {})",
            listener.local_addr()?,
            String::from_iter(file)
        ));
        tokio::spawn(admin::serve(listener, token, service.clone()));
    }
    tokio::spawn(fleet.clone().follow_journal(progress));
    tokio::spawn(admin::webhook::deliver(fleet.clone()));
    tokio::spawn(kernel::keep(fleet.clone()));
    service.apply(&config).await;
    drop((starting, config));
    notify_manager();

    loop {
        tokio::select! {
            _ = reloads.recv() => drop(service.reload().await),
            _ = stops.recv() => break,
            _ = interrupts.recv() => break,
        }
    }
    fleet.kernel.shut_all();
    let closed = fleet.journal.close().await;
    let _ = tokio::time::timeout(LAST_WORDS, log::drain()).await;
    closed
}

impl Service {
    async fn apply(&self, config: &Config) {
        let fleet = &self.fleet;
        log::set_format(config.log);
        fleet.journal.set_retention(config.retention);
        fleet.webhook.aim(config.webhook.clone());
        fleet.configure(config);
        // A failure is in the log, and the proxy is of use without its disk: it can still cut.
        let _ = fleet.stored().await;
        for path in config.devices.iter().flat_map(|device| &device.payloads) {
            fleet
                .roster()
                .offers
                .entry(path.clone())
                .or_insert_with(|| Offer::new(path.clone(), &fleet.journal));
        }
    }

    /// Reads the file again. An entry that is wrong is an error, but the others take effect. If the
    /// file as a whole is wrong, the old one stays in force, less the devices whose keys have gone.
    pub async fn reload(&self) -> Result<()> {
        let mut config = self.config.lock().await;
        let old = config.clone();
        let read = tokio::task::spawn_blocking(move || successor(old));
        let (new, read) = read.await.expect("a panic ends the proxy");
        *config = new;

        let gate = kernel::configure(&self.fleet, &config);
        self.apply(&config).await;
        kernel::enforce(&self.fleet).await;
        let journal = &self.fleet.journal;
        if let Err(error) = read
            .context("the old configuration stays in force")
            .and(gate)
        {
            journal.record(format_args!("{error:#}"));
            return Err(error);
        }
        let count = config.devices.len();
        journal.record(format_args!("reloaded the configuration: {count} devices"));
        config
            .require_sound_entries()
            .context("the other entries are in force")
    }
}

/// What is to be in force after `old`, and whether its file could be used.
fn successor(mut old: Config) -> (Config, Result<()>) {
    let read = || {
        let path = old
            .source
            .as_ref()
            .context("this proxy was started without --config")?;
        let new = Config::load(path)?;
        ensure!(
            new.fixed == old.fixed,
            "`state`, `listen`, `admin`, `token`, `private` and `table` change only with a restart"
        );
        Ok(new)
    };
    match read() {
        Ok(mut new) => {
            new.inherit(&old);
            (new, Ok(()))
        }
        Err(error) => {
            old.reject_withdrawn_keys();
            (old, Err(error))
        }
    }
}

/// The address need not be this host's yet, since the proxy starts before the network.
fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket2::SockRef::from(&socket).set_freebind_v4(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// The next connection. A failure, such as a lack of descriptors, may pass.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    const PAUSE: Duration = Duration::from_millis(50);
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if stream.set_nodelay(true).is_ok() => return (stream, peer),
            Ok(_) => {}
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

/// Tells systemd, if that started the proxy, that the gates are in place.
fn notify_manager() -> Option<()> {
    let path = std::env::var_os("NOTIFY_SOCKET")?;
    let address = match path.as_bytes() {
        [b'@', name @ ..] => UnixAddr::from_abstract_name(name),
        _ => UnixAddr::from_pathname(path),
    };
    UnixDatagram::unbound()
        .ok()?
        .send_to_addr(b"READY=1", &address.ok()?)
        .ok()
        .map(drop)
}
